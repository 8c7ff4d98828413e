"""Activations that have parameters, or that take several of our functions."""

from __future__ import annotations

import math

from ....graph.tensor import FLOAT32
from ....ops import activations
from ....ops.values import Value, apply
from ..builder import OnnxBuilder
from ..registry import choice, operator

operator("Mish")(activations.mish)
operator("Softsign")(activations.softsign)


@operator("Clip")
def clip(
    b: OnnxBuilder,
    x: Value,
    low: Value | None = None,
    high: Value | None = None,
    *,
    min: float = -math.inf,
    max: float = math.inf,
) -> Value:
    """The bounds were attributes before opset 11. Constant ones can fuse into the layer before."""
    bounds = [bound.tensor for bound in (low, high) if bound]
    in_float64 = bool(bounds) and b.is_float64(x.tensor)
    if x.dtype != FLOAT32 or in_float64 or any(bound.data is None for bound in bounds):
        return x.clip(low, high)
    least = b.scalar(low.tensor, "min") if low else min
    most = b.scalar(high.tensor, "max") if high else max
    return x + math.nan if math.isnan(least) or math.isnan(most) else x.clip(least, most)


@operator("Relu")
def relu(x: Value) -> Value:
    return x.clip(0.0 if x.dtype == FLOAT32 else 0)


@operator("PRelu")
def parametric_relu(b: OnnxBuilder, x: Value, slope: Value) -> Value:
    by_channel = b.opset < 7 and slope.rank == 1  # opset 7 brought NumPy's broadcasting
    return apply("prelu", x, slope.unsqueeze(*range(1, x.rank - 1)) if by_channel else slope)


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return activations.leaky_relu(x, alpha)


@operator("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.threshold(x, alpha)


@operator("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.elu(x, alpha)


@operator("Selu")
def selu(x: Value, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Value:
    return activations.selu(x, alpha, gamma)


@operator("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.celu(x, alpha)


@operator("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    return activations.gelu(x, choice("approximate", approximate, {"none": False, "tanh": True}))


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return activations.hard_sigmoid(x, alpha, beta)


@operator("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return activations.swish(x, alpha)


@operator("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    return activations.shrink(x.cast(FLOAT32), lambd, bias).cast(x.dtype)
