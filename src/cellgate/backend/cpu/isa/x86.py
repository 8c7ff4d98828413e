"""x86-64's instruction sets."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from ....arithmetic.activations16 import Activations16
from ....arithmetic.primitives import Multiplier, NarrowMultiplier, Value
from ....graph import DType
from ....graph.tensor import FLOAT32, INT8, INT16, INT32, INT64, UINT8
from ...kernels.code import Buffer, Symbolic
from ..llvm.instruction_set import InstructionSet
from ..llvm.processor import SIGN_MAGNITUDE
from . import x86_float, x86_int32
from .x86_activations import X86Activations
from .x86_intrinsics import BY_SIZE, X86Intrinsics


class X86Code(X86Intrinsics):
    def load_group(self, row: Buffer) -> Symbolic:
        if row.dtype != SIGN_MAGNITUDE:
            return super().load_group(row)
        return self.join([self.load_group(self.view(row, INT32) + i) for i in (0, 1)])

    def load_weights(self, packed: Buffer, operand: DType) -> Symbolic:
        if operand != SIGN_MAGNITUDE:
            return super().load_weights(packed, operand)
        # Volatile, or LLVM would keep them for the next row, and push sums out of registers.
        return self.load_vector(self.view(packed, INT8), self.isa.bytes, volatile=True)

    def add_neighbours(self, sums: Symbolic, words: Symbolic) -> Symbolic:
        """Add each two neighbouring int16 to an int32 lane."""
        return self.dot(sums, words, self.spread(self.literal(1, INT16), words.width))

    def byte_products(self, unsigned: Symbolic, signed: Symbolic) -> Symbolic:
        """The sums of neighbouring products, saturated to int16."""
        name = BY_SIZE["pmaddubsw"][self.isa.bytes]
        return self.call(name, INT16, signed.width // 2, self.bitcast(unsigned, INT8), signed)

    def dot(self, sums: Symbolic, rows: Symbolic, weights: Symbolic) -> Symbolic:
        size, lanes = self.isa.bytes, sums.width
        if rows.width > lanes and weights.dtype == INT8:
            # vpmaddubsw saturates, but never on magnitudes up to 128.
            magnitudes, signs = self.split(self.bitcast(rows, INT8), size)
            return self.add_neighbours(sums, self.byte_products(magnitudes, weights ^ signs))
        if weights.dtype == INT8:
            # LLVM 20 takes the bytes only as int32 lanes, a form that later versions upgrade.
            operands = (self.bitcast(x, INT32) for x in (rows, weights))
            return self.call(f"llvm.x86.avx512.vpdpbusd.{8 * size}", INT32, lanes, sums, *operands)
        name = BY_SIZE["pmaddwd"][size]
        return sums + self.call(name, INT32, lanes, self.bitcast(rows, INT16), weights)

    def permute(self, value: Symbolic, lanes: Symbolic) -> Symbolic:
        return self.call(BY_SIZE["vpermd"][self.isa.bytes], value.dtype, value.width, value, lanes)

    def store_partial(self, buffer: Buffer, value: Symbolic, count: Symbolic) -> None:
        """Without AVX-512, store pieces of falling size, since AMD's masked stores are slow."""
        if self.isa.bytes == 64 or value.width < 4:
            super().store_partial(buffer, value, count)
            return
        while value.width > 1:
            half = value.width // 2
            low, high = (
                self.split(value, half) if half > 1 else (self.lane(value, i) for i in (0, 1))
            )
            with self.when(count & half != 0):
                self.store_vector(buffer, low)
            buffer, value = buffer + (count & half), self.where(count & half != 0, high, low)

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

    def transcendental(self, function: str, *operands: Value) -> Value:
        x = self.alike(*operands)[0]
        if self.isa.bytes == 64 and function in x86_float.FUNCTIONS and x.dtype == FLOAT32:
            return x86_float.in_whole_registers(self, function, x)
        return super().transcendental(function, *operands)

    def activations16(self, a: Value) -> Activations16:
        return X86Activations(self) if self.register_width(a) else super().activations16(a)

    def high_product(self, a: Value, b: Value) -> Value:
        width = self.register_width(a, b)
        if not width:
            return super().high_product(a, b)
        if a.dtype == INT16:
            return self.on_words("pmulhrsw", a, b)
        return x86_int32.high_product(self, width, a, b)

    def saturate(self, x: Value, dtype: DTypeLike) -> Value:
        lanes = self.isa.lanes
        if x.dtype != INT32 or dtype != INT16 or x.width % (2 * lanes):
            return super().saturate(x, dtype)

        def packed(pair: Symbolic) -> Symbolic:
            mixed = self.call(
                BY_SIZE["packssdw"][self.isa.bytes], INT16, 2 * lanes, *self.split(pair, lanes)
            )
            quads = self.bitcast(mixed, INT64)  # they come from the two halves in turn
            order = [*range(0, quads.width, 2), *range(1, quads.width, 2)]
            result: Symbolic = self.bitcast(self.shuffle(quads, quads, order), INT16)
            return result

        return self.by_register(2 * lanes, packed, x)

    def scaled_product(self, gate: Value, x: Value, bits: int) -> Value:
        """Multiplies magnitudes, whose ties round up, and so needs only 16-bit instructions."""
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
        if isinstance(by, NarrowMultiplier) and (width := self.register_width(x)):
            return x86_int32.rescale(self, width, x, by, away=True)
        return super().rescale(x, by)

    def rescale_half_up(self, x: Value, by: Multiplier) -> Value:
        if isinstance(by, NarrowMultiplier) and (width := self.register_width(x)):
            return x86_int32.rescale(self, width, x, by, away=False)
        return super().rescale_half_up(x, by)


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "prfchw", "avx512f", "avx512bw", "avx512dq", "avx512vl")
_narrow = partial(
    InstructionSet,
    code=X86Code,
    bytes=32,
    masks_from=4,
    tile_rows=6,
    tile_vectors=2,
    stage_vectors=2,
    float_stage_vectors=4,
    cache_bytes=512 << 10,
)
_wide = partial(
    _narrow,
    bytes=64,
    registers=32,
    masks_from=1,
    tile_vectors=4,
    stage_vectors=5,
    float_stage_vectors=5,
    cache_bytes=1 << 20,
)

# Best first.
SETS = (
    _wide(name="avx512vnni", features=(*_AVX512, "avx512vnni"), operand=UINT8),
    _wide(name="avx512", features=_AVX512, operand=SIGN_MAGNITUDE),
    _narrow(name="avxvnni", features=(*_AVX2, "avxvnni"), operand=UINT8),
    _narrow(name="avx2", features=_AVX2, operand=SIGN_MAGNITUDE),
)
