"""A running sum, product, minimum or maximum inside a kernel."""

from __future__ import annotations

from ...arithmetic.folds import Combine, combined, neutral
from ...graph import DType
from ...graph.tensor import FLOAT32, INT32
from .code import Code, Span, Symbolic


class Total:
    """One total in each lane. NaN wins."""

    def __init__(self, code: Code, combine: Combine, dtype: DType, width: int = 0) -> None:
        self._code, self._combine, self._neutral = code, combine, neutral(combine, dtype)
        first = code.spread(code.literal(self._neutral, dtype), width or code.width)
        self._total = code.variable(first)
        # An extreme keeps NaN apart, since each step has to wait for the one before.
        self._nan = (
            code.variable(first) if dtype.kind == "f" and combine in ("min", "max") else None
        )

    def add(self, value: Symbolic, span: Span | None = None) -> None:
        """Given the span, its lanes past the end are left out."""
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
        total = self._total.get()
        if self._nan is not None:
            nan = self._nan.get()
            total = self._code.where(nan != nan, nan, total)
        return total

    @property
    def whole(self) -> Symbolic:
        code, lanes = self._code, self.lanes
        if self._nan is None or lanes.dtype != FLOAT32:
            return code.across(self._combine, lanes)
        # Integers are much the cheaper to compare across lanes. Both ends of them are NaN.
        nan = -(2**31) if self._combine == "min" else 2**31 - 1
        keys = code.where(lanes != lanes, nan, _in_order(code.bitcast(lanes, INT32)))
        extreme: Symbolic = code.bitcast(_in_order(code.across(self._combine, keys)), FLOAT32)
        return extreme


def _in_order(bits: Symbolic) -> Symbolic:
    """From the bits of floats to integers that are in their order, or back."""
    return bits ^ ((bits >> 31) & (2**31 - 1))
