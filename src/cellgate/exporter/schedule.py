"""A model's kernel calls and memory, for one target and one set of shapes."""

from __future__ import annotations

from collections.abc import Iterator

from ..backend.cpu.backend import CpuBackend
from ..backend.cpu.kernels import operations as cpu
from ..backend.cpu.kernels.matmul import gemm_selection
from ..backend.embedded import arena
from ..backend.embedded import operations as embedded
from ..backend.kernels import fusion, memory
from ..backend.kernels.copies import copy
from ..backend.kernels.kernel import Operation
from ..errors import UnsupportedError
from ..graph import Graph, Node, binding
from ..graph.layers import Reshape
from ..session import placement
from .targets import Target


def check(graph: Graph) -> None:
    if reasons := [*placement.support(graph, [CpuBackend]).reasons, *_objections(graph)]:
        raise UnsupportedError("\n".join(reasons))


def _objections(graph: Graph) -> Iterator[str]:
    for position in binding.controls(graph):
        name = graph.inputs[position].name
        yield f"input {name!r} steers shapes or branches: give it a value with `fixed` when loading"


def lay_out(graph: Graph, target: Target) -> memory.MemoryPlan:
    def operation(node: Node) -> Operation:
        if target.core:
            return embedded.operation(node, target.core)
        assert target.isa
        return cpu.operation(node, gemm_selection.Target(target.isa))

    if target.core:
        graph = arena.in_lowest_peak_order(fusion.fuse(embedded.prepared(graph)))
    else:
        graph = fusion.fuse(graph)
    nodes = (node for node in graph.nodes if not isinstance(node.layer, Reshape))
    operations = {node.name: operation(node) for node in nodes}
    return memory.lay_out(graph, operations, copy, target.alignment, allocate=arena.allocate)
