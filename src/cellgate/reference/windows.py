"""Sliding windows, with NumPy."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from ..graph import Array, Node, dims
from ..graph.layers.windows import Windowed


def taps(node: Node, x: Array, fill: float, *, every: bool = True) -> Iterator[Array]:
    """For each tap of the window, what it sees at every position: [batch, *space, channels].

    Without `every`, taps that see only padding are left out.
    """
    layer, positions = node.layer, node.outputs[0].sizes[1:-1]
    assert isinstance(layer, Windowed)
    reaches = (
        _reaches(layer, axis, x.shape[1 + axis], n, every) for axis, n in enumerate(positions)
    )
    for tap in itertools.product(*reaches):
        source, target = zip(*tap, strict=True)
        seen = np.full((len(x), *positions, x.shape[-1]), fill, x.dtype)
        seen[:, *target] = x[:, *source]
        yield seen


def _reaches(
    layer: Windowed, axis: int, length: int, positions: int, every: bool
) -> Iterator[tuple[slice, slice]]:
    """For each tap on one axis, the input that it sees and the positions at which it does."""
    extent, stride, dilation = layer.extents[axis], layer.strides[axis], layer.dilations[axis]
    before = dims.known(layer.padding[axis][0])
    chosen: Iterable[int] = range(extent)
    if not every:
        chosen = sorted(
            {
                tap
                for origin in range(-before, positions * stride - before, stride)
                for tap in _inside(origin, dilation, extent, length)
            }
        )
    for tap in chosen:
        start = tap * dilation - before
        at = _inside(start, stride, positions, length)
        yield (
            slice(start + at.start * stride, start + at.stop * stride, stride),
            slice(at.start, at.stop),
        )


def _inside(start: int, step: int, count: int, length: int) -> range:
    """The i below `count` for which start + i * step lies inside an axis of this length."""
    first = max(0, -(start // step))
    return range(first, max(first, min(count, -((start - length) // step))))
