"""Frees the batch and the number of steps of a model that was exported with fixed ones."""

from __future__ import annotations

import dataclasses

from ...graph import Graph, Node
from ...graph.layers import Recurrent, Reshape
from ..editing import ancestors
from .constants import depends_on_length
from .freeing import freed
from .links import Axis, recurrent_way
from .tracing import Tracing

_ATTEMPTS = 16  # at freeing steps; each costs a walk through the graph


def free_axes(graph: Graph) -> Graph:
    """Several steps are unmistakable and go first; a single one waits for the batch to be known."""
    graph = _free_steps(_free_batch(_free_steps(graph, single=False)), single=True)
    nodes = (
        dataclasses.replace(node, layer=node.layer.replace(origins=()))
        if isinstance(node.layer, Reshape)
        else node
        for node in graph.nodes
    )
    return dataclasses.replace(graph, nodes=tuple(nodes))


def _recurrent(graph: Graph) -> list[tuple[Node, Recurrent]]:
    return [(node, node.layer) for node in graph.nodes if isinstance(node.layer, Recurrent)]


def _free_batch(graph: Graph) -> Graph:
    """It is the first axis of the main input, or the second if a recurrent layer says so."""
    inputs, leading = [x for x in graph.inputs if x.rank], 1
    for node, _ in _recurrent(graph)[:1]:
        before = ancestors(node.operands[:1], graph.producers)
        read = {node.operands[0], *(x for earlier in before for x in earlier.operands)}
        inputs, leading = [x for x in inputs if x in read], 2
    if not inputs:
        return graph
    main = max(inputs, key=lambda x: x.rank)
    for length in dict.fromkeys(main.shape[:leading]):
        if isinstance(length, int) and length:
            tracing = Tracing(graph, Axis(length, time=False))
            if tracing.solve(tracing.inputs[main], lambda way: way[0] in range(leading)):
                return freed(tracing)
    return graph


def _free_steps(graph: Graph, single: bool) -> Graph:
    for position in range(min(len(_recurrent(graph)), _ATTEMPTS)):
        node, layer = _recurrent(graph)[position]
        steps = layer.steps(node.operands[0])
        if (
            node.operands[0].rank == 3
            and isinstance(steps, int)
            and steps
            and (steps == 1) == single
        ):
            along = recurrent_way(node, layer, time=True)
            for length in _input_lengths(graph, steps):
                tracing = Tracing(graph, Axis(length, time=True))
                if tracing.solve(tracing.nodes[node], along.__eq__):
                    graph = graph if depends_on_length(tracing) else freed(tracing)
                    break
    return graph


def _input_lengths(graph: Graph, steps: int) -> list[int]:
    """Those that can give a layer this many steps: strides and windows change the number."""
    lengths = {n for x in graph.inputs for n in x.shape if isinstance(n, int) and n > 1}
    return [1] if steps == 1 else sorted(lengths, key=lambda n: (n != steps, n < steps, n))
