"""Finds layer norm where it is spelled out in means, differences and roots."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...graph import Tensor, compose
from ...graph.layers import Elementwise, LayerNorm, Reduce
from ...graph.tensor import FLOAT32
from ..editing import channel_values
from .simplifier import Rules, Simplifier


def _either_way(b: Simplifier, x: Tensor, function: str) -> Iterator[tuple[Tensor, Tensor]]:
    arguments = b.arguments(x, function)
    return zip(arguments, reversed(arguments), strict=True)


def _averaged(b: Simplifier, mean: Tensor) -> Tensor | None:
    """The tensor whose last axis this is the mean of."""
    layer = b.made_by(mean, Reduce)
    if layer and (layer.function, layer.axes) == ("mean", (mean.rank - 1,)):
        return b.source(mean)
    return None


def _deviations(b: Simplifier, square: Tensor) -> tuple[Tensor, ...]:
    """(x, mean), if this is (x - mean) squared."""
    if (factors := b.arguments(square, "multiply")) and factors[0] is factors[1]:
        return b.arguments(factors[0], "subtract")
    if (power := b.arguments(square, "pow")) and b.fill(power[1]) == 2:
        return b.arguments(power[0], "subtract")
    return b.arguments(square, "squared_difference")


def _normalized(b: Simplifier, x: Tensor, mean: Tensor, padded: Tensor) -> Tensor | None:
    """The layer norm of x, if these are its mean and its variance plus a number."""
    if _averaged(b, mean) is not x or x.dtype != FLOAT32 or not isinstance(n := x.shape[-1], int):
        return None
    for variance, number in _either_way(b, padded, "add"):
        square, epsilon = _averaged(b, variance), b.fill(number)
        plain = epsilon is not None and padded.shape == variance.shape
        if plain and square and _deviations(b, square) == (x, mean):
            weights, bias = Tensor.of(np.ones(n)), Tensor.of(np.zeros(n))
            layer = LayerNorm(weights=weights, bias=bias, epsilon=float(epsilon))  # type: ignore[arg-type]
            return b.one(layer, x)
    return None


def _inverted_root(b: Simplifier, x: Tensor) -> Tensor | None:
    """What x is 1 / sqrt of."""
    if (ratio := b.arguments(x, "divide")) and b.fill(ratio[0]) == 1 and x.shape == ratio[1].shape:
        return next(iter(b.arguments(ratio[1], "sqrt")), None)
    return next(iter(b.arguments(x, "rsqrt")), None)


def _centred_first(b: Simplifier, layer: Elementwise, *inputs: Tensor) -> Tensor | None:
    """(x - mean) / sqrt(variance + epsilon). The rules for constants add weights and bias."""
    candidates: list[tuple[Tensor, Tensor | None]] = []
    if layer.function == "divide":
        candidates = [(inputs[0], padded) for padded in b.arguments(inputs[1], "sqrt")]
    elif layer.function == "multiply":
        candidates = [(p, _inverted_root(b, q)) for p, q in (inputs, inputs[::-1])]
    for centred, padded in candidates:
        difference = b.arguments(centred, "subtract")
        if padded and difference and (y := _normalized(b, difference[0], difference[1], padded)):
            return b.one(Elementwise(function="identity", bounds=layer.bounds), y)
    return None


def _scaled_first(b: Simplifier, layer: Elementwise, *inputs: Tensor) -> Tensor | None:
    """x * factor + (bias - mean * factor), with factor = weights / sqrt(variance + epsilon)."""
    if layer.function != "add":
        return None
    for scaled, shift in (inputs, inputs[::-1]):
        if not (difference := b.arguments(shift, "subtract")):
            continue
        bias, scaled_mean = difference
        for x, factor in _either_way(b, scaled, "multiply"):
            means = [m for m, f in _either_way(b, scaled_mean, "multiply") if f is factor]
            for root, weights in [(factor, None), *_either_way(b, factor, "multiply")]:
                constants = all(channel_values(c) is not None for c in (weights, bias) if c)
                padded = _inverted_root(b, root) if means and constants else None
                if padded and (y := _normalized(b, x, means[0], padded)):
                    y = compose.apply(b, "multiply", y, weights) if weights else y
                    return b.again(layer, y, bias)
    return None


RULES: Rules = ((Elementwise, _centred_first), (Elementwise, _scaled_first))
