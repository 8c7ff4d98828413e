"""x86-64's instruction sets."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from ...arithmetic.lanes import Multiplier, ShortMultiplier, Value
from ...graph.tensor import FLOAT32, INT8, INT16, INT32, INT64, UINT8
from ..kernels.code import Symbolic
from .code import LlvmCode
from .isa import InstructionSet


class X86Code(LlvmCode):
    def dot(self, sums: Symbolic, rows: Symbolic, weights: Symbolic) -> Symbolic:
        if weights.dtype == INT8:
            name = f"llvm.x86.avx512.vpdpbusd.{8 * self.isa.bytes}"
            return self.call(name, INT32, sums.width, sums, self.bitcast(rows, INT8), weights)
        # vpmaddubsw would take bytes as they are, but it saturates.
        name = _BY_SIZE["pmaddwd"][self.isa.bytes]
        return sums + self.call(name, INT32, sums.width, self.bitcast(rows, INT16), weights)

    def translate(self, table: Value, x: Value) -> Value:
        """Fetches the word of the table that holds the entry, and shifts the entry down."""
        lanes, size = self.isa.lanes, table.dtype.itemsize
        if x.width != lanes or size * x.dtype.itemsize != 1:
            return super().translate(table, x)
        index, words = self.cast(self.cast(x, UINT8), INT32), self.view(table, INT32)
        if lanes == 16:
            a, b, c, d = (self.load_vector(words + 16 * i, 16) for i in range(4))
            permute = partial(self.call, "llvm.x86.avx512.vpermi2var.d.512", INT32, 16)
            word = self.where(index > 127, permute(c, index >> 2, d), permute(a, index >> 2, b))
        else:
            every = self.spread(self.literal(-1, INT32), lanes)
            operands = every, f"ptr {words.text}", index >> 2, every, "i8 4"
            word = self.call("llvm.x86.avx2.gather.d.d.256", INT32, lanes, *operands)
        return self.cast(word >> ((index & 3) << 3), table.dtype)

    def estimated(
        self, estimate: Callable[[], tuple[Value, Value]], exact: Callable[[], Value]
    ) -> Value:
        value, doubt = estimate()
        result = self.variable(value)
        with self.when(self.intrinsic("expect", self.across("max", doubt), False)):
            result.set(exact())
        return result.get()

    def high_product(self, a: Value, b: Value) -> Value:
        x, y = self.alike(a, b)
        size = min(x.width * x.dtype.itemsize, self.isa.bytes)
        if x.dtype == INT16 and size >= 16:
            name = _BY_SIZE["pmulhrsw"][size]
            return self.by_register(size // 2, partial(self.call, name, INT16, size // 2), x, y)
        if x.dtype == INT32 and size >= 16:
            uniform = not isinstance(b, Symbolic) or b.width == 1
            return self.by_register(size // 4, partial(self._high_product32, uniform), x, y)
        return super().high_product(a, b)

    def saturate(self, x: Value, dtype: DTypeLike) -> Value:
        lanes = self.isa.lanes
        if x.dtype != INT32 or dtype != INT16 or x.width % (2 * lanes):
            return super().saturate(x, dtype)

        def packed(pair: Symbolic) -> Symbolic:
            mixed = self.call(
                _BY_SIZE["packssdw"][self.isa.bytes], INT16, 2 * lanes, *self.split(pair, lanes)
            )
            quads = self.bitcast(mixed, INT64)  # they come from the two halves in turn
            order = [*range(0, quads.width, 2), *range(1, quads.width, 2)]
            result: Symbolic = self.bitcast(self.shuffle(quads, quads, order), INT16)
            return result

        return self.by_register(2 * lanes, packed, x)

    def scaled_product(self, gate: Value, x: Value, bits: int) -> Value:
        """On magnitudes, where ties go up, and without leaving 16 bits."""
        if not 15 <= bits <= 30:
            return super().scaled_product(gate, x, bits)
        if bits == 15:
            magnitude = self.high_product(self.where(x < 0, -gate, gate), x)
        else:
            a, b = (
                self.cast(self.cast(v, np.uint16), np.uint32) for v in (gate + gate, self.abs(x))
            )
            magnitude = self.high_product(self.cast(a * b >> 16, INT16), 1 << (30 - bits))
        return self.where(x < 0, -magnitude, magnitude)

    def rescale(self, x: Value, by: Multiplier) -> Value:
        if isinstance(by, ShortMultiplier) and self.isa.bytes == 64:
            return self._rescale_in_float(x, by, away=True)
        return super().rescale(x, by)

    def rescale_half_up(self, x: Value, by: Multiplier) -> Value:
        if isinstance(by, ShortMultiplier) and self.isa.bytes == 64:
            return self._rescale_in_float(x, by, away=False)
        return super().rescale_half_up(x, by)

    def _rescale_in_float(self, x: Symbolic, by: Multiplier, away: bool) -> Symbolic:
        """Both roundings of M come to floor(x * real + 1/2 ± 2**-(right + 1)), minus for M's x < 0.

        A fused multiply-add is exact until its one rounding; rounding down keeps its floor.
        """

        def power(exponent: Value) -> Value:
            return self.bitcast((exponent + 127) << 23, FLOAT32)

        def floored(x: Symbolic, real: Symbolic, nudge: Symbolic) -> Symbolic:
            down = "i32 9"
            total = self.call("llvm.x86.avx512.vfmadd.ps.512", FLOAT32, 16, x, real, nudge, down)
            unmasked = self.spread(self.literal(0, INT32), 16), "i16 -1"
            return self.call("llvm.x86.avx512.mask.cvtps2dq.512", INT32, 16, total, *unmasked, down)

        real = self.cast(by.mantissa, FLOAT32) * power(by.left - by.right - 31)
        carry = self.where(by.right > 0, power(-1 - by.right), 0.0)
        whole, nudge = self.cast(x, FLOAT32), 0.5 + carry
        if away:  # a whole number lies outside both nudges, so clamping its bits picks one
            bits = (self.bitcast(v, INT32) for v in (whole, 0.5 - carry, nudge))
            nudge = self.bitcast(self.clamp(*bits), FLOAT32)
        return self.by_register(16, floored, whole, real, nudge)

    def _high_product32(self, uniform: bool, a: Symbolic, b: Symbolic) -> Symbolic:
        """vpmuldq multiplies the even lanes; bits 31 to 62 of each product are wanted."""
        even, odd = (
            self._even_lanes(self._shifted(a, i))
            * self._even_lanes(b if uniform else self._shifted(b, i))
            + (1 << 30)
            for i in (0, 1)
        )
        low = self.bitcast(self.bitcast(even, np.uint64) >> 31, INT32)
        high = self.bitcast(odd + odd, INT32)
        return self.shuffle(low, high, (i + i % 2 * a.width for i in range(a.width)))

    def _shifted(self, x: Symbolic, odd: int) -> Symbolic:
        return self.shuffle(x, x, (i | 1 for i in range(x.width))) if odd else x

    def _even_lanes(self, x: Symbolic) -> Symbolic:
        extended: Symbolic = (self.bitcast(x, INT64) << 32) >> 32
        return extended


_BY_SIZE = {
    "pmaddwd": {
        16: "llvm.x86.sse2.pmadd.wd",
        32: "llvm.x86.avx2.pmadd.wd",
        64: "llvm.x86.avx512.pmaddw.d.512",
    },
    "packssdw": {32: "llvm.x86.avx2.packssdw", 64: "llvm.x86.avx512.packssdw.512"},
    "pmulhrsw": {
        16: "llvm.x86.ssse3.pmul.hr.sw.128",
        32: "llvm.x86.avx2.pmul.hr.sw",
        64: "llvm.x86.avx512.pmul.hr.sw.512",
    },
}
_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_narrow = partial(
    InstructionSet,
    code=X86Code,
    bytes=32,
    masks_from=4,
    tile_rows=6,
    tile_vectors=2,
    stage_vectors=2,
)
_wide = partial(_narrow, bytes=64, masks_from=1, tile_vectors=4, stage_vectors=5)

# Best first.
SETS = (
    _wide(name="avx512vnni", features=(*_AVX512, "avx512vnni"), operand=UINT8),
    _wide(name="avx512", features=_AVX512),
    _narrow(name="avxvnni", features=(*_AVX2, "avxvnni"), operand=UINT8),
    _narrow(name="avx2", features=_AVX2),
)
