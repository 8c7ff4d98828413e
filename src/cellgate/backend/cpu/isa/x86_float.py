"""The float32 logistic function and tanh on AVX-512, from tables that are held in registers.

A lookup in 32 entries is one shuffle, which takes none of the multipliers' time. That matters most
beside AMX, since a core turns off one of its two float multipliers while it works on tiles. Both
functions are within a few float32 steps, and keep NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from ....arithmetic.primitives import Value
from ....graph import Array
from ....graph.tensor import FLOAT32, INT32
from ...kernels.code import Symbolic
from ..llvm.float_math import ROUNDER
from .x86_intrinsics import X86Intrinsics

_ENTRIES = 32
_TANH_STEP = 19 / 64  # few bits, so that its multiples are exact; the last entry's tanh rounds to 1
_TANH_DEGREE = 5


def _sigmoid(code: X86Intrinsics, x: Symbolic) -> Value:
    """With exp(-x) = 2**octaves * exp(rest), where `octaves` is a multiple of 1/32."""
    x = code.clamp(x, -87.0, 87.0)
    shifted = code.fma(x, -1 / math.log(2), ROUNDER / _ENTRIES)
    octaves = shifted - ROUNDER / _ENTRIES
    rest = code.fma(octaves, -math.log(2), -x)
    fraction = code.entries(2 ** (np.arange(_ENTRIES) / _ENTRIES), code.bitcast(shifted, INT32))
    # The linear term is raised to stand in for the cubic one.
    series = code.fma(code.fma(rest, 0.5, 1.0000147), rest, 1.0)
    return 1.0 / code.fma(code.scaled_by_octaves(fraction, octaves), series, 1.0)


@functools.cache
def _tanh_coefficients() -> Array:
    """[powers, entries]: for each entry, a polynomial in the distance from it."""
    centres = np.tanh(_TANH_STEP * np.arange(_ENTRIES))
    t = np.polynomial.chebyshev.chebpts1(_TANH_DEGREE)[:, None] * (_TANH_STEP / 2) + 1e-12
    slopes = np.tanh(t) / t * (1 - centres**2) / (1 + centres * np.tanh(t))  # of the chords
    return np.vstack([centres, np.polynomial.polynomial.polyfit(t[:, 0], slopes, len(t) - 1)])


def _tanh(code: X86Intrinsics, x: Symbolic) -> Value:
    size = code.minimum(code.abs(x), (_ENTRIES - 1) * _TANH_STEP)
    shifted = code.fma(size, 1 / _TANH_STEP, ROUNDER)
    distance = code.fma(shifted - ROUNDER, -_TANH_STEP, size)
    *lower, highest = _tanh_coefficients()
    index = code.bitcast(shifted, INT32)
    result = code.entries(highest, index)
    for table in reversed(lower):
        result = code.fma(result, distance, code.entries(table, index))
    return code.intrinsic("copysign", result, x)


FUNCTIONS: dict[str, Callable[[X86Intrinsics, Symbolic], Value]] = {
    "sigmoid": _sigmoid,
    "tanh": _tanh,
}


def in_whole_registers(code: X86Intrinsics, function: str, x: Symbolic) -> Symbolic:
    """A value of any width goes through the same instructions, and so gets the same bits."""
    assert x.dtype == FLOAT32
    width = -(-x.width // code.width) * code.width
    if x.width == width:
        result: Symbolic = FUNCTIONS[function](code, x)
        return result
    if x.width == 1:
        return code.lane(FUNCTIONS[function](code, code.spread(x, width)), 0)
    padded = FUNCTIONS[function](code, code.shuffle(x, x, (i % x.width for i in range(width))))
    return code.shuffle(padded, padded, range(x.width))
