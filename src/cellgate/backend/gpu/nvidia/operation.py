"""What the tuned operations and their kernels have in common."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ....graph import DType, Node, Tensor
from ...kernels.code import Symbolic
from ...kernels.kernel import Call, Kernel, Operation
from ..kernels.source import GpuKernel
from . import ptx
from .ptx import NvidiaCode

_MOST_ELEMENTS = (1 << 31) - (1 << 16)  # indices have 32 bits, and a block may reach past the end


class TunedOperation(Operation):
    """An operation whose kernels are chosen by shape, and so are built when a plan needs them."""

    kernels = ()

    def suits(self, node: Node) -> bool:
        """Whether to use it for a bound node, in place of the portable operation."""
        return all(map(has_small_indices, (*node.operands, *node.outputs)))


def has_small_indices(x: Tensor) -> bool:
    return math.prod(x.sizes) < _MOST_ELEMENTS


@dataclass(frozen=True)
class NvidiaKernel(GpuKernel):
    def prelude(self) -> str:
        return ptx.PRELUDE


@dataclass(frozen=True)
class ResizedKernel(NvidiaKernel):
    """A portable kernel in blocks of another size, which reduces across threads with shuffles."""

    kernel: Kernel
    threads: int

    def new_code(self, max_threads: int) -> NvidiaCode:
        return NvidiaCode(self.threads)

    def signature(self) -> dict[str, DType | None]:
        return self.kernel.signature()

    def write(self, code: NvidiaCode, args: Mapping[str, Any], item: Symbolic) -> None:
        self.kernel.emit(code, args, item)


def resized(call: Call, elements: int) -> Call:
    """The call with a block size that suits items of so many elements."""
    threads = next((n for n in (32, 256) if elements <= 4 * n), 1024)
    return dataclasses.replace(call, kernel=ResizedKernel(call.kernel, threads))
