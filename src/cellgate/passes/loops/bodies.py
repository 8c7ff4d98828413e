"""The body of a loop: how one is made, and how its layers are moved out of the loop."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...graph import Graph, Node, Tensor, compose
from ...graph.scan import Scan
from ..editing import with_unique_names
from ..rules.simplifier import Simplifier
from ..rules.stacking import for_all_steps


def body_of(inputs: Iterable[Tensor], nodes: Iterable[Node], outputs: Iterable[Tensor]) -> Graph:
    """Return the graph that computes these outputs, with the unique names that a body needs."""
    results = tuple(outputs)
    names = tuple(f"result {i}" for i in range(len(results)))
    return with_unique_names(Graph(tuple(inputs), tuple(nodes), results, names).pruned())


class OuterValues:
    """For the tensors of a loop's body, those outside it that hold their values so far."""

    def __init__(self, b: Simplifier, scan: Scan, inputs: Sequence[Tensor]) -> None:
        self.b, self.scan, self.name = b, scan, b.name
        starts, sequences, wholes = scan.groups(list(zip(scan.body.inputs, inputs, strict=True)))
        self.initial = dict(starts)  # of the carried values
        self.final: dict[Tensor, Tensor] = {}  # of the carried values
        self.stacked = dict(sequences)  # the values at all steps, on a new first axis
        self.invariant = dict(wholes)

    def is_invariant(self, x: Tensor) -> bool:
        return x in self.invariant or x.data is not None

    def outer(self, x: Tensor) -> Tensor:
        """Return the stacked values of x, or its one value if it is invariant."""
        return self.stacked.get(x) or self.invariant.get(x, x)

    def at_every_step(self, x: Tensor) -> Tensor:
        """Return the stacked values of x, even if it is invariant."""
        shape = (self.scan.steps, *x.shape)
        return self.stacked.get(x) or compose.broadcast_to(self.b, self.outer(x), shape)

    def hoist(self, node: Node) -> bool:
        """Run a layer once, before the loop, if its operands are invariant."""
        if not all(map(self.is_invariant, node.operands)):
            return False
        outputs = self.b.add(node.layer, *map(self.outer, node.operands), name=node.name)
        self.invariant.update(zip(node.outputs, outputs, strict=True))
        return True

    def vectorize(self, node: Node) -> bool:
        """Run a layer on all steps at once, if it has such a form."""
        stacked = [x in self.stacked for x in node.operands]
        inputs = list(map(self.outer, node.operands))
        if y := for_all_steps(self.b, node, inputs, stacked) if any(stacked) else None:
            self.stacked[node.outputs[0]] = y
        return y is not None
