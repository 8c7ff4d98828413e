"""Cuts a graph where data decides a length, into parts whose lengths follow from their inputs."""

from __future__ import annotations

import dataclasses
import graphlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..errors import ModelError
from .graph import Graph, Node
from .layers import Measure
from .tensor import Tensor


class Stage(NamedTuple):
    """The graph takes the values of `reads`, and then the inputs of the whole graph.

    Its outputs are tensors of the whole graph, or in the last stage that graph's outputs. A
    measured length comes in as an input of its name, which makes it a control.
    """

    reads: tuple[Tensor, ...]
    graph: Graph


def stages(graph: Graph) -> list[Stage]:
    if not graph.measures:
        return [Stage((), graph)]
    levels = _levels(graph)
    last = max(levels[node] for node in graph.measures) + 1
    layers = [node for node in graph.nodes if not isinstance(node.layer, Measure)]
    found = []
    for level in range(last + 1):
        nodes = [node for node in layers if levels[node] == level]
        later = [node for node in layers if levels[node] > level]
        wanted = {*graph.results, *_operands(later), *_operands(graph.measures)}
        made = tuple(y for node in nodes for y in node.outputs if y in wanted)
        names = tuple(graph.producers[y].name for y in made)
        unchanged = tuple(dataclasses.replace(v, written=v.read) for v in graph.variables)
        part = Graph(graph.inputs, tuple(nodes), made, names, unchanged)
        if level == last:
            part = dataclasses.replace(graph, nodes=tuple(nodes))
        found.append(_stage(part, graph, [m for m in graph.measures if levels[m] < level]))
    return found


def _operands(nodes: Iterable[Node]) -> list[Tensor]:
    return [x for node in nodes for x in node.operands]


def _levels(graph: Graph) -> dict[Node, int]:
    """How many measurements, one after another, each node has to wait for."""
    measures = {s: node for node in graph.measures for s in node.layer.symbols()}
    needs = {
        node: [
            *(graph.producers[x] for x in node.operands if x in graph.producers),
            *(measures[s] for s in node.layer.symbols() if measures.get(s, node) is not node),
        ]
        for node in graph.nodes
    }
    levels: dict[Node, int] = {}
    try:
        for node in graphlib.TopologicalSorter(needs).static_order():
            waits = (levels[other] + isinstance(other.layer, Measure) for other in needs[node])
            levels[node] = max(waits, default=0)
    except graphlib.CycleError:
        raise ModelError("a length depends on itself") from None
    return levels


def _stage(part: Graph, whole: Graph, measures: Sequence[Node]) -> Stage:
    used = dict.fromkeys((*_operands(part.nodes), *part.results))
    earlier = [x for x in used if x in whole.producers and x not in part.producers]
    new = {x: x.as_input(f"earlier result {i}") for i, x in enumerate(earlier)}
    controls = [m.operands[0].as_input(s.name) for m in measures for s in m.layer.symbols()]
    graph = dataclasses.replace(
        part,
        inputs=(*new.values(), *controls, *part.inputs),
        nodes=tuple(
            dataclasses.replace(node, inputs=tuple(x and new.get(x, x) for x in node.inputs))
            for node in part.nodes
        ),
        outputs=tuple(new.get(y, y) for y in part.outputs),
        variables=tuple(
            dataclasses.replace(v, written=new.get(v.written, v.written)) for v in part.variables
        ),
    )
    return Stage((*earlier, *_operands(measures)), graph)
