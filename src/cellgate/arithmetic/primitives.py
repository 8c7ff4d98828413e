"""The small set of operations that all arithmetic is written in.

A *value* is a bundle of lanes of one element type: a NumPy array in the reference backend, an
LLVM vector on the CPU, a work item's variable in OpenCL. Values have a NumPy `dtype` and the
operators `+ - * / << >> & | ^ ~ < <= > >= == !=` and unary `-`. Integers wrap, `>>` rounds down,
and `/` is for floats. The two sides have the same type, or one is a Python number, which takes the
other's type. Nothing is promoted silently: use `cast`.

The methods that have a body here are definitions. A subclass may replace one by a table or an
instruction that a test proves equal.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

Value: TypeAlias = Any


class Multiplier(NamedTuple):
    """The real number `mantissa * 2**(left - right - 31)`, as ints or int32 values.

    The mantissa is 0 or in [2**30, 2**31); the shifts are in 0..31, and one of them is 0.
    """

    mantissa: Value
    left: Value
    right: Value


class NarrowMultiplier(Multiplier):
    """A multiplier whose operands stay under 2**30 when they are shifted left."""

    __slots__ = ()


class ShortMultiplier(NarrowMultiplier):
    """A multiplier that is exact in float32, as are the values that it is applied to."""

    __slots__ = ()


def multiplier_kind(by: Multiplier, largest: int) -> type[Multiplier]:
    """The most specialized class of a multiplier for operands of magnitudes up to `largest`.

    Backends have cheaper routines for the subclasses.
    """
    if by.mantissa % 128 == 0 and by.right <= 22 and largest << by.left <= 2**24:
        return ShortMultiplier
    return NarrowMultiplier if largest << by.left < 2**30 else Multiplier


def wider(dtype: DTypeLike) -> np.dtype[Any]:
    """The signed integer type of twice the width."""
    return np.dtype(f"int{16 * np.dtype(dtype).itemsize}")


class Primitives(ABC):
    """Operations on values beyond their operators."""

    @abstractmethod
    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        """Convert a value or Python number. Integers wrap; floats in range round toward zero."""

    @abstractmethod
    def bitcast(self, x: Value, dtype: DTypeLike) -> Value:
        """The same bits as another type of the same size."""

    @abstractmethod
    def where(self, condition: Value, yes: Value, no: Value) -> Value: ...

    @abstractmethod
    def minimum(self, a: Value, b: Value) -> Value:
        """The smaller. NaN if `a` is NaN; `b` must not be."""

    @abstractmethod
    def maximum(self, a: Value, b: Value) -> Value:
        """The larger. NaN if `a` is NaN; `b` must not be."""

    @abstractmethod
    def abs(self, x: Value) -> Value:
        """The magnitude. The most negative integer stays as it is."""

    @abstractmethod
    def quotient(self, a: Value, b: Value) -> Value:
        """Integer division toward zero. `b` is not 0, and the result fits."""

    @abstractmethod
    def leading_zeros(self, x: Value) -> Value:
        """Zero bits above the highest set bit of a positive integer."""

    @abstractmethod
    def math(self, function: str, *operands: Value) -> Value:
        """A float32 function by its C name (`exp`, `sqrt`, `rint`, `pow`, ...), or `sigmoid`."""

    @abstractmethod
    def lookup(self, table: Value, index: Value) -> Value:
        """Elements of a table at int32 indices that lie inside it."""

    def exp_nonpositive(self, x: Value) -> Value:
        """exp(x) where x <= 0 or is NaN, as in softmax. A subnormal result may be 0."""
        return self.math("exp", x)

    def clamp(self, x: Value, low: Value, high: Value) -> Value:
        return self.minimum(self.maximum(x, low), high)

    def saturate(self, x: Value, dtype: DTypeLike) -> Value:
        """Narrow a signed integer, clamping to the new type's range."""
        limits = np.iinfo(np.dtype(dtype).name)
        return self.cast(self.clamp(x, int(limits.min), int(limits.max)), dtype)

    def add_saturating(self, a: Value, b: Value) -> Value:
        wide = wider(a.dtype)
        return self.saturate(self.cast(a, wide) + self.cast(b, wide), a.dtype)

    def shift_left_saturating(self, x: Value, bits: int) -> Value:
        return self.saturate(self.cast(x, wider(x.dtype)) << bits, x.dtype) if bits else x

    def high_product(self, a: Value, b: Value) -> Value:
        """H: the doubled product's high half, for int16 or int32. Ties go up.

        The operands are never both the most negative number, so nothing overflows.
        """
        wide, bits = wider(a.dtype), 8 * a.dtype.itemsize
        product = self.cast(a, wide) * self.cast(b, wide)
        return self.cast((product + (1 << (bits - 2))) >> (bits - 1), a.dtype)

    def shift_half_away(self, x: Value, bits: Value) -> Value:
        """D: divide by 2**bits. Ties leave zero; nothing overflows."""
        unsigned = np.dtype(f"u{x.dtype.name}")
        count = self.cast(bits, unsigned)
        half = (self.cast(1, unsigned) << count) >> 1
        magnitude = self.cast((self.cast(self.abs(x), unsigned) + half) >> count, x.dtype)
        return self.where(x < 0, -magnitude, magnitude)

    def shift_half_up(self, x: Value, bits: Value) -> Value:
        """D↑: divide by 2**bits. Ties go up; nothing overflows."""
        count = self.cast(bits, x.dtype)
        return (x >> count) + ((x >> self.maximum(count - 1, 0)) & self.minimum(count, 1))

    def scaled_product(self, gate: Value, x: Value, bits: int) -> Value:
        """D(gate * x, bits) of int16 values with gate >= 0: int16 if bits >= 15, else int32."""
        result = self.shift_half_away(self.cast(gate, np.int32) * self.cast(x, np.int32), bits)
        return self.cast(result, np.int16) if bits >= 15 else result

    def rescale(self, x: Value, by: Multiplier) -> Value:
        """M: multiply int32 values by a real number, rounding twice. The left shift wraps."""
        return self.shift_half_away(self.high_product(x << by.left, by.mantissa), by.right)

    def rescale_half_up(self, x: Value, by: Multiplier) -> Value:
        """M↑: as `rescale`, but the second rounding sends ties up."""
        return self.shift_half_up(self.high_product(x << by.left, by.mantissa), by.right)

    def translate(self, table: Value, x: Value) -> Value:
        """The entry for an 8-bit or 16-bit value, in a table that has one for each bit pattern."""
        return self.lookup(table, self.cast(self.cast(x, f"uint{8 * x.dtype.itemsize}"), np.int32))

    def estimated(
        self, estimate: Callable[[], tuple[Value, Value]], exact: Callable[[], Value]
    ) -> Value:
        """Compute `exact()`, for which a backend may use a fast path.

        `estimate()` gives a value more cheaply, and a mask of the lanes in which it may be wrong.
        """
        return exact()

    def together(self, *computations: Callable[[], Value]) -> list[Value]:
        """Run independent computations. A backend may interleave their instructions."""
        return [compute() for compute in computations]
