"""Loop fission: only the cycles of the state stay in loops.

Loop-invariant layers run once. Each strongly connected component of the body, counting the edges
from one step to the next, becomes a loop of its own, and every other layer runs on all steps at
once. So stacked cells come apart, and their input products become one large product each.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from ...graph import Node, Tensor, dims
from ...graph.layers import Dense, Recurrent, Weighted
from ...graph.scan import Scan
from ...lowering.custom_cells import ExactScan, as_recurrent
from ..rules.simplifier import Simplifier
from ..rules.stacking import recurrent_for_all_steps
from .bodies import OuterValues, body_of
from .vectorization import vectorized

_Vertex: TypeAlias = Node | Tensor  # a layer of the body, or a carried value as the body reads it

# A tensor that is this many times larger than the loop's inputs, results and matrix products, such
# as a matrix of scores or an outer product, is never stored for all steps.
_LARGE = 4
_TYPICAL_LENGTH = 64  # of a free axis, when sizes are compared


def split(b: Simplifier, scan: Scan, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Add layers that compute a loop's outputs. Only invariant layers leave a while loop."""
    return _Fission(b, scan, inputs).outputs()


def _typical_size(x: Tensor) -> int:
    lengths = {symbol.name: _TYPICAL_LENGTH for symbol in dims.symbols(x.size)}
    return dims.known(dims.substitute(x.size, lengths))


def _components(needs: dict[_Vertex, set[_Vertex]]) -> list[list[_Vertex]]:
    """Return the strongly connected components, in topological order.

    Vertices share a component if they have the same ancestors.
    """
    ancestors = {vertex: 1 << i for i, vertex in enumerate(needs)}  # sets of bits
    changed = True
    while changed:
        changed = False
        for vertex, others in needs.items():
            before = ancestors[vertex]
            for other in others:
                ancestors[vertex] |= ancestors[other]
            changed |= ancestors[vertex] != before
    groups = defaultdict(list)
    for vertex, bits in ancestors.items():
        groups[bits].append(vertex)
    return [groups[bits] for bits in sorted(groups)]


class _Fission(OuterValues):
    def __init__(self, b: Simplifier, scan: Scan, inputs: Sequence[Tensor]) -> None:
        super().__init__(b, scan, inputs)
        self.body = scan.body
        self.next = dict(zip(self.initial, scan.body.outputs, strict=False))
        self.results = scan.body.outputs[scan.carried :]
        unchanged = [x for x in list(self.initial)[scan.conditional :] if self.next[x] is x]
        self.final |= {x: self.initial[x] for x in unchanged}
        self.invariant |= self.final

    def outputs(self) -> list[Tensor]:
        states = [x for x in self.initial if x not in self.final]
        nodes = [node for node in self.body.nodes if not self.hoist(node)]
        if self.scan.conditional:
            self.add_loop(states, nodes, self.results)
        else:
            for component in _components(self.needs(states, nodes)):
                self.add_component(
                    [x for x in component if isinstance(x, Tensor)],
                    [node for node in component if isinstance(node, Node)],
                )
        return [*(self.final[x] for x in self.initial), *map(self.at_every_step, self.results)]

    def needs(self, states: list[Tensor], nodes: list[Node]) -> dict[_Vertex, set[_Vertex]]:
        """Return what each vertex depends on. A large tensor ties its producer to its readers."""
        producers: dict[Tensor, _Vertex] = {x: x for x in states}
        producers |= {y: node for node in nodes for y in node.outputs}
        products = (n for n in nodes if isinstance(n.layer, Weighted | Recurrent))
        usual = (*self.stacked, *self.results, *(x for n in products for x in n.outputs))
        limit: float = _LARGE * max(map(_typical_size, usual), default=0)
        if isinstance(self.scan, ExactScan):  # its steps come in blocks that are short enough
            limit = math.inf
        needs: dict[_Vertex, set[_Vertex]] = {x: set() for x in states}
        needs.update((node, set()) for node in nodes)
        for vertex in needs:
            for x in vertex.operands if isinstance(vertex, Node) else [self.next[vertex]]:
                if x in producers:
                    needs[vertex].add(producers[x])
                    if _typical_size(x) > limit:
                        needs[producers[x]].add(vertex)
        return needs

    def add_component(self, states: list[Tensor], nodes: list[Node]) -> None:
        """Add one component: on all steps at once if it has no cycle, or else as a loop."""
        if not states and len(nodes) == 1 and self.vectorize(nodes[0]):
            return
        inside, own = set(nodes), set(states)
        read_elsewhere = {*self.results, *(y for x, y in self.next.items() if x not in own)}
        results = [
            x
            for x in (*states, *(y for node in nodes for y in node.outputs))
            if x in read_elsewhere or not inside.issuperset(self.body.consumers[x])
        ]
        with_products = self.with_input_products(nodes)
        is_cell = as_recurrent(self.loop_of(states, with_products, results)[0])
        self.add_loop(states, with_products if is_cell else nodes, results)

    def vectorize(self, node: Node) -> bool:
        """A recurrent layer that starts afresh at each step takes the steps as more rows."""
        stacked = [x in self.stacked for x in node.operands]
        if not (any(stacked) and isinstance(node.layer, Recurrent)):
            return super().vectorize(node)
        inputs = list(map(self.outer, node.operands))
        outputs = recurrent_for_all_steps(self.b, node, inputs, stacked)
        self.stacked.update(zip(node.outputs, outputs, strict=True))
        return True

    def with_input_products(self, nodes: list[Node]) -> list[Node]:
        """Return these nodes with the layers that feed them, back to the nearest products.

        A recurrent kernel multiplies its inputs itself, a few steps at a time, so that the results
        stay in the cache.
        """
        found, pending = set(nodes), [x for node in nodes for x in node.operands]
        while pending:
            x = pending.pop()
            node = self.body.producers.get(x) if x in self.stacked else None
            # A layer of an earlier loop may read values that this loop does not give out.
            if node and node not in found and all(map(self.is_outside, node.operands)):
                found.add(node)
                pending += () if isinstance(node.layer, Dense) else node.operands
        return [node for node in self.body.nodes if node in found]

    def is_outside(self, x: Tensor) -> bool:
        return x in self.stacked or x in self.invariant or x.data is not None

    def loop_of(
        self, states: list[Tensor], nodes: list[Node], results: Iterable[Tensor]
    ) -> tuple[Scan, list[Tensor]]:
        """Return a loop over part of the body, and its inputs."""
        outputs = [*(self.next[x] for x in states), *results]
        own = {*states, *(y for node in nodes for y in node.outputs)}
        read = dict.fromkeys((*(x for node in nodes for x in node.operands), *outputs))
        sequences = [x for x in read if x not in own and x in self.stacked]
        wholes = [x for x in read if x in self.invariant]
        body = body_of((*states, *sequences, *wholes), nodes, outputs)
        inputs = [
            *(self.initial[x] for x in states),
            *(self.stacked[x] for x in sequences),
            *(self.invariant[x] for x in wholes),
        ]
        return self.scan.replace(body=body, carried=len(states), sequences=len(sequences)), inputs

    def add_loop(self, states: list[Tensor], nodes: list[Node], results: Sequence[Tensor]) -> None:
        scan, inputs = self.loop_of(states, nodes, results)
        has_cells = any(isinstance(node.layer, Recurrent) for node in nodes)
        outputs = (has_cells and vectorized(self.b, scan, inputs)) or self.b.add(
            scan, *inputs, name=self.name
        )
        self.final.update(zip(states, outputs, strict=False))
        self.stacked.update(zip(results, outputs[len(states) :], strict=True))
