"""Infers the body of a loop from two trips in a row."""

from __future__ import annotations

from collections.abc import Sequence

from ...graph import Array, Graph, GraphBuilder, Node, Tensor, compose
from ...graph.identity import Identities
from .step_slices import SliceSeries

Trip = dict[Tensor, Tensor]  # from the tensors of a body to those of the graph


class NoLoop(Exception):
    """The layers repeat, but not as the trips of a loop do."""


class InferredBody:
    """What the layers of two trips in a row, and the slices that they read, have in common."""

    def __init__(
        self,
        graph: Graph,
        slices: set[Node],
        identities: Identities,
        earlier: Sequence[Node],
        later: Sequence[Node],
    ) -> None:
        """`slices` are the graph's `step_slices`. Raises `NoLoop` if the trips have no body."""
        self._graph, self._step_slices, self._key = graph, slices, identities.key
        self.builder = GraphBuilder()
        self.states: dict[Tensor, Tensor] = {}  # from each carried value to its next one
        self.series: dict[Tensor, SliceSeries] = {}  # the sequences, from the later trip on
        self.wholes: dict[Tensor, Tensor] = {}  # what every trip reads
        self.strides: dict[Tensor, Array] = {}  # of the states that are counters
        self.last: Trip = {}  # the later trip
        self._made: dict[tuple[Tensor, Tensor], Tensor] = {}
        self._after: dict[Tensor, Tensor] = {}  # from tensors of the earlier trip to the later
        for old, node in zip(earlier, later, strict=True):
            self._pair((*old.operands, *old.outputs), (*node.operands, *node.outputs))
        self.nodes = [self._add(old, node) for old, node in zip(earlier, later, strict=True)]
        while unset := [x for x, end in self.states.items() if end is x]:
            for x in unset:
                self.states[x] = self._value(self.last[x], self._after[self.last[x]])

    def _pair(self, earlier: Sequence[Tensor], later: Sequence[Tensor]) -> None:
        """Note which tensor of the later trip corresponds to each of the earlier one."""
        for a, b in zip(earlier, later, strict=True):
            if a is not b and a.data is None and a not in self._after:
                self._after[a] = b
                if slices := self._slices(a, b):
                    self._pair(slices[0].operands, slices[1].operands)

    def _slices(self, a: Tensor, b: Tensor) -> tuple[Node, Node] | None:
        """Return the nodes that make a and b, if both take a step out of a sequence."""
        old, new = map(self._graph.producers.get, (a, b))
        return (old, new) if old and new and {old, new} <= self._step_slices else None

    def _add(self, old: Node, node: Node) -> Node:
        pairs = zip(old.inputs, node.inputs, strict=True)
        inputs = [a and b and self._value(a, b) for a, b in pairs]
        outputs = self.builder.add(node.layer, *inputs, name=node.name)
        self._made.update(zip(zip(old.outputs, node.outputs, strict=True), outputs, strict=True))
        self.last.update(zip(outputs, node.outputs, strict=True))
        return self.builder.nodes[-1]

    def _value(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the body's tensor that is a in the earlier trip and b in the later."""
        if a is b and b.data is not None:
            return b
        if (a, b) in self._made:
            return self._made[a, b]
        x, slices = b.like(b.shape), self._slices(a, b)
        if a is b:
            self.wholes[x] = b
        elif a.data is not None and b.data is not None:
            self._add_counter(x, a.data, b.data)
        elif b in self._after:
            self.states[x] = x
        elif slices and (series := SliceSeries.between(*slices)):
            self.series[x] = series.moved(1)
        elif slices and self._key(slices[0].layer) == self._key(slices[1].layer):
            return self._add(*slices).outputs[0]
        else:
            raise NoLoop
        self._made[a, b], self.last[x] = x, b
        return x

    def _add_counter(self, x: Tensor, earlier: Array, later: Array) -> None:
        """Make a Python loop's own counter, as in `t < lengths`, part of the state."""
        if later.size != 1 or later.dtype.kind not in "if" or earlier % 1 or later % 1:
            raise NoLoop
        self.strides[x] = later - earlier
        self.states[x] = end = compose.apply(self.builder, "add", x, Tensor.of(later - earlier))
        self.last[end] = Tensor.of(later + self.strides[x])
