"""Sliding windows, with NumPy."""

import itertools
from collections.abc import Iterator

import numpy as np

from ..graph import Array, Node, dims
from ..graph.layers.windows import Windowed


def taps(node: Node, x: Array, fill: float) -> Iterator[Array]:
    """For each place in the window, what lies there at every position: [batch, *space, channels]."""
    layer, positions = node.layer, node.outputs[0].sizes[1:-1]
    assert isinstance(layer, Windowed)
    for tap in itertools.product(*map(range, layer.extents)):
        seen = np.full((len(x), *positions, x.shape[-1]), fill, x.dtype)
        source, target = [slice(None)], [slice(None)]
        for axis, (n, stride) in enumerate(zip(x.shape[1:-1], layer.strides, strict=True)):
            start = tap[axis] * layer.dilations[axis] - dims.known(layer.padding[axis][0])
            first = max(0, -(start // stride))
            stop = max(first, min(positions[axis], -((start - n) // stride)))
            source.append(slice(start + first * stride, start + stop * stride, stride))
            target.append(slice(first, stop))
        seen[tuple(target)] = x[tuple(source)]
        yield seen
