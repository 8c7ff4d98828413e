"""Traces a module's calls into PyTorch while it runs on an example, and adds layers for them.

PyTorch computes every result as usual. A tensor is *traced* if it depends on an input or on a free
length. Any other tensor is a constant, whatever computed it.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ...errors import Error, UnsupportedError
from ...graph import DType, Tensor, dims
from ...ops import subscripts
from ...ops.complex_numbers import Complex, any_complex
from ...ops.pytrees import tree_leaves, tree_map
from ...ops.values import Value
from ..problems import UnsupportedFeatures
from .copies import constant
from .operators import OF_COMPLEX, OF_PACKED, OF_REAL, OPERATORS
from .operators.movement import CASTS, FACTORIES, on_axis, sliced_axis
from .operators.packed import ON_PACKED, PaddedSequence, by_row
from .symbolic_shapes import Length, Restart, ShapeEnv, TracingBuilder, length
from .versions import redispatch_function

# These properties of a tensor are the same for every input, so reading them is not traced.
_METADATA = {
    *("dim", "ndim", "ndimension", "dtype", "device", "layout", "get_device", "element_size"),
    *("requires_grad", "grad_fn", "grad", "__repr__", "__format__", "__hash__", "__dir__"),
    *("is_floating_point", "is_complex", "is_contiguous", "is_leaf", "is_nested", "is_sparse"),
    *("is_quantized", "is_cuda", "is_cpu", "is_meta", "is_mps", "is_mkldnn", "is_inference"),
}
_SIZES = {"shape", "size", "sym_size", "numel", "nelement"}
_DATA_READS = {
    "item",
    "tolist",
    "numpy",
    "equal",
    "allclose",
    "is_nonzero",
    "__array__",
    "__contains__",
}
_DATA_READS |= {"__bool__", "__int__", "__float__", "__index__"}
_IN_PLACE_DUNDERS = {"__setitem__", "__iand__", "__ior__", "__ixor__"}
_SPLITS = {"chunk", "split", "split_with_sizes", "unbind"}
_IGNORED = {"dtype", "device", "layout", "memory_format", "requires_grad", "pin_memory", "out"}
_RENAMED = {"axis": "dim", "keepdims": "keepdim"}
_DATA_DEPENDENT = (
    "Python reads a tensor's values, so they may steer the code; torch.jit.script(module) keeps "
    "such loops and branches"
)


# The index that each of ATen's ways of subscripting stands for.
_SUBSCRIPTS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "alias": lambda x: (...,),
    "select": on_axis,
    "slice": sliced_axis,
    "index": lambda x, indices: tuple(slice(None) if i is None else i for i in indices),
}


class _Longest(Length):
    """The length that `pad_packed_sequence` pads to if it has no `total_length`."""


class _OpaqueList:
    """The result of `lengths.tolist()`, which can only be used to pack a sequence."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise UnsupportedError(f"tolist or numpy: {_DATA_DEPENDENT}")

    __iter__ = __getitem__ = __len__ = __bool__ = __eq__ = __array__ = _refuse


@dataclass
class _Traced:
    tensor: torch.Tensor  # keeps its id and its memory from being reused
    value: Value | Complex | PaddedSequence | None  # None is a result that was left out
    writes: int  # the count of writes to its storage when it had that value
    view_of: tuple[torch.Tensor, Any] | None = None  # a tensor, and the index that gave this


def _memory(x: torch.Tensor) -> int:
    return x.untyped_storage().data_ptr() if x.layout == torch.strided else 0


def _dtype(x: torch.Tensor) -> DType:
    return constant(x.new_empty(0)).dtype


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_unchanged(x: torch.Tensor, seen: Tensor) -> bool:
    return isinstance(x, torch.nn.Parameter) or constant(x).array.tobytes() == seen.array.tobytes()


