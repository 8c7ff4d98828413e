"""What the backends that generate kernels have in common."""

from __future__ import annotations

from collections.abc import Iterator

from ...graph import Graph, Node
from ...graph.layers import Lstm
from ...lowering.faults import needs_reference
from ..base import Backend
from .fusion import fuse


class KernelBackend(Backend):
    @classmethod
    def unsupported(cls, node: Node) -> Iterator[str]:
        if isinstance(node.layer, Lstm) and needs_reference(node.layer):
            yield "only the reference backend reproduces LiteRT's fault in this layer"

    def optimize(self, graph: Graph) -> Graph:
        return fuse(graph)
