"""LLVM code generators for Cortex-M cores with the DSP extension or with Helium."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...arithmetic.activations16 import Activations16
from ...arithmetic.lanes import Lanes
from ...arithmetic.primitives import Value
from ...graph import DType
from ...graph.tensor import BOOL, FLOAT32, INT8, INT16, INT32, INT64
from ...lowering.matrix import Form
from ..cpu.isa.arm import ArmCode, RoundingVectorCode
from ..cpu.llvm import ir
from ..cpu.llvm.instruction_set import InstructionSet
from ..cpu.llvm.values import typed
from ..kernels.code import Buffer, Span, Symbolic
from .code import EmbeddedCode, ScalarCode


class CortexCode(ArmCode, EmbeddedCode):
    fail = EmbeddedCode.fail
    together = Lanes.together  # these cores run in order, and have few registers

    def _load_in_order(self, buffer: Buffer, dtype: DType, width: int, alignment: int) -> Symbolic:
        """LLVM would otherwise load far ahead of the use, and push the sums out of registers."""
        kind = ir.type_name(dtype, width)
        return self.emit(
            f"load volatile {kind}, ptr {buffer.text}, align {alignment}", dtype, width
        )

    def _finish_first(self, sums: Sequence[Symbolic]) -> None:
        """An empty assembly statement that reads the sums keeps them ahead of the next loads."""
        constraints, operands = ",".join("r" * len(sums)), ", ".join(map(typed, sums))
        self.writer.do(f'call void asm sideeffect "", "{constraints}"({operands})')


class DspCode(ScalarCode, CortexCode):
    """`smlad` multiplies two pairs of int16. `sxtb16` widens every other byte of a word."""

    unroll = 8

    @classmethod
    def operand(cls, form: Form) -> DType:
        return INT16 if form.integer else FLOAT32

    @classmethod
    def group(cls, operand: DType) -> tuple[int, ...]:
        return {INT16: (0, 2, 1, 3), INT8: (0, 1, 2, 3)}.get(operand, (0,))

    def multiply_add(
        self, sums: Sequence[Symbolic], row: Buffer, weights: Buffer, aligned: bool
    ) -> list[Symbolic]:
        if row.dtype == FLOAT32:
            return super().multiply_add(sums, row, weights, aligned)
        if row.dtype == INT8:
            pairs = list(self._widened(self._load_in_order(row, INT32, 1, 1)))
        elif aligned:
            pairs = self._two_words(row)
        else:
            pairs = [self._load_in_order(row + i, INT32, 1, 2) for i in (0, 2)]
        results = []
        for column in range(0, len(sums), 2):
            words = self._two_words(weights + 4 * column)
            for word, total in zip(words, sums[column:], strict=False):
                for pair, widened in zip(pairs, self._widened(word), strict=True):
                    total = self.call("llvm.arm.smlad", INT32, 1, pair, widened, total)
                results.append(total)
            self._finish_first(results[-2:])
        return results

    def _widened(self, word: Symbolic) -> Iterator[Symbolic]:
        """The even bytes as a pair of int16, and then the odd ones."""
        for bits in (0, 8):
            yield self.call("llvm.arm.sxtb16", INT32, 1, self.intrinsic("fshr", word, word, bits))

    def _two_words(self, buffer: Buffer) -> list[Symbolic]:
        """One `ldrd`."""
        both = self._load_in_order(buffer, INT64, 1, 8)
        return [self.cast(both, INT32), self.cast(both >> 32, INT32)]

    def clamp(self, x: Value, low: Value, high: Value) -> Value:
        """LLVM would move an added constant across the limits, and then no longer see `ssat`."""
        limits = (low, high) if isinstance(low, int) and isinstance(high, int) else None
        if x.dtype == INT32 and limits in ((-(2**7), 2**7 - 1), (-(2**15), 2**15 - 1)):
            return self.call("llvm.arm.ssat", INT32, 1, x, f"i32 {high.bit_length() + 1}")
        return super().clamp(x, low, high)

    def narrow_multiply_add(self, a: Value, b: Value, c: int) -> Value:
        return self.call("llvm.arm.smlabb", INT32, 1, *self.alike(a, b, c))

    def scale_by_mantissa(self, x: Value, mantissa: Value) -> Value:
        """`smmulr` by twice the mantissa. Where that wraps by 2**32, adding x makes up for it."""
        doubled = mantissa << 1
        product = self.cast(x, INT64) * self.cast(doubled, INT64)
        return self.cast((product + (1 << 31)) >> 32, INT32) + (x & (doubled >> 31))

    def math(self, function: str, *operands: Value) -> Value:
        if function in ("rint", "trunc") and operands[0].dtype == FLOAT32:
            return self.round_to_integer(function, *operands)
        return super().math(function, *operands)


class HeliumCode(CortexCode, RoundingVectorCode):
    """Integers use Helium's vectors. Floats are scalar: a core may lack vector floats."""

    unroll = 12

    @classmethod
    def operand(cls, form: Form) -> DType:
        return INT8 if form.source == INT8 else INT16 if form.integer else FLOAT32

    @classmethod
    def group(cls, operand: DType) -> tuple[int, ...]:
        return (0,) if operand == FLOAT32 else tuple(range(16 // operand.itemsize))

    @classmethod
    def stage_lanes(cls, form: Form) -> int:
        return 1 if form.result == FLOAT32 else 8

    def multiply_add(
        self, sums: Sequence[Symbolic], row: Buffer, weights: Buffer, aligned: bool
    ) -> list[Symbolic]:
        if row.dtype == FLOAT32:
            return super().multiply_add(sums, row, weights, aligned)

        def register(buffer: Buffer) -> Symbolic:
            """Loading words reaches four times as far from a base register as loading bytes."""
            loaded: Symbolic = self.bitcast(self._load_in_order(buffer, INT32, 4, 4), buffer.dtype)
            return loaded

        size, results = row.dtype.itemsize, []
        elements = (
            register(row) if aligned else self._load_in_order(row, row.dtype, 16 // size, size)
        )
        name, signed_sum = f"vmldava.{ir.suffix(row.dtype, elements.width)}", ["i32 0"] * 3
        for i, total in enumerate(sums):
            place = weights + i * elements.width
            if row.dtype == INT8:
                column = register(place)
            else:
                column = self.cast(self.load_vector(place, elements.width), INT16)
            results.append(self._mve(name, total, *signed_sum, total, elements, column))
        self._finish_first(results)
        return results

    def moving_spans(self, count: Value, dtype: DType) -> Iterator[Span]:
        return self.spans(count, self.isa.bytes // dtype.itemsize)

    def padded_spans(self, count: Value, lanes: int) -> Iterator[Span]:
        if lanes == 1:
            return super().padded_spans(count, lanes)
        return iter([_WholeVector(self, lanes, self.index(count))])

    def lookup(self, table: Value, index: Value) -> Value:
        if index.width < 4 or table.dtype.itemsize > 4:
            return super().lookup(table, index)

        def gather(part: Symbolic) -> Symbolic:
            element, mask = ir.type_name(table.dtype), self.spread(self.literal(True, BOOL), 4)
            places = self.writer.value(f"getelementptr {element}, ptr {table.text}, {typed(part)}")
            name = f"llvm.masked.gather.{ir.suffix(table.dtype, 4)}.v4p0"
            operands = f"<4 x ptr> {places}", f"i32 {table.dtype.itemsize}", mask
            return self.call(name, table.dtype, 4, *operands, f"<4 x {element}> poison")

        return self.by_register(4, gather, index)

    def activations16(self, a: Value) -> Activations16:
        return _HeliumActivations(self) if a.width == 8 else super().activations16(a)

    def _mve(self, name: str, result: Symbolic, *operands: Symbolic | str) -> Symbolic:
        return self.call(f"llvm.arm.mve.{name}", result.dtype, result.width, *operands)

    def _sqrdmulh(self, a: Symbolic, b: Symbolic) -> Symbolic:
        return self._mve(f"vqrdmulh.{ir.suffix(a.dtype, a.width)}", a, a, b)

    def _srshl(self, x: Symbolic, bits: Symbolic) -> Symbolic:
        shape = ir.suffix(x.dtype, x.width)
        saturating, rounding, unsigned = "i32 0", "i32 1", "i32 0"
        return self._mve(f"vshl.vector.{shape}.{shape}", x, x, bits, saturating, rounding, unsigned)


class _HeliumActivations(Activations16):
    """The int16 activations on one Helium register."""

    lanes: HeliumCode

    def quarter_square(self, t2: Value) -> Value:
        """The line of `WideActivations`, in one instruction."""
        operands = self.lanes.alike(t2, 302)
        return self.lanes.call("llvm.arm.mve.vmulh.v8i16", INT16, 8, *operands, "i32 0")


@dataclass(frozen=True, eq=False)
class _WholeVector(Span):
    """Loads and stores all its lanes, of which the first `count` are live."""

    code: HeliumCode
    width: int
    count: Symbolic

    @property
    def index(self) -> Symbolic:
        return self.code.constant_vector(range(self.width), np.int32)

    def load(self, buffer: Buffer, stride: Value = 1) -> Symbolic:
        return self.code.load_vector(buffer, self.width)

    def store(self, buffer: Buffer, value: Value, stride: Value = 1) -> None:
        self.code.store_vector(buffer, self.code.spread(value, self.width))

    def keep(self, value: Value, neutral: Value) -> Symbolic:
        kept: Symbolic = self.code.where(self.index < self.count, value, neutral)
        return kept


@dataclass(frozen=True, kw_only=True)
class CortexM(InstructionSet):
    """To LLVM a core's name implies all its optional parts, so those not to be used are listed."""

    code: type[CortexCode] = DspCode
    without: tuple[str, ...] = ()
    pointer_bits: int = 32
    bytes: int = 4

    @property
    def feature_list(self) -> str:
        return ",".join(f"-{feature}" for feature in self.without)


M4 = CortexM(name="dsp", triple="thumbv7em-unknown-none-eabihf", cpu="cortex-m4")
# No compiler macro tells an M7 from an M4, so its objects leave out the newer FPU instructions.
M7 = CortexM(name="dsp", triple=M4.triple, cpu="cortex-m7", without=("fp64", "fp-armv8d16sp"))
M33 = CortexM(name="dsp", triple="thumbv8m.main-unknown-none-eabihf", cpu="cortex-m33")
M55 = CortexM(
    name="helium",
    triple="thumbv8.1m.main-unknown-none-eabihf",
    cpu="cortex-m55",
    without=("mve.fp", "fp64"),  # a core may lack them, and vector floats flush subnormals
    code=HeliumCode,
    bytes=16,
    masks_from=1,
)
