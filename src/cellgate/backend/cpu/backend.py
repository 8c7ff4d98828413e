"""The backend that compiles kernels for this processor with LLVM."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...graph import Graph, Node
from ...graph.layers import Reshape
from ..base import BlockLoop, Options, Plan, Shortcut
from ..kernels import memory
from ..kernels.backend import KernelBackend
from ..kernels.concat_fusion import fuse_concats
from ..kernels.copies import COPY, copy
from ..kernels.kernel import Operation
from .isa import host
from .kernels.matmul.gemm_selection import Target
from .kernels.operations import operation
from .llvm import compiler
from .runtime import entry, numpy_abi, replay, thread_pool
from .runtime.plan import CpuPlan


class CpuBackend(KernelBackend):
    name = "cpu"
    replays = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        numpy_abi.checked()
        self.isa = host.chosen()
        self.threads = min(
            options.threads or thread_pool.automatic_threads(), thread_pool.MOST_THREADS
        )
        self._spare = entry.new_spare()

    @property
    def description(self) -> str:
        return f"{self.isa.name}, {self.threads} thread{'s' * (self.threads > 1)}"

    def optimize(self, graph: Graph) -> Graph:
        return super().optimize(fuse_concats(graph))

    def prepare(self, node: Node) -> Operation | None:
        if isinstance(node.layer, Reshape):
            return None
        target = Target(self.isa, self.threads, self.options.float16, self.options.may_be_chunked)
        prepared = operation(node, target)
        for kernel in (*prepared.kernels, *COPY):
            compiler.kernel_address(self.isa, kernel)
        # What only a later shape may need, so that it need not wait for the compiler.
        replay.interpreter()
        if self.threads > 1:
            thread_pool.worker_address()
        return prepared

    def plan(self, graph: Graph, prepared: Mapping[str, Any]) -> Plan:
        layout = memory.lay_out(graph, prepared, copy, threads=self.threads)
        return CpuPlan(graph, layout, self.isa, self.threads, self._spare)

    def block_loop(self, loop: BlockLoop) -> Shortcut:
        from .runtime.block_loop import native_loop  # not needed for a first result

        return native_loop(loop, self._spare)
