"""Cancels and merges layers that only move elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from ...graph import Dim, Node, Tensor, compose, dims
from ...graph.layers import (
    Broadcast,
    Concat,
    Convert,
    Gather,
    Pad,
    Range,
    Recurrent,
    Reshape,
    Slice,
    Transpose,
)
from ...graph.tensor import FLOAT32
from ..axes.recurrences import outputs_its_state
from .shapes import hinted, keeps_layout, with_axis
from .simplifier import Rules, Simplifier


def _moved_fill(b: Simplifier, layer: Reshape | Slice | Transpose, x: Tensor) -> Tensor | None:
    """Rewrite a view of a tensor that holds one value as a broadcast of that value."""
    if x.data is not None or (value := b.fill(x)) is None:
        return None
    shape = layer.outputs(x)[0].shape
    return compose.broadcast_to(b, Tensor.of(value, x.quantization), shape)


def _reshape(b: Simplifier, layer: Reshape, x: Tensor) -> Tensor | None:
    """Merge two reshapes, or drop one that changes nothing."""
    if inner := b.made_by(x, Reshape):
        origins = tuple(None if a is None else hinted(inner)[a] for a in layer.origins)
        return b.again(layer.replace(origins=origins), b.source(x))
    # One that may swap unit axes stays: it is a transposition once they are freed.
    in_place = all(a in (None, axis) for axis, a in enumerate(layer.origins))
    unknown = set(layer.origins) == {None} and x.shape.count(1) > 1
    return x if layer.shape == x.shape and in_place and not unknown else None


def _merged_stack(b: Simplifier, layer: Reshape, x: Tensor) -> Tensor | None:
    """Rewrite a stack whose new axis is then merged with the next as a concatenation."""
    stack, order = b.untransposed(x)
    if not (join := b.made_by(stack, Concat)) or not b.sole(stack):
        return None
    parts, axis = b.producers[stack].operands, order.index(join.axis)
    if axis + 1 == x.rank or any(part.shape[join.axis] != 1 for part in parts):
        return None
    outer, merged = dims.product(x.shape[:axis]), x.shape[axis] * x.shape[axis + 1]
    for target, n in enumerate(layer.shape):
        if n == merged != len(parts) and dims.product(layer.shape[:target]) == outer:
            shape = with_axis(layer.shape, target, x.shape[axis + 1])
            turned = (compose.transpose(b, part, order) for part in parts)
            return compose.concat(b, [compose.reshape(b, part, shape) for part in turned], target)
    return None


def _transpose(b: Simplifier, layer: Transpose, x: Tensor) -> Tensor | None:
    """Merge two transposes, or rewrite one that moves only unit axes as a reshape."""
    if inner := b.made_by(x, Transpose):
        return compose.transpose(b, b.source(x), [inner.order[axis] for axis in layer.order])
    return compose.keep_axes(b, x, layer.order) if keeps_layout(x.shape, layer.order) else None


def _slice(b: Simplifier, layer: Slice, x: Tensor) -> Tensor | None:
    """Merge two slices, or drop one that takes everything."""
    if layer.counts == x.shape and all(start == 0 for start in layer.starts):
        return x
    if not (inner := b.made_by(x, Slice)):
        return None
    return b.again(slice_within(inner, layer), b.source(x)) if _provably_inside(layer, x) else None


def slice_within(inner: Slice, outer: Slice) -> Slice:
    """Return the one slice that equals `inner` followed by `outer`."""
    axes = zip(inner.starts, inner.steps, outer.starts, strict=True)
    strides = zip(inner.steps, outer.steps, outer.counts, strict=True)
    return outer.replace(
        starts=tuple(first + step * start for first, step, start in axes),
        steps=tuple(1 if count == 1 else m * n for m, n, count in strides),
    )


def _provably_inside(layer: Slice, x: Tensor) -> bool:
    """Whether a slice is in bounds at every length. Any other must stay, to check the bounds."""
    return all(
        dims.less(i, 0) == 0 and dims.less(i, n) == 1
        for n, start, count, step in zip(
            x.shape, layer.starts, layer.counts, layer.steps, strict=True
        )
        for i in (start, start + (count - 1) * step)
    )


def _slice_of_concat(b: Simplifier, layer: Slice, x: Tensor) -> Tensor | None:
    """Slice the parts of a concatenation instead, where the slice does not cut across them."""
    if not (join := b.made_by(x, Concat)):
        return None
    axis, start, parts = join.axis, layer.starts[join.axis], b.producers[x].operands
    for i, part in enumerate(parts):
        if dims.less(start, part.shape[axis]) == 1:
            inner = layer.replace(starts=with_axis(layer.starts, axis, start))
            if _provably_inside(inner, part):
                return b.again(inner, part)
            return _whole_parts(b, inner, parts[i:], axis)
        start = start - part.shape[axis]
    return None


def _whole_parts(b: Simplifier, layer: Slice, parts: Sequence[Tensor], axis: int) -> Tensor | None:
    """Match a slice that takes exactly the first few operands of a concatenation."""
    if set(layer.starts) == {0} and set(layer.steps) == {1}:
        for count, n in enumerate(itertools.accumulate(part.shape[axis] for part in parts), 1):
            if layer.counts == with_axis(parts[0].shape, axis, n):
                return compose.concat(b, parts[:count], axis)
    return None


def _split_again(b: Simplifier, layer: Slice, x: Tensor) -> Tensor | None:
    """Match a slice of one block of a concatenation that was reshaped into blocks."""
    if not b.made_by(x, Reshape) or x.rank < 2 or layer.counts != with_axis(x.shape, x.rank - 2, 1):
        return None
    source, n = b.source(x), x.shape[-1]
    joined, _ = b.untransposed(source)
    if not b.made_by(joined, Concat) or source.shape != (*x.shape[:-2], x.shape[-2] * n):
        return None
    block = compose.take_run(b, source, -1, layer.starts[-2] * n, n)
    return compose.unsqueeze(b, block, -2) if min(layer.steps) > 0 else None


def _constant_index(b: Simplifier, layer: Gather, x: Tensor, indices: Tensor) -> Tensor | None:
    """Rewrite a gather of one constant index as a slice."""
    if indices.data is None or indices.size != 1 or layer.batch_axes or x.data is not None:
        return None
    index = int(indices.data.item())
    if index < 0 and not layer.from_end:
        return None
    axes = range(layer.axis, layer.axis + indices.rank)
    return compose.unsqueeze(b, compose.take(b, x, layer.axis, index), *axes)


def _every_index(b: Simplifier, layer: Gather, x: Tensor, indices: Tensor) -> Tensor | None:
    """Drop a gather of all the indices in order."""
    if layer.batch_axes or indices.shape != (x.shape[layer.axis],):
        return None
    counting = indices.data is not None and (indices.data == np.arange(indices.data.size)).all()
    return x if counting or b.made_by(indices, Range) else None


def _wrapped_index(b: Simplifier, layer: Gather, x: Tensor, indices: Tensor) -> Tensor | None:
    """Rewrite where(i < 0, i + length, i) as a gather that accepts negative indices."""
    if layer.from_end or not (choice := b.arguments(indices, "where")):
        return None
    test, wrapped, i = b.arguments(choice[0], "less"), b.arguments(choice[1], "add"), choice[2]
    if test[:1] == wrapped[:1] == (i,) and i.shape == indices.shape and b.is_zero(test[1]):
        added = b.fill(wrapped[1])
        if added is not None and added.item() == x.shape[layer.axis]:
            return b.again(layer.replace(from_end=True), x, i)
    return None


def _concat(b: Simplifier, layer: Concat, *parts: Tensor) -> Tensor | None:
    """Drop the empty parts of a concatenation, and a concatenation of one part."""
    kept = [part for part in parts if part.shape[layer.axis] != 0] or parts[:1]
    if len(kept) == 1:
        return kept[0]
    return b.again(layer, *kept) if len(kept) < len(parts) else None


def _restacked(b: Simplifier, layer: Concat, *parts: Tensor) -> Tensor | None:
    """Rewrite a stack of consecutive steps of one tensor as a slice of that tensor."""
    pieces = [_piece(b, part) for part in parts]
    if any(piece is None for piece in pieces) or any(p.shape[layer.axis] != 1 for p in parts):
        return None
    (whole, first), (_, second), *_ = cuts = list(filter(None, pieces))
    moved = [a for a, (i, j) in enumerate(zip(first.starts, second.starts, strict=False)) if i != j]
    if len(moved) != 1 or first.counts[axis := moved[0]] != 1:
        return None
    step = second.starts[axis] - first.starts[axis]
    if not isinstance(step, int) or any(
        source is not whole
        or (cut.counts, cut.steps) != (first.counts, first.steps)
        or cut.starts != with_axis(first.starts, axis, first.starts[axis] + i * step)
        for i, (source, cut) in enumerate(cuts)
    ):
        return None
    counts, steps = with_axis(first.counts, axis, len(parts)), list(first.steps)
    steps[axis] = step
    run = compose.move_axis(b, b.one(first.replace(counts=counts, steps=steps), whole), axis, 0)
    rest = [n for a, n in enumerate(parts[0].shape) if a != layer.axis]
    return compose.move_axis(b, compose.reshape(b, run, [len(parts), *rest]), 0, layer.axis)


def _piece(b: Simplifier, x: Tensor) -> tuple[Tensor, Slice] | None:
    """Return the tensor that x is a slice of, and the slice. A final h is a slice of its y."""
    x = b.unreshaped(x)
    if cut := b.made_by(x, Slice):
        return b.source(x), cut
    if (found := b.recurrent(x, 1)) and (cut := final_step(*found)):
        return found[0].outputs[0], cut
    return None


def final_step(node: Node, layer: Recurrent) -> Slice | None:
    """The slice of a sequence layer's y that equals its final h, if one does."""
    y = node.outputs[0]
    if y.rank != 3 or not outputs_its_state(node, layer):
        return None
    axis = int(not layer.time_major)
    last: Dim = 0 if layer.reverse else y.shape[axis] - 1
    starts, counts = with_axis((0, 0, 0), axis, last), with_axis(y.shape, axis, 1)
    return Slice(starts=starts, counts=counts, steps=(1, 1, 1))


