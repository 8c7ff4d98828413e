"""Numbers the emitted operators and tensors, and builds the tables of a file from them."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from ....graph import Array, Tensor
from ..file import schema
from ..file.codes import BUILTIN
from ..file.in_place import OperatorUse, unsafe_views
from .emitter import Emitter, PendingOperator, PendingSubgraph, ints

_OLDEST_VERSIONS = {"BROADCAST_TO": 2, "LSTM": 2}  # that LiteRT accepts; the default is 1
CONTROL_DEPENDENCIES_KEY = "model_control_dependencies"


class FileBuilder:
    """Collects a file's subgraphs, buffers and metadata. Equal buffers are stored once."""

    def __init__(self) -> None:
        self.buffers = [schema.Buffer()]
        self.subgraphs: list[schema.Subgraph] = []
        self.metadata: list[schema.Named] = []
        self._stored: dict[bytes, int] = {b"": 0}
        self._codes: dict[str, int] = {}
        self._ordered: list[list[int]] = []

    def buffer(self, data: Array | bytes) -> int:
        content = data if isinstance(data, bytes) else data.tobytes()
        if content not in self._stored:
            self._stored[content] = len(self.buffers)
            self.buffers.append(schema.Buffer(content))
        return self._stored[content]

    def subgraph(self, name: str, body: PendingSubgraph, names: Mapping[Tensor, str]) -> int:
        """Add a subgraph and those that it calls, and return its index."""
        w, index = body.emitter, len(self.subgraphs)
        operators = _with_safe_views(w.operators)
        indices: dict[Tensor, int] = {}

        def numbered(tensors: Sequence[Tensor | None]) -> list[int]:
            return [-1 if x is None else indices.setdefault(x, len(indices)) for x in tensors]

        def options(operator: PendingOperator) -> dict[str, object]:
            return {
                key: self.subgraph(key, value, {}) if isinstance(value, PendingSubgraph) else value
                for key, value in operator.options.items()
            }

        subgraph = schema.Subgraph((), numbered(body.inputs), numbered(body.outputs), name=name)
        self.subgraphs.append(subgraph)
        self._ordered.append([i for i, o in enumerate(operators) if _has_effects(w, o)])
        subgraph.operators = [
            schema.Operator(
                self._codes.setdefault(operator.name, len(self._codes)),
                numbered(operator.inputs),
                numbered(operator.outputs),
                tag := schema.OPTION_TAGS.get(operator.name, 0),
                options(operator) if tag else None,
                intermediates=numbered(operator.intermediates) or (),
            )
            for operator in operators
        ]
        subgraph.tensors = [self._tensor(w, x, names.get(x, str(i))) for x, i in indices.items()]
        return index

    def _tensor(self, w: Emitter, x: Tensor, name: str) -> schema.Tensor:
        declared = schema.Tensor(
            [n if isinstance(n, int) else 1 for n in x.shape],
            schema.RESOURCE if x in w.handles else schema.TYPE_CODES[x.dtype],
            0 if x.data is None else self.buffer(x.data),
            name,
            is_variable=x in w.state,
            has_rank=True,
        )
        if tuple(declared.shape) != x.shape:
            declared.shape_signature = [n if isinstance(n, int) else -1 for n in x.shape]
        if x.quantization:
            scales = x.quantization.scales.tolist()
            declared.quantization = schema.Quantization(
                scale=scales,
                zero_point=[x.zero_point] * len(scales),
                axis=w.channel_axes.get(x, 0),
            )
        return declared

    def model(self, description: str, signature: schema.Signature) -> schema.Model:
        metadata = list(self.metadata)
        if any(len(positions) > 1 for positions in self._ordered):
            metadata.append(
                schema.Named(
                    CONTROL_DEPENDENCIES_KEY, self.buffer(_control_dependencies(self._ordered))
                )
            )
        codes = [_code(name) for name in self._codes]
        return schema.Model(
            schema.VERSION,
            codes,
            self.subgraphs,
            description,
            self.buffers,
            metadata=metadata,
            signatures=[signature],
        )


def _with_safe_views(operators: Sequence[PendingOperator]) -> list[PendingOperator]:
    """Insert a copy before each view through which LiteRT would overwrite a live tensor."""
    unsafe = set(unsafe_views([OperatorUse(o.name, o.inputs, o.outputs) for o in operators]))
    safe = []
    for position, operator in enumerate(operators):
        if position in unsafe and (x := operator.inputs[0]):
            copy = x.like(x.shape or (1,))
            safe.append(PendingOperator("BROADCAST_TO", [x, ints(copy.shape)], [copy]))
            operator = dataclasses.replace(operator, inputs=[copy, *operator.inputs[1:]])
        safe.append(operator)
    return safe


def _code(name: str) -> schema.OperatorCode:
    number = BUILTIN.index(name if name in BUILTIN else "CUSTOM")
    custom = "" if name in BUILTIN else name
    return schema.OperatorCode(min(number, 127), custom, _OLDEST_VERSIONS.get(name, 1), number)


def _has_effects(w: Emitter, operator: PendingOperator) -> bool:
    touched = (*operator.inputs, *operator.outputs)
    return operator.name == "CALL_ONCE" or any(x in w.state or x in w.handles for x in touched)


def _control_dependencies(ordered: list[list[int]]) -> bytes:
    """Metadata that keeps these operators in order when LiteRT partitions the graph for a delegate.

    It is a list of varints: a version, and then the edges of each subgraph, whose ends are zigzag
    encoded.
    """
    numbers = [1, len(ordered)]
    for positions in ordered:
        edges = list(itertools.pairwise(positions))
        numbers += [len(edges), *(2 * end for edge in edges for end in edge)]
    encoded = bytearray()
    for number in numbers:
        while number >= 128:
            number, low = divmod(number, 128)
            encoded.append(128 + low)
        encoded.append(number)
    return bytes(encoded)
