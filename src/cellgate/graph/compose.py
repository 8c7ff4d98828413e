"""Everyday operations in terms of layers. Negative axes count from the end."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..errors import ModelError
from . import dims
from .builder import GraphBuilder
from .dims import Dim
from .layers import Broadcast, Concat, Elementwise, Reshape, Slice, Transpose
from .tensor import DType, Tensor


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"there is no axis {axis} among {rank}")
    return int(axis) % rank


def apply(builder: GraphBuilder, function: str, *operands: Tensor | float) -> Tensor:
    """An elementwise function of unquantized tensors. Numbers take the last tensor's type."""
    dtype = [x for x in operands if isinstance(x, Tensor)][-1].dtype
    tensors = [x if isinstance(x, Tensor) else _number(x, dtype) for x in operands]
    return builder.one(Elementwise(function=function), *tensors, name=function)


def _number(value: float, dtype: DType) -> Tensor:
    with np.errstate(all="ignore"):
        number = np.array(value).astype(dtype)
    if dtype.kind != "f" and number.item() != value:
        raise ModelError(f"the number {value} does not fit a tensor of {dtype}")
    return Tensor.of(number)


def reshape(builder: GraphBuilder, x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """One length may be -1, for whatever is left."""
    if list(shape).count(-1) == 1:
        if (given := dims.product(n for n in shape if n != -1)) == 0:
            raise ModelError(f"shape {list(shape)} is empty whatever length stands for -1")
        rest = x.size // given
        shape = [rest if n == -1 else n for n in shape]
    return x if tuple(shape) == x.shape else builder.one(Reshape(shape=tuple(shape)), x)


def squeeze(builder: GraphBuilder, x: Tensor, *axes: int) -> Tensor:
    gone = {axis_of(axis, x.rank) for axis in axes}
    return keep_axes(builder, x, [axis for axis in range(x.rank) if axis not in gone])


def unsqueeze(builder: GraphBuilder, x: Tensor, *axes: int) -> Tensor:
    origins: list[int | None] = list(range(x.rank))
    for axis in sorted(axis_of(axis, x.rank + len(axes)) for axis in axes):
        origins.insert(axis, None)
    return keep_axes(builder, x, origins)


def keep_axes(builder: GraphBuilder, x: Tensor, origins: Sequence[int | None]) -> Tensor:
    """A reshape to these axes of x, with None for a new one. Only unit axes come, go or move."""
    if list(origins) == list(range(x.rank)):
        return x
    shape = tuple(1 if axis is None else x.shape[axis] for axis in origins)
    return builder.one(Reshape(shape=shape, origins=tuple(origins)), x)


def transpose(builder: GraphBuilder, x: Tensor, order: Sequence[int]) -> Tensor:
    axes = tuple(axis_of(axis, x.rank) for axis in order)
    return x if axes == tuple(range(x.rank)) else builder.one(Transpose(order=axes), x)


def move_axis(builder: GraphBuilder, x: Tensor, source: int, target: int) -> Tensor:
    order = list(range(x.rank))
    order.insert(axis_of(target, x.rank), order.pop(axis_of(source, x.rank)))
    return transpose(builder, x, order)


def take_range(
    builder: GraphBuilder,
    x: Tensor,
    axis: int,
    start: Dim | None = None,
    stop: Dim | None = None,
    step: int = 1,
) -> Tensor:
    """`x[start:stop:step]` on one axis, by Python's rules."""
    axis = axis_of(axis, x.rank)
    if step == 0:
        raise ModelError("a slice has a step of 0")
    if isinstance(start, int) and start < -1 and stop is None and step == 1:
        count = dims.minimum(x.shape[axis], -start)  # a simpler formula than the general one
        return take_run(builder, x, axis, x.shape[axis] - count, count)
    # A computed length counts as non-empty, like a free one, if it is all that is unknown.
    unknown = any(isinstance(index, dims.Size) for index in (start, stop))
    n = x.shape[axis] if unknown or isinstance(x.shape[axis], int) else dims.free("length")
    low, high = (0, n) if step > 0 else (-1, n - 1)

    def position(index: Dim | None, default: Dim) -> Dim:
        if index is None:
            return default
        return dims.minimum(dims.maximum(index + dims.less(index, 0) * n, low), high)

    first = position(start, low if step > 0 else high)
    distance = position(stop, high if step > 0 else low) - first
    count = dims.maximum((distance + step + (-1 if step > 0 else 1)) // step, 0)
    real = {} if unknown else {"length": x.shape[axis]}
    return take_run(
        builder, x, axis, dims.substitute(first, real), dims.substitute(count, real), step
    )


def take_run(
    builder: GraphBuilder, x: Tensor, axis: int, start: Dim, count: Dim, step: int = 1
) -> Tensor:
    """`count` elements of one axis, all of which exist."""
    axis = axis_of(axis, x.rank)
    if (start, count, step) == (0, x.shape[axis], 1):
        return x
    starts: list[Dim] = [0] * x.rank
    counts, steps = list(x.shape), [1] * x.rank
    starts[axis], counts[axis], steps[axis] = start, count, 1 if count in (0, 1) else step
    return builder.one(Slice(starts=tuple(starts), counts=tuple(counts), steps=tuple(steps)), x)


def take(builder: GraphBuilder, x: Tensor, axis: int, index: Dim) -> Tensor:
    """One element of an axis, without that axis."""
    start = index + dims.less(index, 0) * x.shape[axis_of(axis, x.rank)]
    return squeeze(builder, take_run(builder, x, axis, start, 1), axis)


def flip(builder: GraphBuilder, x: Tensor, axis: int) -> Tensor:
    return take_run(builder, x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def concat(builder: GraphBuilder, parts: Sequence[Tensor], axis: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return builder.one(Concat(axis=axis_of(axis, parts[0].rank)), *parts)


def stack(builder: GraphBuilder, parts: Sequence[Tensor], axis: int) -> Tensor:
    return concat(builder, [unsqueeze(builder, part, axis) for part in parts], axis)


def broadcast_to(builder: GraphBuilder, x: Tensor, shape: Sequence[Dim]) -> Tensor:
    return x if tuple(shape) == x.shape else builder.one(Broadcast(shape=tuple(shape)), x)


def same_padding(n: Dim, extent: int, stride: int, dilation: int = 1) -> tuple[Dim, Dim]:
    """The padding that leaves ceil(n / stride) positions, with any odd element after."""
    span = (extent - 1) * dilation + 1
    total = (n - 1) // stride * stride + span - n if span > 1 else 0
    if 1 < span < stride:  # elsewhere it is never negative, and n cancels in the result's length
        total = dims.maximum(total, 0)
    return total // 2, total - total // 2
