"""One view of the two kinds of layer that carry state along steps: recurrent layers and loops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...graph import Dim, Graph, GraphBuilder, Node, Tensor, compose
from ...graph.layers import Recurrent
from ...graph.scan import Scan
from .axis_maps import AxisMap, recurrent_map, scan_map


@dataclass(frozen=True)
class Recurrence:
    node: Node
    steps: Dim
    state_names: tuple[str, ...]
    first_state: int  # its position among the node's inputs and among its outputs
    reverse: bool = False

    @staticmethod
    def of(node: Node) -> Recurrence | None:
        """Return None for any other layer, and for a while loop."""
        layer = node.layer
        if isinstance(layer, Recurrent):
            return Recurrence(
                node, layer.steps(node.operands[0]), layer.state_names, 1, layer.reverse
            )
        if isinstance(layer, Scan) and layer.sequences and not layer.conditional:
            return Recurrence(node, layer.steps, layer.state_names, 0)
        return None

    @property
    def _states(self) -> slice:
        return slice(self.first_state, self.first_state + len(self.state_names))

    @property
    def starts(self) -> list[Tensor | None]:
        """The initial states, with None for one that is zero."""
        return [*self.node.inputs, *[None] * len(self.state_names)][self._states]

    @property
    def ends(self) -> tuple[Tensor, ...]:
        """The final states."""
        return self.node.outputs[self._states]

    @property
    def axis_map(self) -> AxisMap:
        """Where the steps lie in each operand and output."""
        node, layer = self.node, self.node.layer
        if isinstance(layer, Scan):
            return scan_map(node, layer)
        assert isinstance(layer, Recurrent)
        return recurrent_map(node, layer, time=True)

    def starting_from(self, starts: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        """Return the node's inputs with other initial states."""
        inputs, states = self.node.inputs, self._states
        return (*inputs[: states.start], *starts, *inputs[states.stop :])

    def add_run(
        self, b: GraphBuilder, starts: Sequence[Tensor | None], first: int, count: int
    ) -> Recurrence:
        """Add the same layer over some of the steps, from other initial states."""
        node, layer = self.node, self.node.layer
        axes = dict(zip(node.operands, self.axis_map, strict=False))
        inputs = list(self.starting_from(starts))
        for i, x in enumerate(node.inputs):
            if x and count != self.steps and (axis := axes[x]) is not None:
                inputs[i] = compose.take_run(b, x, axis, first, count)
        layer = layer.replace(steps=count) if isinstance(layer, Scan) else layer
        b.add(layer, *inputs, name=node.name)
        added = Recurrence.of(b.nodes[-1])
        assert added
        return added


def recurrences(graph: Graph) -> Iterator[Recurrence]:
    return filter(None, map(Recurrence.of, graph.nodes))


def outputs_its_state(node: Node, layer: Recurrent) -> bool:
    """Whether a recurrent layer's y equals its state h at every step, masked or not."""
    (y, h, *_), valid = node.outputs, layer.operands(node.inputs)[-1]
    return (valid is None or layer.hold_output) and y.quantization == h.quantization


def takes_one_step(node: Node, layer: Recurrent) -> bool:
    """Whether a recurrent layer runs forward over a sequence of one step, without a mask."""
    x, valid = node.operands[0], layer.operands(node.inputs)[-1]
    return x.rank == 3 and layer.steps(x) == 1 and not layer.reverse and valid is None
