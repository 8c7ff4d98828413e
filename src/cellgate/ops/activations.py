"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..graph.layers import Softmax
from ..graph.tensor import FLOAT32
from .reductions import log_sum_exp
from .values import Axes, Value, apply, where


def leaky_relu(x: Value, slope: float) -> Value:
    return apply("prelu", x, slope)


def threshold(x: Value, limit: float, fill: float = 0.0) -> Value:
    return where(apply("less_equal", x, limit), fill, x)


def elu(x: Value, alpha: float = 1.0) -> Value:
    return where(apply("less", x, 0), apply("expm1", x).affine(alpha), x)


def selu(x: Value, alpha: float = 1.6732632423543772, scale: float = 1.0507009873554805) -> Value:
    return elu(x, alpha).affine(scale)


def celu(x: Value, alpha: float = 1.0) -> Value:
    return where(apply("less", x, 0), apply("expm1", x / alpha).affine(alpha), x)


def gelu(x: Value, approximate: bool = False) -> Value:
    if approximate:
        slope = math.sqrt(8 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2 * u), which cancels less
        return x * apply("sigmoid", x * (x * x).affine(0.044715 * slope, slope))
    return x * apply("erf", x * math.sqrt(0.5)).affine(0.5, 0.5)


def swish(x: Value, alpha: float = 1.0) -> Value:
    return x * apply("sigmoid", x.affine(alpha))


def mish(x: Value) -> Value:
    return x * apply("tanh", apply("softplus", x))


def softsign(x: Value) -> Value:
    return x / (apply("abs", x) + 1)


def hard_sigmoid(x: Value, alpha: float = 1 / 6, beta: float = 0.5) -> Value:
    return x.affine(alpha, beta).clip(0.0, 1.0)


def shrink(x: Value, limit: float, bias: float = 0.0) -> Value:
    """Zero within `limit` of zero. Other values move toward zero by `bias`."""
    moved = x - apply("sign", x) * bias if bias else x
    return where(apply("less_equal", apply("abs", x), limit), 0.0, moved)


def glu(x: Value, axis: int = -1) -> Value:
    half = x.shape[axis] // 2
    return x.take_run(axis, 0, half) * apply("sigmoid", x.take_run(axis, half, half))


def softmax(x: Value, axis: Axes = -1, log: bool = False) -> Value:
    first, *others = x.axes(axis)
    if others:
        y = x - log_sum_exp(x, axis, True)
        return y if log else apply("exp", y)
    return x.cast(FLOAT32).move_axis(first, -1).through(Softmax(log=log)).move_axis(-1, first)


# These have the same names and parameters in PyTorch and in Keras.
ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "relu": lambda x: x.clip(0),
    "relu6": lambda x: x.clip(0, 6),
    "elu": elu,
    "selu": selu,
    "celu": celu,
    "silu": swish,
    "mish": mish,
    "log_sigmoid": lambda x: -apply("softplus", -x),
}
