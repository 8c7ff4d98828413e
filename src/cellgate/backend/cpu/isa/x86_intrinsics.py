"""LLVM's names for x86's vector instructions, at each register width."""

from collections.abc import Iterable
from functools import partial

from ....arithmetic.primitives import Value
from ....graph.tensor import FLOAT32, INT16
from ...kernels.code import Symbolic
from ..llvm.code import LlvmCode


def _widths(*names: str) -> dict[int, str]:
    """An instruction's intrinsics by the register's bytes."""
    return {16 << i: f"llvm.x86.{name}" for i, name in enumerate(names)}


BY_SIZE = {
    "pmaddwd": _widths("sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512"),
    "pmaddubsw": _widths("ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"),
    "packssdw": _widths("sse2.packssdw.128", "avx2.packssdw", "avx512.packssdw.512"),
    "pmulhrsw": _widths("ssse3.pmul.hr.sw.128", "avx2.pmul.hr.sw", "avx512.pmul.hr.sw.512"),
    "pmulhw": _widths("sse2.pmulh.w", "avx2.pmulh.w", "avx512.pmulh.w.512"),
    "pavgw": _widths("sse2.pavg.w", "avx2.pavg.w", "avx512.pavg.w.512"),
    "psignw": _widths("ssse3.psign.w.128", "avx2.psign.w"),
    "vpermd": {32: "llvm.x86.avx2.permd", 64: "llvm.x86.avx512.permvar.si.512"},
    "vpermw": _widths(*(f"avx512.permvar.hi.{bits}" for bits in (128, 256, 512))),
}


class X86Intrinsics(LlvmCode):
    def on_words(self, instruction: str, *operands: Value) -> Symbolic:
        """Apply an instruction on int16 lanes to values of any width."""
        width = self.register_width(*operands)
        one = partial(self.call, BY_SIZE[instruction][2 * width], INT16, width)
        return self.by_register(width, one, *operands)

    def entries(self, table: Iterable[float], index: Symbolic) -> Symbolic:
        """On AVX-512, look up the low five bits of each lane in 32 constants."""
        low, high = self.split(self.constant_vector(table, FLOAT32), 16)
        permute = partial(self.call, "llvm.x86.avx512.vpermi2var.ps.512", FLOAT32, 16, low)
        return self.by_register(16, lambda lanes: permute(lanes, high), index)

    def scaled_by_octaves(self, x: Symbolic, octaves: Symbolic) -> Symbolic:
        """On AVX-512, x * 2**floor(octaves)."""
        scale = partial(self.call, "llvm.x86.avx512.mask.scalef.ps.512", FLOAT32, 16)
        return self.by_register(16, lambda a, b: scale(a, b, a, "i16 -1", "i32 4"), x, octaves)

    def fenced(self, x: Symbolic) -> Symbolic:
        """The same value, hidden from LLVM, which would regroup sums into more instructions."""
        same: Symbolic = self.bitcast(
            self.intrinsic("arithmetic.fence", self.bitcast(x, FLOAT32)), x.dtype
        )
        return same
