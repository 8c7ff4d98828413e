"""Folds float arithmetic with constants, clamps and padding into the layer beside them."""

from __future__ import annotations

import math

import numpy as np

from ...graph import Array, Tensor, compose
from ...graph.layers import (
    UNBOUNDED,
    Broadcast,
    Conv,
    Dense,
    Elementwise,
    LayerNorm,
    MatMul,
    Pad,
    Pool,
    Reshape,
    Transpose,
    Weighted,
)
from ...graph.layers.base import broadcast
from ...graph.tensor import FLOAT32
from ..editing import channel_values
from .simplifier import Rules, Simplifier

_INCREASING = ("tanh", "sigmoid", "softplus")


def _constant_matrix(b: Simplifier, layer: MatMul, x: Tensor, matrix: Tensor) -> Tensor | None:
    """Rewrite a product with a constant matrix as a dense layer."""
    if x.dtype != FLOAT32 or matrix.data is None or matrix.rank != 2 or not matrix.size:
        return None
    weights = compose.transpose(b, matrix, (1, 0))
    return None if weights.data is None else b.again(Dense(weights=weights), x)


def _row_by_rows(b: Simplifier, layer: MatMul, row: Tensor, matrix: Tensor) -> Tensor | None:
    """Rewrite one row times a transposed matrix as the matrix times a column, as in attention."""
    transpose, rank = b.made_by(matrix, Transpose), matrix.rank
    if (
        row.shape[-2] != 1
        or not transpose
        or transpose.order != (*range(rank - 2), rank - 1, rank - 2)
    ):
        return None
    y = b.again(layer, b.source(matrix), compose.move_axis(b, row, -1, -2))
    return compose.move_axis(b, y, -1, -2)


def _implied_shape(b: Simplifier, layer: Elementwise, *inputs: Tensor) -> Tensor | None:
    """Drop a broadcast, or a reshape of leading unit axes, that the layer would do by itself."""
    shape = broadcast(*(x.shape for x in inputs))
    for i, x in enumerate(inputs):
        source = b.source(x).shape if b.made_by(x, Reshape) else ()
        squeezed = len(source) > x.rank and source == (1,) * (len(source) - x.rank) + x.shape
        if squeezed or b.made_by(x, Broadcast):
            plain = (*inputs[:i], b.source(x), *inputs[i + 1 :])
            if broadcast(*(x.shape for x in plain)) == shape:
                return b.again(layer, *plain)
    return None


def _with_constant(layer: Elementwise, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Array] | None:
    """Match a float `x op constant` of x's shape; return x and the constant by channel."""
    if len(inputs) != 2 or inputs[0].dtype != FLOAT32:
        return None
    x, constant = inputs
    if x.data is not None and layer.function in ("add", "multiply", "minimum", "maximum"):
        x, constant = constant, x
    values = channel_values(constant)
    fits = x.data is None and broadcast(x.shape, constant.shape) == x.shape
    return (x, values) if fits and values is not None else None


def _limit(b: Simplifier, layer: Elementwise, *inputs: Tensor) -> Tensor | None:
    """Rewrite a maximum or minimum with a scalar as a clamp."""
    if layer.function not in ("minimum", "maximum") or layer.bounds != UNBOUNDED:
        return None
    if not (found := _with_constant(layer, inputs)) or (found[1] != found[1][0]).any():
        return None
    x, limit = found[0], float(found[1][0])
    bounds = (limit, math.inf) if layer.function == "maximum" else (-math.inf, limit)
    return b.again(Elementwise(function="identity", bounds=bounds), x)


def _clamp(b: Simplifier, layer: Elementwise, x: Tensor, *rest: Tensor) -> Tensor | None:
    """Drop an identity, or fold its bounds into the layer before it."""
    if layer.function != "identity" or x.quantization:
        return None
    if layer.bounds == UNBOUNDED:
        return x
    inner = b.producers[x].layer if x in b.producers else None
    if not isinstance(inner, Weighted | Elementwise | Pool) or x.dtype != FLOAT32 or not b.sole(x):
        return None
    low, high = max(inner.bounds[0], layer.bounds[0]), min(inner.bounds[1], layer.bounds[1])
    return b.remake(x, bounds=(low, high)) if low <= high else None


