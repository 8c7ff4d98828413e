"""Fetching the next panel of weights while the rows are multiplied by this one."""

from __future__ import annotations

from ....kernels.code import Buffer, Symbolic
from ...llvm.code import LlvmCode

_LINE = 64  # bytes


class Prefetcher:
    """Spreads `size` bytes over `count` prefetches, or covers as much of them as those can."""

    def __init__(self, code: LlvmCode, start: Buffer, size: Symbolic, count: Symbolic) -> None:
        self._code, self._next = code, code.variable(code.address(start))
        self._step = code.minimum(size // code.maximum(count, 1) + 1, _LINE)

    def fetch(self, count: int = 1) -> None:
        for _ in range(count):
            self._code.prefetch(self._code.pointer(self._next.get(), "uint8"))
            self._next.set(self._next.get() + self._step)
