"""Normalization layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import ModelError
from ..graph import Array, Tensor, dims
from ..graph import layers as ly
from ..graph.tensor import FLOAT32
from .reductions import moments, vector_norm
from .values import Axes, Value, apply


def standardize(x: Value, axes: Axes, epsilon: float) -> Value:
    """Shift and scale x to mean 0 and variance 1 along `axes`."""
    mean, variance = moments(x, axes)
    return (x - mean) * apply("rsqrt", variance + epsilon)


def normalize(x: Value, axes: Axes, order: float, least: float) -> Value:
    """x divided by its vector norm along `axes`, or by `least` where that is larger."""
    return x / vector_norm(x, order, axes, True).clip(least)


def layer_norm(
    x: Value, axes: Axes, weights: Array | None, bias: Array | None, epsilon: float
) -> Value:
    """Layer normalization over `axes`. `weights` and `bias` have the shape of those axes."""
    chosen = x.axes(axes)
    order = [*(axis for axis in range(x.rank) if axis not in chosen), *chosen]
    moved = x.transpose(order)
    rows = moved.merge(-len(chosen))
    width = rows.shape[-1]
    if weights is None and not isinstance(width, int):
        y = standardize(x, chosen, epsilon)
        return y if bias is None else y + bias
    scale = np.ones(dims.known(width), FLOAT32) if weights is None else weights.ravel()
    offset = np.zeros_like(scale) if bias is None else bias.ravel()
    layer = ly.LayerNorm(weights=Tensor.of(scale), bias=Tensor.of(offset), epsilon=epsilon)
    return rows.through(layer).reshape(moved.shape).transpose(np.argsort(order).tolist())


def rms_norm(x: Value, axes: Axes, epsilon: float) -> Value:
    return x * apply("rsqrt", (x * x).reduce("mean", axes, keep=True) + epsilon)


def group_norm(x: Value, axis: int, groups: int, epsilon: float) -> Value:
    """Standardize each group of the channels on `axis`, in each row of the batch."""
    if x.rank < 2 or groups < 1:
        raise ModelError(f"{groups} groups do not fit an input of shape {list(x.shape)}")
    first = x.move_axis(axis, 1)
    grouped = first.reshape((x.shape[0], groups, dims.product(first.shape[1:]) // groups))
    return standardize(grouped, 2, epsilon).reshape(first.shape).move_axis(1, axis)


def instance_norm(x: Value, scale: Any, offset: Any, epsilon: float) -> Value:
    """Instance normalization of x [batch, channels, *space]."""
    return per_channel(standardize(x, range(2, x.rank), epsilon), 1, scale, offset)


def per_channel(x: Value, axis: int, scale: Any, offset: Any) -> Value:
    """`x * scale + offset`, for vectors along an axis. Either may be None."""
    channels, after = x.shape[x.axis(axis)], x.rank - 1 - x.axis(axis)

    def along(values: Any) -> Value:
        vector = x.lift(values)
        if dims.differ(vector.tensor.size, channels):
            raise ModelError(
                f"{list(vector.shape)} values do not fit the channels of {list(x.shape)}"
            )
        return vector.reshape((-1, *[1] * after))

    y = x if scale is None else x * along(scale)
    return y if offset is None else y + along(offset)


def batch_norm(x: Value, axis: int, statistics: Sequence[Any], epsilon: float) -> Value:
    """`statistics` is (weights, bias, mean, variance). The first two may be None."""
    weights, bias, mean, spread = (v if v is None else x.lift(v) for v in statistics)
    assert mean
    assert spread
    scale = (weights or 1) / apply("sqrt", spread + epsilon)
    return per_channel(x, axis, scale, (bias or 0) - mean * scale)
