"""The operators that ONNX Runtime's optimizer and static quantizer write into files."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from ....errors import ModelError, UnsupportedError
from ....ops.activations import elu, gelu, hard_sigmoid, leaky_relu, swish
from ....ops.elementwise import ELEMENTWISE
from ....ops.norms import standardize
from ....ops.products import matmul
from ....ops.values import Value, apply, concat
from ..builder import OnnxBuilder
from ..registry import REGISTRY, Floats, choice, operator
from . import activations, pointwise, pools, reductions  # noqa: F401  (their rows are wrapped)
from .convolutions import WindowOptions, conv
from .products import GemmOptions, gemm
from .quantized import dequantize, quantize

operator("com.microsoft.QuantizeLinear")(quantize)
operator("com.microsoft.DequantizeLinear")(dequantize)

# The activations that a product can have fused, with the number of their parameters.
_FUSED: dict[str, tuple[int, Callable[..., Value]]] = {
    "": (0, lambda x: x),
    "Relu": (0, lambda x: x.clip(0.0)),
    "Sigmoid": (0, ELEMENTWISE["sigmoid"]),
    "Tanh": (0, ELEMENTWISE["tanh"]),
    "LeakyRelu": (1, leaky_relu),
    "Elu": (1, elu),
    "Clip": (2, Value.clip),
    "HardSigmoid": (2, hard_sigmoid),
}


def _activated(x: Value, name: str, parameters: Floats) -> Value:
    count, function = choice("activation", name, _FUSED)
    if len(parameters) < count:
        raise ModelError(f"activation {name} needs {count} parameters")
    return function(x, *parameters[:count])


@operator("com.microsoft.FusedConv", WindowOptions)
def fused_conv(
    b: OnnxBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    group: int = 1,
    options: WindowOptions,
) -> Value:
    y = conv(b, x, weights, bias, group=group, options=options).affine(1, addend or 0)
    return _activated(y, activation, activation_params)


@operator("com.microsoft.FusedGemm", GemmOptions)
def fused_gemm(
    left: Value,
    right: Value,
    addend: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float = 0.0,
    activation_beta: float = 0.0,
    options: GemmOptions,
) -> Value:
    y = gemm(left, right, addend, options=options)
    return _activated(y, activation, (activation_alpha, activation_beta))


@operator("com.microsoft.FusedMatMul")
def fused_matmul(
    left: Value,
    right: Value,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Value:
    def transposed(x: Value, batch: bool, matrix: bool) -> Value:
        x = x.move_axis(0, -2) if batch else x
        return x.move_axis(-1, -2) if matrix and x.rank > 1 else x

    y = matmul(transposed(left, transBatchA, transA), transposed(right, transBatchB, transB))
    return y.affine(alpha)


@operator("com.microsoft.Gelu")
def exact_gelu(x: Value) -> Value:
    return gelu(x)


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return swish(x, alpha)


@operator("com.microsoft.BiasGelu")
def bias_gelu(x: Value, bias: Value) -> Value:
    return gelu(x + bias)


@operator("com.microsoft.FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return gelu(x + bias if bias else x, True)


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Value,
    skip: Value,
    weights: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> Value:
    y = standardize((x + bias if bias else x) + skip, -1, epsilon) * weights
    return y + shift if shift else y


@operator("com.microsoft.MatMulIntegerToFloat")
def integer_matmul(
    b: OnnxBuilder,
    left: Value,
    right: Value,
    left_scale: Value,
    right_scale: Value,
    left_zero: Value | None = None,
    right_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    reals = (
        dequantize(b, left, left_scale, left_zero),
        dequantize(b, right, right_scale, right_zero, axis=-1),
    )
    return matmul(*reals).affine(1, bias or 0)


def _quantized_like(b: OnnxBuilder, y: Value, x: Value, scale: Value, zero: Value | None) -> Value:
    return quantize(b, y, scale, zero or x.lift(x.dtype.type(0)))


def _binary(
    function: str,
    b: OnnxBuilder,
    left: Value,
    left_scale: Value,
    left_zero: Value | None,
    right: Value,
    right_scale: Value,
    right_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    real = dequantize(b, left, left_scale, left_zero), dequantize(b, right, right_scale, right_zero)
    return _quantized_like(b, apply(function, *real), left, scale, zero)


operator("com.microsoft.QLinearAdd")(functools.partial(_binary, "add"))
operator("com.microsoft.QLinearMul")(functools.partial(_binary, "multiply"))


@operator("com.microsoft.QGemm", GemmOptions)
def quantized_gemm(
    b: OnnxBuilder,
    left: Value,
    left_scale: Value,
    left_zero: Value,
    right: Value,
    right_scale: Value,
    right_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    options: GemmOptions,
) -> Value:
    rows = dequantize(b, left, left_scale, left_zero)
    columns = dequantize(b, right, right_scale, right_zero, axis=int(not options.transB))
    step = (left_scale * right_scale).affine(options.alpha)
    y = gemm(rows, columns, bias and dequantize(b, bias, step, axis=-1), options=options)
    return _quantized_like(b, y, left, scale, zero) if scale else y


@operator("com.microsoft.QLinearConcat")
def quantized_concat(b: OnnxBuilder, scale: Value, zero: Value, *rest: Value, axis: int) -> Value:
    if not rest or len(rest) % 3:
        raise ModelError("each part needs a scale and a zero point")
    parts = [dequantize(b, *rest[start : start + 3]) for start in range(0, len(rest), 3)]
    return quantize(b, concat(parts, axis), scale, zero)


def _register_quantized(name: str) -> None:
    """Register `QLinear<name>`, which is the standard operator between dequantize and quantize."""
    plain = REGISTRY[name]

    def translate(
        b: OnnxBuilder,
        x: Value,
        x_scale: Value,
        x_zero: Value | None,
        scale: Value,
        zero: Value | None = None,
        *,
        channels_last: bool = False,
        opset: int = 13,
        **attributes: Any,
    ) -> Value:
        if channels_last:
            raise UnsupportedError("channels_last is not supported")
        with b.inside(dataclasses.replace(b.namespace, opset=opset)):
            (y,) = plain(b, [dequantize(b, x, x_scale, x_zero).tensor], **attributes)
        return _quantized_like(b, x.lift(y), x, scale, zero)

    full = f"com.microsoft.QLinear{name}"
    operator(full)(translate)
    attributes = REGISTRY[full].attributes | plain.attributes
    REGISTRY[full] = dataclasses.replace(REGISTRY[full], attributes=attributes, shared=plain.shared)


for _name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax"):
    _register_quantized(_name)
