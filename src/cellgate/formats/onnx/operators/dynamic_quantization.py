"""Products of float inputs and int8 weights, as ONNX Runtime's `quantize_dynamic` writes them."""

from __future__ import annotations

import numpy as np

from ....errors import ModelError
from ....graph import Tensor
from ....graph.layers import Dense
from ....ops.products import dynamic_weights, matmul
from ....ops.values import Value
from ..builder import OnnxBuilder
from ..fusions import DYNAMIC_CONV
from ..registry import operator
from .convolutions import WindowOptions, conv
from .quantized import dequantize


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(
    b: OnnxBuilder,
    x: Value,
    weights: Value,
    scale: Value,
    zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """Our dense layer gives each row its own scale, where ONNX Runtime has one for all."""
    constant = all(p.tensor.data is not None for p in (weights, scale, zero or scale))
    if weights.rank == 2 and constant:
        rows = dynamic_weights(weights.array.T, scale.array, zero.array if zero else np.array(0))
        y = x.through(Dense(weights=rows))
    else:
        y = matmul(x, dequantize(b, weights, scale, zero, axis=-1))
    return y.affine(1, bias or 0)


@operator(DYNAMIC_CONV, WindowOptions)
def dynamic_conv(
    b: OnnxBuilder,
    x: Value,
    weights: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Value | None = None,
    *,
    group: int = 1,
    options: WindowOptions,
) -> Value:
    stored, scales, zeros = (b.constant(p, "the weights") for p in (weights, scale, zero))
    if stored.ndim < 3 or not stored.size:
        raise ModelError(f"weights {list(stored.shape)} have no window")
    rows = dynamic_weights(stored.reshape(len(stored), -1), scales, zeros)
    kernel = Tensor.of(rows.array.reshape(stored.shape), rows.quantization)
    return conv(b, x, x.lift(kernel), bias, group=group, options=options)