class Tracer(TorchFunctionMode):
    """Translates each PyTorch function that is called on a traced tensor.

    One that cannot be translated is recorded in `problems`, and the run goes on to find the others.
    """

    def __init__(self, env: ShapeEnv) -> None:
        super().__init__()
        self.env, self.builder = env, TracingBuilder(env)
        self.problems = UnsupportedFeatures()
        self.constants: dict[tuple[int, int], tuple[torch.Tensor, Tensor]] = {}
        self.padded_to_longest: list[PaddedSequence] = []
        self._traced: dict[int, _Traced] = {}
        self._writes: Counter[int] = Counter()  # counts writes in place, by storage address
        self._anchor = Value(self.builder, Tensor.of(0))

    def input(self, name: str, x: torch.Tensor) -> torch.Tensor:
        shape = [self.env.axis(f"{name}[{axis}]", n) for axis, n in enumerate(x.shape)]
        declared = self.builder.input(name, shape, _dtype(x))
        self._bind(x, self._anchor.lift(self.builder.typed_input(declared, _type_name(x.dtype))))
        return x

    def output(self, y: Any) -> Value:
        value = self.value(y)
        if isinstance(value, PaddedSequence | np.ndarray):
            raise UnsupportedError("it returns an array or the data of a packed sequence")
        if isinstance(value, Complex):
            raise UnsupportedError("it returns a complex tensor: return its torch.view_as_real")
        return self._anchor.lift(value)

    def value(self, x: Any) -> Any:
        """The graph's counterpart of an argument."""
        if isinstance(x, Length):
            return x.dim
        if isinstance(x, np.generic):
            return x.item()
        if not isinstance(x, torch.Tensor):
            return x
        traced, writes = self._traced.get(id(x)), self._writes[_memory(x)]
        if traced and traced.writes == writes:
            if traced.value is None:
                raise UnsupportedError("the indices of a pooling layer")
            return traced.value
        if traced and traced.view_of:
            return self._translate("__getitem__", traced.view_of, {})[0]
        if writes:
            raise UnsupportedError("its input was changed in place through another view")
        if x.is_complex():
            return Complex(self.value(x.real), self.value(x.imag))
        key = (id(x), 0 if x.is_inference() else x._version)
        # Writes through `.data` or NumPy do not count as a new version.
        while key in self.constants and not _is_unchanged(*self.constants[key]):
            key = (id(x), key[1] + 2**32)
        if key not in self.constants:
            self.constants[key] = (x, constant(x, self.builder))
        return self._anchor.lift(self.constants[key][1])

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self.env.changed:
            raise Restart
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        if hasattr(func, "overloadpacket"):  # in a module from torch.export
            name = name.partition(".")[0]
            if name in _SUBSCRIPTS:
                index = _SUBSCRIPTS[name](*args, **kwargs)
                return self.__torch_function__(torch.Tensor.__getitem__, types, (args[0], index))
        if name in _METADATA or not any(map(self._is_traced, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        if name in _SIZES:
            return self._lengths(name, *args, **kwargs)
        if name in ("tolist", "numpy") and not args[0].is_floating_point():
            return _OpaqueList(args[0])
        if name == "as_tensor" and isinstance(args[0], _OpaqueList):
            return self.__torch_function__(func, types, (args[0].tensor, *args[1:]), kwargs)
        listed = name in OPERATORS or name in _DATA_READS
        if inspect.isfunction(func) and not (listed and func.__qualname__.startswith("Tensor.")):
            with self:  # a Python function, so trace the calls inside it
                return redispatch_function(func, types, args, kwargs)
        packed = name == "__getitem__" and self._value_of(args[0])
        if (
            isinstance(packed, PaddedSequence) and not packed.is_data and args[1] == 0
        ):  # batch_sizes[0]
            return length(self.builder, packed.lengths.shape[0])
        if name == "where" and func is torch.Tensor.where:
            return self.__torch_function__(
                torch.where, types, (args[1], args[0], *args[2:]), kwargs
            )
        return self._call(func, name, args, kwargs)

    def _is_traced(self, x: Any) -> bool:
        if isinstance(x, torch.Tensor):
            return id(x) in self._traced or _memory(x) in self._writes
        return isinstance(x, Length | _OpaqueList)

    def _value_of(self, x: torch.Tensor) -> Value | Complex | PaddedSequence | None:
        traced = self._traced.get(id(x))
        return traced.value if traced else None

    def _lengths(self, name: str, x: torch.Tensor, dim: int | None = None) -> Any:
        value = self._value_of(x)
        if isinstance(value, PaddedSequence):
            if not value.is_data and dim == 0:  # len(batch_sizes), as if some row had every step
                return _Longest(self.builder, value.padded.shape[0])
            if dim is not None and dim % x.dim():
                return length(self.builder, value.padded.shape[1:][dim])
            self.problems.setdefault(name, ON_PACKED)
        shape = value.shape if isinstance(value, Value | Complex) else tuple(x.shape)
        if name in ("numel", "nelement"):
            return length(self.builder, Tensor(shape, bool).size)
        size = torch.Size([length(self.builder, n) for n in shape])  # type: ignore[misc]
        return size if dim is None else size[dim]

    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        in_place = name in _IN_PLACE_DUNDERS or (name.endswith("_") and not name.endswith("__"))
        name = name.removesuffix("_") if in_place and name not in _IN_PLACE_DUNDERS else name
        values = self._noting_errors(name, lambda: self._translate(name, args, kwargs))
        given, options = tree_map(self._concrete, (args, kwargs))
        result = func(*given, **options)
        target = args[0] if in_place else kwargs.get("out")
        tensors = [
            y for y in tree_leaves(result if target is None else target) if torch.is_tensor(y)
        ]
        cast = name in CASTS and any(y.dtype != args[0].dtype for y in tensors)
        cast |= name in FACTORIES and kwargs.get("dtype") == torch.float64
        found = values and self._noting_errors(name, lambda: self._checked(values, tensors, cast))
        if not found:  # go on with placeholders
            found = [self._anchor.lift(Tensor(y.shape, "float32")) for y in tensors]
        for i, (y, value) in enumerate(zip(tensors, found, strict=True)):
            if target is not None:
                self._noting_errors(name, lambda y=y, value=value: self._write(y, value))  # type: ignore[misc]
            else:
                index = (
                    self._index_of(name, args, kwargs, found, i) if self._is_view(y, args) else None
                )
                self._bind(y, value, None if index is None else (args[0], index))
        return result

    def _is_view(self, y: torch.Tensor, args: Any) -> bool:
        x = args[0] if args else None
        shared = isinstance(x, torch.Tensor) and y is not x and _memory(y) == _memory(x)
        return shared and not self.problems

    def _index_of(self, name: str, args: Any, kwargs: Any, parts: list[Any], i: int) -> Any:
        """The index into the first argument that gives result i, if that result is such a view."""
        if name in ("detach", "data"):
            return (...,)
        if name == "__getitem__":
            index = tree_map(self.value, args[1])
            return index if isinstance(index, tuple) else (index,)
        if name not in _SPLITS or not isinstance(parts[i], Value):
            return None
        position = 1 if name == "unbind" else 2
        axis = kwargs.get("dim", kwargs.get("axis", args[position] if args[position:] else 0))
        if name == "unbind":
            return on_axis(args[0], axis, i)
        start = dims.total(part.shape[axis] for part in parts[:i])
        return on_axis(args[0], axis, slice(start, start + parts[i].shape[axis]))

    def _concrete(self, x: Any) -> Any:
        return self.env.hint(x.dim) if isinstance(x, Length) else x

    def _noting_errors(self, name: str, translate: Callable[[], Any]) -> Any:
        try:
            return translate()
        except Error as error:
            if self.env.changed:
                raise Restart from None
            self.problems.note(name, error)
            return None

    def _translate(self, name: str, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        if name in _DATA_READS:
            raise UnsupportedError(_DATA_DEPENDENT)
        if name not in OPERATORS:
            raise UnsupportedError("")
        options = {_RENAMED.get(k, k): v for k, v in kwargs.items() if k not in _IGNORED}
        if not args and "input" in options:
            args = (options.pop("input"),)
        given, options = tree_map(self.value, (args, options))
        if name not in OF_PACKED and any(
            isinstance(x, PaddedSequence) for x in tree_leaves((given, options))
        ):
            return [by_row(name, OPERATORS[name], *given, **options)]
        table = OF_COMPLEX if any_complex((given, options)) else OF_REAL
        if name not in table:
            raise UnsupportedError(f"not on {'real' if table is OF_REAL else 'complex'} numbers")
        if name == "_pad_packed_sequence" and isinstance(args[-1], _Longest):
            self.padded_to_longest.append(given[0])
        if name in FACTORIES:
            given = (self._anchor, *given)
        elif (dtype := kwargs.get("dtype")) and isinstance(given[0], Value):
            given = (self._cast(given[0], dtype), *given[1:])
        if name == "rms_norm" and args[0].dtype == torch.float64 and args[3:] == (None,):
            given = (*given[:3], torch.finfo(torch.float64).eps)
        try:
            return tree_leaves(table[name](*given, **options))
        except (TypeError, AttributeError) as error:
            for x in tree_leaves((args, kwargs)):  # try again with numbers for free lengths
                if isinstance(x, Length):
                    self.env.specialize(x.dim)
            raise UnsupportedError("not with these arguments") from error

    def _checked(self, values: list[Any], tensors: list[torch.Tensor], cast: bool) -> list[Any]:
        """Check the values against the shapes of PyTorch's results, and cast to its types."""
        if len(values) != len(tensors) or any(
            isinstance(value, Value | Complex) and tuple(map(self.env.hint, value.shape)) != y.shape
            for value, y in zip(values, tensors, strict=True)
        ):
            raise UnsupportedError("not with these arguments")
        pairs = zip(values, tensors, strict=True)
        return [self._cast(v, y.dtype, cast) if isinstance(v, Value) else v for v, y in pairs]

    def _cast(self, x: Value, dtype: torch.dtype, explicit: bool = True) -> Value:
        typed = self.builder.typed_cast if explicit else self.builder.typed_result
        return x.lift(typed(x.cast(_dtype(torch.empty(0, dtype=dtype))).tensor, _type_name(dtype)))

    def _bind(self, x: torch.Tensor, value: Any, view_of: Any = None) -> None:
        old = self._traced.get(id(x))
        view_of = view_of or (old and old.view_of)
        self._traced[id(x)] = _Traced(x, value, self._writes[_memory(x)], view_of)

    def _write(self, x: torch.Tensor, value: Value) -> None:
        """Record a write in place to x, and to each tensor that x is a view of."""
        changed = [(x, value)]
        while (traced := self._traced.get(id(x))) and traced.view_of:
            x, index = traced.view_of
            if x.is_complex():
                raise UnsupportedError("a part of a complex tensor is changed in place")
            value = subscripts.assigned(self.value(x), tree_map(self.value, index), value)
            changed.append((x, value))
        self._writes[_memory(x)] += 1
        for x, value in changed:
            self._bind(x, value)
