"""Finds where one axis lies in every tensor of a graph.

An axis of length 1 can be taken for any other, so this is a search: each layer allows some ways
for the axis, neighbours rule out each other's, and preference decides among what is left.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ...graph import Graph, Node, Tensor
from ...graph.layers import Reshape
from .links import Axis, Way, uniform, ways


@dataclass(eq=False)
class Link:
    """The ways that are still open for the tensors of a layer, or for some at the graph's edge."""

    tensors: Sequence[Tensor]
    ways: list[Way]


class Tracing:
    def __init__(self, graph: Graph, axis: Axis) -> None:
        self.graph, self.axis = graph, axis
        self.nodes = {n: Link((*n.operands, *n.outputs), ways(n, axis)) for n in graph.nodes}
        self.inputs = {x: Link([x], self._ends(x)) for x in graph.inputs}
        others = [Link([y], self._ends(y)) for y in graph.outputs if not axis.time]
        for v in graph.variables:
            fixed = not axis.time and v.initial.shape == v.read.shape
            rows = [
                a for (a,) in self._ends(v.read) if a is None or (fixed and uniform(v.initial, a))
            ]
            others.append(Link([v.read, v.written], [(a, a) for a in rows]))
        self._all = [*self.inputs.values(), *self.nodes.values(), *others]
        self._links: defaultdict[Tensor, list[Link]] = defaultdict(list)
        self._places: dict[Tensor, set[int | None]] = {}
        for link in self._all:
            for x in link.tensors:
                if x.data is None:  # each use of a constant is by itself
                    self._links[x].append(link)
                    self._places[x] = {None, *range(x.rank)}

    def _ends(self, x: Tensor) -> list[Way]:
        return [(None,), *((a,) for a, n in enumerate(x.shape) if n == self.axis.length)]

    def solve(self, seed: Link, allowed: Callable[[Way], bool]) -> bool:
        """Leave one way in each link, starting from those allowed in `seed`."""
        if not self._narrow(seed, filter(allowed, seed.ways), self._all):
            return False
        reshapes = [(n, link) for n, link in self.nodes.items() if isinstance(n.layer, Reshape)]
        for node, link in reshapes:
            self._narrow(link, (way for way in link.ways if not _against_origins(node, way)))
        for x, link in self.inputs.items():
            # Vectors and unused inputs are more likely to be settings than to have a value a row.
            likely = not self.axis.time and x.rank > 1 and bool(self.graph.consumers[x])
            if not self._choose(link, sorted(link.ways, key=lambda w: (w == (None,)) == likely)):
                return False
        return all(
            self._choose(link, sorted(link.ways, key=lambda way: self._oddness(node, way)))
            for node, link in self.nodes.items()
        )

    def _oddness(self, node: Node, way: Way) -> tuple[bool, ...]:
        x, y, a, b = node.inputs[0] if node.inputs else None, node.outputs[0], way[0], way[-1]
        if not x or a is None or b is None or not isinstance(node.layer, Reshape):
            return (b is not None,)
        return True, y.shape[b] != self.axis.length, x.rank == y.rank and a != b

    def _choose(self, link: Link, preferred: Sequence[Way]) -> bool:
        return any(self._narrow(link, [way]) for way in preferred)

    def _narrow(self, link: Link, kept: Iterable[Way], also: Sequence[Link] = ()) -> bool:
        """Keep only these ways, and follow the consequences. A contradiction changes nothing."""
        old_ways, old_places = {link: link.ways}, {}
        link.ways = list(kept)
        pending = dict.fromkeys([*also, link] if also or link.ways != old_ways[link] else [])
        while pending:
            link = next(iter(pending))
            del pending[link]
            old_ways.setdefault(link, link.ways)
            varying = [(i, x) for i, x in enumerate(link.tensors) if x in self._places]
            link.ways = [w for w in link.ways if all(w[i] in self._places[x] for i, x in varying)]
            if not link.ways:
                for changed, before in old_ways.items():
                    changed.ways = before
                self._places.update(old_places)
                return False
            for i, x in varying:
                if (places := self._places[x] & {way[i] for way in link.ways}) != self._places[x]:
                    old_places.setdefault(x, self._places[x])
                    self._places[x] = places
                    pending.update(dict.fromkeys(self._links[x]))
        return True

    def place(self, x: Tensor) -> int | None:
        """Where the axis lies in a tensor, once solved."""
        return next(iter(self._places.get(x, [None])))


def _against_origins(node: Node, way: Way) -> bool:
    """Whether the model said that this axis of a reshape's input becomes another one."""
    assert isinstance(node.layer, Reshape)
    (a, b), origins = way, node.layer.origins
    if b is None or not origins:
        return False
    return origins[b] != a and (origins[b] is not None or a in origins)
