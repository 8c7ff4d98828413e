"""Reads only what is needed of the caches that streaming models keep for their convolutions.

Such a model joins a cache with the new frame, convolves that, and slices the next cache out of it.
The rules are for the graphs of `streaming.batching`, and change no bits.
"""

from __future__ import annotations

from bisect import bisect_left

from ...graph import Dim, Shape, Tensor, compose, dims
from ...graph.layers import Concat, Conv, Reshape, Slice, Transpose
from ...graph.scan import Scan
from ...lowering.sliding import SlidingSlice
from ..editing import Editor, like
from .movement import slice_within
from .shapes import with_axis
from .simplifier import Rules, Simplifier
from .sinking import transposed_input

_FEW_OUTPUTS = 8


def _single_dilated_window(b: Simplifier, layer: Conv, x: Tensor) -> Tensor | None:
    """Rewrite one dilated window of a transposed input as a plain window on a strided slice.

    The scale of a dynamic layer depends on its whole input. For other layers that are left out, the
    choice of kernel, and so rounding, may depend on the dilation.
    """
    plain = layer.groups > 1 or (x.rank == 3 and layer.weights.sizes[0] > _FEW_OUTPUTS)
    dynamic = x.dtype.kind == "f" != layer.weights.dtype.kind
    if dynamic or not plain or not b.made_by(x, Transpose):
        return None
    (y,) = layer.outputs(x)
    for i, (extent, dilation) in enumerate(zip(layer.extents, layer.dilations, strict=True)):
        if dilation > 1 and y.shape[i + 1] == 1 and layer.padding[i] == (0, 0):
            counts, steps = with_axis(x.shape, i + 1, extent), [1] * x.rank
            steps[i + 1] = dilation
            taps = b.one(Slice(starts=(0,) * x.rank, counts=counts, steps=tuple(steps)), x)
            return b.again(layer.replace(dilations=with_axis(layer.dilations, i, 1)), taps)
    return None


def _slice_across_parts(b: Simplifier, layer: Slice, x: Tensor) -> Tensor | None:
    """Rewrite a slice of a concatenation as a concatenation of slices of its parts."""
    if not (concat := b.made_by(x, Concat)) or layer.steps[axis := concat.axis] < 1:
        return None
    step, start = layer.steps[axis], dims.known(layer.starts[axis])
    wanted, pieces = range(start, start + step * dims.known(layer.counts[axis]), step), []
    offset = 0
    for part in b.producers[x].operands:
        first, offset = offset, offset + part.sizes[axis]
        if inside := wanted[bisect_left(wanted, first) : bisect_left(wanted, offset)]:
            starts = with_axis(layer.starts, axis, inside[0] - first)
            counts = with_axis(layer.counts, axis, len(inside))
            pieces.append(b.again(layer.replace(starts=starts, counts=counts), part))
    return compose.concat(b, pieces, axis) if pieces else None


def _shift_register(b: Simplifier, scan: Scan, *inputs: Tensor) -> list[Tensor] | None:
    """Rewrite a loop that only shifts frames through a cache as windows on one long sequence."""
    if (scan.carried, scan.sequences, len(inputs)) != (1, 1, 2) or scan.conditional:
        return None
    body, (cache, frames), (old, frame) = Editor(scan.body), inputs, scan.body.inputs
    new, *results = map(body.unreshaped, scan.body.outputs)
    nodes = [node for node in scan.body.nodes if not isinstance(node.layer, Reshape)]
    if not nodes and new is frame:  # a delay of one step
        axis, parts, starts = 0, [x.like((1, *old.shape)) for x in (old, frame)], {old: 0, new: 1}
        windows = dict.fromkeys(starts, parts[0].shape)
    elif [type(node.layer) for node in nodes] == [Concat, Slice]:
        (concat, shift), (joined,) = nodes, nodes[0].outputs
        assert isinstance(concat.layer, Concat)
        axis, parts = concat.layer.axis, list(concat.operands)
        if list(map(body.unreshaped, parts)) != [old, frame] or shift.operands[0] is not joined:
            return None
        wanted = _window(parts[0].shape, axis, parts[1].shape[axis])
        if new is not shift.outputs[0] or b.identities.key(shift.layer) != b.identities.key(wanted):
            return None
        starts = {old: 0, joined: 0, new: parts[1].sizes[axis]}
        windows = {old: parts[0].shape, joined: joined.shape, new: parts[0].shape}
    else:
        return None
    if not starts.keys() >= set(results) or not all(part.size for part in parts):
        return None

    count, hop = scan.steps, parts[1].sizes[axis]
    frames = compose.move_axis(b, compose.reshape(b, frames, (count, *parts[1].shape)), 0, axis)
    frames = compose.reshape(b, frames, with_axis(parts[1].shape, axis, count * hop))
    whole = compose.concat(b, [like(b, cache, parts[0]), frames], axis)
    outputs = [like(b, b.again(_window(parts[0].shape, axis, count * hop), whole), cache)]
    for x, y in zip(results, scan.body.outputs[1:], strict=True):
        first = _window(windows[x], axis, starts[x])
        stack = b.again(SlidingSlice(first=first, count=count, axis=axis, hop=hop), whole)
        outputs.append(compose.reshape(b, stack, (count, *y.shape)))
    return outputs


def _window(shape: Shape, axis: int, start: Dim) -> Slice:
    starts = with_axis((0,) * len(shape), axis, start)
    return Slice(starts=starts, counts=shape, steps=(1,) * len(shape))


def _slice_of_windows(b: Simplifier, layer: Slice, x: Tensor) -> Tensor | None:
    """Merge a slice of each window into the layer that stacks the windows."""
    windows = b.made_by(x, SlidingSlice)
    if not windows or (layer.starts[0], layer.counts[0], layer.steps[0]) != (0, windows.count, 1):
        return None
    each = Slice(starts=layer.starts[1:], counts=layer.counts[1:], steps=layer.steps[1:])
    return b.again(windows.replace(first=slice_within(windows.first, each)), b.source(x))


# For the graph of one chunk, whose lengths are fixed.
TAP_RULES: Rules = ((Conv, _single_dilated_window), (Slice, transposed_input))
ACROSS_PARTS_RULES: Rules = ((Slice, _slice_across_parts),)
# For the graph of many consecutive chunks.
WINDOW_RULES: Rules = ((Scan, _shift_register), (Slice, _slice_of_windows))
