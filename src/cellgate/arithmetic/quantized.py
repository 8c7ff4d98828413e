"""Elementwise functions of quantized values, as LiteRT's reference kernels and Micro's have them.

Unless a function takes a zero point, its operands are centred int32 values. `by` leads to the
result's scale.
"""

import numpy as np

from . import micro, transcendental32
from .conversions import Levels, centred, rescale_saturating
from .fixed_point import inverse_sqrt
from .formula import Table
from .lanes import Lanes
from .primitives import Multiplier, Value


def aligned(lanes: Lanes, x: Value, *, zero: Value, headroom: int, by: Multiplier) -> Value:
    """Rescale an operand to the common scale of an addition, with `headroom` extra bits."""
    return lanes.rescale(centred(lanes, x, zero) << headroom, by)


def divide(lanes: Lanes, a: Value, b: Value, *, by: Multiplier, levels: Levels) -> Value:
    """LiteRT's quantized division. A zero divisor saturates."""
    a = lanes.where(b < 0, -a, a)
    inverse, bits = transcendental32.reciprocal(lanes, lanes.maximum(lanes.abs(b), 1))
    headroom = lanes.leading_zeros(lanes.where(a < 0, ~a, a) * 2 + 1)
    high = lanes.high_product(lanes.high_product(a << headroom, inverse), by.mantissa)
    right = lanes.cast(lanes.clamp(by.right - by.left + bits + headroom, 0, 62), np.int64)
    steps = lanes.cast(lanes.shift_half_away(lanes.cast(high, np.int64), right), np.int32)
    return levels.store(lanes, lanes.where(b == 0, a << headroom, steps))


def prelu(
    lanes: Lanes, x: Value, slope: Value, *, above: Multiplier, below: Multiplier, levels: Levels
) -> Value:
    """`above` rescales x where it is positive, and `below` x * slope where it is negative."""
    negative = rescale_saturating(lanes, x * slope, below)
    return levels.store(lanes, lanes.where(x < 0, negative, rescale_saturating(lanes, x, above)))


def rsqrt(lanes: Lanes, x: Value, *, by: Multiplier, levels: Levels) -> Value:
    """The inverse root. `by` rescales it from Q11.20. Zero and below give the highest level."""
    root = inverse_sqrt(lanes, lanes.maximum(x, 1))
    fraction = lanes.high_product(lanes.cast(1 << 20, np.int32) >> root.right, root.mantissa)
    return levels.store(lanes, lanes.where(x > 0, lanes.rescale(fraction, by), 2**31 - 1))


def hard_swish(
    lanes: Lanes, x: Value, *, to_ramp: Multiplier, by: Multiplier, levels: Levels
) -> Value:
    """In 16 bits, from 128 times an 8-bit value. `to_ramp` takes the real interval ±3 to ±2**15."""

    def times(x: Value, by: Multiplier) -> Value:
        mantissa = lanes.minimum(((by.mantissa >> 15) + 1) >> 1, 2**15 - 1)
        return (x * mantissa + 2**14) >> 15

    def doubled(x: Value, times: Value) -> Value:
        return lanes.clamp(x << lanes.clamp(times, 0, 15), -(2**15), 2**15 - 1)

    fine, left = x * 128, lanes.cast(to_ramp.left, np.int32)
    ramp = doubled(times(doubled(fine, left - 1), to_ramp), lanes.minimum(left, 1))
    gate = (lanes.shift_half_away(ramp, to_ramp.right) + 2**15) >> 1
    product = lanes.quotient(gate * times(fine, by), lanes.cast(2**15, np.int32))
    return levels.store(lanes, lanes.shift_half_away(product, by.right))


def plain_sigmoid(lanes: Lanes, x: Value) -> Value:
    """The float logistic function, rounded after each operation as in LiteRT's tables."""
    return 1.0 / (1.0 + lanes.math("exp", -x))


def micro_squash8(
    lanes: Lanes, x: Value, *, name: str, by: Multiplier, radius: Value, levels: Levels
) -> Value:
    """Micro's int8 "sigmoid" or "tanh". `by` leads to Q4.27; values from `radius` on saturate."""
    function = transcendental32.tanh if name == "tanh" else transcendental32.sigmoid
    bits = 24 if name == "tanh" else 23
    steps = lanes.shift_half_away(function(lanes, lanes.rescale(x, by)), bits)
    return levels.store(lanes, lanes.where(x <= -radius, -256, lanes.where(x < radius, steps, 256)))


def micro_squash16(
    lanes: Lanes, x: Value, *, name: str, table: Table, multiplier: Value, shift: Value
) -> Value:
    """Micro's int16 "sigmoid" or "tanh", to Q0.15."""
    function = micro.tanh if name == "tanh" else micro.sigmoid
    return function(lanes, table.entries, x, multiplier, shift)
