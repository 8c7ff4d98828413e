"""The layers that move, add, drop or combine steps, as a stream runs them.

Each public function adds the counterpart of one node of the long call, whose input is x.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ...graph import Dim, Node, Tensor, compose, dims
from ...graph import layers as ly
from ...graph.tensor import FLOAT32, INT64
from ...passes.rules.shapes import with_axis
from .contexts import Chunk, lowest, select
from .refusals import COUNTS_STEPS, LOOKS_AHEAD, NEEDS_ALL, cannot_stream
from .replicate_padding import repeats_first_step
from .scope import Scope


def unchanged(scope: Scope, node: Node, layer: ly.Layer, x: Tensor) -> Chunk:
    """A transpose or a check leaves the steps as they are, though perhaps on another axis."""
    chunk, axis = scope.chunks[x], scope.time_axis(node.outputs[0], node.name)
    return replace(chunk, x=scope.builder.add_as(node, layer, chunk.x)[0], axis=axis)


def reshape(scope: Scope, node: Node, layer: ly.Reshape, x: Tensor) -> Chunk:
    """A reshape may merge rows with the steps or separate them, and split or stack the steps."""
    chunk, (y,), constant = scope.chunks[x], node.outputs, scope.time.constant
    axis = scope.time_axis(y, node.name)
    old, new = (tuple(constant(n) or 1 for n in t.shape) for t in (x, y))  # with time as 1
    outer, before = dims.product(old[: chunk.axis]) * chunk.rows, dims.product(new[:axis])
    rows = outer // before
    if rows * before != outer or constant(y.shape[axis] % rows) != 0:
        raise cannot_stream(node.name, NEEDS_ALL)
    width, new_width = dims.product(old[chunk.axis :]), dims.product(new[axis:])  # of one step
    if (rows, width) != (chunk.rows, new_width):
        parts = width // new_width
        if isinstance(parts, int) and parts * new_width == width and rows == chunk.rows:
            chunk = replace(scope.padded(x), pad_after=scope.padded(x).pad_after * parts)
        else:
            chunk = scope.exact(x)
    if isinstance(width, int) and isinstance(new_width, int) and rows == chunk.rows == 1:
        stacked = new_width // math.gcd(width, new_width)  # old steps that fill whole new ones
        if stacked > 1:
            _check_window(node, chunk, stacked, stacked)
            chunk = replace(chunk, x=scope.builder.slide(node.name, chunk, stacked, stacked).x)
    count = chunk.count * dims.product(old) // dims.product(new)
    layer = layer.replace(shape=with_axis(layer.shape, axis, count))
    return replace(chunk, x=scope.builder.add_as(node, layer, chunk.x)[0], axis=axis, rows=rows)


def pad(scope: Scope, node: Node, layer: ly.Pad, x: Tensor) -> Chunk:
    """Padding along time stays pending, and that of the other axes is added now."""
    axis, fill = scope.chunks[x].axis, scope.new(node.operands[1])
    chunk = _with_padding(scope, node, x, *layer.widths[axis], fill)
    widths = [(0, 0) if i == axis else pair for i, pair in enumerate(layer.widths)]
    if all(pair == (0, 0) for pair in widths):
        return chunk
    (y,) = scope.builder.add_as(node, layer.replace(widths=widths), chunk.x, fill)
    return replace(chunk, x=y)


def concat(scope: Scope, node: Node, layer: ly.Concat) -> Chunk:
    """A join along time streams as padding, with a constant or copies of the first step, or as one
    step of any value before the rest."""
    match node.operands:
        case (before, x) if x in scope.chunks and (fill := scope.old.fill(before)) is not None:
            return _with_padding(scope, node, x, before.shape[layer.axis], 0, Tensor.of(fill))
        case (before, x) if x in scope.chunks and repeats_first_step(scope, before, x):
            if x.quantization == node.outputs[0].quantization and not scope.chunks[x].pad_before:
                chunk = _with_padding(scope, node, x, before.shape[layer.axis], 0)
                return replace(chunk, replicates=node.name)
        case (first, x) if first not in scope.chunks and first.shape[layer.axis] == 1:
            if first.quantization == x.quantization == node.outputs[0].quantization:
                return _after_first_step(scope, node, scope.new(first), _unmerged(scope, node, x))
    raise cannot_stream(node.name, NEEDS_ALL)


def _after_first_step(scope: Scope, node: Node, first: Tensor, rest: Chunk) -> Chunk:
    """A filter that starts from its first input has such a join. The rest gets one step of padding,
    and a mask that is padded likewise says where `first` replaces it."""
    b, padded = scope.builder, Chunk(rest.x, rest.axis, pad_before=1)
    ones = compose.broadcast_to(
        b, Tensor.of(1.0), with_axis((1,) * rest.x.rank, rest.axis, rest.count)
    )
    steps = b.slide(node.name, padded).x
    mask = b.slide(f"{node.name}.mask", replace(padded, x=ones)).x
    mask = compose.reshape(b, mask, with_axis(mask.shape, rest.axis, steps.shape[rest.axis]))
    return Chunk(select(b, compose.apply(b, "greater", mask, 0), steps, first), rest.axis)


def sliced(scope: Scope, node: Node, layer: ly.Slice, x: Tensor) -> Chunk | Tensor:
    """A slice may take the last step or the first, crop the ends, or take every nth step."""
    b, time, axis = scope.builder, scope.time, scope.chunks[x].axis
    n, start, count = x.shape[axis], layer.starts[axis], layer.counts[axis]
    step, single = layer.steps[axis], (count, scope.chunks[x].rows) == (1, 1)

    def cut(x: Tensor, start: Dim, count: Dim) -> Tensor:
        """Take these steps, and slice the other axes as the layer does."""
        starts = with_axis(layer.starts, axis, start)
        new = layer.replace(starts=starts, counts=with_axis(layer.counts, axis, count))
        whole = new.counts == x.shape and set(new.steps) == {1}
        return x if whole else b.add_as(node, new, x)[0]

    if single and time.constant(n - start) == 1:
        chunk = scope.exact(x)
        scope.summaries.update(node.outputs)
        if b.may_complete_no_step:
            return cut(b.accumulate(node.name, chunk, x.zero_point)[1], 0, 1)
        return cut(chunk.x, chunk.count - 1, 1)
    if single and time.constant(start) == 0:
        chunk = scope.exact(x)
        if not b.follows_a_context(chunk.count):
            return b.from_first_call(node.name, cut(chunk.x, 0, 1))
    if time.grows(start) or not time.grows(count) or step < 1:
        raise cannot_stream(node.name, NEEDS_ALL)
    if step == 1:
        chunk = _with_padding(scope, node, x, -start, start + count - n)
        return replace(chunk, x=cut(chunk.x, 0, chunk.count))
    if not time.equal(count, (n - start - 1) // step + 1):
        raise cannot_stream(node.name, LOOKS_AHEAD)
    chunk = _with_padding(scope, node, x, -start, 0)
    _check_window(node, chunk, 1, step)
    windows = b.slide(node.name, chunk, 1, step)
    return Chunk(cut(windows.x, 0, windows.number), axis)


def window(scope: Scope, node: Node, layer: ly.Conv | ly.Pool, x: Tensor) -> Chunk:
    """A convolution or a pool runs on the chunk and its context, in place of its own padding."""
    b, axis = scope.builder, scope.chunks[x].axis
    i = axis - 1
    (before, after), stride, dilation = layer.padding[i], layer.strides[i], layer.dilations[i]
    padded_pool = layer.function if isinstance(layer, ly.Pool) and before != 0 else None
    if padded_pool == "mean":  # it does not count its padding, so no fill value can stand for that
        scope.chunks[x] = scope.padded(x)
    fill = lowest(x) if padded_pool == "max" else None
    chunk = _with_padding(scope, node, x, before, after, fill)
    span = (layer.extents[i] - 1) * dilation + 1
    tile = 2 * dilation if scope.winograd and _may_use_winograd(layer, x) else 1
    _check_window(node, chunk, span, stride)
    windows = b.slide(node.name, chunk, span, stride, filled=padded_pool != "mean", tile=tile)
    padding = (*layer.padding[:i], (windows.padding, 0), *layer.padding[axis:])
    layer = layer if padding == layer.padding else layer.replace(padding=padding)
    (y,) = b.add_as(node, layer, windows.x)
    # The same length by a shorter formula, or else formulas would double in size at each layer.
    y = compose.reshape(b, y, with_axis(y.shape, axis, windows.number))
    y = compose.take_run(b, y, axis, windows.repeated, windows.number - windows.repeated)
    return replace(chunk, x=y, pad_before=0, pad_after=max(chunk.pad_after, 0))


def cumulative_sum(scope: Scope, node: Node, layer: ly.CumulativeSum, x: Tensor) -> Chunk:
    chunk = _unmerged(scope, node, x)
    sums, _ = scope.builder.accumulate(node.name, chunk, 0, layer)
    return replace(chunk, x=compose.take_run(scope.builder, sums, chunk.axis, 1, chunk.count))


def positions(scope: Scope, node: Node, count: Dim) -> Chunk:
    """A range over the steps counts on from the stream's first step."""
    b, one = scope.builder, Tensor.of(np.ones(1, INT64))
    ones = Chunk(compose.broadcast_to(b, one, (count,)), 0)
    counted, _ = b.accumulate(node.name, ones, 0, ly.CumulativeSum(axis=0))
    convert = ly.Convert(dtype=node.outputs[0].dtype)
    return Chunk(b.add_as(node, convert, compose.take_run(b, counted, 0, 0, count))[0], 0)


