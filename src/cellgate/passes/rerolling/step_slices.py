"""The slices by which an unrolled loop takes the steps of a tensor, and joins its results."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ...graph import Dim, Graph, GraphBuilder, Node, Tensor, compose, dims
from ...graph.layers import Concat, Reshape, Slice
from ..concats import join_once
from ..editing import Editor
from ..rules import movement
from ..rules.shapes import with_axis
from ..rules.simplifier import Simplifier, apply

FEWEST_TRIPS = 5  # more than the gates of a cell, which are slices too


class SliceSeries(NamedTuple):
    """Slices of one tensor that are `stride` apart on one axis, from the slice `first` on."""

    source: Tensor
    first: Slice
    axis: int
    stride: int

    @staticmethod
    def between(earlier: Node, later: Node) -> SliceSeries | None:
        """Return the series that starts with these two nodes, if they are such slices."""
        a, b = earlier.layer, later.layer
        if not (isinstance(a, Slice) and isinstance(b, Slice)) or earlier.inputs != later.inputs:
            return None
        moved = [axis for axis, i in enumerate(a.starts) if i != b.starts[axis]]
        if len(moved) != 1 or (a.counts, a.steps) != (b.counts, b.steps) or a.counts[moved[0]] != 1:
            return None
        stride = b.starts[moved[0]] - a.starts[moved[0]]
        return (
            SliceSeries(earlier.operands[0], a, moved[0], stride)
            if isinstance(stride, int)
            else None
        )

    def moved(self, trips: int) -> SliceSeries:
        """Return the series that starts this many trips later."""
        start = self.first.starts[self.axis] + trips * self.stride
        starts = with_axis(self.first.starts, self.axis, start)
        return self._replace(first=self.first.replace(starts=starts))

    def stacked(self, b: GraphBuilder, count: int) -> Tensor:
        """Add the first `count` slices as one tensor, stacked on a new first axis."""
        first, axis, steps = self.first, self.axis, list(self.first.steps)
        steps[axis] = self.stride
        run = first.replace(counts=with_axis(first.counts, axis, count), steps=steps)
        moved = compose.move_axis(b, b.one(run, self.source), axis, 0)
        return compose.unsqueeze(b, moved, axis + 1)


def step_slices(nodes: Sequence[Node]) -> set[Node]:
    """Return the slices that take many steps of one tensor, and their reshapes.

    These need not lie in their own trips, since `unbind` makes them all beforehand.
    """
    alike: defaultdict[Hashable, list[Node]] = defaultdict(list)
    for node in nodes:
        if isinstance(node.layer, Slice):
            alike[node.inputs, node.layer.counts].append(node)
    found = {node for group in alike.values() if len(group) >= FEWEST_TRIPS for node in group}
    made = {node.outputs[0] for node in found}
    for node in nodes:
        if isinstance(node.layer, Reshape) and node.inputs[0] in made:
            found.add(node)
            made.add(node.outputs[0])
    return found


def with_results_joined_once(graph: Graph) -> Graph:
    """Make one join of all steps out of a result that each trip appends to or writes a step of.

    Nothing is computed twice afterwards, and otherwise the layers stay as they are.
    """
    buffers = {
        x for node in graph.nodes for old in _overwritten(graph, node) for x in (old, *node.outputs)
    }
    cuts = {n.name for x in buffers for n in graph.consumers[x] if isinstance(n.layer, Slice)}
    rules = [rule for kind, rule in movement.RULES if kind is Slice]

    def resolved(b: Simplifier, layer: Slice, x: Tensor) -> Tensor | Sequence[Tensor] | None:
        results = (rule(b, layer, x) for rule in rules if b.name in cuts)
        return next(filter(None, results), None)

    return join_once(apply([(Slice, resolved)], graph))


def _overwritten(graph: Graph, node: Node) -> Iterator[Tensor]:
    """Yield the buffer of which a join keeps a part in its place, as `y[:, t] = h` does."""
    if isinstance(join := node.layer, Concat):
        start: Dim = 0
        for part in node.operands:
            cut = graph.producers.get(part)
            if cut and isinstance(cut.layer, Slice) and cut.layer.starts[join.axis] == start:
                yield from (x for x in cut.operands if x.shape == node.outputs[0].shape)
            start += part.shape[join.axis]


def with_series_merged(b: Editor, join: Concat, parts: Sequence[Tensor]) -> list[Tensor]:
    """Return the parts of a join, with each series of slices as a single part."""
    producers = [b.producers.get(b.unreshaped(part)) for part in parts]
    series = [x and y and SliceSeries.between(x, y) for x, y in itertools.pairwise(producers)]
    joined, start = [], 0
    while start < len(parts):
        stop, shape = start + 1, parts[start].shape
        while stop < len(parts) and parts[stop].shape == shape:
            last, first = series[stop - 1], series[start]
            if not (last and first and (last.axis, last.stride) == (first.axis, first.stride)):
                break
            stop += 1
        if stop - start < FEWEST_TRIPS or not (first := series[start]):
            joined.append(parts[start])
            start += 1
            continue
        count, start = stop - start, stop
        run = compose.reshape(b, first.stacked(b, count), (count, *shape))
        length = dims.product((count, shape[join.axis]))
        run = compose.move_axis(b, run, 0, join.axis)
        joined.append(compose.reshape(b, run, with_axis(shape, join.axis, length)))
    return joined
