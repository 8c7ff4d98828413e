"""Which operation runs each layer on a microcontroller."""

from __future__ import annotations

import dataclasses

from ...graph import Graph, Node
from ...graph.layers import Conv, Dense, Recurrent
from ...graph.scan import Scan
from ..kernels import operations
from ..kernels.kernel import Operation
from ..kernels.loops import LoopOperation
from . import activations
from .chains import Chain, with_chains
from .code import EmbeddedCode
from .conv import EmbeddedConvOperation, WithEpilogue
from .pipeline import PipelineOperation
from .recurrent import RecurrentOperation

ALIGNMENT = 8  # bytes, of every buffer: enough for int64


def prepared(graph: Graph) -> Graph:
    """Rewrite the layers into the forms that take the least memory. This comes before fusion."""
    graph = with_chains(graph)
    return dataclasses.replace(graph, nodes=tuple(map(_compact, graph.nodes)))


def _compact(node: Node) -> Node:
    layer = node.layer
    if isinstance(layer, Scan):
        return dataclasses.replace(node, layer=layer.replace(body=prepared(layer.body)))
    if isinstance(layer, Dense | Conv) and node.outputs[0].quantization:
        return dataclasses.replace(node, layer=WithEpilogue(inner=layer))
    return activations.without_large_table(node)


def operation(node: Node, core: type[EmbeddedCode]) -> Operation:
    if isinstance(node.layer, Recurrent):
        return RecurrentOperation(node, core)
    if isinstance(node.layer, Dense | Conv | WithEpilogue):
        return EmbeddedConvOperation(node, core)
    if isinstance(node.layer, Chain):
        return PipelineOperation(lambda step: operation(_compact(step), core))
    if isinstance(node.layer, Scan):
        return LoopOperation(node, lambda inner: operation(inner, core), ALIGNMENT)
    return operations.operation(node)
