"""Dynamic quantization: each float row gets its own scale, to be multiplied by int8 weights."""

from typing import NamedTuple

import numpy as np

from .lanes import Lanes
from .primitives import Value


class RowScale(NamedTuple):
    """All float32. `scale` is NaN for a row that is not finite, and so is its product."""

    scale: Value
    inverse: Value
    zero_point: Value


def round_half_away(lanes: Lanes, x: Value) -> Value:
    return lanes.math("trunc", _nudged(lanes, x))


def _nudged(lanes: Lanes, x: Value) -> Value:
    # Just under a half, so that the sum cannot itself be rounded up to a whole number.
    nudge = lanes.cast(0.49999997, np.float32)
    return x + lanes.where(x < 0, -nudge, nudge)


def row_scale(lanes: Lanes, low: Value, high: Value, poison: Value, symmetric: bool) -> RowScale:
    """The scale for a row whose values, and 0, lie between `low` and `high`.

    `poison` is the sum of 0 * value over the row: 0 if the row is finite, and otherwise NaN.
    """
    steps = 127.0 if symmetric else 255.0
    span = lanes.maximum(high, -low) if symmetric else high - low
    span = lanes.where(span > 1e-35, span, 1.0)
    scale = span / steps
    zero = lanes.clamp(round_half_away(lanes, -128.0 - low / scale), -128.0, 127.0)
    return RowScale(scale + poison, steps / span, zero * 0.0 if symmetric else zero)


def quantize(lanes: Lanes, x: Value, row: RowScale) -> Value:
    level = _nudged(lanes, row.zero_point + x * row.inverse)  # which the cast truncates
    return lanes.saturate(lanes.cast(level, np.int32), np.int8)
