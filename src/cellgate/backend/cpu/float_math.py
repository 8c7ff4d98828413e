"""Vector forms of the float functions that networks use most. The rest go to the C library.

The coefficients are minimax fits. Each function is within a few float32 steps, and keeps NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...arithmetic.lanes import Value

if TYPE_CHECKING:
    from .values import VectorValues

_ROUNDER = 1.5 * 2**23  # adding this rounds to a whole number, which lands in the low bits
_LN2_HIGH = 0.693359375  # few bits, so that whole multiples of it are exact
_EXP = (1.0, 0.999999706, 0.49999148, 0.166676378, 0.0418981389, 0.00829029319)
_TANH_TOP = (1.0, 0.13383982, 0.00349899811, 2.06612945e-05, 1.34198628e-08)
_TANH_BOTTOM = (1.0, 0.467173035, 0.0258902142, 0.000329104164, 7.80474683e-07)
_ERF = (
    1.12837927, 0.102769055, -1.91826827e-4, -6.19789643e-4, 8.76398905e-5, -5.66903109e-6,
    1.41893869e-7,
)  # fmt: skip


def _polynomial(code: VectorValues, x: Value, coefficients: Sequence[float]) -> Value:
    result: Value = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = code.fma(x, result, coefficient)
    return result


def _power_of_two(code: VectorValues, exponent: Value) -> Value:
    return code.bitcast((exponent + 127) << 23, np.float32)


def _exp(code: VectorValues, x: Value) -> Value:
    x = code.clamp(x, -105.0, 89.0)
    shifted = code.fma(x, 1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    rest = code.fma(whole, _LN2_HIGH - math.log(2), code.fma(whole, -_LN2_HIGH, x))
    exponent = code.bitcast(shifted, np.int32) - int(np.float32(_ROUNDER).view(np.int32))
    # In two factors, so that results overflow to infinity and fade through the subnormals.
    half = exponent >> 1
    return (
        _polynomial(code, rest, _EXP)
        * _power_of_two(code, half)
        * _power_of_two(code, exponent - half)
    )


def _sigmoid(code: VectorValues, x: Value) -> Value:
    x = code.clamp(x, -87.0, 87.0)
    shifted = code.fma(x, -1 / math.log(2), _ROUNDER + 127)
    whole = shifted - (_ROUNDER + 127)  # exp(-x) = 2**whole * exp(-rest)
    rest = code.fma(whole, math.log(2) - _LN2_HIGH, code.fma(whole, _LN2_HIGH, x))
    scale = code.bitcast(code.bitcast(shifted, np.int32) << 23, np.float32)
    mirrored = [c * (-1) ** i for i, c in enumerate(_EXP)]
    return 1.0 / code.fma(_polynomial(code, rest, mirrored), scale, 1.0)


def _tanh(code: VectorValues, x: Value) -> Value:
    x = code.clamp(x, -9.0, 9.0)
    square = x * x
    ratio = x * _polynomial(code, square, _TANH_TOP) / _polynomial(code, square, _TANH_BOTTOM)
    return code.clamp(ratio, -1.0, 1.0)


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
    x = code.clamp(x, -4.0, 4.0)
    return _tanh(code, x * _polynomial(code, x * x, _ERF))


FUNCTIONS: dict[str, Callable[[VectorValues, Value], Value]] = {
    "exp": _exp,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "log": _log,
    "log1p": _log1p,
    "erf": _erf,
}
