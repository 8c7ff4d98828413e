"""The base class of the backends that generate kernels."""

from __future__ import annotations

from collections.abc import Iterator

from ...graph import Graph, Node
from ...graph.layers import Lstm
from ...graph.scan import nested_nodes
from ...graph.tensor import FLOAT64
from ...lowering.lstm_faults import needs_reference
from ..base import Backend
from .fusion import fuse


class KernelBackend(Backend):
    @classmethod
    def unsupported(cls, node: Node) -> Iterator[str]:
        layers = (inner.layer for inner in nested_nodes([node]))
        if any(isinstance(layer, Lstm) and needs_reference(layer) for layer in layers):
            yield "only the reference backend reproduces LiteRT's fault in this layer"
        if cls.name != "cpu" and any(x.dtype == FLOAT64 for x in (*node.operands, *node.outputs)):
            yield 'only the CPU computes in float64; add "cpu" to the list of backends'

    def optimize(self, graph: Graph) -> Graph:
        return fuse(graph)
