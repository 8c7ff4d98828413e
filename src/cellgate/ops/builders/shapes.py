"""Shape arithmetic: the symbolic values of the integer tensors that are computed from lengths."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from ... import limits, reference
from ...errors import InputError, ModelError
from ...graph import (
    Array,
    Dim,
    DType,
    Graph,
    Node,
    Quantization,
    Size,
    Specialization,
    Tensor,
    compose,
    dims,
)
from ...graph import layers as ly
from ...graph.tensor import BOOL, INT64
from .precision import PrecisionBuilder, is_integer

_MOST_ELEMENTS = 256  # larger tensors are not evaluated symbolically
_LONGEST_FORMULA = 4000  # characters; repeated squaring would otherwise grow without end


def _sign(a: Dim) -> Dim:
    return 1 - 2 * dims.less(a, 0)


def _floor_divide(a: Dim, b: Dim) -> Dim:
    return 0 if b == 0 else a // b


def _divide(a: Dim, b: Dim) -> Dim:
    return _sign(a) * _sign(b) * _floor_divide(a * _sign(a), b * _sign(b))


_FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "identity": lambda a: a,
    "negative": operator.neg,
    "abs": lambda a: a * _sign(a),
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _divide,
    "floor_divide": _floor_divide,
    "remainder": lambda a, b: a - _divide(a, b) * b,
    "modulo": lambda a, b: a - _floor_divide(a, b) * b,
    "minimum": dims.minimum,
    "maximum": dims.maximum,
    "equal": dims.equal,
    "not_equal": lambda a, b: 1 - dims.equal(a, b),
    "less": dims.less,
    "less_equal": lambda a, b: 1 - dims.less(b, a),
    "greater": lambda a, b: dims.less(b, a),
    "greater_equal": lambda a, b: 1 - dims.less(a, b),
    "where": dims.select,
}
_LOGIC: dict[str, Callable[..., Dim]] = {
    "not": lambda a: 1 - a,
    "and": operator.mul,
    "or": dims.maximum,
    "xor": lambda a, b: 1 - dims.equal(a, b),
}
_REDUCTIONS = {"sum": "add", "product": "multiply", "max": "maximum", "min": "minimum"}


class PaddedSelection(NamedTuple):
    """Among the first `count` elements along an axis of a tensor, those where `mask` is true."""

    padded: Tensor
    axis: int
    count: Tensor | None = None  # type: ignore[assignment]  # hides a method of tuples
    mask: Tensor | None = None


class ShapeBuilder(PrecisionBuilder):
    """A builder that knows, as dims, the elements of tensors that depend on lengths alone.

    A reader translates every operator in one way, and asks `dims_of` where it needs a shape.
    """

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Tensor, Array] = {}
        self.squeezed: dict[Tensor, list[Dim]] = {}  # for `squeezes.guarded`
        self._specializations: list[Specialization] = []
        self.depth = 0  # the number of enclosing loops
        self.runtime_symbols: set[dims.Symbol] = set()  # loop counters and measured lengths
        self.selections: dict[Tensor, PaddedSelection] = {}  # for `selections`

    def specialize(self, x: Tensor, axis: int, reason: str) -> None:
        """Record that the layers match the source only at this length of the axis, and why."""
        if x.data is None and isinstance(x.shape[axis], int):
            self._specializations.append(Specialization(x, axis, reason))

    def graph(self, outputs: Sequence[Tensor], names: Sequence[str]) -> Graph:
        return dataclasses.replace(
            super().graph(outputs, names), specializations=tuple(self._specializations)
        )

    def typed_cast(self, x: Tensor, source_type: str) -> Tensor:
        """A cast of lengths adds no layer, so that arithmetic on them can still be followed.

        Lengths are exact in float32. The value of an input need not be, so that gets a twin.
        """
        known = self._dims_behind(x)
        if known is None:
            return super().typed_cast(x, source_type)
        from_input = any(symbol.low < 0 for n in known.flat for symbol in dims.symbols(n))
        if from_input and source_type == "float64" and not self.is_float64(x):
            self._cast_to_float64(x, x)
        return x

    def _dims_behind(self, x: Tensor) -> Array | None:
        """The dims that x was converted from, if shape arithmetic follows it."""
        node = self.producers.get(x)
        converted = node and isinstance(node.layer, ly.Convert)
        return self._known.get(node.operands[0] if node and converted else x)

    def convert(self, x: Tensor, dtype: DType, quantization: Quantization | None = None) -> Tensor:
        """Cast, quantize, dequantize or requantize x, with no layer if nothing changes."""
        if (x.dtype, x.quantization) == (dtype, quantization):
            return x
        return self.one(ly.Convert(dtype=dtype, output=quantization), x)

    def squeeze_unit_axes(self, x: Tensor, axes: Iterable[int]) -> Tensor:
        """Drop those of `axes` that have length 1.

        A free one stays, and is recorded in `squeezed`.
        """
        lengths = {axis: x.shape[axis] for axis in axes}
        y = compose.squeeze(self, x, *(axis for axis, n in lengths.items() if n == 1))
        if free := [n for n in lengths.values() if dims.equal(n, 1) not in (0, 1)]:
            self.squeezed[y] = [*self.squeezed.get(y, ()), *free]
        return y

    def lengths(self, values: Array | Sequence[Dim] | Dim, dtype: DTypeLike = INT64) -> Tensor:
        """A tensor of these dims, which is a constant if they are all numbers."""
        array = np.array(values, object)
        if not any(isinstance(n, Size) for n in array.flat):
            wrapped = np.array([int(n) % 2**64 for n in array.flat], np.uint64)
            return Tensor.of(wrapped.view(INT64).astype(dtype).reshape(array.shape))
        (y,) = super().add(ly.Lengths(values=tuple(array.flat), dtype=np.dtype(dtype)))
        if array.ndim != 1:
            (y,) = super().add(ly.Reshape(shape=array.shape), y)
        self.assume(y, array)
        return y

    def assume(self, x: Tensor, values: Array | Dim) -> None:
        """Record the elements of a tensor."""
        self._known[x] = np.array(values, object).reshape(x.sizes)

    def inherit(self, placeholder: Tensor, outer: Self, x: Tensor) -> None:
        """Give a placeholder in a loop's body what the outer builder knows about x."""
        if (known := outer.dims_of(x)) is not None:
            self.assume(placeholder, known)

    def symbol(self, name: str, signed: bool = False) -> Size:
        """A new symbol, for a number that is known only at run time."""
        new = (dims.control if signed else dims.count)(f"{name} at depth {self.depth}")
        self.runtime_symbols |= dims.symbols(new)
        return new

    def measure(self, x: Tensor, signed: bool = False) -> Array:
        """As `dims_of`, with a new symbol for each element that depends on data."""
        if (known := self.dims_of(x)) is not None:
            return known
        node = self.producers.get(x)
        if node and isinstance(node.layer, ly.Concat | ly.Reshape) and _is_followed(x):
            known = _evaluate(node, [self.measure(part, signed) for part in node.operands])
        if known is None:
            flat, known = compose.reshape(self, x, (x.size,)), np.empty(x.sizes, object)
            for i in range(known.size):
                known.flat[i] = length = self.symbol(f"length {len(self.nodes)}", signed)
                self.add(ly.Measure(length=length), compose.take_run(self, flat, 0, i, 1))
        self.assume(x, known)
        return known

    def shape_values(self, x: Tensor) -> Array | None:
        """The dims of an operand that sets a shape, measured at run time if they depend on data.

        Returns None for the operands that are not measured. A loop's body has to have the same
        shapes in every trip, and a shape that is an input is better fixed when the model is loaded.
        """
        given = self.source_of(x) in self.inputs and x.size != 1
        if given or self.depth or not _is_followed(x) or dims.known(x.size) > 2 * limits.RANK:
            return self.dims_of(x)
        return self.measure(x, signed=True)

    def source_of(self, x: Tensor) -> Tensor:
        """The tensor that x takes all its elements from, through reshapes and other moves."""
        while (node := self.producers.get(x)) and len(node.inputs) == 1:
            if not isinstance(node.layer, ly.Movement | ly.Reshape):
                break
            (x,) = node.operands
        return x

    def dims_of(self, x: Tensor) -> Array | None:
        """The elements as an array of dims, or None if they depend on data.

        A one-element integer or bool input of the model is a `dims.control`.
        """
        if x in self._known or not is_integer(x):
            return self._known.get(x)
        if x.data is not None:
            return x.data.astype(INT64).astype(object)
        if x.size == 1 and x.name and x in self.inputs:
            return np.full(x.sizes, dims.control(x.name), object)
        return None

    def add(self, layer: ly.Layer, *inputs: Tensor | None, name: str = "") -> tuple[Tensor, ...]:
        outputs = super().add(layer, *inputs, name=name)
        y, operands = outputs[0], [x for x in inputs if x is not None]
        if y.data is not None or not all(map(_is_followed, (y, *operands))):
            return outputs
        known = [self.dims_of(x) for x in operands]
        if any(values is None for values in known) or layer.map_dims(lambda _: 0) is not layer:
            return outputs
        values = _evaluate(Node(name, layer, inputs, outputs), known)
        if values is None or any(len(repr(n)) > _LONGEST_FORMULA for n in values.flat):
            return outputs
        if all(symbol.low == 1 for n in values.flat for symbol in dims.symbols(n)):
            return (self.lengths(values, y.dtype),)
        self.assume(y, values)  # it depends on data, so the layer stays
        return outputs


