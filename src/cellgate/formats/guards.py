"""Guards: conditions on the input lengths, outside which a graph differs from its source."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from ..graph import Dim, Graph
from ..graph.layers import Require
from ..graph.variants import beside


def with_guards(graph: Graph, guards: Iterable[tuple[Dim, str]]) -> Graph:
    """The graph, which raises each message at the lengths where its condition is 0."""
    builder, outputs = beside(graph), graph.outputs
    for condition, message in guards:
        require = Require(condition=condition, message=message)
        outputs = tuple(builder.one(require, y) for y in outputs)
    return dataclasses.replace(graph, nodes=(*graph.nodes, *builder.nodes), outputs=outputs)
