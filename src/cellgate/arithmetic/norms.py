"""Softmax and layer norm, which pass over a row several times.

Each function here reduces the row to its statistics, and returns the function that then gives one
element's result.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from . import fixed_point, transcendental32
from .conversions import centred, rescale_saturating
from .formula import Formula, Table
from .lanes import Lanes
from .primitives import Multiplier, Value
from .reductions import Combine

Each: TypeAlias = Callable[..., Value]


class NormRow(NamedTuple):
    """The passes over a row that a kernel provides."""

    count: Value  # of its elements
    # Reduces a function of every element, whose results have the given type.
    fold: Callable[[Combine, DTypeLike, Each], Value]
    # Overwrites each float32 element with a function of it, and gives the sum of the results.
    replace: Callable[[Each], Value]


def softmax(
    lanes: Lanes,
    row: NormRow,
    *,
    read: Formula,
    beta: Value,
    log: bool,
    write: Formula,
    quantized: bool,
) -> Each:
    """Softmax in float32. `read` and `write` dequantize and quantize where needed."""

    def logit(x: Value) -> Value:
        return read(lanes, x) * beta

    top = row.fold("max", np.float32, logit)

    def power(x: Value) -> Value:
        return lanes.exp_nonpositive(logit(x) - top)

    if not log and not quantized:
        factor = 1.0 / row.replace(power)
        return lambda kept: kept * factor
    if not log:
        share = 1.0 / row.fold("sum", np.float32, power)
        return lambda x: write(lanes, power(x) * share)
    # The ones of the largest elements are summed apart, so that tiny terms beside them count.
    rest = row.fold("sum", np.float32, lambda x: lanes.where(logit(x) - top == 0, 0.0, power(x)))
    ones = row.fold("sum", np.float32, lambda x: lanes.cast(logit(x) == top, np.float32))
    offset = lanes.math("log1p", rest + (ones - 1.0))
    return lambda x: write(lanes, logit(x) - top - offset)


def exp_of_gap(lanes: Lanes, gap: Value, *, by: Multiplier, radius: Value) -> Value:
    """exp(-gap) in Q0.31 of a uint8 distance below the row's maximum. `by` leads to Q5.26."""
    gap = lanes.cast(gap, np.int32)
    power = transcendental32.exp_of_negative(lanes, lanes.rescale(-gap, by), 5)
    return lanes.where(gap > radius, 0, power)


def _gaps(lanes: Lanes, row: NormRow) -> Each:
    """How far a quantized element lies below the row's maximum."""
    top = row.fold("max", np.int32, lambda x: lanes.cast(x, np.int32))
    return lambda x: top - lanes.cast(x, np.int32)


def _total8(lanes: Lanes, row: NormRow, power: Each) -> Value:
    """The sum of Q0.31 values in Q12.19, as int64: a long row can pass 4096."""
    return row.fold(
        "sum", np.int64, lambda x: lanes.cast(lanes.shift_half_away(power(x), 12), np.int64)
    )


def softmax8(lanes: Lanes, row: NormRow, *, exp: Formula, dtype: str) -> Each:
    """The 8-bit softmax. Its output has scale 1/256, and the type's lowest value as zero point."""
    gap = _gaps(lanes, row)

    def power(x: Value) -> Value:
        return exp(lanes, lanes.cast(gap(x), np.uint8))

    total = lanes.saturate(_total8(lanes, row, power), np.int32)
    inverse, bits = transcendental32.reciprocal(lanes, total)

    def each(x: Value) -> Value:
        share = lanes.high_product(power(x), inverse)
        steps = lanes.where(bits > 27, 0, lanes.shift_half_away(share, lanes.minimum(bits + 4, 31)))
        return lanes.cast(lanes.minimum(steps, 255) + int(np.iinfo(dtype).min), dtype)

    return each


def log_softmax8(
    lanes: Lanes, row: NormRow, *, exp: Formula, by: Multiplier, radius: Value, dtype: str
) -> Each:
    """The 8-bit log-softmax. Its output has scale 1/16, and the highest value as zero point."""
    gap = _gaps(lanes, row)
    total = _total8(lanes, row, lambda x: exp(lanes, lanes.cast(gap(x), np.uint8)))
    offset = transcendental32.log(lanes, lanes.saturate(total, np.int32))

    def each(x: Value) -> Value:
        # Anything below -16 saturates, so stopping there changes nothing and cannot overflow.
        logit = lanes.maximum(lanes.rescale(-gap(x), by), -(16 << 26))
        steps = lanes.maximum(lanes.shift_half_away(logit - offset, 22), -255)
        return lanes.cast(
            lanes.where(gap(x) > radius, -255, steps) + int(np.iinfo(dtype).max), dtype
        )

    return each


def _interpolate(lanes: Lanes, table: Table, position: Value) -> Value:
    """A table of 513 int32 values, spread over the positions 0 to 65536."""
    position = lanes.clamp(position, 0, 65535)
    before, after = (lanes.lookup(table.entries, (position >> 7) + i) for i in (0, 1))
    return before + (((after - before) * (position & 127) + 64) >> 7)


def softmax16(lanes: Lanes, row: NormRow, *, by: Multiplier, exp: Table, inverse: Table) -> Each:
    """To Q0.15. `exp` covers [-10, 0], which `by` makes 65535 wide; `inverse` is 1/x on [1, 2]."""
    gap = _gaps(lanes, row)

    def power(x: Value) -> Value:
        return _interpolate(lanes, exp, rescale_saturating(lanes, -gap(x), by) + 65535)

    total = lanes.saturate(
        row.fold("sum", np.int64, lambda x: lanes.cast(power(x), np.int64)), np.int32
    )
    zeros = lanes.leading_zeros(total)
    share = _interpolate(lanes, inverse, lanes.shift_half_up(total << (zeros - 1), 14) - 65536)
    return lambda x: lanes.saturate(lanes.shift_half_up(power(x) * share, 31 - zeros), np.int16)


def layer_norm(lanes: Lanes, row: NormRow, *, epsilon: Value) -> Each:
    count = lanes.cast(row.count, np.float32)
    mean = row.fold("sum", np.float32, lambda x: x) / count
    variance = row.fold("sum", np.float32, lambda x: (x - mean) * (x - mean)) / count
    gain = 1.0 / lanes.math("sqrt", variance + epsilon)
    return lambda x, weight, bias: (x - mean) * gain * weight + bias


def layer_norm16(lanes: Lanes, row: NormRow, *, zero: Value, guard: Value, by: Multiplier) -> Each:
    def level(x: Value) -> Value:
        return lanes.saturate(centred(lanes, x, zero), np.int16)

    def wide(x: Value) -> Value:
        return lanes.cast(level(x), np.int64)

    total = row.fold("sum", np.int64, wide)
    squares = row.fold("sum", np.int64, lambda x: wide(x) * wide(x))
    moments = fixed_point.moments(lanes, total, squares, row.count, guard)
    return lambda x, weight, bias: fixed_point.normalize(lanes, level(x), moments, weight, bias, by)
