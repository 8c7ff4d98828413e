"""A decoded .tflite file, with checked indices and with its constants as our tensors."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from .... import limits
from ....errors import FileError, InputError, ModelError, UnsupportedError
from ....graph import Array, DType, Quantization, Tensor
from ....graph.tensor import BOOL, INT8, UINT8
from . import flatbuffer, schema
from .codes import BUILTIN

T = TypeVar("T")

_SUBGRAPH_OPTIONS = (
    "then",
    "otherwise",
    "condition",
    "body",
    "subgraph",
)  # options that name a subgraph
_CONTROL_CHARACTER = re.compile("[\0-\x08\x0e-\x1f]")


def entry(table: Sequence[T], index: int, what: str) -> T:
    """`table[index]`, for an index that comes from the file."""
    if not 0 <= index < len(table):
        raise FileError(f"the file is damaged: it names {what} {index}, but has {len(table)}")
    return table[index]


class File:
    def __init__(self, data: bytes) -> None:
        self.data, outline = data, flatbuffer.decode(schema.Outline, data)
        if sum(len(subgraph.operators) for subgraph in outline.subgraphs) > limits.LAYERS:
            raise ModelError(f"the model has more than {limits.LAYERS:,} layers, the limit")
        self.model = flatbuffer.decode(schema.Model, data)
        self._names = [_operator_name(code) for code in self.model.codes]
        self._constants: dict[schema.Tensor, Tensor | None] = {}
        self._arrays: dict[tuple[int, int], Array] = {}
        self._budget = limits.CONSTANT_BYTES + 8 * len(data)

    def reserve(self, floats: int) -> None:
        """Count a copy of some weights against the memory limit.

        Many operators may share one buffer, so a small file could otherwise expand without bound.
        """
        self._budget -= 4 * floats
        if self._budget < 0:
            raise ModelError(f"the weights grow past {limits.CONSTANT_BYTES:,} bytes, the limit")

    def subgraph(self, index: int) -> schema.Subgraph:
        return entry(self.model.subgraphs, index, "subgraph")

    def name(self, operator: schema.Operator) -> str:
        return entry(self._names, operator.code, "operator code")

    def signature(self, key: str | None = None) -> schema.Signature:
        """The signature with this key, or else the default one.

        A file that has none runs subgraph 0.
        """
        known = {signature.key: signature for signature in self.model.signatures}
        if key is None and len(known) < 2:
            return next(iter(known.values()), schema.Signature())
        if key is None and schema.DEFAULT_SIGNATURE not in known:
            raise InputError(
                f"the file has the signatures {list(known)}, and none is the default: "
                "choose one with signature= (--signature on the command line)"
            )
        if key is not None and key not in list(known):
            raise InputError(f"signature is {key!r}, but the file's signatures are {list(known)}")
        return known[schema.DEFAULT_SIGNATURE if key is None else key]

    def strings(self) -> dict[str, str]:
        """The metadata entries that are text. Converters pad some of them with zero bytes."""
        found = {}
        for named in self.model.metadata:
            with contextlib.suppress(UnicodeDecodeError, FileError):
                value = bytes(self.buffer(named.index)).rstrip(b"\0").decode()
                if not _CONTROL_CHARACTER.search(value):
                    found[named.name] = value
        return found

    def operator_names(self, start: int = 0) -> set[str]:
        """The operators of a subgraph and of those that it calls. No other subgraph ever runs."""
        names, seen, waiting = set(), {start}, [start]
        while waiting:
            for operator in self.subgraph(waiting.pop()).operators:
                names.add(self.name(operator))
                called = {
                    n for key, n in self.options(operator).items() if key in _SUBGRAPH_OPTIONS
                } - seen
                seen |= called
                waiting += called
        return names

    def options(self, operator: schema.Operator) -> dict[str, Any]:
        """The operator's options by name, or their defaults if the file gives none."""
        tag = schema.OPTION_TAGS.get(self.name(operator), 0)
        if operator.options_tag == tag and operator.options is not None:
            return operator.options
        return {field.name: field.default for field in schema.OPTION_FIELDS.get(tag, ())}

    def buffer(self, index: int) -> bytes | memoryview:
        buffer = entry(self.model.buffers, index, "buffer")
        if buffer.offset <= 1:
            return buffer.data
        if buffer.offset + buffer.size > len(self.data):
            raise FileError(f"the file is cut short: buffer {index} lies past its end")
        return memoryview(self.data)[buffer.offset : buffer.offset + buffer.size]

    def constant(self, declared: schema.Tensor) -> Tensor | None:
        """The tensor with its data, or None if the file has none.

        Its scales may lie along any axis.
        """
        if declared not in self._constants:
            self._constants[declared] = self._constant(declared)
        return self._constants[declared]

    def _constant(self, declared: schema.Tensor) -> Tensor | None:
        label, shape = f"tensor {declared.name!r}", tuple(declared.shape)
        if declared.sparsity or declared.external_buffer:
            raise UnsupportedError(f"{label} is sparse or lies in another file")
        data = self.buffer(declared.buffer) if declared.buffer or self.model.buffers else b""
        if not data and 0 not in shape:
            return None
        packed = declared.type == schema.INT4
        dtype = INT8 if packed else dtype_of(declared)
        if problems := list(Tensor(shape[: limits.RANK + 1], dtype).problems()):
            raise FileError(f"the file is damaged: {label} {problems[0]}")
        count = math.prod(shape)
        if len(data) < (needed := (count + 1) // 2 if packed else count * dtype.itemsize):
            raise FileError(
                f"the file is damaged: {label} has {len(data)} bytes, "
                f"but {dtype} {list(shape)} needs {needed}"
            )
        key = (declared.buffer, declared.type)
        if key not in self._arrays:
            self._arrays[key] = elements(data, dtype, packed)
        values = self._arrays[key][:count].reshape(shape)
        return Tensor.exactly(values, quantization_of(declared, dtype), declared.name)


def elements(data: bytes | memoryview, dtype: DType, packed: bool = False) -> Array:
    """A read-only vector, which shares the file's memory unless that is unaligned or holds int4."""
    if dtype == BOOL:
        values: Array = np.frombuffer(data, UINT8) != 0
    else:
        values = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
    if packed:
        values = np.stack([values << 4 >> 4, values >> 4], axis=-1).ravel()
    return Tensor.exactly(values).array


def variable_tensors(subgraph: schema.Subgraph) -> list[int]:
    """The indices of the tensors that keep their value from one call to the next."""
    marked = (i for i, declared in enumerate(subgraph.tensors) if declared.is_variable)
    return [i for i in marked if i not in subgraph.inputs]


def dtype_of(declared: schema.Tensor) -> DType:
    if declared.type not in schema.TYPES:
        kind = schema.OTHER_TYPES.get(declared.type, f"of type {declared.type}")
        raise UnsupportedError(f"tensor {declared.name!r} is {kind}, which is not supported")
    return schema.TYPES[declared.type]


def quantization_of(declared: schema.Tensor, dtype: DType | None = None) -> Quantization | None:
    """The tensor's quantization. Scales that converters leave on floats and indices are ignored."""
    found = declared.quantization
    if found is None or (dtype or dtype_of(declared)).kind not in "iu":
        return None
    if found.details_type or len(set(found.zero_point)) > 1:
        raise UnsupportedError(
            f"tensor {declared.name!r} is quantized in blocks, or with several zero points"
        )
    if not any(found.scale):
        return None
    return Quantization(tuple(found.scale), found.zero_point[0] if found.zero_point else 0)


def _operator_name(code: schema.OperatorCode) -> str:
    number = max(code.builtin, code.short_builtin)
    name = BUILTIN[number] if 0 <= number < len(BUILTIN) else f"built-in operator {number}"
    if name != "CUSTOM":
        return name
    plain = code.custom.isidentifier() and code.custom.startswith("Flex")
    return code.custom if plain else f"custom operator {code.custom!r}"