def _broadcast(b: Simplifier, layer: Broadcast, x: Tensor) -> Tensor | None:
    return x if layer.shape == x.shape else None


def _pad(b: Simplifier, layer: Pad, x: Tensor, fill: Tensor) -> Tensor | None:
    return x if all(pair == (0, 0) for pair in layer.widths) else None


def _convert(b: Simplifier, layer: Convert, x: Tensor) -> Tensor | None:
    """Drop a conversion to the same type, or a round trip of 8 or 16 bits through float32."""
    if x.dtype == FLOAT32 and b.made_by(x, Convert) and b.source(x).dtype.itemsize <= 2:
        x = x if layer.dtype == FLOAT32 else b.source(x)
    return x if (x.dtype, x.quantization) == (layer.dtype, layer.output) else None


RULES: Rules = (
    (Reshape | Slice | Transpose, _moved_fill),
    (Reshape, _reshape),
    (Reshape, _merged_stack),
    (Transpose, _transpose),
    (Slice, _slice),
    (Slice, _slice_of_concat),
    (Slice, _split_again),
    (Gather, _constant_index),
    (Gather, _every_index),
    (Gather, _wrapped_index),
    (Concat, _concat),
    (Concat, _restacked),
    (Broadcast, _broadcast),
    (Pad, _pad),
    (Convert, _convert),
)
