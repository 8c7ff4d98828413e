"""Changes to a graph, before and after quantizing, that leave its results as they were."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..graph import Dim, Graph, GraphBuilder, Node, Size, Tensor, dims, rewrite
from ..graph.layers import Elementwise, LayerNorm, Reduce
from ..graph.tensor import FLOAT32
from .abilities import function_of
from .samples import Samples


def without_layer_norms(graph: Graph) -> Graph:
    """Each is spelled out in steps for which the runtimes have integer kernels."""

    def rule(
        builder: GraphBuilder, node: Node, inputs: Sequence[Tensor | None]
    ) -> Sequence[Tensor] | None:
        layer, x = node.layer, inputs[0] if inputs else None
        if not isinstance(layer, LayerNorm) or x is None or x.dtype != FLOAT32:
            return None

        def step(function: str, *operands: Tensor) -> Tensor:
            mean = Reduce(function="mean", axes=(operands[0].rank - 1,))
            made = mean if function == "mean" else Elementwise(function=function)
            return builder.one(made, *operands, name=f"{node.name} {function}")

        mean = step("mean", x)
        variance = step("mean", step("squared_difference", x, mean))
        gain = step("rsqrt", step("add", variance, Tensor.of(np.float32(layer.epsilon))))
        scaled = step("multiply", step("multiply", step("subtract", x, mean), gain), layer.weights)
        return builder.add(Elementwise(function="add"), scaled, layer.bias, name=node.name)

    return rewrite(graph, rule)


def without_constant_divisors(graph: Graph) -> Graph:
    """The runtimes multiply integers well, and divide them badly."""

    def multiplying(node: Node) -> Node:
        if function_of(node) != "divide" or node.dtype != FLOAT32:
            return node
        x, divisor = node.operands
        if divisor.data is None or not (np.abs(divisor.data) > 1e-30).all():
            return node
        layer = node.layer.replace(function="multiply")
        return dataclasses.replace(node, layer=layer, inputs=(x, Tensor.of(1 / divisor.data)))

    return dataclasses.replace(graph, nodes=tuple(map(multiplying, graph.nodes)))


def with_usual_lengths(graph: Graph, samples: Samples) -> Graph:
    """A free axis without a usual length, at which to save, takes the samples' commonest."""
    shapes = Counter(tuple(array.shape for array in sample) for sample in samples.kept)
    ((commonest, _),) = shapes.most_common(1)
    by_name = {x.name: shape for x, shape in zip(samples.inputs, commonest, strict=True)}

    def axis(dim: Dim, length: int) -> Dim:
        unset = isinstance(dim, Size) and dims.usual(dim) is None
        return dims.free(repr(dim), length) if unset else dim

    inputs = {
        x: dataclasses.replace(x, shape=tuple(map(axis, x.shape, by_name[x.name])))
        for x in graph.inputs
        if x.name in by_name
    }
    return rewrite(graph, lambda *_: None, inputs)
