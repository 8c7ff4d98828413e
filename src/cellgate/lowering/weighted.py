"""Dense and convolution layers as a matrix, and a formula from its sums to the result."""

from __future__ import annotations

import math

import numpy as np

from ..arithmetic import conversions
from ..arithmetic.formula import Formula, chain, formula
from ..graph import Node, Tensor
from ..graph.layers import Conv, Dense, Weighted
from ..graph.tensor import FLOAT32, INT16, INT64, UINT8
from . import estimates
from .conversions import IDENTITY, by_micro, clamped, levels, multiplier, output_stage, single
from .matrix import Matrix, matrix

_SHORTEST_DYNAMIC = 32  # elements in a window
_FEWEST_DYNAMIC = 48  # outputs; twice that for 3 by 3 windows, which take fewer multiplies in float


def weights(node: Node) -> Matrix:
    """The layer's matrix. A convolution's row is a window: taps in row-major order, then channels.

    With int16 inputs the sums need 64 bits, and the bias is left to `finish`. Convolutions of
    floats are not dynamic if they have groups, few outputs or short windows: quantizing each
    window would cost more than it saves.
    """
    layer, x = node.layer, node.operands[0]
    assert isinstance(layer, Weighted)
    w = layer.weights
    if x.dtype == FLOAT32 and isinstance(layer, Conv) and not _worth_quantizing(layer):
        w = Tensor.of(w.real())
    bias = None if x.dtype == INT16 else layer.bias
    return matrix(x.dtype, [w], [bias], source_zero=x.zero_point, symmetric=layer.symmetric)


def _worth_quantizing(layer: Conv) -> bool:
    fewest = _FEWEST_DYNAMIC * (1 + (layer.extents == (3, 3)))
    outputs, *window = layer.weights.sizes
    return layer.groups == 1 and outputs >= fewest and math.prod(window) >= _SHORTEST_DYNAMIC


def real_multipliers(layer: Weighted, x: Tensor) -> list[float]:
    """The multiplier from an integer layer's sums to its output, or one for each channel."""
    assert layer.weights.quantization
    assert layer.output
    products = [x.scale * scale for scale in layer.weights.quantization.scales.tolist()]
    in_float32 = by_micro(layer, x) if isinstance(layer, Dense) else x.dtype == UINT8
    if len(products) == 1 and in_float32:
        products = [single(products[0])]
    return [product / layer.output.step for product in products]


def finish(node: Node) -> Formula:
    """The output stage, from the matrix product's accumulators to the layer's result."""
    layer, x, y = node.layer, node.operands[0], node.outputs[0]
    assert isinstance(layer, Weighted)
    if layer.weights.quantization is None or x.dtype == FLOAT32:
        return clamped(IDENTITY, y.dtype, layer.bounds)
    reals, into = real_multipliers(layer, x), levels(y, layer.bounds)
    if x.dtype == INT16:
        by = multiplier(*(min(real, 2.0**13) for real in reals))
        stage = formula(conversions.scale_wide_sums, by=by, levels=into)
        if layer.bias is None:
            return stage
        return chain(formula(conversions.add_bias, bias=layer.bias.array.astype(INT64)), stage)
    if isinstance(layer, Dense) and not by_micro(layer, x):
        capped = np.clip(reals, 2.0**-60, 256.0).squeeze()
        factor = np.ceil(capped * 2.0**conversions.FRACTION_BITS).astype(np.int64)
        limit = np.minimum(np.ceil(256 / capped), 2**31 - 1).astype(np.int32)
        exact = formula(conversions.scale_sums, factor=factor, limit=limit, levels=into)
        return estimates.of_sums(exact, capped, into)
    return output_stage(into, *reals)
