"""From scales, zero points and real bounds to the formulas that convert values."""

from __future__ import annotations

import math

import numpy as np

from ..arithmetic import conversions
from ..arithmetic.conversions import Levels
from ..arithmetic.fixed_point import quantize_multiplier
from ..arithmetic.formula import Formula, chain, formula
from ..arithmetic.primitives import Multiplier
from ..graph import DType, Tensor
from ..graph.layers import UNBOUNDED, Bounds, Layer
from ..graph.tensor import INT16
from . import estimates

IDENTITY = formula(conversions.apply, name="identity")


def by_micro(layer: Layer, x: Tensor) -> bool:
    """Whether a layer has Micro's arithmetic, as every one with int16 activations does."""
    return layer.match == "micro" or x.dtype == INT16


def single(real: float) -> float:
    """Round to float32, as other runtimes do in their multipliers, but never to 0 or infinity."""
    return math.copysign(float(np.float32(min(max(abs(real), 2e-45), 3e38))), real)


def multiplier(*reals: float) -> Multiplier:
    """A per-tensor or per-channel multiplier. If no left shift is needed, kernels omit it."""
    parts = np.array([quantize_multiplier(min(real, 2.0**29)) for real in reals], np.int32)
    mantissa, left, right = parts[0] if len(reals) == 1 else parts.T.copy()
    return Multiplier(mantissa, left if parts[:, 1].any() else 0, right)


def zero(x: Tensor) -> np.int32:
    return np.int32(x.zero_point)


def levels(y: Tensor, bounds: Bounds = UNBOUNDED) -> Levels:
    """The integers of a quantized tensor that lie within real bounds."""
    ends = np.iinfo(y.dtype)
    # A level's distance from the zero point has to fit int32 too.
    lowest = max(ends.min, -(2**31), y.zero_point - 2**31)
    highest = min(ends.max, 2**31 - 1, y.zero_point + 2**31 - 1)

    def level(bound: float) -> np.int32:
        steps = single(bound / y.scale)
        whole = int(steps + math.copysign(0.5, steps))
        return np.int32(min(max(y.zero_point + whole, lowest), highest))

    return Levels(zero(y), level(bounds[0]), level(bounds[1]), y.dtype.name)


def cast(dtype: DType | str) -> Formula:
    return formula(conversions.cast, dtype=str(dtype))


def clamped(inner: Formula, dtype: DType, bounds: Bounds) -> Formula:
    """Add a clamp to a formula whose result is not quantized."""
    if bounds == UNBOUNDED or dtype.kind == "b":
        return inner
    ends = (
        (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    with np.errstate(over="ignore"):
        low, high = (dtype.type(min(max(bound, ends[0]), ends[1])) for bound in bounds)
    return chain(inner, formula(conversions.clamp, low=low, high=high))


def to_real(x: Tensor) -> Formula:
    """The formula that dequantizes `x`, or the identity if it is not quantized."""
    if x.quantization is None:
        return IDENTITY
    return formula(conversions.dequantize, zero=zero(x), scale=np.float32(x.scale))


def from_real(y: Tensor, bounds: Bounds = UNBOUNDED, ties_to_even: bool = False) -> Formula:
    """The inverse of `to_real`."""
    if y.quantization is None:
        return clamped(IDENTITY, y.dtype, bounds)
    return formula(
        conversions.quantize,
        scale=np.float32(y.scale),
        levels=levels(y, bounds),
        ties_to_even=ties_to_even,
    )


def output_stage(into: Levels, *reals: float) -> Formula:
    """Requantizes int32 accumulators, with one multiplier or one for each channel."""
    by = multiplier(*reals)
    exact = formula(conversions.output_stage, by=by, levels=into)
    return estimates.of_sums(exact, by.mantissa * 2.0 ** (by.left - by.right - 31), into, by.right)


def centre(x: Tensor) -> Formula:
    """Widens to int32 and subtracts the zero point."""
    return formula(conversions.centred, zero=zero(x))
