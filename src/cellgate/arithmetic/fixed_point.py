"""Multipliers, the output stage and int16 layer norm."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .lanes import Lanes
from .primitives import Multiplier, NarrowMultiplier, Value

USUAL_NORMALIZED = 2**21  # bounds what the fast path of `normalize` rescales


def quantize_multiplier(real: float) -> Multiplier:
    """QM: the nearest multiplier to a real number in [0, 2**31)."""
    fraction, exponent = math.frexp(real)
    mantissa = math.floor(fraction * 2**31 + 0.5)
    if mantissa == 2**31:
        mantissa, exponent = 2**30, exponent + 1
    if real == 0 or exponent < -31:
        return Multiplier(0, 0, 0)
    return Multiplier(mantissa, max(exponent, 0), max(-exponent, 0))


def offset_and_clamp(
    lanes: Lanes, x: Value, zero_point: Value, low: Value, high: Value, dtype: DTypeLike
) -> Value:
    """The end of an output stage: clamp(x + zero_point, low, high) of int32, without overflow."""
    return lanes.cast(lanes.clamp(x, low - zero_point, high - zero_point) + zero_point, dtype)


def inverse_sqrt(lanes: Lanes, v: Value) -> Multiplier:
    """A multiplier near 1 / sqrt(v), for int32 v >= 1."""
    high = lanes.high_product
    pairs = (lanes.leading_zeros(v) - 3) >> 1  # that bring v into [2**27, 2**29)
    normal = (v << lanes.maximum(2 * pairs, 0)) >> lanes.maximum(-2 * pairs, 0)
    half = lanes.shift_half_away(normal >> 1, 1)
    y = lanes.cast(1 << 28, np.int32)
    for _ in range(5):  # y rises from 1 and is under 2 when it is cubed, so Q3.28 holds everything
        cube = high(high(y, y), y) << 6
        y = (high(y, 3 << 27) - high(half, cube)) << 3
    right = 11 - pairs
    mantissa = high(y, 1518500250) << lanes.maximum(-right, 0)
    return Multiplier(
        lanes.where(v <= 1, 2**31 - 1, mantissa), 0, lanes.where(v <= 1, 0, lanes.maximum(right, 0))
    )


class RowStatistics(NamedTuple):
    """The statistics of a whole row that int16 layer norm needs."""

    mean: Value  # int32, times 1024
    inverse_deviation: Multiplier


def variance_guard(weight_scale: float) -> int:
    """The variance that stands in for one below 1."""
    return min(max(1, int(np.float32(10000) * np.float32(weight_scale))), 2**31 - 1)


def moments(
    lanes: Lanes, total: Value, squares: Value, count: Value, guard: Value
) -> RowStatistics:
    """Mean and inverse deviation, from the int64 sum and sum of squares of `count` int16 values."""
    count = lanes.cast(count, np.int64)
    mean = lanes.quotient(total * 1024, count)
    # 2**20 / count is cut short as in LiteRT; squares <= count * 2**30, so this fits 2**50.
    spread = squares * lanes.quotient(lanes.cast(1 << 20, np.int64), count) - mean * mean
    variance = lanes.cast(spread >> 20, np.int32)
    variance = lanes.where(variance < 1, guard, variance)
    return RowStatistics(lanes.cast(mean, np.int32), inverse_sqrt(lanes, variance))


def norm_multiplier(weight_scale: float) -> Multiplier:
    """The multiplier from a layer norm's weighted values to Q3.12."""
    mantissa, left, right = quantize_multiplier(weight_scale)
    exponent = left - right + 12
    return Multiplier(mantissa, max(exponent, 0), max(-exponent, 0))


def normalize(
    lanes: Lanes, a: Value, row: RowStatistics, weight: Value, bias: Value, scale: Multiplier
) -> Value:
    """Layer norm from int16 values to Q3.12, with int16 weights and int32 biases.

    The class of `scale` need only hold for magnitudes up to `USUAL_NORMALIZED`.
    """
    gain = NarrowMultiplier(*row.inverse_deviation)
    unit = lanes.rescale(lanes.cast(a, np.int32) * 1024 - row.mean, gain)

    def finish(dtype: DTypeLike, by: Multiplier) -> Value:
        weighted = lanes.cast(unit, dtype) * lanes.cast(weight, dtype) + lanes.cast(bias, dtype)
        rounded = lanes.cast(lanes.shift_half_away(weighted, 10), np.int32)
        return lanes.saturate(lanes.rescale(rounded, by), np.int16)

    def usual() -> tuple[Value, Value]:
        """Within 32 deviations of the mean, and with a bias under 2**30, int32 is enough."""
        outside = lanes.bitcast((unit + 32768) | ((bias >> 15) + 32768), np.uint32) > 65535
        return finish(np.int32, scale), outside

    return lanes.estimated(usual, lambda: finish(np.int64, Multiplier(*scale)))
