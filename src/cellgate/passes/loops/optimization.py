"""Optimizes each loop: recognises its cells, and moves all that it can out of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ...graph import Graph, Node, Tensor
from ...graph.layers import Dense, Reshape
from ...graph.scan import Scan
from .. import cells
from ..rules import simplify
from ..rules.simplifier import Simplifier
from .dead_values import without_dead_values
from .fission import split
from .input_projections import by_parts, projection_of
from .unrolling import unroll
from .vectorization import vectorized


def optimize_loops(graph: Graph, given: dict[Tensor, Tensor] | None = None) -> Graph:
    """Simplify a graph and optimize its loops. `given` has constants in place of some inputs."""
    if not any(isinstance(node.layer, Scan) for node in graph.nodes):
        return simplify(graph, given=given)
    original: set[Scan] = set()  # the loops that the rule makes are final

    def optimized(b: Simplifier, scan: Scan, *inputs: Tensor) -> Sequence[Tensor] | None:
        return _optimized(b, scan, inputs) if scan in original else None

    trimmed = without_dead_values(graph)
    original.update(node.layer for node in trimmed.nodes if isinstance(node.layer, Scan))
    return simplify(trimmed, [(Scan, optimized)], given)


def _optimized(b: Simplifier, scan: Scan, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    scan, inputs = _with_cells(b, scan, inputs)
    if outputs := vectorized(b, scan, inputs):
        return outputs
    if scan.conditional:
        return split(b, scan, inputs)
    if scan.steps in (0, 1):
        return unroll(b, scan, inputs)
    return split(b, scan.replace(body=simplify(scan.body, [(Dense, by_parts)])), inputs)


def _with_cells(b: Simplifier, scan: Scan, inputs: Sequence[Tensor]) -> tuple[Scan, list[Tensor]]:
    """Return the loop with its cells as recurrent layers, and its new inputs.

    Constants move into the body first, and so do the products that were hoisted out of it.
    """
    body, start, stop = scan.body, scan.carried, scan.carried + scan.sequences
    sequences: dict[Tensor, Tensor] = {}
    entries = []
    for whole, step in zip(inputs[start:stop], body.inputs[start:stop], strict=True):
        whole, layers = (
            (whole, []) if scan.conditional or not step.rank else projection_of(b, whole)
        )
        x = sequences.setdefault(whole, whole.like(whole.shape[1:]))
        for name, layer in layers:
            entries.append(Node(name, layer, (x,), layer.outputs(x)))
            (x,) = entries[-1].outputs
        entries.append(Node("reshape", Reshape(shape=step.shape), (x,), (step,)))
    shared = dict(zip(body.inputs[stop:], inputs[stop:], strict=True))
    body = dataclasses.replace(
        body,
        inputs=(*body.inputs[:start], *sequences.values(), *shared),
        nodes=(*entries, *body.nodes),
    )
    body = optimize_loops(body, {x: value for x, value in shared.items() if value.data is not None})
    body = cells.recognise(
        body, dict(zip(body.inputs[:start], body.outputs, strict=False)), loop=True
    )
    varying = [value for value in shared.values() if value.data is None]
    operands = [*inputs[:start], *sequences, *varying]
    return scan.replace(body=body, sequences=len(sequences)), operands
