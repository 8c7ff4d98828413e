"""Vector forms of the float functions that networks use most. The rest go to the C library.

The coefficients are minimax fits. Each function is within a few float32 steps, and keeps NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ....arithmetic.primitives import Value
from .values import VectorValues

ROUNDER = 1.5 * 2**23  # adding this rounds to a whole number, which lands in the low bits
_LN2_HIGH = 0.693359375  # few bits, so that whole multiples of it are exact
_PI = (3.140625, 9.670257568359375e-4, 6.277114152908325e-7, 1.215420125655342e-10)  # likewise
_EXP = (1.0, 0.999999706, 0.49999148, 0.166676378, 0.0418981389, 0.00829029319)
_EXPM1 = tuple(1 / math.factorial(n) for n in range(1, 8))
_COTH = (2.0, 0.16666625, -0.00276679)  # r coth(r / 2), in powers of r squared
_TANH_TOP = (1281271.5, 171485.16, 4483.1665, 26.472729, 0.017194489)
_TANH_BOTTOM = (1281271.5, 598575.5, 33172.395, 421.6718, 1.0)
# Here the ratio of those two is exactly 1, and nowhere before is it more, with or without FMA.
_TANH_LIMIT = 8.03179
_ATAN = (0.999999981, -0.333327858, 0.199740824, -0.138484902, 0.079762918)
_LOG_ERFC = (  # divided by x
    -1.12837919, -0.636617841, -0.102795, 0.0192224109, 2.81690145e-05, -0.00153452451,
    0.000561346916, -9.80674382e-05, 7.13038659e-06,
)  # fmt: skip


def _polynomial(code: VectorValues, x: Value, coefficients: Sequence[float]) -> Value:
    result: Value = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = code.fma(x, result, coefficient)
    return result


def _in_two_chains(code: VectorValues, x: Value, coefficients: Sequence[float]) -> Value:
    """`_polynomial` with half the latency: its even and odd terms are evaluated side by side."""
    even, odd = (_polynomial(code, x * x, coefficients[i::2]) for i in (0, 1))
    return code.fma(x, odd, even)


def _power_of_two(code: VectorValues, exponent: Value) -> Value:
    return code.bitcast((exponent + 127) << 23, np.float32)


def _in_octaves(code: VectorValues, x: Value) -> tuple[Value, Value]:
    """An int32 n and a small rest, where x = n log(2) + rest."""
    shifted = code.fma(x, 1 / math.log(2), ROUNDER)
    whole = shifted - ROUNDER
    rest = code.fma(whole, _LN2_HIGH - math.log(2), code.fma(whole, -_LN2_HIGH, x))
    return code.bitcast(shifted, np.int32) - int(np.float32(ROUNDER).view(np.int32)), rest


def _exp(code: VectorValues, x: Value) -> Value:
    exponent, rest = _in_octaves(code, code.clamp(x, -105.0, 89.0))
    # In two factors, so that results overflow to infinity and fade through the subnormals.
    half = exponent >> 1
    return (
        _polynomial(code, rest, _EXP)
        * _power_of_two(code, half)
        * _power_of_two(code, exponent - half)
    )


def exp_nonpositive(code: VectorValues, x: Value) -> Value:
    """As `_exp`, but nothing can overflow, and results below 2**-126.5 are 0."""
    exponent, rest = _in_octaves(code, code.maximum(x, -88.0))
    return _polynomial(code, rest, _EXP) * _power_of_two(code, exponent)


def _expm1(code: VectorValues, x: Value) -> Value:
    exponent, rest = _in_octaves(code, code.clamp(x, -20.0, 89.0))
    series = _polynomial(code, rest, _EXPM1)
    half = _power_of_two(code, exponent - 1)  # since the whole may overflow
    return code.fma(rest * series, half, half - 0.5) * 2.0


def _sigmoid(code: VectorValues, x: Value) -> Value:
    """With exp(-r) = (coth - r) / (coth + r), whose division is merged with the function's own."""
    x = code.clamp(x, -87.0, 87.0)
    shifted = code.fma(x, -1 / math.log(2), ROUNDER + 127)
    whole = shifted - (ROUNDER + 127)  # exp(-x) = 2**whole * exp(-rest)
    rest = code.fma(whole, math.log(2) - _LN2_HIGH, code.fma(whole, _LN2_HIGH, x))
    scale = code.bitcast(code.bitcast(shifted, np.int32) << 23, np.float32)
    coth = _polynomial(code, rest * rest, _COTH)
    return (coth + rest) / code.fma(scale, coth - rest, coth + rest)


def _tanh(code: VectorValues, x: Value) -> Value:
    x = code.clamp(x, -_TANH_LIMIT, _TANH_LIMIT)
    square = x * x
    return x * _polynomial(code, square, _TANH_TOP) / _polynomial(code, square, _TANH_BOTTOM)