def _scale_and_shift(b: Simplifier, layer: Elementwise, *inputs: Tensor) -> Tensor | None:
    """Fold a bias, a scale or a batch norm into the weights of the layer before it."""
    function = layer.function
    if function not in ("add", "subtract", "multiply", "divide"):
        return None
    if not (found := _with_constant(layer, inputs)):
        return None
    x, values = found
    with np.errstate(all="ignore"):
        scale = {"multiply": values, "divide": 1 / values}.get(function, np.float32(1))
    shift = {"add": values, "subtract": -values}.get(function, np.float32(0))
    scales = bool((scale != 1).any())
    if scales or shift.any():
        inner = b.producers[x].layer if x in b.producers else None
        if not isinstance(inner, Weighted | LayerNorm) or not b.sole(x):
            return None
        if getattr(inner, "bounds", UNBOUNDED) != UNBOUNDED or not np.isfinite(scale).all():
            return None
        weights = inner.weights
        if scales:
            if weights.dtype != FLOAT32:
                return None
            weights = Tensor.of((weights.array.T * scale).T)
        bias = inner.bias.real() if inner.bias else np.zeros(weights.sizes[0], FLOAT32)
        x = b.remake(x, weights=weights, bias=Tensor.of(bias * scale + shift))
    return b.again(Elementwise(function="identity", bounds=layer.bounds), x)


def _hard_swish(b: Simplifier, layer: Elementwise, *inputs: Tensor) -> Tensor | None:
    """Match x * clamp(x + 3, 0, 6) / 6."""
    sixth = {"divide": 6, "multiply": np.float32(1 / 6)}.get(layer.function)
    if not sixth or not (found := _with_constant(layer, inputs)) or (found[1] != sixth).any():
        return None
    for x, ramp in b.either_way(found[0], "multiply"):
        step = b.made_by(ramp, Elementwise)
        if step and (step.function, step.bounds) == ("add", (0, 6)):
            shifted = _with_constant(step, b.producers[ramp].operands)
            if shifted and shifted[0] is x and (shifted[1] == 3).all():
                return b.again(layer.replace(function="hard_swish"), x)
    return None


def _pooled_first(b: Simplifier, layer: Pool, y: Tensor) -> Tensor | None:
    """Move an increasing function behind a max pool, where it has fewer elements to work on."""
    inner = b.made_by(y, Elementwise)
    if not inner or layer.function != "max" or y.dtype != FLOAT32 or not b.sole(y):
        return None
    x, *rest = b.producers[y].operands
    slopes = channel_values(rest[0]) if inner.function == "prelu" else None
    rising = inner.function in _INCREASING or (slopes is not None and (slopes > 0).all())
    if not rising or x.shape != y.shape or layer.bounds != UNBOUNDED or max(layer.strides) == 1:
        return None
    if any(pair != (0, 0) for pair in layer.padding):  # a window could then be empty
        return None
    operands = [] if slopes is None else [Tensor.of(slopes)]
    return b.one(inner, b.again(layer, x), *operands, name=b.producers[y].name)


def _padded_conv(b: Simplifier, layer: Conv, x: Tensor) -> Tensor | None:
    """Fold zero padding into the convolution that reads it."""
    padded, order = b.untransposed(x)
    if not (pad := b.made_by(padded, Pad)) or layer.padding_rule != "fixed":
        return None
    rows, *space, channels = (pad.widths[axis] for axis in order)
    source, fill = b.producers[padded].operands
    if rows != (0, 0) or channels != (0, 0) or not b.is_zero(fill):
        return None
    padding = [(p + q, r + s) for (p, r), (q, s) in zip(layer.padding, space, strict=True)]
    return b.again(layer.replace(padding=padding), compose.transpose(b, source, order))


RULES: Rules = (
    (MatMul, _constant_matrix),
    (MatMul, _row_by_rows),
    (Elementwise, _implied_shape),
    (Elementwise, _limit),
    (Elementwise, _clamp),
    (Elementwise, _scale_and_shift),
    (Elementwise, _hard_swish),
    (Pool, _pooled_first),
    (Conv, _padded_conv),
)
