"""Searches a trace for repeated layers that are the trips of a loop.

Repeats in the order of the layers only propose a body. That body is then followed back through the
graph, trip by trip, and a trip counts only if its layers provably compute what the body does.
"""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...errors import ModelError
from ...graph import Graph, Node, Tensor
from ...graph.identity import Identities
from ...graph.layers import Concat, Layer
from ..folding import FoldingBuilder
from .inferred_body import InferredBody, NoLoop, Trip
from .step_slices import FEWEST_TRIPS, step_slices

_PERIODS = 64  # the most that are tried from each layer on
_GUESSES = 64  # the most guesses at the state that a trip starts from
_SHIFTS = 4  # layers after a loop that may look like the start of one more trip


def find_loop(
    graph: Graph, likely_states: Sequence[Tensor]
) -> tuple[InferredBody, list[Trip]] | None:
    """Return the body and the trips of the longest unrolled loop, if there is one."""
    return _Search(graph, likely_states).loop()


class _Run(NamedTuple):
    """A stretch of layers that repeats with this period."""

    start: int
    stop: int
    period: int


def _periodic_runs(signatures: Sequence[int]) -> Iterator[_Run]:
    """Yield the stretches in which the numbers repeat often enough for a loop."""
    places, start = defaultdict(list), 0
    for i, signature in enumerate(signatures):
        places[signature].append(i)
    while start < len(signatures):
        same = places[signatures[start]]
        best = _Run(start, start + 1, 0)
        for later in same[bisect.bisect(same, start) :][:_PERIODS]:
            stop, period = later, later - start
            while stop < len(signatures) and signatures[stop] == signatures[stop - period]:
                stop += 1
            if stop > best.stop and stop - start >= (FEWEST_TRIPS - 1) * period:
                best = _Run(start, stop, period)
        if best.period:
            yield best
        start = best.stop


def _equal(a: Tensor | None, b: Tensor | None) -> bool:
    """Compare tensors. Constants may differ by rounding, since the framework computed one."""
    if a is b or not a or not b or a.data is None or b.data is None:
        return a is b
    alike = a.size == b.size and a.dtype == b.dtype
    return alike and np.allclose(a.data.ravel(), b.data.ravel(), rtol=1e-5, atol=1e-6)


class _Search:
    def __init__(self, graph: Graph, likely_states: Sequence[Tensor]) -> None:
        self.graph, self.likely_states, self.identities = graph, likely_states, Identities()
        self.slices = step_slices(graph.nodes)
        # The join of all steps' results may stand inside the last trip, where `y[:, t] = h` was.
        joins = Counter(self.signature(n) for n in graph.nodes if isinstance(n.layer, Concat))
        self.layers = [
            node
            for node in graph.nodes
            if node not in self.slices
            and not (isinstance(node.layer, Concat) and joins[self.signature(node)] == 1)
        ]
        self.by_key: defaultdict[Hashable, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            self.by_key[self.key(node.layer, node.inputs)].append(node)

    def key(self, layer: Layer, inputs: Sequence[Tensor | None]) -> Hashable:
        """Identify a computation by its layer and its inputs, other than constants."""
        return self.identities.key(layer), *(x if x and x.data is None else None for x in inputs)

    def signature(self, node: Node) -> Hashable:
        """Return what a layer has in common with its copies in other trips."""
        shapes = ((x.shape, x.dtype) for x in (*node.operands, *node.outputs))
        return self.identities.key(node.layer), *shapes

    def loop(self) -> tuple[InferredBody, list[Trip]] | None:
        numbers: dict[Hashable, int] = {}
        signatures = [
            numbers.setdefault(self.signature(node), len(numbers)) for node in self.layers
        ]
        for run in sorted(_periodic_runs(signatures), key=lambda run: run.start - run.stop):
            for stop in range(run.stop, run.stop - min(run.period, _SHIFTS), -1):
                middle = stop - run.period
                earlier, later = self.layers[middle - run.period : middle], self.layers[middle:stop]
                try:
                    body = InferredBody(self.graph, self.slices, self.identities, earlier, later)
                except (NoLoop, ModelError):
                    continue
                if len(trips := self.trips(body, stop)) >= FEWEST_TRIPS:
                    return body, trips
        return None

    def trips(self, body: InferredBody, stop: int) -> list[Trip]:
        """Return a body's trips in running order. The last one ends before layer `stop`."""
        trips = [body.last]
        while True:
            stop -= len(body.nodes)
            guesses = self.guesses(body, trips[-1], self.layers[: max(stop, 0)][-len(body.nodes) :])
            for trip in itertools.islice(guesses, _GUESSES):
                if self.follow(body, trip, -len(trips)) and all(
                    _equal(trip.get(y, y), trips[-1][x]) for x, y in body.states.items()
                ):
                    trips.append(trip)
                    break
            else:
                return trips[::-1]

    def guesses(self, body: InferredBody, after: Trip, nodes: Sequence[Node]) -> Iterator[Trip]:
        """Yield states that a trip may start from, given its results and the layers in its place.

        The framework has computed whatever follows from a constant state alone, so such a state may
        not show in the graph.
        """
        seen = {x: Tensor.of(after[x].array - stride) for x, stride in body.strides.items()}
        pending = [(y, after[x]) for x, y in body.states.items()]
        for own, node in zip(reversed(body.nodes), reversed(nodes), strict=False):
            if self.signature(own) == self.signature(node):
                pending.insert(0, (own.outputs[0], node.outputs[0]))
        while pending:
            x, actual = pending.pop()
            producer, other = body.builder.producers.get(x), self.graph.producers.get(actual)
            if x not in seen and producer and other and producer.kind == other.kind:
                pending += zip(producer.operands, other.operands, strict=False)
            seen.setdefault(x, actual)

        def choices(x: Tensor) -> list[Tensor]:
            zeros = np.zeros([n if isinstance(n, int) else 1 for n in x.shape], x.dtype)
            fitting = (
                c.array for c in self.likely_states if (c.size, c.dtype) == (zeros.size, x.dtype)
            )
            return [Tensor.of(values.reshape(zeros.shape)) for values in (zeros, *fitting)]

        for state in itertools.product(
            *([seen[x]] if x in seen else choices(x) for x in body.states)
        ):
            yield dict(zip(body.states, state, strict=True))

    def follow(self, body: InferredBody, trip: Trip, number: int) -> bool:
        """Find all the tensors of a trip, given its state. The last trip has number 0."""
        items = ((x, each.moved(number)) for x, each in body.series.items())
        trip |= body.wholes
        steps = [(each.first, (each.source,), (x,)) for x, each in items]
        for layer, given, outputs in (
            *steps,
            *((node.layer, node.inputs, node.outputs) for node in body.builder.nodes),
        ):
            found = self.find(layer, [x and trip.get(x, x) for x in given])
            if not found:
                return False
            trip.update(zip(outputs, found, strict=True))
        return any(trip[node.outputs[0]].data is None for node in body.nodes)

    def find(self, layer: Layer, inputs: Sequence[Tensor | None]) -> Sequence[Tensor] | None:
        """Return the graph's tensors that this layer computes, or constants if it folds."""
        for node in self.by_key.get(self.key(layer, inputs), ()):
            if all(map(_equal, inputs, node.inputs)):
                return node.outputs
        try:
            folded = FoldingBuilder().add(layer, *inputs)
        except ModelError:
            return None
        return folded if folded[0].data is not None else None
