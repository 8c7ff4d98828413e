"""Operators that gather or scatter by indices that come from data."""

from __future__ import annotations

import numpy as np

from ....errors import ModelError
from ....graph import Tensor, compose, dims
from ....graph.compose import axis_of
from ....graph.layers import Gather, GatherElements, ScatterElements
from ....graph.layers.reductions import Reduction
from ....graph.tensor import BOOL, INT64
from ....ops import indexing
from ....ops.builders import specializations
from ....ops.builders.shapes import PaddedSelection
from ....ops.control_flow import selections
from ....ops.control_flow.scatters import as_slice_update
from ....ops.values import Value, apply, concat, stack, where
from ..builder import OnnxBuilder
from ..fusions import NONZERO_SHAPE
from ..registry import choice, operator

# The function that joins two values, and the reduction that joins many.
_SCATTER_REDUCTIONS: dict[str, tuple[str, Reduction] | None] = {
    "none": None,
    "add": ("add", "sum"),
    "mul": ("multiply", "product"),
    "max": ("maximum", "max"),
    "min": ("minimum", "min"),
    "mean": ("add", "sum"),
}


@operator("Gather")
def gather(b: OnnxBuilder, data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    """A single index that depends only on lengths becomes a slice, which the passes can follow."""
    axis = axis_of(axis, data.rank)
    known = b.dims_of(indices) if indices.size == 1 and indices.dtype.kind == "i" else None
    if known is None or any(symbol.low < 1 for symbol in dims.symbols(known.item())):
        return b.one(Gather(axis=axis), data, indices)
    specializations.note_index(b, data, axis, known.item())
    item = compose.take(b, data, axis, known.item())
    return compose.unsqueeze(b, item, *range(axis, axis + indices.rank))


def _fitted(data: Value, indices: Value, axis: int) -> Value:
    """The part of `data` that `indices` spans on the other axes."""
    if data.rank != indices.rank:
        raise ModelError(f"indices {list(indices.shape)} do not fit shape {list(data.shape)}")
    for other, n in enumerate(indices.shape):
        data = data if other == axis else data.take_run(other, 0, n)
    return data


@operator("GatherElements")
def gather_elements(data: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = data.axis(axis)
    return _fitted(data, indices, axis).through(GatherElements(axis=axis), indices)


@operator("GatherND")
def gather_nd(data: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return indexing.gather_nd(data, indices, batch_dims)


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    data: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    axis = data.axis(axis)
    part = _fitted(data, indices, axis)
    if functions := choice("reduction", reduction, _SCATTER_REDUCTIONS):
        y = _scatter_reduce(part, indices, updates, axis, *functions)
        if reduction == "mean":
            ones = [x.lift(1).cast(data.dtype).broadcast_to(x.shape) for x in (part, updates)]
            count = _scatter_reduce(ones[0], indices, ones[1], axis, *functions)
            y = apply("divide" if data.dtype.kind == "f" else "floor_divide", y, count)
    else:
        y = part.through(ScatterElements(axis=axis), indices, updates)
    for other in reversed(range(data.rank)):  # put back what `indices` does not span
        if y.shape[other] != data.shape[other]:
            rest = data.take_range(other, y.shape[other])
            for before in range(other):
                rest = rest.take_run(before, 0, y.shape[before])
            y = concat([y, rest], other)
    return y


def _scatter_reduce(
    data: Value, indices: Value, updates: Value, axis: int, pairwise: str, reduction: Reduction
) -> Value:
    """Every index is compared with every position, so memory grows with their product."""
    n = data.shape[axis]
    targets = data.arange(n).through(Gather(), indices)  # which checks them, and wraps negatives
    hit = apply("equal", targets.unsqueeze(axis), data.arange(n, trailing=data.rank - axis))
    neutral = {"sum": 0, "product": 1}.get(reduction, data.unsqueeze(axis + 1))
    terms = where(hit, updates.unsqueeze(axis), neutral)
    return apply(pairwise, data, terms.reduce(reduction, axis + 1, promote=False)).cast(data.dtype)


@operator("ScatterND")
def scatter_nd(data: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    """In general it is a scatter of the rows of a matrix."""
    depth = indexing.tuple_length(data, indices)
    if reduction == "none" and (update := as_slice_update(data, indices, updates)):
        return update
    count, width = dims.product(indices.shape[:-1]), dims.product(data.shape[depth:])
    rows = indexing.flat_index(indices, data.shape[:depth]).reshape((count, 1))
    y = scatter_elements(
        data.reshape((dims.product(data.shape[:depth]), width)),
        rows.broadcast_to((count, width)),
        updates.reshape((count, width)),
        reduction=reduction,
    )
    return y.reshape(data.shape)


@operator("ReverseSequence")
def reverse_sequence(
    b: OnnxBuilder, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    """tf2onnx writes a plain reversal as this operator, with every row at the full length."""
    known = b.dims_of(b.source_of(lengths.tensor))
    if known is not None and set(known.flat) == {x.shape[x.axis(time_axis)]}:
        return x.flip(time_axis)
    return indexing.reverse_sequence(x, lengths, batch_axis, time_axis)


@operator("Compress")
def compress(b: OnnxBuilder, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if condition.rank != 1 or condition.dtype != BOOL:
        raise ModelError(f"the condition is {condition.dtype} {list(condition.shape)}")
    x, axis = (compose.reshape(b, x, (x.size,)), 0) if axis is None else (x, axis_of(axis, x.rank))
    x = compose.take_run(b, x, axis, 0, condition.shape[0])
    return selections.selected(b, PaddedSelection(x, axis, None, condition))


@operator("NonZero")
def nonzero(x: Value) -> Value:
    if x.tensor.data is not None:
        return x.lift(np.array(np.nonzero(np.atleast_1d(x.array)), INT64))
    mask = x.cast(BOOL).reshape((x.tensor.size,))
    flat, indices = x.lift(selections.positions_of(x.builder, mask.tensor)), []
    for n in reversed(x.shape or (1,)):
        indices.append(apply("modulo", flat, n))
        flat = apply("floor_divide", flat, n)
    return stack(indices[::-1], 0)


@operator(NONZERO_SHAPE)
def nonzero_shape(
    x: Value, *, transposed: bool, size: bool, start: int = 0, end: int | None = None
) -> Value:
    count, rank = x.cast(BOOL).reduce("sum"), x.lift(max(x.rank, 1))
    if size:
        return count * rank
    return stack([count, rank] if transposed else [rank, count], 0).take_range(0, start, end)
