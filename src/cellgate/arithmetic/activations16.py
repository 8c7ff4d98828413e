"""gemmlowp's int16 logistic and tanh, bit for bit.

They are up to 12 steps from the true functions and not monotonic, so nothing simpler matches
them. Where the published routine saturates but cannot overflow, this one does plain arithmetic;
the tests check all 65,536 inputs of each function against the published checksums.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .lanes import Lanes, Value

# exp(-2**j) in Q0.15, for j = -2 ... 4
_POWERS = (25520, 19875, 12055, 4435, 600, 11, 0)


def _exp_of_negative(lanes: Lanes, a: Value, integer_bits: int) -> Value:
    """exp(a) in Q0.15, for a < 0."""
    high, fraction_bits = lanes.high_product, 15 - integer_bits
    # a = r - whole quarters, with r in [-1/4, 0). The quarters are a's upper bits, inverted, and
    # its lower bits give t = r + 1/8, around which exp is a polynomial.
    t = ((a << integer_bits) & 8191) - 4096
    t2 = high(t, t)
    t3, t4 = high(t2, t), high(t2, t2)
    # H(x, 2**(15 - k)) is D(x, k) for x >= 0, which t4 and the sum below both are.
    series = high(high(high(t4, 1 << 13) + t3, 10923) + t2, 1 << 14)
    y = lanes.add_saturating(high(t + series, 28918), 28918)
    for j, factor in enumerate(_POWERS[: integer_bits + 2], start=-2):
        y = lanes.where((a & (1 << (fraction_bits + j))) == 0, high(y, factor), y)
    if integer_bits > 5:
        y = lanes.where(a < -32 << fraction_bits, 0, y)
    return y


def _two_over_one_plus(lanes: Lanes, y: Value) -> Value:
    """2 / (1 + y) in Q2.13, by three Newton steps."""
    high = lanes.high_product
    half_sum = (y >> 1) + 16384
    v = high(half_sum, -15420) + 23130
    for _ in range(3):
        v = v + (high(v, 8192 - high(half_sum, v)) << 2)
    return v


def sigmoid(lanes: Lanes, a: Value) -> Value:
    v = _two_over_one_plus(lanes, _exp_of_negative(lanes, -lanes.abs(a), 3))
    upper = lanes.add_saturating(v, v)
    # 32767 - upper is upper with its low 15 bits flipped.
    return lanes.where(a == 0, 16384, lanes.where(a < 0, upper ^ 32767, upper))


def tanh(lanes: Lanes, a: Value, integer_bits: int) -> Value:
    v = _two_over_one_plus(lanes, _exp_of_negative(lanes, -lanes.abs(a), integer_bits + 1))
    half = (v - 8192) << 1
    magnitude = lanes.add_saturating(half, half)
    return lanes.where(a == 0, 0, lanes.where(a < 0, -magnitude, magnitude))
