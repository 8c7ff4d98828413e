"""Casts, quantization, dequantization and the output stages that requantize accumulators."""

from typing import NamedTuple

import numpy as np

from . import micro
from .dynamic import round_half_away
from .fixed_point import offset_and_clamp
from .formula import Formula
from .functions import FUNCTIONS
from .lanes import Lanes
from .primitives import Multiplier, Value

FRACTION_BITS = 53  # of the factor that `scale_sums` takes


class Levels(NamedTuple):
    """A quantized result's zero point, and its least and greatest value, all as int32."""

    zero: Value
    low: Value
    high: Value
    dtype: str

    def store(self, lanes: Lanes, steps: Value) -> Value:
        """Add the zero point to a whole number of steps, clamp and narrow."""
        return offset_and_clamp(lanes, steps, self.zero, self.low, self.high, self.dtype)


def centred(lanes: Lanes, x: Value, zero: Value) -> Value:
    """Widen to int32 and subtract the zero point."""
    return lanes.cast(x, np.int32) - zero


def apply(lanes: Lanes, *operands: Value, name: str) -> Value:
    """One of `FUNCTIONS`, by name."""
    return FUNCTIONS[name].compute(lanes, *operands)


def clamp(lanes: Lanes, x: Value, *, low: Value, high: Value) -> Value:
    return lanes.clamp(x, low, high)


def cast(lanes: Lanes, x: Value, *, dtype: str) -> Value:
    """C's cast, with a definition where C has none.

    A float saturates at the ends of int32, or of a wider target, and NaN becomes 0.
    """
    target = np.dtype(dtype)
    if np.float16 in (x.dtype, target):
        x = lanes.cast(x, np.float32)
    if target.kind == "b":
        return x if x.dtype == target else x != 0
    if x.dtype.kind == "f" and target.kind != "f":
        ends = np.iinfo(target if target.itemsize >= 4 else np.int32)
        last = float(np.nextafter(np.float32(ends.max), np.float32(0)))
        x = lanes.cast(lanes.clamp(lanes.where(x != x, 0.0, x), float(ends.min), last), ends.dtype)
    return lanes.cast(x, target)


def dequantize(lanes: Lanes, x: Value, *, zero: Value, scale: Value) -> Value:
    wide = np.int32 if x.dtype.itemsize < 4 else np.int64
    return lanes.cast(lanes.cast(x, wide) - lanes.cast(zero, wide), np.float32) * scale


def _round_to(lanes: Lanes, steps: Value, levels: Levels, ties_to_even: bool) -> Value:
    """Round a float number of quantization steps. NaN gives the lowest level."""
    whole = lanes.math("rint", steps) if ties_to_even else round_half_away(lanes, steps)
    whole = lanes.minimum(lanes.where(whole > -(2.0**31), whole, -(2.0**31)), 2.0**31 - 128)
    return levels.store(lanes, lanes.cast(whole, np.int32))


def quantize(lanes: Lanes, x: Value, *, scale: Value, levels: Levels, ties_to_even: bool) -> Value:
    return _round_to(lanes, x / scale, levels, ties_to_even)


def quantize_by_inverse(lanes: Lanes, x: Value, *, inverse: Value, levels: Levels) -> Value:
    """Quantize with a reciprocal scale, as LiteRT does when it fills a lookup table."""
    return _round_to(lanes, x * inverse, levels, False)


def output_stage(lanes: Lanes, x: Value, *, by: Multiplier, levels: Levels) -> Value:
    """Requantize int32 accumulators, rounding twice as gemmlowp does."""
    return levels.store(lanes, rescale_saturating(lanes, x, by))


def rescale_saturating(lanes: Lanes, x: Value, by: Multiplier) -> Value:
    """As `Lanes.rescale`, but the left shift saturates where that one wraps."""
    if not isinstance(by.left, int):
        limit = (2**31 - 1) >> by.left
        x = lanes.clamp(x, ~limit, limit)
    return lanes.rescale(x, by)


def scale_sums(lanes: Lanes, x: Value, *, factor: Value, limit: Value, levels: Levels) -> Value:
    """round(x * factor / 2**53) of int32 sums for an 8-bit result, with ties away from zero.

    Every sum past `limit` saturates, and limit * factor fits int64.
    """
    magnitude = lanes.cast(lanes.abs(lanes.clamp(x, -limit, limit)), np.int64)
    steps = lanes.cast((magnitude * factor + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS, np.int32)
    return levels.store(lanes, lanes.where(x < 0, -steps, steps))


def scale_wide_sums(lanes: Lanes, x: Value, *, by: Multiplier, levels: Levels) -> Value:
    """The output stage for the int64 sums of int16 inputs."""
    return levels.store(lanes, micro.rescale_wide(lanes, x, by))


def after_reading(
    lanes: Lanes, *operands: Value, readers: tuple[Formula, ...], inner: Formula
) -> Value:
    """Put each operand through its own formula in `readers`, and apply `inner` to the results."""
    return inner(lanes, *(read(lanes, x) for read, x in zip(readers, operands, strict=True)))


def add_bias(lanes: Lanes, x: Value, *, bias: Value) -> Value:
    return x + bias
