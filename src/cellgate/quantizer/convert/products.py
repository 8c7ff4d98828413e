"""Dense and convolution layers in integers."""

from __future__ import annotations

import numpy as np

from ...graph import Array, Quantization, Tensor
from ...graph.layers import Weighted
from ..roles import groups_of
from ..rounding import Columns, finest_step, integer_bias, round_weights
from ..statistics import Moments
from ..storage import Storage


def bias_of(layer: Weighted) -> Array:
    """The real bias, or zeros if the layer has none."""
    return layer.bias.real() if layer.bias else np.zeros(layer.weights.sizes[0], np.float32)


def integer_product(layer: Weighted, source: Storage, moments: Moments | None) -> Weighted:
    """The layer with per-channel int8 weights. The caller sets the output's scale."""
    weights, bias = _rounded(layer, moments, finest_step(np.abs(bias_of(layer)), source))
    assert weights.quantization
    return layer.replace(
        weights=weights, bias=integer_bias(bias, weights.quantization.scales, source)
    )


def dynamic_product(layer: Weighted, moments: Moments | None) -> Weighted:
    """The layer with per-channel int8 weights, for float inputs."""
    weights, bias = _rounded(layer, moments, np.zeros(layer.weights.sizes[0]))
    return layer.replace(weights=weights, bias=bias if moments else layer.bias)


def _rounded(layer: Weighted, moments: Moments | None, finest: Array) -> tuple[Tensor, Array]:
    """The int8 weights, and the real bias that goes with them."""
    groups, shape = groups_of(layer), layer.weights.sizes
    weights = layer.weights.real().reshape(groups, shape[0] // groups, 1, -1)
    rounded = round_weights([Columns(weights, finest.reshape(groups, -1))], moments)
    scales = Quantization(tuple(rounded.steps[0].ravel().tolist()))
    stored = Tensor.of(rounded.values[0].reshape(shape), scales)
    return stored, bias_of(layer) + rounded.shift.ravel()
