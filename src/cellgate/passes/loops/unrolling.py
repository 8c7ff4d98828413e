"""Loop unrolling, for loops of one step and for what cannot take a loop, such as calibration."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ... import limits
from ...graph import Graph, GraphBuilder, Tensor, compose, dims, replay
from ...graph.scan import Scan, nested_nodes
from ..editing import with_unique_names
from ..rules import simplify
from ..rules.simplifier import Simplifier


def unrolled(graph: Graph) -> Graph:
    """Unroll the loops that have a fixed number of steps, as far as the limits allow."""

    def rule(b: Simplifier, scan: Scan, *inputs: Tensor) -> Sequence[Tensor] | None:
        if scan.conditional or not isinstance(scan.steps, int):
            return None
        layers = len(b.nodes) + scan.steps * (len(list(nested_nodes(scan.body.nodes))) + 4)
        fits = scan.steps <= limits.UNROLLED_TRIPS and layers < limits.LAYERS // 2
        return unroll(b, scan, inputs) if fits else None

    if not any(isinstance(node.layer, Scan) for node in graph.nodes):
        return graph
    return with_unique_names(simplify(graph, [(Scan, rule)]))


def unroll(b: GraphBuilder, scan: Scan, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Add a copy of the body for each step, and return the loop's outputs."""
    body, (state, sequences, wholes) = scan.body, scan.groups(inputs)
    results = []
    for step in range(dims.known(scan.steps)):
        taken = [compose.take(b, x, 0, step) for x in sequences]
        new = dict(zip(body.inputs, [*state, *taken, *wholes], strict=True))
        replay(b, body.nodes, new)
        outputs = [new.get(y, y) for y in body.outputs]
        state = outputs[: scan.carried]
        results.append(outputs[scan.carried :])
    if not results:
        empty = scan.outputs(*inputs)[scan.carried :]
        return [*state, *(_zeros_like(b, y) for y in empty)]
    return [*state, *(compose.stack(b, column, 0) for column in zip(*results, strict=True))]


def _zeros_like(b: GraphBuilder, y: Tensor) -> Tensor:
    return compose.broadcast_to(b, Tensor.of(np.zeros((), y.dtype), y.quantization), y.shape)
