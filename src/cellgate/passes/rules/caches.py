"""Reads only what is needed of the caches that streaming models keep for their convolutions.

Such a model joins a cache with the new frame, convolves that, and slices the next cache out of it.
These rules need fixed lengths, so they are for bound graphs. They change no bits.
"""

from __future__ import annotations

from bisect import bisect_left

from ...graph import Tensor, compose, dims
from ...graph.layers import Concat, Conv, Slice, Transpose
from .shapes import with_axis
from .simplifier import Rules, Simplifier
from .sinking import transposed_input


def _single_dilated_window(b: Simplifier, layer: Conv, x: Tensor) -> Tensor | None:
    """Rewrite one dilated window of a transposed input as a plain window on a strided slice.

    Only for grouped layers: for others the choice of kernel, and so rounding, may depend on it.
    """
    if layer.groups == 1 or not b.made_by(x, Transpose):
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


RULES: Rules = (
    (Conv, _single_dilated_window),
    (Slice, transposed_input),
    (Slice, _slice_across_parts),
)
