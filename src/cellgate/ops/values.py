"""Tensors of a graph under construction, with NumPy's operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ..arithmetic.functions import FUNCTIONS
from ..errors import UnsupportedError
from ..graph import Array, Dim, DType, Shape, Size, Tensor, compose, dims
from ..graph import layers as ly
from ..graph.layers.reductions import Reduction
from ..graph.tensor import BOOL, FLOAT32, INT32, INT64, WIDE_INTEGERS
from . import movement
from .builders.shapes import ShapeBuilder

Axes: TypeAlias = int | Sequence[int] | None

_ON_BOOLS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}


def operator_method(function: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    """The method behind one of Python's binary operators, such as `__add__` or `__radd__`."""
    return lambda a, b: apply(function, *((b, a) if reflected else (a, b)))


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor and the builder of its graph. Every float is float32.

    It has no comparison operators, so that a value is never mistaken for a Python bool. Use `apply`
    to compare.
    """

    builder: ShapeBuilder
    tensor: Tensor

    __array_ufunc__ = None  # makes `array * value` ours
    __add__, __radd__ = operator_method("add"), operator_method("add", True)
    __sub__, __rsub__ = operator_method("subtract"), operator_method("subtract", True)
    __mul__, __rmul__ = operator_method("multiply"), operator_method("multiply", True)
    __and__, __or__ = operator_method("and"), operator_method("or")

    def __truediv__(self, other: Any) -> Value:
        return apply("divide", _as_float(self, [other]), other)

    def __rtruediv__(self, other: Any) -> Value:
        return apply("divide", other, _as_float(self, [other]))

    def __neg__(self) -> Value:
        return apply("negative", self)

    def __invert__(self) -> Value:
        return apply("not", self)

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def rank(self) -> int:
        return self.tensor.rank

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def array(self) -> Array:
        """The elements of a constant."""
        if self.tensor.data is None:
            raise UnsupportedError("its weights depend on the input")
        return self.tensor.data

    def axis(self, axis: int) -> int:
        return compose.axis_of(axis, self.rank)

    def axes(self, axes: Axes) -> tuple[int, ...]:
        """The axes as sorted, non-negative numbers. None means all of them."""
        listed = range(self.rank) if axes is None else np.ravel(axes).tolist()
        return tuple(sorted(set(map(self.axis, listed))))

    def lift(self, other: Any) -> Value:
        """A number, array, tensor or free length as a value in the same graph."""
        if isinstance(other, Value):
            return other
        if isinstance(other, Size):
            other = self.builder.lengths(other)
        return type(self)(
            self.builder, other if isinstance(other, Tensor) else self.builder.literal(other)
        )

    def feed(self, layer: ly.Layer, *others: Value | None, name: str = "") -> list[Value]:
        """Add a layer whose first input is this value, and return all its outputs."""
        operands = (x.tensor if x else None for x in (self, *others))
        return list(map(self.lift, self.builder.add(layer, *operands, name=name)))

    def through(self, layer: ly.Layer, *others: Value, name: str = "") -> Value:
        """As `feed`, but return only the first output."""
        return self.feed(layer, *others, name=name)[0]

    def composed(self, function: Callable[..., Tensor], *options: Any) -> Value:
        """Apply a function of (builder, tensor, *options), such as those in `graph.compose`."""
        options = tuple(x.tensor if isinstance(x, Value) else x for x in options)
        return self.lift(function(self.builder, self.tensor, *options))

    def cast(self, dtype: DTypeLike) -> Value:
        """A float that a narrow integer cannot hold wraps around, as it does in other runtimes."""
        wanted = FLOAT32 if np.dtype(dtype).kind == "f" else np.dtype(dtype)
        if wanted == self.dtype:
            return self
        narrows = self.dtype.kind == "f" and wanted.kind in "iu" and wanted.itemsize < 4
        return (self.cast(INT32) if narrows else self).through(ly.Convert(dtype=wanted))

    def cast_like(self, other: Value) -> Value:
        """Cast to the type that `other` has in the source, which may be float64."""
        x = self.cast(other.dtype)
        if not self.builder.is_float64(other.tensor):
            return x
        return self.lift(self.builder.typed_cast(x.tensor, "float64"))

    def as_accumulator(self) -> Value:
        """The value in the type in which NumPy sums it: integers and bools become int64."""
        return self if self.dtype == FLOAT32 else self.cast(INT64)

    def reshape(self, shape: Sequence[Dim]) -> Value:
        return self.composed(compose.reshape, shape)

    def merge(self, first: int, last: int = -1) -> Value:
        """Flatten the axes from `first` to `last` into one."""
        start, stop = self.axis(first), self.axis(last) + 1
        shape = self.shape
        return self.reshape((*shape[:start], dims.product(shape[start:stop]), *shape[stop:]))

    def squeeze(self, *axes: int) -> Value:
        return self.composed(compose.squeeze, *axes)

    def unsqueeze(self, *axes: int) -> Value:
        return self.composed(compose.unsqueeze, *axes)

    def transpose(self, order: Sequence[int]) -> Value:
        return self.composed(compose.transpose, order)

    def move_axis(self, source: int, target: int) -> Value:
        return self.composed(compose.move_axis, source, target)

    def swap_axes(self, a: int, b: int) -> Value:
        order, a, b = list(range(self.rank)), self.axis(a), self.axis(b)
        order[a], order[b] = b, a
        return self.transpose(order)

    def broadcast_to(self, shape: Sequence[Dim]) -> Value:
        return self.composed(compose.broadcast_to, shape)

    def take(self, axis: int, index: Dim) -> Value:
        """One element of an axis, without that axis."""
        return self.composed(compose.take, axis, index)

    def take_range(
        self, axis: int, start: Dim | None = None, stop: Dim | None = None, step: int = 1
    ) -> Value:
        """`x[start:stop:step]` on one axis, by Python's rules."""
        return self.composed(compose.take_range, axis, start, stop, step)

    def take_run(self, axis: int, start: Dim, count: Dim, step: int = 1) -> Value:
        """`count` elements of one axis, all of which exist."""
        return self.composed(compose.take_run, axis, start, count, step)

    def gather(self, axis: int, indices: Value, from_end: bool = True, name: str = "") -> Value:
        layer = ly.Gather(axis=self.axis(axis), from_end=from_end)
        wide = indices if indices.dtype == INT32 else indices.cast(INT64)
        return self.through(layer, wide, name=name)

    def flip(self, axes: Axes) -> Value:
        x = self
        for axis in self.axes(axes):
            x = x.composed(compose.flip, axis)
        return x

    def repeat(self, axis: int, count: Dim) -> Value:
        """`numpy.repeat`: each element of an axis `count` times in a row."""
        axis = self.axis(axis)
        shape = (*self.shape[: axis + 1], count, *self.shape[axis + 1 :])
        return self.unsqueeze(axis + 1).broadcast_to(shape).merge(axis, axis + 1)

    def tile(self, repeats: Sequence[Dim]) -> Value:
        """`numpy.tile`."""
        x = self.unsqueeze(*range(len(repeats) - self.rank))
        return x.composed(movement.tile, [*[1] * (x.rank - len(repeats)), *repeats])

    def roll(self, axis: int, shift: Dim) -> Value:
        n = self.shape[axis]
        return self.gather(axis, apply("modulo", self.arange(n) - shift, n))

    def affine(self, scale: Value | float, offset: Value | float = 0) -> Value:
        """`scale * self + offset`, with no layer for a scale of 1 or an offset of 0."""
        x = self if scale == 1 else self * scale
        return x if offset == 0 else x + offset

    def clip(self, low: Any = None, high: Any = None) -> Value:
        """`numpy.clip`. Constant bounds give a layer that can fuse into the one before it."""
        if self.dtype == FLOAT32 and all(isinstance(n, int | float | None) for n in (low, high)):
            bounds = (-np.inf if low is None else low, np.inf if high is None else high)
            if bounds[0] <= bounds[1]:
                return self.through(ly.Elementwise(function="identity", bounds=bounds), name="clip")
        x = self if low is None else apply("maximum", self, low)
        return x if high is None else apply("minimum", x, high)

    def reduce(
        self, function: Reduction, axes: Axes = None, keep: bool = False, promote: bool = True
    ) -> Value:
        """Reduce along `axes`, which stay with length 1 if `keep`.

        With `promote`, the result has NumPy's type: a mean is a float, and integers are summed and
        multiplied as int64. Without it the type stays, as in ONNX and .tflite files.
        """
        x, chosen = self, self.axes(axes)
        if promote and function not in ("min", "max"):
            x = x.cast(FLOAT32) if function == "mean" else x.as_accumulator()
        y = x.through(ly.Reduce(function=function, axes=chosen)) if chosen else x
        return y if keep else y.squeeze(*chosen)

    def arange(self, count: Dim, dtype: DTypeLike = INT64, trailing: int = 0) -> Value:
        """0, 1, ... count - 1 in the same graph, followed by `trailing` axes of length 1."""
        vector = self.lift(movement.arange(self.builder, count, dtype))
        return vector.reshape((count, *[1] * trailing))

    def length(self, n: Dim, dtype: DTypeLike = INT64) -> Value:
        """A length as a scalar in the same graph. Shape arithmetic does not follow it."""
        return self.lift(movement.length_scalar(self.builder, n, dtype))