def reduction(scope: Scope, node: Node, layer: ly.Reduce, x: Tensor) -> Tensor:
    """A reduction covers all the steps so far. An integer sum or mean needs them all at once."""
    b, chunk, function = scope.builder, _unmerged(scope, node, x), layer.function
    if x.dtype != FLOAT32 and not (x.quantization and function in ("max", "min")):
        raise cannot_stream(node.name, "adds up the whole sequence in integers, not in float")
    low, high = (
        (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if x.quantization else (-np.inf, np.inf)
    )
    identity = {"max": low, "min": high, "product": 1}.get(function, 0)
    running = ly.Reduce(function="sum" if function == "mean" else function, axes=(chunk.axis,))
    so_far, _ = b.accumulate(node.name, chunk, identity, running)
    if function == "mean":
        ones = Chunk(compose.broadcast_to(b, Tensor.of([1.0]), (chunk.count,)), 0)
        count, _ = b.accumulate(f"{node.name}.count", ones, 0, running.replace(axes=(0,)))
        so_far = compose.apply(b, "divide", so_far, compose.apply(b, "maximum", count, 1))
    scope.summaries.update(node.outputs)
    return b.add_as(node, layer, so_far)[0]


def _with_padding(
    scope: Scope, node: Node, x: Tensor, before: Dim, after: Dim, fill: Tensor | None = None
) -> Chunk:
    """Return the chunk of x with more pending padding, or cropping where a number is negative."""
    chunk, left, right = scope.chunks[x], scope.time.constant(before), scope.time.constant(after)
    if not (isinstance(left, int) and isinstance(right, int)):
        is_window = isinstance(node.layer, ly.Conv | ly.Pool)
        raise cannot_stream(node.name, LOOKS_AHEAD if is_window else COUNTS_STEPS)
    if ((left or right) and chunk.rows != 1) or (fill and fill.data is None):
        raise cannot_stream(node.name, NEEDS_ALL)
    # What is pending is carried out first, unless the new padding can simply be added to it.
    fills = left > 0 or isinstance(node.layer, ly.Pad)
    constant = chunk.pad_before > 0 and not chunk.replicates
    same_fill = constant and chunk.fill_value == replace(chunk, fill=fill).fill_value
    if (fills and chunk.pad_before and not same_fill) or right > 0 > chunk.pad_after:
        chunk = scope.padded(x)
    return replace(
        chunk,
        pad_before=chunk.pad_before + left,
        pad_after=chunk.pad_after + right,
        fill=fill if fills else chunk.fill,
        replicates="" if fills else chunk.replicates,
        looks_ahead=chunk.looks_ahead if chunk.pad_after > 0 else node.name,
    )


def _unmerged(scope: Scope, node: Node, x: Tensor) -> Chunk:
    """Return the exact chunk of x, for a layer that needs the steps on an axis of their own."""
    if scope.chunks[x].rows != 1:
        raise cannot_stream(node.name, NEEDS_ALL)
    return scope.exact(x)


def _check_window(node: Node, chunk: Chunk, span: int, stride: int) -> None:
    if chunk.rows != 1 and (span, stride) != (1, 1):
        raise cannot_stream(node.name, NEEDS_ALL)
    if chunk.pad_after > 0 and stride > 1:
        raise cannot_stream(chunk.looks_ahead, LOOKS_AHEAD)


def _may_use_winograd(layer: ly.Conv | ly.Pool, x: Tensor) -> bool:
    """Whether a kernel may compute positions in tiles of two, which it rounds differently."""
    plain = isinstance(layer, ly.Conv) and {layer.groups, *layer.strides} == {1}
    return plain and layer.extents == (3, 3) and x.dtype.kind == "f"
