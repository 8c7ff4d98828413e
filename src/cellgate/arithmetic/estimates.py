"""A float32 fast path for the 8-bit results of long fixed-point routines, with an exact fallback.

Such a routine rounds a linear function of its operands, with errors far below one step. The same
function in float32 therefore rounds to the same level, unless it falls next to a boundary between
two. Only then is the routine itself needed.
"""

from collections.abc import Sequence

import numpy as np

from .formula import Formula
from .lanes import Lanes
from .primitives import Value

FRACTION_BITS = 16  # the float numbers below count in steps of 2**-16 levels


def linear(
    lanes: Lanes,
    *operands: Value,
    exact: Formula,
    gains: Sequence[Value],
    offsets: Sequence[Value],
    ends: tuple[Value, Value],
    lift: Value,
    sure: Value,
    dtype: str,
) -> Value:
    """Compute `exact`, which has to equal clamp(round(offset + sum(gains * operands) ± margin)).

    A second offset applies where the first operand is negative. The margin is a power of two, and
    `lift` is half a level plus the margin. After adding it, a value is too near a boundary if its
    fraction is below twice the margin, which is when it has none of the bits in the mask `sure`.
    """

    def estimate() -> tuple[Value, Value]:
        level = offsets[0] if len(offsets) == 1 else lanes.where(operands[0] < 0, *offsets[::-1])
        for x, gain in zip(operands, gains, strict=True):
            level = level + lanes.cast(x, np.float32) * gain
        lifted = lanes.cast(lanes.clamp(level, *ends), np.int32) + lift
        return lanes.cast(lifted >> FRACTION_BITS, dtype), (lifted & sure) == 0

    return lanes.estimated(estimate, lambda: exact(lanes, *operands))
