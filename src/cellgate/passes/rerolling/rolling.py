"""Replaces the unrolled loops of a trace by `Scan` layers."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ...graph import Graph, GraphBuilder, Node, Tensor, compose, rewrite
from ...graph.layers import Concat, Slice
from ...graph.scan import Scan
from ..editing import (
    Editor,
    ancestors,
    with_extra_outputs,
    with_unique_names,
    without_extra_outputs,
)
from ..loops.bodies import body_of
from .inferred_body import InferredBody, Trip
from .loop_search import find_loop
from .step_slices import with_results_joined_once, with_series_merged


def rerolled(graph: Graph, likely_states: Sequence[Tensor] = ()) -> Graph:
    """Roll up every loop that is found.

    Dead layers help, since the last trip of a pruned graph may be unlike the others, and then stays
    outside its loop. `likely_states` are constants that a loop may start from, such as a module's
    parameters.
    """
    dead = [
        node.outputs[0]
        for node in graph.nodes
        if not isinstance(node.layer, Slice) and not any(graph.consumers[y] for y in node.outputs)
    ]
    graph = with_results_joined_once(with_extra_outputs(graph, dead))
    graph = without_extra_outputs(graph, len(dead))
    while loop := find_loop(graph, likely_states):
        graph = _with_loop(graph, *loop)
    b = Editor()

    def rule(_: GraphBuilder, node: Node, inputs: tuple[Tensor | None, ...]) -> list[Tensor] | None:
        if not isinstance(node.layer, Concat):
            return None
        parts = with_series_merged(b, node.layer, [x for x in inputs if x])
        return [compose.concat(b, parts, node.layer.axis)]

    return with_unique_names(rewrite(graph.pruned(), rule, builder=b))


def _with_loop(graph: Graph, body: InferredBody, trips: Sequence[Trip]) -> Graph:
    """Replace the layers of these trips by one loop."""
    b, count = Editor(), len(trips)
    # Layers that also feed the loop stay, and so do the reshapes of the steps that it reads.
    sources = [each.source for each in body.series.values()]
    given = [*(trips[0][x] for x in body.states), *sources, *body.wholes.values()]
    before, steps = set(ancestors(given, graph.producers)), set(body.series)
    for node in body.builder.nodes:
        if node not in body.nodes and node.operands[0] in steps:
            steps.update(node.outputs)
    places = {
        trip[x]: (x, number)
        for number, trip in enumerate(trips)
        for x in body.builder.producers
        if trip[x].data is None and x not in steps and graph.producers[trip[x]] not in before
    }
    gone = {graph.producers[y] for y in places}
    needed = [
        (y, x, number)
        for y, (x, number) in places.items()
        if y in graph.outputs or not gone.issuperset(graph.consumers[y])
    ]
    ends = list(body.states.values())
    results = list(dict.fromkeys(x for _, x, n in needed if n < count - 1 or x not in ends))
    scan = Scan(
        body=body_of(
            (*body.states, *body.series, *body.wholes), body.builder.nodes, ends + results
        ),
        steps=count,
        carried=len(ends),
        sequences=len(body.series),
    )
    starts = [compose.broadcast_to(b, trips[0][x], x.shape) for x in body.states]
    sequences = [each.moved(1 - count).stacked(b, count) for each in body.series.values()]
    outputs = b.add(scan, *starts, *sequences, *body.wholes.values(), name="loop")
    new = {
        y: compose.take(b, outputs[len(ends) + results.index(x)], 0, number)
        if x in results
        else outputs[ends.index(x)]
        for y, x, number in needed
    }
    kept = [
        dataclasses.replace(node, inputs=tuple(x and new.get(x, x) for x in node.inputs))
        for node in graph.nodes
        if node not in gone
    ]
    # The loop takes the place of its last trip, and the layers around it keep their order.
    place = max(i for i, node in enumerate(graph.nodes) if node in gone) + 1 - len(gone)
    nodes = [*kept[:place], *b.nodes, *kept[place:]]
    producers = {y: node for node in nodes for y in node.outputs}
    return dataclasses.replace(
        graph,
        nodes=ancestors([node.outputs[0] for node in nodes], producers),
        outputs=tuple(new.get(y, y) for y in graph.outputs),
    )
