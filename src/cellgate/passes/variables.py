"""A variable that only holds a recurrent layer's state becomes that layer's own state."""

from __future__ import annotations

import dataclasses

import numpy as np

from ..graph import Graph, Tensor, Variable
from ..graph.layers import Recurrent
from .editing import Editor, readers
from .rules import simplify


def absorb_variables(graph: Graph) -> Graph:
    """Streams carry a layer's state whenever it starts from a constant, so nothing is lost."""
    b = Editor(graph)
    absorbed = [v for v in graph.variables if _is_state(b, graph, v)]
    if not absorbed:
        return graph
    given = {
        v.read: Tensor.of(np.broadcast_to(v.initial, v.read.sizes), v.read.quantization)
        for v in absorbed
    }
    kept = tuple(v for v in graph.variables if v not in absorbed)
    return simplify(dataclasses.replace(graph, variables=kept), given=given)


def _is_state(b: Editor, graph: Graph, variable: Variable) -> bool:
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
