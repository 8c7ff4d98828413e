"""The variants of a graph that a session runs: they differ in what goes in and what comes out.

The model's own nodes keep their names and layers, so all variants share their packed weights.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from ..graph import DType, Graph, GraphBuilder, Tensor, compose
from ..graph.layers import Convert
from ..graph.tensor import FLOAT32


def beside(graph: Graph) -> GraphBuilder:
    """A builder for further nodes, whose names are not the graph's."""
    builder = GraphBuilder()
    builder.reserve(node.name for node in graph.nodes)
    return builder


def fed_by(graph: Graph, builder: GraphBuilder, new: Mapping[Tensor, Tensor]) -> Graph:
    """The graph after the builder's inputs and nodes, reading `new` in place of its sources."""
    nodes = (
        dataclasses.replace(node, inputs=tuple(x and new.get(x, x) for x in node.inputs))
        for node in graph.nodes
    )
    outputs = tuple(new.get(y, y) for y in graph.outputs)
    return Graph(
        tuple(builder.inputs), (*builder.nodes, *nodes), outputs, graph.output_names
    ).pruned()


def with_float_inputs(graph: Graph, dtypes: Sequence[DType]) -> Graph:
    """Quantize the inputs that come as floats."""
    builder, new = beside(graph), {}
    for x, dtype in zip(graph.inputs, dtypes, strict=True):
        builder.inputs.append(x if dtype == x.dtype else Tensor(x.shape, dtype, name=x.name))
        if dtype != x.dtype:
            layer = Convert(dtype=x.dtype, output=x.quantization, ties_to_even=True)
            new[x] = builder.one(layer, builder.inputs[-1], name=f"input {x.name}")
    return fed_by(graph, builder, new)


def with_float_outputs(graph: Graph) -> Graph:
    builder = beside(graph)
    outputs = tuple(
        builder.one(Convert(dtype=FLOAT32), y, name=f"output {name}") if y.quantization else y
        for name, y in zip(graph.output_names, graph.outputs, strict=True)
    )
    return dataclasses.replace(graph, nodes=(*graph.nodes, *builder.nodes), outputs=outputs)


def from_the_start(graph: Graph) -> Graph:
    """Each variable reads as its initial value, and is not written."""
    builder = beside(graph)
    builder.inputs += graph.inputs
    new = {
        v.read: compose.broadcast_to(
            builder, Tensor.of(v.initial, v.read.quantization), v.read.shape
        )
        for v in graph.variables
    }
    return fed_by(graph, builder, new)
