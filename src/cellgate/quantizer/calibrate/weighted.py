"""Collects the moments of the rows that a dense or convolution layer multiplies."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...graph import Array, Node, dims
from ...graph.layers import Conv, Weighted
from ..roles import groups_of
from ..statistics import moment_collector
from .observer import Block, Values, flattened, stacks

_WINDOWS_PER_ROW = 256  # of the batch, in each sample; an image has far more than are needed
_WINDOWS_AT_ONCE = 4096  # that are copied out of a block


class WeightedCollector:
    def __init__(self, node: Node) -> None:
        assert isinstance(node.layer, Weighted)
        self.node, self._random = node, np.random.default_rng(0)
        self.moments = moment_collector(
            groups_of(node.layer), math.prod(node.layer.weights.sizes[1:])
        )

    def add(self, block: Block) -> None:
        layer, (source,), (y,) = self.node.layer, self.node.operands, self.node.outputs
        if self.moments is None or not any(each.size for each in block.values[y]):
            return
        x = block.values[source] if source.data is None else [source.data]
        if not isinstance(layer, Conv):
            self.moments.add(flattened(x))
            return
        for windows in self._windows(layer, x, block.state.get(f"{self.node.name}.context")):
            self.moments.add(windows)

    def _windows(self, layer: Conv, x: Values, context: Array | None) -> Iterator[Array]:
        """`context` is what a stream has kept of the steps before this block."""
        if context is None:
            for (stack,) in stacks(x):
                batch = np.concatenate(list(stack))
                yield from self._sampled(layer, batch, self._padding(layer, stack[0]), len(batch))
            return
        # The chunks are joined along time, which is where their shapes differ from the context's.
        space, padding = range(1, context.ndim - 1), self._padding(layer, x[0])
        time = next((a for a in space if any(c.shape[a] != context.shape[a] for c in x)), 1)
        padding[time - 1] = [0, 0]
        joined = np.concatenate([context, *x], time)
        yield from self._sampled(layer, joined, padding, len(x) * len(context))

    def _padding(self, layer: Conv, x: Array) -> list[list[int]]:
        """Padding that depends on other inputs' lengths is a small part, and is left out."""
        known = {repr(dim): n for dim, n in zip(self.node.operands[0].shape, x.shape, strict=True)}
        widths = ([dims.substitute(n, known) for n in pair] for pair in layer.padding)
        return [[n if isinstance(n, int) else 0 for n in pair] for pair in widths]

    def _sampled(
        self, layer: Conv, x: Array, padding: list[list[int]], rows: int
    ) -> Iterator[Array]:
        """Yield a random choice of the windows, as [windows, groups, taps, channels of a group]."""
        spans = [(n - 1) * d + 1 for n, d in zip(layer.extents, layer.dilations, strict=True)]
        for pair, n, span in zip(padding, x.shape[1:-1], spans, strict=True):
            pair[1] = max(pair[1], span - n - pair[0])
        if any(map(any, padding)):
            x = np.pad(x, np.array([[0, 0], *padding, [0, 0]]))
        view = sliding_window_view(x, spans, tuple(range(1, x.ndim - 1)))
        view = view[tuple(slice(None, None, n) for n in (1, *layer.strides, 1, *layer.dilations))]
        places, taps = view.shape[: x.ndim - 1], math.prod(layer.extents)
        count, wanted = math.prod(places), _WINDOWS_PER_ROW * rows
        chosen = self._random.integers(count, size=wanted) if count > wanted else np.arange(count)
        for start in range(0, len(chosen), _WINDOWS_AT_ONCE):
            windows = view[np.unravel_index(chosen[start : start + _WINDOWS_AT_ONCE], places)]
            yield windows.reshape(len(windows), layer.groups, -1, taps).swapaxes(2, 3)
