"""Adds the float32 fast path of `arithmetic.estimates` to linear fixed-point formulas."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..arithmetic import estimates
from ..arithmetic.conversions import Levels
from ..arithmetic.formula import Formula, formula
from ..graph import Tensor

_UNIT = 2.0**estimates.FRACTION_BITS
# In levels, for gains up to 1. The float32 numbers that are rounded on the way to a result within
# range add up to less than 3100 levels, and each is off by at most 2**-24 of itself; the cast to
# fixed point adds 2**-16, and the exact routine's own errors 2**-17.
_MARGIN = 2**-12


def of_sums(exact: Formula, reals: Any, into: Levels, right: Any = 0) -> Formula:
    """Speed up a formula that multiplies int32 sums by a real number, or by one for each channel.

    Where `exact` first rounds to `right` more bits, its boundaries lie half such a bit nearer 0.
    """
    nudge = np.where(right, 0.5 ** (right + 1.0), 0)
    zero = float(into.zero)
    return _linear(exact, [reals], [zero + nudge, zero - nudge] if nudge.any() else [zero], 1, into)


def of_addition(
    exact: Formula, inputs: Sequence[Tensor], sign: int, y: Tensor, into: Levels
) -> Formula:
    """Speed up a formula for a + sign * b. The margin grows with the gains, as the errors do."""
    a, b = inputs
    gains = [a.scale / y.scale, sign * b.scale / y.scale]
    offset = y.zero_point - gains[0] * a.zero_point - gains[1] * b.zero_point
    spread = 2 ** math.ceil(math.log2(max(1, *map(abs, gains))))
    return _linear(exact, gains, [offset], spread, into) if spread <= 256 else exact


def _linear(
    exact: Formula, gains: Sequence[Any], offsets: Sequence[Any], spread: int, into: Levels
) -> Formula:
    if into.dtype not in ("int8", "uint8"):
        return exact

    def fixed(*numbers: Any) -> tuple[Any, ...]:
        return tuple(np.float32(n * _UNIT) for n in numbers)

    return formula(
        estimates.linear,
        exact=exact,
        gains=fixed(*gains),
        offsets=fixed(*offsets),
        ends=fixed(into.low, into.high),
        lift=np.int32((0.5 + _MARGIN * spread) * _UNIT),
        sure=np.int32((1 - 2 * _MARGIN * spread) * _UNIT),
        dtype=into.dtype,
    )
