"""Operations that compute indices, compare them or gather by them."""

from __future__ import annotations

from ..errors import ModelError
from ..graph import Dim, Shape, dims
from ..graph.compose import axis_of
from ..graph.layers import Gather, GatherElements
from ..graph.tensor import INT64
from .values import Value, apply, where


def range_length(start: Dim, stop: Dim, step: Dim) -> Dim:
    """The length of Python's `range(start, stop, step)`."""
    if step == 0:
        raise ModelError("a range has a step of 0")
    return dims.maximum(-((start - stop) // step), 0)


def diagonals(x: Value) -> Value:
    """The column minus the row, for each element of the last two axes of x."""
    rows, columns = (x.shape[x.axis(axis)] for axis in (-2, -1))
    return x.arange(columns) - x.arange(rows, trailing=1)


def lower_triangle(x: Value, diagonal: Value | Dim = 0) -> Value:
    """Whether each element of the last two axes is on or below a diagonal."""
    return apply("less_equal", diagonals(x), diagonal)


def one_hot(indices: Value, depth: Dim, axis: int, on: Value, off: Value) -> Value:
    """Add an axis that is `on` at each index. An index outside that axis leaves it all `off`."""
    trailing = indices.rank - axis_of(axis, indices.rank + 1)
    classes = indices.arange(depth, indices.dtype, trailing)
    return where(apply("equal", indices.unsqueeze(axis), classes), on, off)


def wrap_negative(indices: Value, length: Dim) -> Value:
    """Turn the indices that count from the end of an axis into ones that count from its start."""
    indices = indices.cast(INT64)
    return where(apply("less", indices, 0), indices + indices.length(length), indices)


def flat_index(indices: Value, shape: Shape) -> Value:
    """Turn the index tuples on the last axis into row-major offsets, as `ravel_multi_index` does.

    A tuple outside the shape gives an offset past the end, which `Gather` then refuses.
    """
    flat, outside = indices.lift(0), indices.lift(False)
    for axis, length in enumerate(shape):
        index, n = wrap_negative(indices.take(-1, axis), length), indices.length(length)
        flat = flat * n + index
        outside = outside | apply("less", index, 0) | apply("greater_equal", index, n)
    return where(outside, indices.length(dims.product(shape)), flat)


def tuple_length(data: Value, indices: Value, batch_axes: int = 0) -> int:
    """How many axes of `data` each tuple in `indices` addresses."""
    length = indices.shape[-1] if indices.rank > batch_axes >= 0 else 0
    if not isinstance(length, int) or not 1 <= length <= data.rank - batch_axes:
        raise ModelError(f"indices {list(indices.shape)} do not fit shape {list(data.shape)}")
    return length


def gather_nd(data: Value, indices: Value, batch_axes: int = 0) -> Value:
    """The slices of `data` that the tuples on the last axis of `indices` address."""
    end = batch_axes + tuple_length(data, indices, batch_axes)
    flat = data.merge(batch_axes, end - 1)
    layer = Gather(axis=batch_axes, batch_axes=batch_axes)
    return flat.through(layer, flat_index(indices, data.shape[batch_axes:end]))


def take_along(x: Value, indices: Value, axis: int) -> Value:
    """`numpy.take_along_axis`, whose other axes broadcast."""
    axis = x.axis(axis)
    shape = [a if a != 1 else b for a, b in zip(x.shape, indices.shape, strict=True)]
    x, indices = (
        v.broadcast_to([*shape[:axis], v.shape[axis], *shape[axis + 1 :]]) for v in (x, indices)
    )
    return x.through(GatherElements(axis=axis), indices)


def reverse_sequence(x: Value, lengths: Value, batch_axis: int, time_axis: int) -> Value:
    """Reverse the first `lengths[row]` steps of each row."""
    batch_axis, time_axis = x.axis(batch_axis), x.axis(time_axis)
    step = x.arange(x.shape[time_axis], trailing=x.rank - 1 - time_axis)
    shape = [n if axis == batch_axis else 1 for axis, n in enumerate(x.shape)]
    last = lengths.cast(INT64).reshape(shape) - 1
    source = where(apply("less_equal", step, last), last - step, step)
    return x.through(GatherElements(axis=time_axis), source.broadcast_to(x.shape))
