"""The rounded products of int32 values, for which x86 has no instruction.

`width` is the lanes of one register.
"""

from __future__ import annotations

import numpy as np

from ....arithmetic.primitives import NarrowMultiplier, ShortMultiplier, Value
from ....graph.tensor import FLOAT32, INT32, INT64
from ...kernels.code import Symbolic
from ..llvm.code import LlvmCode


def high_product(code: LlvmCode, width: int, a: Value, b: Value) -> Symbolic:
    """The rounding doubling high product, which is bits 31 to 62 of each int64 product."""
    uniform = not isinstance(b, Symbolic) or b.width == 1

    def one(a: Symbolic, b: Symbolic) -> Symbolic:
        even, odd = (product + (1 << 30) for product in _products(code, a, b, uniform))
        low = code.bitcast(code.bitcast(even, np.uint64) >> 31, INT32)
        high = code.bitcast(odd + odd, INT32)
        return code.shuffle(low, high, (i + i % 2 * width for i in range(width)))

    return code.by_register(width, one, a, b)


def rescale(code: LlvmCode, width: int, x: Symbolic, by: NarrowMultiplier, away: bool) -> Value:
    """Rescale with ties `away` from zero or up: M and M↑ of docs/arithmetic.md.

    With x doubled, the high product is the upper word of the int64 product.
    """
    if isinstance(by, ShortMultiplier) and width == 16:
        return _rescale_in_float(code, x, by, away)
    mantissa, left, right = (code.cast(part, INT32) for part in by)

    def upper(doubled: Symbolic, mantissa: Symbolic, half: Symbolic) -> Symbolic:
        """Adds the rounding halves of the high product and of the shift at once."""
        nudges = ((word << 32) + (1 << 31) for word in _even_and_odd(code, half))
        products = _products(code, doubled, mantissa, uniform=right.width == 1)
        even, odd = (code.bitcast(a + b, INT32) for a, b in zip(products, nudges, strict=True))
        return code.shuffle(even, odd, ((i | 1) + i % 2 * width for i in range(width)))

    half = code.cast((code.cast(1, np.uint32) << code.cast(right, np.uint32)) >> 1, INT32)
    total = code.by_register(width, upper, x << left + 1, mantissa, half)
    if away:  # 1 less sends a tie down
        total -= code.cast(x < code.where(right > 0, 0, code.cast(-(2**31), INT32)), INT32)
    return total >> right


def _rescale_in_float(code: LlvmCode, x: Symbolic, by: ShortMultiplier, away: bool) -> Symbolic:
    """Both roundings of M come to floor(x * real + 1/2 ± 2**-(right + 1)), minus for M's x < 0.

    A fused multiply-add is exact until its one rounding; rounding down keeps its floor.
    """

    def power(exponent: Value) -> Value:
        return code.bitcast((exponent + 127) << 23, FLOAT32)

    def floored(x: Symbolic, real: Symbolic, nudge: Symbolic) -> Symbolic:
        down = "i32 9"
        total = code.call("llvm.x86.avx512.vfmadd.ps.512", FLOAT32, 16, x, real, nudge, down)
        unmasked = code.spread(code.literal(0, INT32), 16), "i16 -1"
        return code.call("llvm.x86.avx512.mask.cvtps2dq.512", INT32, 16, total, *unmasked, down)

    real = code.cast(by.mantissa, FLOAT32) * power(by.left - by.right - 31)
    carry = code.where(by.right > 0, power(-1 - by.right), 0.0)
    whole, nudge = code.cast(x, FLOAT32), 0.5 + carry
    if away:  # a float comparison, unlike an integer one, leaves the multipliers' port free
        nudge = code.where(whole < 0, 0.5 - carry, nudge)
    return code.by_register(16, floored, whole, real, nudge)


def _products(code: LlvmCode, a: Symbolic, b: Symbolic, uniform: bool) -> list[Symbolic]:
    """The int64 products of the even lanes and of the odd ones, in the form that is vpmuldq."""
    left, right = ([(word << 32) >> 32 for word in _even_and_odd(code, x)] for x in (a, b))
    return [left[0] * right[0], left[1] * right[0 if uniform else 1]]


def _even_and_odd(code: LlvmCode, x: Symbolic) -> list[Symbolic]:
    """The even lanes and the odd ones, each as the lower words of int64 lanes."""
    odd = code.shuffle(x, x, (i | 1 for i in range(x.width)))
    return [code.bitcast(x, INT64), code.bitcast(odd, INT64)]
