"""Flattens nested concatenations, such as the result to which an unrolled loop appends."""

from __future__ import annotations

import dataclasses

from ..graph import Graph, Node, Tensor
from ..graph.layers import Concat


def join_once(graph: Graph) -> Graph:
    """Join each tensor once, from all its pieces.

    Only the last of a series of joins is rewritten, which keeps this linear in their number.
    """
    results = set(graph.results)
    inner = {
        y: node
        for node in graph.nodes
        if (y := node.outputs[0]) not in results
        and len(after := graph.consumers[y]) == 1
        and isinstance(node.layer, Concat)
        and isinstance(after[0].layer, Concat)
        and node.layer.axis == after[0].layer.axis
    }

    def flat(node: Node) -> Node:
        parts: list[Tensor | None] = []
        pending = list(reversed(node.inputs))
        while pending:
            if (x := pending.pop()) and x in inner:
                pending += reversed(inner[x].inputs)
            else:
                parts.append(x)
        return dataclasses.replace(node, inputs=tuple(parts))

    nodes = (flat(node) for node in graph.nodes if node.outputs[0] not in inner)
    return dataclasses.replace(graph, nodes=tuple(nodes)) if inner else graph
