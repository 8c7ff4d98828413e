"""Reads matrix products, convolutions and pools."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ....errors import ModelError, UnsupportedError
from ....graph import Quantization, Tensor, compose
from ....graph.layers import Conv, Dense, MatMul, OutputStage, Pool
from ....graph.tensor import FLOAT32, INT8, INT32, INT64, UINT8
from ....ops.conv_transpose import conv_transpose
from ....ops.windows import WindowGeometry
from ..file import schema
from .operator_call import OperatorCall, Translation


def normalized_parameter(parameter: Tensor, x: Tensor) -> Tensor:
    """A parameter as LiteRT's kernel for input x interprets it.

    Old files with float inputs declare their int8 weights as uint8. No kernel reads the scale of an
    integer bias, and converters leave zeros in it.
    """
    scale = parameter.quantization
    if x.dtype == FLOAT32 and parameter.dtype == UINT8 and scale:
        return Tensor.of(parameter.array.view(INT8), Quantization(scale.scale), parameter.name)
    if parameter.dtype in (INT32, INT64) and x.dtype != FLOAT32 and scale:
        return Tensor.of(parameter.array, name=parameter.name)
    return parameter


def _weighted(
    call: OperatorCall, x: Tensor, weights: Tensor, bias_position: int = 2
) -> dict[str, Any]:
    weights = normalized_parameter(weights, x)
    bias = call.parameter(bias_position) if call.has(bias_position) else None
    return {
        "weights": weights,
        "bias": normalized_parameter(Tensor.of(bias.array.ravel(), bias.quantization), x)
        if bias
        else None,
        "bounds": call.bounds,
        "output": call.quantization,
        "symmetric": (x.dtype, weights.dtype) == (FLOAT32, INT8)
        and not call.options.get("asymmetric", True),
    }


def _fully_connected(call: OperatorCall) -> Tensor:
    builder, x = call.builder, call.tensor()
    if call.options["shuffled"]:
        raise UnsupportedError("shuffled weights are not supported")
    weights = call.parameter(1) if call.is_constant(1) else call.tensor(1)
    if weights.rank != 2 or not weights.size:
        raise ModelError(f"the weights have shape {list(weights.shape)}, but need two axes")
    if not call.options["keep_dims"]:
        x = compose.reshape(builder, x, (-1, weights.shape[1]))
    if call.is_constant(1) and (not call.has(2) or call.is_constant(2)):
        return call.one(Dense(**_weighted(call, x, weights)), x)
    y = _product(call, x, compose.transpose(builder, weights, (1, 0)))
    if call.has(2):
        y = compose.apply(builder, "add", y, call.tensor(2))
    return call.activated(_output_stage(call, y))


def _product(call: OperatorCall, a: Tensor, b: Tensor) -> Tensor:
    """A matrix product, whose sums stay int32 for quantized inputs."""
    return call.one(MatMul(), a, call.builder.convert(b, FLOAT32) if a.dtype == FLOAT32 else b)


def _output_stage(call: OperatorCall, sums: Tensor) -> Tensor:
    if call.quantization is None or call.dtype == INT32:
        return sums
    return call.one(OutputStage(dtype=call.dtype, output=call.quantization), sums)


def _batch_matmul(call: OperatorCall) -> Tensor:
    def operand(position: int, transposed: bool) -> Tensor:
        x = call.tensor(position)
        return compose.move_axis(call.builder, x, -1, -2) if transposed else x

    a, transposed = operand(0, call.options["transpose_a"]), call.options["transpose_b"]
    if a.dtype == FLOAT32 and call.is_constant(1) and call.parameter(1, None).rank == 2:
        return call.one(Dense(**_weighted(call, a, call.parameter(1, 0 if transposed else 1))), a)
    return _output_stage(call, _product(call, a, operand(1, transposed)))


def _window(
    call: OperatorCall, x: Tensor, extents: Sequence[int], axes: str = "hw"
) -> dict[str, Any]:
    strides = [call.options[f"stride_{axis}"] for axis in axes]
    dilations = [call.options.get(f"dilation_{axis}", 1) for axis in axes]
    padding = "same" if call.options["padding"] == schema.SAME else "valid"
    return WindowGeometry.over(x.shape[1:-1], extents, strides, dilations, padding).options


def _convolve(call: OperatorCall, weights: Tensor, axes: str = "hw") -> Tensor:
    x = call.tensor()
    window = _window(call, x, weights.sizes[1:-1], axes)
    channels, depth = x.shape[-1], weights.sizes[-1]
    if not isinstance(channels, int) or not depth:
        raise ModelError(f"weights {list(weights.shape)} do not fit {channels} channels")
    layer = Conv(**_weighted(call, x, weights), **window, groups=channels // depth)
    # LiteRT's hybrid CONV_2D has no option for this: it goes by the weights' scales.
    if call.name == "CONV_2D" and x.dtype == FLOAT32 and (known := layer.weights.quantization):
        layer = layer.replace(symmetric=layer.groups == 1 and np.unique(known.scales).size == 1)
    return call.one(layer, x)


def _depthwise(call: OperatorCall) -> Tensor:
    weights = call.parameter(1, 3)  # [outputs, 1, height, width]
    moved = np.moveaxis(weights.array, 1, -1)
    return _convolve(call, Tensor.of(moved, weights.quantization, weights.name))


def _transposed(call: OperatorCall) -> Tensor:
    x, weights, wanted = call.tensor(2), call.parameter(1), call.dims(0, 4)
    options = _window(call, x, weights.sizes[1:-1])
    padding = []
    for n, length, extent, stride in zip(
        x.shape[1:3], wanted[1:3], weights.sizes[1:3], options["strides"], strict=True
    ):
        same = call.options["padding"] == schema.SAME
        before = compose.same_padding(length, extent, stride)[0] if same else 0
        padding.append((before, (n - 1) * stride + extent - before - length))
    options |= {"padding": tuple(padding), "padding_rule": "other"}
    return conv_transpose(call.builder, x, Conv(**_weighted(call, x, weights, 3), **options))


def _pool(call: OperatorCall) -> Tensor:
    x, extents = call.tensor(), (call.options["window_h"], call.options["window_w"])
    options = {**_window(call, x, extents), "window": extents}
    if call.name in schema.POOLS:
        function: Any = schema.POOLS[call.name]
        return call.one(Pool(function=function, bounds=call.bounds, **options), x)
    squares = compose.apply(call.builder, "multiply", x, x)
    means = call.one(Pool(function="mean", **options), squares)
    return call.activated(compose.apply(call.builder, "sqrt", means))


OPERATORS: dict[str, Translation] = {
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
    "CONV_2D": lambda call: _convolve(call, call.parameter(1)),
    "CONV_3D": lambda call: _convolve(call, call.parameter(1, 4), "dhw"),
    "DEPTHWISE_CONV_2D": _depthwise,
    "TRANSPOSE_CONV": _transposed,
    **dict.fromkeys((*schema.POOLS, "L2_POOL_2D"), _pool),
}
