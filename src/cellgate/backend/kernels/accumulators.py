"""A running sum, product, minimum or maximum inside a kernel."""

from __future__ import annotations

from ...arithmetic.reductions import Combine, combined, neutral
from ...graph import Dim, DType
from ...graph.tensor import FLOAT32, INT32
from .code import Code, Span, Symbolic

BLOCK = 256  # additions in a row, whose rounding errors stay under 4e-6 of their sum


class Accumulator:
    """One accumulator in each lane. NaN propagates."""

    def __init__(self, code: Code, combine: Combine, dtype: DType, width: int = 0) -> None:
        self._code, self._combine, self._neutral = code, combine, neutral(combine, dtype)
        first = code.spread(code.literal(self._neutral, dtype), width or code.width)
        self._total = code.variable(first)
        # A minimum or maximum tracks NaN separately, which keeps its dependency chain short.
        self._nan = (
            code.variable(first) if dtype.kind == "f" and combine in ("min", "max") else None
        )

    def add(self, value: Symbolic, span: Span | None = None) -> None:
        """Accumulate a value. With a `span`, its masked lanes are left out."""
        code, total = self._code, self._total.get()
        value = span.keep(value, self._neutral) if span else value
        if self._nan is None:
            self._total.set(combined(code, self._combine, total, value))
        else:
            beats = value > total if self._combine == "max" else value < total
            self._total.set(code.where(beats, value, total))
            self._nan.set(code.where(value != value, value, self._nan.get()))

    def add_product(self, a: Symbolic, b: Symbolic) -> None:
        self._total.set(self._code.fma(a, b, self._total.get()))

    @property
    def lanes(self) -> Symbolic:
        """The result in each lane."""
        total = self._total.get()
        if self._nan is not None:
            nan = self._nan.get()
            total = self._code.where(nan != nan, nan, total)
        return total

    @property
    def whole(self) -> Symbolic:
        """The result over all lanes."""
        code, lanes = self._code, self.lanes
        if self._nan is None or lanes.dtype != FLOAT32:
            return code.across(self._combine, lanes)
        # Integer keys reduce across lanes much faster. The extreme keys decode to NaN.
        nan = -(2**31) if self._combine == "min" else 2**31 - 1
        keys = code.where(lanes != lanes, nan, _in_order(code.bitcast(lanes, INT32)))
        extreme: Symbolic = code.bitcast(_in_order(code.across(self._combine, keys)), FLOAT32)
        return extreme


class CompensatedSum(Accumulator):
    """A float32 sum whose error does not grow with its length.

    Each lane adds a block of values in order, so a short sum has the bits of a plain one. The sums
    of the blocks are added with Knuth's TwoSum, which keeps what each addition rounds off.
    """

    def __init__(self, code: Code, width: int = 0) -> None:
        super().__init__(code, "sum", FLOAT32, width)
        self._zero = self._total.get()
        self._blocks, self._error = code.variable(self._zero), code.variable(self._zero)
        self._left = code.variable(code.index(BLOCK))

    def add(self, value: Symbolic, span: Span | None = None) -> None:
        super().add(value, span)
        self._left.set(self._left.get() - 1)
        with self._code.when(self._left.get() == 0):
            before, block = self._blocks.get(), self._total.get()
            after = before + block
            added = after - before
            self._error.set(self._error.get() + ((before - (after - added)) + (block - added)))
            self._blocks.set(after)
            self._total.set(self._zero)
            self._left.set(self._code.index(BLOCK))

    @property
    def lanes(self) -> Symbolic:
        error = self._error.get()  # NaN once the sum is infinite
        rest = self._total.get() + self._code.where(error != error, 0.0, error)
        total: Symbolic = self._blocks.get() + rest
        return total


def is_long(count: Dim, lanes: int = 1) -> bool:
    """Whether a lane may have more than one block of so many elements to add."""
    return not isinstance(count, int) or count > BLOCK * lanes


def accumulator_for(
    code: Code, combine: Combine, dtype: DType, long: bool, width: int = 0
) -> Accumulator:
    """An accumulator, which is compensated if it sums a `long` run of float32 values."""
    if long and combine == "sum" and dtype == FLOAT32:
        return CompensatedSum(code, width)
    return Accumulator(code, combine, dtype, width)


def _in_order(bits: Symbolic) -> Symbolic:
    """Map the bits of floats to integers that sort in the same order. It is its own inverse."""
    return bits ^ ((bits >> 31) & (2**31 - 1))
