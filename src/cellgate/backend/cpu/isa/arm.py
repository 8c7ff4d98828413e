"""NEON on AArch64, and what it has in common with the Cortex-M code in `backend.embedded`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from numpy._core import _multiarray_umath  # type: ignore[attr-defined]
from numpy.typing import DTypeLike

from ....arithmetic.primitives import Value, wider
from ....graph import DType
from ....graph.tensor import INT8, INT16, INT32
from ...kernels.code import Buffer, Symbolic
from ..llvm import ir
from ..llvm.code import LlvmCode
from ..llvm.instruction_set import InstructionSet


class ArmCode(LlvmCode):
    @contextmanager
    def loop(self, stop: Value, start: Value = 0, step: Value = 1) -> Iterator[Symbolic]:
        """Count iterations: LLVM needs one register for that, but two for a longer step."""
        if not isinstance(step, int) or step == 1:
            with super().loop(stop, start, step) as i:
                yield i
            return
        with super().loop(self.quotient(self.index(stop) - start + (step - 1), step)) as turn:
            yield turn * step + start


class RoundingVectorCode(ArmCode):
    """NEON and Helium have the same rounding instructions, under different names."""

    @abstractmethod
    def _sqrdmulh(self, a: Symbolic, b: Symbolic) -> Symbolic:
        """`high_product` for one register."""

    @abstractmethod
    def _srshl(self, x: Symbolic, bits: Symbolic) -> Symbolic:
        """Shift one register left, or right by a negative count with ties up."""

    def high_product(self, a: Value, b: Value) -> Value:
        if width := self.register_width(a, b):
            return self.by_register(width, self._sqrdmulh, a, b)
        return super().high_product(a, b)

    def shift_half_up(self, x: Value, bits: Value) -> Value:
        if width := self.register_width(x):
            return self.by_register(width, self._srshl, x, -self.cast(bits, x.dtype))
        return super().shift_half_up(x, bits)

    def shift_half_away(self, x: Value, bits: Value) -> Value:
        """Taking 1 off a negative number turns ties up into ties away, if bits is not 0."""
        if not self.register_width(x):
            return super().shift_half_away(x, bits)
        nudge = (x & -self.cast(bits, x.dtype)) >> (8 * x.dtype.itemsize - 1)
        return self.shift_half_up(self.add_saturating(x, nudge), bits)


class NeonCode(RoundingVectorCode):
    smallest_register = 8

    def _neon(self, name: str, dtype: DType, width: int, *operands: Symbolic) -> Symbolic:
        return self.call(
            f"llvm.aarch64.neon.{name}.{ir.suffix(dtype, width)}", dtype, width, *operands
        )

    def _sqrdmulh(self, a: Symbolic, b: Symbolic) -> Symbolic:
        return self._neon("sqrdmulh", a.dtype, a.width, a, b)

    def _srshl(self, x: Symbolic, bits: Symbolic) -> Symbolic:
        return self._neon("srshl", x.dtype, x.width, x, bits)

    def saturate(self, x: Value, dtype: DTypeLike) -> Value:
        if dtype in (INT8, INT16) and x.dtype == INT32 and x.width >= 4:
            narrow = self.by_register(4, partial(self._neon, "sqxtn", INT16, 4), x)
            return narrow if dtype == INT16 else super().saturate(narrow, dtype)
        return super().saturate(x, dtype)

    def shift_left_saturating(self, x: Value, bits: int) -> Value:
        if bits and (width := self.register_width(x)):
            return self.by_register(width, partial(self._neon, "sqshl", x.dtype, width), x, bits)
        return super().shift_left_saturating(x, bits)


class NeonDotCode(NeonCode):
    def load_weights(self, packed: Buffer, operand: DType) -> Symbolic:
        """For int16 rows: each column's first weight, and then each column's second."""
        if operand == INT8:
            return super().load_weights(packed, operand)
        pairs = self.load_vector(self.view(packed, INT16), self.isa.lanes)
        return self.join([pairs << 8 >> 8, pairs >> 8])

    def dot(self, sums: Symbolic, rows: Symbolic, weights: Symbolic) -> Symbolic:
        group = self.bitcast(rows, weights.dtype)
        if weights.dtype == INT8:
            return self.call("llvm.aarch64.neon.sdot.v4i32.v16i8", INT32, 4, sums, group, weights)
        for i, column_weights in enumerate(self.split(weights, sums.width)):
            element = self.shuffle(group, group, [i] * sums.width)
            sums += self._neon("smull", INT32, sums.width, column_weights, element)
        return sums


class NeonPairCode(NeonCode):
    """Without `sdot`, each column has two sums in neighbouring lanes, which meet at the end."""

    def open_sums(self, start: Symbolic) -> list[Symbolic]:
        zeros = self.spread(self.literal(0, INT32), start.width)
        return self.split(self.shuffle(start, zeros, (0, 4, 1, 5, 2, 6, 3, 7)), start.width)

    def load_group(self, row: Buffer) -> Symbolic:
        """The maximum changes nothing. It hides the equal halves, so LLVM uses `smull2`."""
        group = super().load_group(row)
        return self._neon("smaxp", INT32, group.width, group, group) if row.dtype == INT8 else group

    def add_products(
        self, parts: list[Symbolic], rows: Symbolic, weights: Symbolic
    ) -> list[Symbolic]:
        wide = wider(weights.dtype)
        products = self.cast(self.bitcast(rows, weights.dtype), wide) * self.cast(weights, wide)
        halves = self.split(products, products.width // 2)
        if wide == INT16:
            halves = [
                self.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", INT32, 4, x) for x in halves
            ]
        return [total + half for total, half in zip(parts, halves, strict=True)]

    def close_sums(self, parts: list[Symbolic]) -> Symbolic:
        return self._neon("addp", INT32, parts[0].width, *parts)


NEON = InstructionSet(name="neon", features=("neon",), code=NeonPairCode, operand=INT8, tile_rows=5)
NEON_DOT = InstructionSet(
    name="neon-dotprod",
    features=("neon", "dotprod"),
    code=NeonDotCode,
    operand=INT8,
    tile_rows=5,
    registers=32,
    tile_vectors=4,
)


def host_sets() -> tuple[InstructionSet, ...]:
    """Those that this AArch64 processor has, best first.

    NumPy asks the operating system. LLVM's own list is empty on macOS.
    """
    has_dot = _multiarray_umath.__cpu_features__["ASIMDDP"]
    return (NEON_DOT, NEON) if has_dot else (NEON,)
