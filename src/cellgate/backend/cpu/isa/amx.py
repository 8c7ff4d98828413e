"""Intel's AMX: eight tile registers, and an instruction that multiplies two of them in int8."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from dataclasses import replace

from ....arithmetic.primitives import Value
from ....graph.tensor import BOOL, INT16, INT32, UINT8
from ...kernels.code import Buffer, Symbolic
from ..llvm.values import typed
from . import x86

TILE_ROWS, TILE_BYTES = 16, 64  # at most; and of each row
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # Linux's numbers


class AmxCode(x86.X86Code):
    """Registers go by their numbers, and strides are in bytes."""

    def lookup(self, table: Value, index: Value) -> Value:
        """By gathers, which are fast on every processor with AMX, unlike on many older ones."""
        if table.dtype != INT32 or index.width % self.width:
            return super().lookup(table, index)
        zeros, every = (self.spread(self.literal(*x), self.width) for x in ((0, INT32), (1, BOOL)))

        def gather(lanes: Symbolic) -> Symbolic:
            operands = zeros, f"ptr {table.text}", lanes, every, "i32 4"
            return self.call("llvm.x86.avx512.mask.gather.dpi.512", INT32, self.width, *operands)

        return self.by_register(self.width, gather, index)

    def configure_tiles(self, heights: Sequence[Symbolic]) -> None:
        """Give each register its number of rows."""
        record = self.stack(UINT8, 64)
        self.store_vector(record, self.constant_vector([1, *[0] * 63], UINT8))  # palette 1
        for register, height in enumerate(heights):
            self.store(self.view(record + 16, INT16), register, TILE_BYTES)
            self.store(record + 48, register, self.cast(height, UINT8))
        self.writer.call("void", "llvm.x86.ldtilecfg", f"ptr {record.text}")

    def release_tiles(self) -> None:
        """So that the operating system need not save them."""
        self.writer.call("void", "llvm.x86.tilerelease")

    def zero_tile(self, register: int) -> None:
        self.writer.call("void", "llvm.x86.tilezero", f"i8 {register}")

    def load_tile(
        self, register: int, source: Buffer, stride: Symbolic, streams: bool = False
    ) -> None:
        """Data that `streams` is not wanted again soon, and leaves the first-level cache first."""
        operands = f"i8 {register}", f"ptr {source.text}", typed(stride)
        name = "llvm.x86.tileloaddt164" if streams else "llvm.x86.tileloadd64"
        self.writer.call("void", name, *operands)

    def store_tile(self, register: int, target: Buffer, stride: Symbolic) -> None:
        operands = f"i8 {register}", f"ptr {target.text}", typed(stride)
        self.writer.call("void", "llvm.x86.tilestored64", *operands)

    def dot_tiles(self, sums: int, rows: int, weights: int) -> None:
        """Add the product of uint8 rows and int8 weights, whose row i is group i of each column."""
        self.writer.call("void", "llvm.x86.tdpbusd", *(f"i8 {n}" for n in (sums, rows, weights)))


AMX = replace(
    x86.SETS[0],
    name="amx",
    code=AmxCode,
    features=(*x86.SETS[0].features, "amx-tile", "amx-int8"),
    matrix_tiles=True,
    block_rows=64,
    cache_bytes=2 << 20,
)


def permitted() -> bool:
    """Ask Linux to let this process use the tile registers. Other systems are not asked."""
    if sys.platform != "linux":
        return False
    numbers = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return bool(ctypes.CDLL(None).syscall(*numbers) == 0)
