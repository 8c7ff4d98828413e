"""Quantized operators. An ONNX tensor has no scale, so each operator takes its own as inputs."""

from __future__ import annotations

import math

import numpy as np

from ....errors import ModelError, UnsupportedError
from ....graph import Quantization, dims
from ....graph.layers import Convert
from ....graph.tensor import FLOAT32, INT8, INT16, INT32, UINT8
from ....ops import movement
from ....ops.products import matmul
from ....ops.values import Value, apply, where
from ..builder import OnnxBuilder
from ..qdq import fused_int8
from ..registry import operator
from ..tensors import dtype_of
from .convolutions import WindowOptions, conv


def _broadcastable(parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """A per-tensor, per-axis or blocked scale or zero point, in a shape that broadcasts to x."""
    if parameter.tensor.size == 1:
        return parameter.reshape(())
    axis = x.axis(axis)
    if block_size > 0:
        return parameter.gather(axis, apply("divide", x.arange(x.shape[axis]), block_size))
    return parameter.reshape((x.shape[axis], *[1] * (x.rank - axis - 1)))


def _per_tensor(scale: Value, zero: Value | None) -> Quantization | None:
    """The quantization, if the scale and the zero point are single, valid constants."""
    if any(x.tensor.data is None or x.tensor.size != 1 for x in (scale, zero or scale)):
        return None
    if scale.dtype != FLOAT32 or not 0 < scale.array.item() < math.inf:
        return None
    return Quantization(scale.array.item(), zero.array.item() if zero else 0)


def _centred(x: Value, zero: Value | None) -> Value:
    """x minus its zero point, as int32."""
    if x.dtype.kind not in "iu" or (zero and zero.dtype != x.dtype):
        raise ModelError(
            f"quantized values are {x.dtype}, with a zero point of {zero and zero.dtype}"
        )
    return x.cast(INT32) - zero.cast(INT32) if zero else x.cast(INT32)


@operator("QuantizeLinear")
def quantize(
    b: OnnxBuilder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: bool = True,
) -> Value:
    """The result is plain integers. Beside it, the builder keeps them as our quantized tensor."""
    dtype = zero.dtype if zero else dtype_of(output_dtype) if output_dtype else UINT8
    if dtype.kind not in "iu" or dtype.itemsize > 2:
        raise UnsupportedError(f"quantizing to {dtype} is not supported")
    x, span = x.cast(FLOAT32), np.iinfo(dtype)
    level = apply("round", x / _broadcastable(scale, x, axis, block_size))
    if zero:
        level += _broadcastable(zero, x, axis, block_size)
    y = level.clip(span.min, span.max).cast(dtype)
    if given := _per_tensor(scale, zero):
        signed = INT8 if dtype.itemsize == 1 else INT16  # our layers prefer signed types
        ours = Quantization(given.scale, given.zero_point - span.min + np.iinfo(signed).min)
        product = fused_int8(b, x.tensor, ours) if signed == INT8 else None
        layer = Convert(dtype=signed, output=ours, ties_to_even=True)
        b.context.quantized[y.tensor] = given, product or b.one(layer, x.tensor)
    return y


@operator("DequantizeLinear")
def dequantize(
    b: OnnxBuilder,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    quantized = b.context.quantized.get(x.tensor)
    if quantized and quantized[0] == _per_tensor(scale, zero):
        return x.lift(quantized[1]).cast(FLOAT32)
    if x.tensor.data is not None and scale.tensor.data is not None:
        b.context.weight_scales[x.array.size].append(scale.array.ravel())
    centred = _centred(x, zero and _broadcastable(zero, x, axis, block_size))
    return centred.cast(FLOAT32) * _broadcastable(scale, x, axis, block_size)


@operator("DynamicQuantizeLinear")
def quantize_dynamically(b: OnnxBuilder, x: Value) -> tuple[Value, Value, Value]:
    low, high = apply("minimum", x.reduce("min"), 0), apply("maximum", x.reduce("max"), 0)
    scale = (high - low) / 255
    scale = where(apply("equal", scale, 0), 1, scale)
    zero = quantize(b, -low, scale)
    return quantize(b, x, scale, zero), scale, zero


@operator("MatMulInteger")
def matmul_integer(
    left: Value, right: Value, left_zero: Value | None = None, right_zero: Value | None = None
) -> Value:
    if left_zero and left_zero.rank == 1 and left_zero.tensor.size != 1:  # one for each row
        left_zero = left_zero.unsqueeze(1)
    return matmul(_centred(left, left_zero), _centred(right, right_zero))


@operator("QLinearMatMul")
def quantized_matmul(
    b: OnnxBuilder,
    left: Value,
    left_scale: Value,
    left_zero: Value,
    right: Value,
    right_scale: Value,
    right_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    rows = dequantize(b, left, left_scale, left_zero, axis=-2)
    columns = dequantize(b, right, right_scale, right_zero, axis=-1)
    return quantize(b, matmul(rows, columns), scale, zero, axis=-2)


@operator("QLinearConv", WindowOptions)
def quantized_conv(
    b: OnnxBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weights: Value,
    weight_scale: Value,
    weight_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    options: WindowOptions,
) -> Value:
    y = conv(
        b,
        dequantize(b, x, x_scale, x_zero),
        dequantize(b, weights, weight_scale, weight_zero, axis=0),
        bias and dequantize(b, bias, x_scale * weight_scale, axis=0),
        group=group,
        options=options,
    )
    return quantize(b, y, scale, zero)


@operator("ConvInteger", WindowOptions)
def conv_integer(
    x: Value,
    weights: Value,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    *,
    group: int = 1,
    options: WindowOptions,
) -> Value:
    """One int32 matrix product for each tap, since float32 would round sums above 2**24."""
    if x.rank < 3 or weights.rank != x.rank or group < 1:
        raise ModelError(f"weights {list(weights.shape)} do not fit shape {list(x.shape)}")
    outputs, depth, *extents = map(dims.known, weights.shape)
    window = options.window(x.shape[2:], extents)
    kernel = _centred(weights, weight_zero and _broadcastable(weight_zero, weights, 0, 0))
    kernel = kernel.reshape((group, outputs // group, depth, math.prod(extents)))
    padded = _centred(x, x_zero).composed(movement.pad, [(0, 0), (0, 0), *window.padding])
    taps = list(window.taps(padded, 2))
    batch, _, *space = taps[0].shape
    terms = [
        matmul(kernel.take(3, i), tap.reshape((batch, group, depth, dims.product(space))))
        for i, tap in enumerate(taps)
    ]
    return sum(terms[1:], terms[0]).reshape((batch, outputs, *space))
