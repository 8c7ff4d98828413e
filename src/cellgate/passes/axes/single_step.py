"""Frees the step of a one-step file that keeps its own state: many steps equal as many calls."""

from __future__ import annotations

from ...graph import Graph, Node, Tensor
from ...graph.layers import Movement, Recurrent, Reshape
from ..editing import dependents
from .axis_maps import Axis, recurrent_map
from .recurrences import takes_one_step
from .resizing import freed
from .solver import Conflict, solve


def with_repeated_step(graph: Graph) -> Graph:
    """Free the step if only recurrent layers link the calls, and each hands on its state."""
    layers = {n: n.layer for n in graph.nodes if isinstance(n.layer, Recurrent)}
    keeping = [node for node, layer in layers.items() if _keeps_state(graph, node, layer)]
    if graph.variables or not keeping or not all(takes_one_step(n, layers[n]) for n in keeping):
        return graph
    along = {node: recurrent_map(node, layer, time=True) for node, layer in layers.items()}
    try:
        placement = solve(graph, Axis("calls", 1), keeping[0], [along[keeping[0]]])
    except Conflict:
        return graph
    stepping = {node for node in layers if placement.maps.get(node) == (along[node],)}
    stateful = {node for node, layer in layers.items() if layer.stateful or layer.variable_tensors}
    return freed(placement) if stepping == set(keeping) >= stateful else graph


def _keeps_state(graph: Graph, node: Node, layer: Recurrent) -> bool:
    """Whether its state stays in the layer, or passes from inputs to outputs with no other use."""
    ends = [_copies(graph, end) for end in node.outputs[1:]]
    if not all(_only_moves(reader) for end in ends for x in end for reader in graph.consumers[x]):
        return False
    if layer.stateful:
        return True
    given = [_copies(graph, x) for x in graph.inputs]
    states = {y for group in given if _is_only_initial_state(graph, group) for y in group}
    starts = layer.operands(node.inputs)[:-1]
    return states.issuperset(starts) and not any(end.isdisjoint(graph.outputs) for end in ends)


def _is_only_initial_state(graph: Graph, tensors: set[Tensor]) -> bool:
    return tensors.isdisjoint(graph.outputs) and all(
        _only_moves(node) or (isinstance(node.layer, Recurrent) and node.inputs[0] is not x)
        for x in tensors
        for node in graph.consumers[x]
    )


def _only_moves(node: Node) -> bool:
    return isinstance(node.layer, Movement | Reshape)


def _copies(graph: Graph, x: Tensor) -> set[Tensor]:
    """Return x, and every tensor that layers make from it by moving elements."""
    return dependents(graph, [x], lambda node: node.operands if _only_moves(node) else ())
