"""Variants of a graph that keep its nodes, and so its packed weights, but have other inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from . import compose
from .builder import GraphBuilder
from .graph import Graph
from .tensor import Tensor


def beside(graph: Graph) -> GraphBuilder:
    """A builder for further nodes, whose names are not the graph's."""
    builder = GraphBuilder()
    builder.reserve(node.name for node in graph.nodes)
    return builder


def fed_by(graph: Graph, builder: GraphBuilder, new: Mapping[Tensor, Tensor]) -> Graph:
    """The graph after the builder's inputs and nodes, reading `new` in place of its sources."""
    nodes = (
        node
        if new.keys().isdisjoint(node.inputs)
        else dataclasses.replace(node, inputs=tuple(x and new.get(x, x) for x in node.inputs))
        for node in graph.nodes
    )
    outputs = tuple(new.get(y, y) for y in graph.outputs)
    return Graph(
        tuple(builder.inputs), (*builder.nodes, *nodes), outputs, graph.output_names
    ).pruned()


def from_the_start(graph: Graph) -> Graph:
    """Each variable reads as its initial value, and is not written."""
    builder = beside(graph)
    builder.inputs += graph.inputs
    new = {
        v.read: compose.broadcast_to(
            builder, Tensor.exactly(v.initial, v.read.quantization), v.read.shape
        )
        for v in graph.variables
    }
    return fed_by(graph, builder, new)
