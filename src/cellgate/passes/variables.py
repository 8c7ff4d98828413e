"""Passes over a graph's variables, which drop dead ones and make others a layer's own state."""

from __future__ import annotations

import dataclasses

import numpy as np

from ..graph import Graph, Tensor, Variable
from ..graph.layers import Recurrent
from .editing import Editor, readers, with_layers
from .rules import simplify


def live_variables(graph: Graph) -> Graph:
    """Drop the variables that reach no output, such as the seeds of Keras's dropout layers."""
    live: tuple[Variable, ...] = ()
    while True:
        trimmed = dataclasses.replace(graph, variables=live).pruned()
        read = {*trimmed.results, *(x for node in trimmed.nodes for x in node.operands)}
        needed = tuple(v for v in graph.variables if v.read in read)
        if needed == live:
            return trimmed
        live = needed


def absorb_variables(graph: Graph) -> Graph:
    """Make a recurrent layer stateful if its whole state is in variables that only it uses."""
    graph = live_variables(graph)
    b = Editor(graph)
    ends = {b.unreshaped(v.written): v for v in graph.variables if _is_state(b, graph, v)}
    owners = {node for end in ends if ends.keys() >= set((node := b.producers[end]).outputs[1:])}
    absorbed = [v for end, v in ends.items() if b.producers[end] in owners]
    if not absorbed:
        return graph
    given = {
        v.read: Tensor.exactly(np.broadcast_to(v.initial, v.read.sizes), v.read.quantization)
        for v in absorbed
    }
    kept = tuple(v for v in graph.variables if v not in absorbed)
    graph = with_layers(graph, lambda n: n.layer.replace(stateful=True) if n in owners else None)
    return simplify(dataclasses.replace(graph, variables=kept), given=given)


def _is_state(b: Editor, graph: Graph, variable: Variable) -> bool:
    """Whether a variable is only read as one state of a forward layer, and set to its new value."""
    end = b.unreshaped(variable.written)
    node = b.producers.get(end)
    if not node or not isinstance(layer := node.layer, Recurrent) or layer.reverse:
        return False
    starts = dict(zip(node.outputs[1:], layer.operands(node.inputs), strict=False))
    start = starts.get(end)
    return (
        start is not None
        and b.unreshaped(start) is variable.read
        and readers(graph, variable.read) == [node]
        and isinstance(variable.read.size, int)
    )