def _is_followed(x: Tensor) -> bool:
    if not is_integer(x) or not all(isinstance(n, int) for n in x.shape):
        return False
    return 0 <= dims.known(x.size) <= _MOST_ELEMENTS


def _evaluate(node: Node, known: list[Any]) -> Array | None:
    """The output of a node as an array of dims, or None if the layer has no symbolic form."""
    layer, y = node.layer, node.outputs[0]
    result: Any
    match layer:
        case ly.Elementwise(bounds=ly.UNBOUNDED):
            function = (_FUNCTIONS | _LOGIC if y.dtype == BOOL else _FUNCTIONS).get(layer.function)
            if function is None:
                return None
            result = np.frompyfunc(function, len(known), 1)(*known)
        case ly.Convert() if y.dtype == BOOL:
            result = np.frompyfunc(_FUNCTIONS["not_equal"], 2, 1)(known[0], 0)
        case ly.Convert() if y.dtype.kind == "i" and y.dtype.itemsize >= 4:
            result = known[0]
        case ly.Reduce() if layer.function in _REDUCTIONS and known[0].size:
            pairwise = np.frompyfunc(_FUNCTIONS[_REDUCTIONS[layer.function]], 2, 1)
            result = functools.reduce(
                lambda a, axis: pairwise.reduce(a, axis, keepdims=True), layer.axes, known[0]
            )
        case ly.Reshape() | ly.Movement():
            result = _moved(node, known, [])
        case ly.Gather() if node.operands[1].data is not None:
            result = _moved(node, known[:1], [node.operands[1].array])
        case _:
            return None
    return np.array(result, object).reshape(y.sizes)


def _moved(node: Node, sources: list[Array], rest: list[Array]) -> Array:
    """Run a layer that only moves elements on their indices, to see where each element goes."""
    pool = np.concatenate([source.ravel() for source in sources])
    parts = np.split(np.arange(len(pool)), np.cumsum([source.size for source in sources])[:-1])
    arrays = [part.reshape(source.shape) for part, source in zip(parts, sources, strict=True)]
    inputs = (*(Tensor(a.shape, a.dtype) for a in (*arrays, *rest)),)
    numbered = Node(node.name, node.layer, inputs, (Tensor(node.outputs[0].shape, INT64),))
    try:
        return np.array(pool[reference.evaluate(numbered, [*arrays, *rest])[0]], object)
    except InputError as error:
        raise ModelError(str(error)) from None