def promoted(*operands: Any) -> list[Value]:
    """The operands in one type. A plain number changes it only if it is of a higher kind."""
    first = next(x for x in operands if isinstance(x, Value))
    dtype = np.result_type(
        *(x.dtype if isinstance(x, Value) else 0 if isinstance(x, Size) else x for x in operands)
    )
    if dtype.kind != "f":
        return [first.lift(x).cast(dtype) for x in operands]
    # As a Python float, a whole number needs no cast and keeps its digits in float64.
    return [_as_float(first.lift(float(x) if type(x) is int else x), operands) for x in operands]


def _as_float(x: Value, others: Sequence[Any]) -> Value:
    """x as a float. An integer that meets a float64 operand is promoted to float64."""
    if x.dtype in WIDE_INTEGERS:
        for other in others:
            if isinstance(other, Value) and x.builder.is_float64(other.tensor):
                return x.cast_like(other)
    return x.cast(FLOAT32)


def apply(function: str, *operands: Any) -> Value:
    """An elementwise function of values and numbers."""
    first, *rest = promoted(*operands)
    if first.dtype == BOOL:
        function = _ON_BOOLS.get(function, function)
    if function == "negative" and first.dtype.kind == "u":
        return 0 - first
    if first.dtype.kind not in FUNCTIONS[function].kinds:
        first, *rest = (x.cast(FLOAT32) for x in (first, *rest))
    return first.through(ly.Elementwise(function=function), *rest, name=function)


def where(condition: Value, yes: Any, no: Any) -> Value:
    test = condition.cast(BOOL)
    choices = promoted(yes, no) if isinstance(no, Value) else promoted(test.lift(yes), no)
    return test.through(ly.Elementwise(function="where"), *choices, name="where")


def concat(parts: Sequence[Value], axis: int) -> Value:
    tensors = [part.tensor for part in promoted(*parts)]
    return parts[0].lift(compose.concat(parts[0].builder, tensors, axis))


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([part.unsqueeze(axis) for part in parts], axis)
