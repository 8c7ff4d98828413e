"""Reductions and pooling: elements are combined, and the total and their count give the result."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from .conversions import Levels, rescale_saturating
from .formula import Formula
from .functions import FUNCTIONS
from .lanes import Lanes
from .primitives import Multiplier, Value

Combine: TypeAlias = Literal["sum", "product", "min", "max"]
_FUNCTIONS = {"sum": "add", "product": "multiply", "min": "minimum", "max": "maximum"}


class Reduction(NamedTuple):
    """Each element is read, all are combined, and the total is finished."""

    read: Formula  # from an element to `dtype`
    combine: Combine
    dtype: str
    finish: Formula  # of the total and an int64 count


def combined(lanes: Lanes, combine: Combine, a: Value, b: Value) -> Value:
    """One step of a reduction. NaN propagates."""
    return FUNCTIONS[_FUNCTIONS[combine]].compute(lanes, a, b)


def neutral(combine: Combine, dtype: np.dtype[np.generic]) -> float:
    """The identity element, which is the total of no elements."""
    if combine in ("sum", "product"):
        return int(combine == "product")
    if dtype.kind == "f":
        return -np.inf if combine == "max" else np.inf
    ends = np.iinfo(dtype.name)
    return ends.min if combine == "max" else ends.max


def total(lanes: Lanes, x: Value, count: Value) -> Value:
    return x


def mean(lanes: Lanes, x: Value, count: Value) -> Value:
    """Divide a total by its count. Integers round toward zero."""
    return FUNCTIONS["divide"].compute(lanes, x, lanes.cast(count, x.dtype))


def rounded_mean(lanes: Lanes, x: Value, count: Value) -> Value:
    """The mean of integers, rounded with ties away from zero."""
    count = lanes.cast(lanes.maximum(count, 1), x.dtype)
    return lanes.quotient(x + lanes.where(x < 0, -(count >> 1), count >> 1), count)


def quantized_sum(
    lanes: Lanes, x: Value, count: Value, *, mean: bool, by: Multiplier, levels: Levels
) -> Value:
    """Requantize the int64 sum of centred values. A mean's division is part of the multiplier."""
    count = lanes.maximum(count, 1) if mean else lanes.cast(1, np.int64)
    exponent = lanes.cast(by.left - by.right, np.int64)
    bits = lanes.minimum(63 - lanes.leading_zeros(count), 31 + exponent)
    mantissa = lanes.quotient(lanes.cast(by.mantissa, np.int64) << bits, count)
    parts = (mantissa, lanes.maximum(exponent - bits, 0), lanes.maximum(bits - exponent, 0))
    by = Multiplier(*(lanes.cast(part, np.int32) for part in parts))
    return levels.store(lanes, rescale_saturating(lanes, lanes.saturate(x, np.int32), by))