def _log(code: VectorValues, x: Value) -> Value:
    tiny = x < 2.0**-126
    bits = code.bitcast(code.where(tiny, x * 2.0**23, x), np.int32)
    exponent = (bits - int(np.float32(0.5**0.5).view(np.int32))) >> 23
    mantissa = code.bitcast(bits - (exponent << 23), np.float32)  # in [sqrt(1/2), sqrt(2))
    s = (mantissa - 1.0) / (mantissa + 1.0)
    series = s * _polynomial(code, s * s, [2 / n for n in (1, 3, 5, 7, 9)])  # 2 atanh(s)
    whole = code.cast(code.where(tiny, exponent - 23, exponent), np.float32)
    special = code.where(x == 0, -math.inf, code.where(x < 0, math.nan, x))
    return code.where((x > 0) & (x < math.inf), code.fma(whole, math.log(2), series), special)


def _log1p(code: VectorValues, x: Value) -> Value:
    """The quotient makes up for what rounding 1 + x lost."""
    total = x + 1.0
    corrected = _log(code, total) * (x / (total - 1.0))
    return code.where((total == 1.0) | (x == math.inf), x, corrected)


def _erf(code: VectorValues, x: Value) -> Value:
    """-expm1(log(erfc(|x|))), with the sign of x."""
    size = code.minimum(code.abs(x), 4.0)
    exponent, rest = _in_octaves(code, size * _in_two_chains(code, size, _LOG_ERFC))
    scale = _power_of_two(code, exponent)
    negative = code.fma(rest * scale, _in_two_chains(code, rest, _EXPM1), scale - 1.0)
    sign = code.bitcast(x, np.int32) & -(2**31)
    return code.bitcast(code.bitcast(code.abs(negative), np.int32) | sign, np.float32)


def _atan(code: VectorValues, x: Value) -> Value:
    """From the angle to the nearest multiple of 45 degrees."""
    size = code.abs(x)
    middle, steep = size > math.tan(math.pi / 8), size > math.tan(3 * math.pi / 8)
    top = code.where(steep, -1.0, code.where(middle, size - 1.0, size))
    rest = top / code.where(steep, size, code.where(middle, size + 1.0, 1.0))
    angle = rest * _polynomial(code, rest * rest, _ATAN)
    angle = code.where(steep, angle + math.pi / 2, code.where(middle, angle + math.pi / 4, angle))
    return code.where(x < 0, -angle, angle)


def _wave(name: str, code: VectorValues, x: Value) -> Value:
    """The sine or the cosine, from the sine of the distance to the nearest zero."""
    phase = 0.5 * (name == "cos")

    def estimate() -> tuple[Value, Value]:
        shifted = code.fma(x, 1 / math.pi, phase) + ROUNDER
        turns, rest = shifted - ROUNDER - phase, x
        for part in _PI:
            rest = code.fma(turns, -part, rest)
        series = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
        sine = code.bitcast(rest * _polynomial(code, rest * rest, series), np.int32)
        signed = sine ^ (code.bitcast(shifted, np.int32) << 31)
        return code.bitcast(signed, np.float32), code.abs(x) > 10_000

    return code.estimated(estimate, lambda: from_library(code, name, x))


def _pow(code: VectorValues, x: Value, y: Value) -> Value:
    """Whole powers are left to the library, which gives whole numbers exactly."""
    x, y = code.alike(x, y)

    def estimate() -> tuple[Value, Value]:
        logarithm = y * _log(code, x)
        fraction = (y != code.math("rint", y)) & ((code.abs(logarithm) < 8) | (x == 0))
        power = code.where(y == 0.5, code.math("sqrt", code.abs(x)), _exp(code, logarithm))
        small = (y == 2) | (y == 3)
        return code.where(small, x * x * code.where(y == 3, x, 1.0), power), ~(fraction | small)

    return code.estimated(estimate, lambda: from_library(code, "pow", x, y))


def from_library(code: VectorValues, function: str, *operands: Value) -> Value:
    """The C function, a lane at a time."""
    same = code.alike(*operands)
    dtype = same[0].dtype
    name = function if dtype == np.float64 else f"{function}f"
    if same[0].width == 1:
        return code.call(name, dtype, 1, *same)
    result = code.variable(same[0])
    with code.loop(same[0].width) as i:
        element = code.call(name, dtype, 1, *(code.lane(x, i) for x in same))
        result.set(code.with_lane(result.get(), i, element))
    return result.get()


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": _exp,
    "expm1": _expm1,
    "sin": partial(_wave, "sin"),
    "cos": partial(_wave, "cos"),
    "atan": _atan,
    "pow": _pow,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "log": _log,
    "log1p": _log1p,
    "erf": _erf,
}
