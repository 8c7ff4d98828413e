"""Writes matrix products, convolutions and pools."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ....graph import Node, Quantization, Tensor, compose
from ....graph.layers import UNBOUNDED, Conv, Dense, Layer, MatMul, Pad, Pool, Weighted
from ....graph.layers.windows import Windowed
from ....graph.tensor import FLOAT16, FLOAT32, INT8, INT16, INT32, INT64, UINT8
from ....lowering.conversions import single
from ..file import schema
from .elementwise import clamped, emit_with_activation
from .emitter import Emitter, LayerWriter, number


def as_float(w: Emitter, parameter: Tensor) -> Tensor:
    """A parameter as float32. LiteRT dequantizes it at run time, but Micro has no RAM for that."""
    if parameter.dtype in (FLOAT16, INT8) and w.target != "micro":
        return w.op("DEQUANTIZE", [parameter], Tensor(parameter.shape, FLOAT32))
    return parameter if parameter.dtype == FLOAT32 else Tensor.of(parameter.real())


def is_hybrid(w: Emitter, weights: Tensor) -> bool:
    """Whether the runtime multiplies floats by these weights as they are stored."""
    return w.target != "micro" and weights.dtype == INT8 and not weights.zero_point


def _bias(w: Emitter, layer: Weighted, x: Tensor, y: Tensor) -> Tensor:
    """The bias that the kernel requires, at the scale that it assumes.

    Also checks integer weights.
    """
    weights = layer.weights
    if x.dtype == FLOAT32:
        return as_float(w, layer.bias or Tensor.of(np.zeros(weights.sizes[0], FLOAT32)))
    assert weights.quantization
    scales = weights.quantization.scales.astype(float) * x.scale
    if weights.dtype == INT8 and weights.zero_point:
        raise w.lacks("kernel for int8 weights with a zero point")
    if weights.dtype == UINT8 and len(scales) > 1:
        raise w.lacks("kernel for uint8 weights with several scales")
    if x.dtype == INT16 and (x.zero_point or y.zero_point):
        raise w.lacks("int16 with a zero point")
    if not 2**-126 < scales.min() <= scales.max() < 256 * y.scale:
        raise w.lacks("kernel for an output scale so far from that of the sums")
    dtype = INT64 if x.dtype == INT16 else INT32
    values = layer.bias.array if layer.bias else np.zeros(weights.sizes[0])
    return Tensor.of(values.astype(dtype), Quantization(tuple(scales)))


def _dense(w: Emitter, layer: Dense, node: Node) -> Tensor:
    x, y, weights = node.operands[0], node.outputs[0], layer.weights
    hybrid = x.dtype == FLOAT32 and is_hybrid(w, weights)
    by_row = isinstance(weights.scale, tuple)  # which CMSIS-NN's int16 dense layer refuses
    if x.dtype == INT16 and (by_row or not w.has("FULLY_CONNECTED", INT16)):
        return _dense_as_conv(w, layer, x, y)
    if x.dtype == FLOAT32 and not hybrid:
        weights = as_float(w, weights)
    rows = x if 2 <= x.rank <= 4 else compose.reshape(w, x, (-1, x.shape[-1]))
    result = emit_with_activation(
        w,
        "FULLY_CONNECTED",
        [rows, weights, _bias(w, layer, x, y)],
        y.like((*rows.shape[:-1], y.shape[-1])),
        layer.bounds,
        keep_dims=rows.rank > 2,
        asymmetric=hybrid and not layer.symmetric,
    )
    return compose.reshape(w, result, y.shape)


def _dense_as_conv(w: Emitter, layer: Dense, x: Tensor, y: Tensor) -> Tensor:
    """LiteRT's int16 convolution rounds as we do, though its dense layer does not."""
    scales = layer.weights.quantization
    assert scales
    if len(scales.scales) == 1:
        scales = Quantization(_conv_scale(x, layer.weights.scale, y), scales.zero_point)
    weights = Tensor.of(layer.weights.array[:, None, None], scales)
    image = compose.reshape(w, x, (1, 1, -1, x.shape[-1]))
    conv = Conv(
        weights=weights,
        bias=layer.bias,
        bounds=layer.bounds,
        output=layer.output,
        strides=(1, 1),
        dilations=(1, 1),
        padding=((0, 0), (0, 0)),
    )
    return compose.reshape(w, w.one(conv, image), y.shape)


def _conv_scale(x: Tensor, scale: float, y: Tensor) -> float:
    """The weight scale at which a convolution gets the multiplier of a per-tensor dense layer.

    A dense layer rounds the product of the two scales to float32, and a convolution does not. Only
    15 bits of the multiplier count, so the scale itself or one of its neighbours will do.
    """

    def multiplier(product: float) -> tuple[int, int]:
        mantissa, exponent = math.frexp(product / y.scale)
        return (int(mantissa * 2**31 + 0.5) + 2**15) >> 16, exponent

    nearby = np.nextafter(np.float32(scale), np.array([scale, 0, np.inf], FLOAT32)).tolist()
    wanted = multiplier(single(x.scale * scale))
    return float(min(nearby, key=lambda near: multiplier(x.scale * near) != wanted))


def _matmul(w: Emitter, layer: MatMul, node: Node) -> Tensor:
    """An integer product is written later, together with the layer that narrows its sums."""
    y = node.outputs[0]
    if y.dtype == FLOAT32:
        return w.op("BATCH_MATMUL", node.operands, y)
    w.producers[y], w.unavailable[y] = node, "matrix product that gives its integer sums"
    return y


def _as_image(w: Emitter, layer: Windowed, node: Node, **changes: Any) -> Tensor:
    """Write a one-dimensional window as a two-dimensional one of height 1."""
    flat = layer.replace(
        strides=(1, *layer.strides),
        dilations=(1, *layer.dilations),
        padding=((0, 0), *layer.padding),
        **changes,
    )
    return compose.squeeze(w, w.one(flat, compose.unsqueeze(w, node.operands[0], 1)), 1)


def _padding_code(layer: Windowed, x: Tensor) -> int | None:
    """VALID or SAME, or None if the padding needs an operator of its own."""
    axes = zip(x.shape[1:-1], layer.extents, layer.strides, layer.dilations, strict=True)
    if not any(map(any, layer.padding)):
        return schema.VALID
    same = tuple(compose.same_padding(*axis) for axis in axes)
    return schema.SAME if tuple(map(tuple, layer.padding)) == same else None


def _padded(w: Emitter, layer: Windowed, x: Tensor, fill: float) -> Tensor:
    return w.one(Pad(widths=((0, 0), *layer.padding, (0, 0))), x, number(fill, x))


def _window_options(layer: Windowed, padding: int | None) -> dict[str, Any]:
    options = {"padding": schema.VALID if padding is None else padding}
    for i, axis in enumerate("dhw"[-len(layer.strides) :]):
        options[f"stride_{axis}"], options[f"window_{axis}"] = layer.strides[i], layer.extents[i]
        options[f"dilation_{axis}"] = layer.dilations[i]
    return options


def _conv(w: Emitter, layer: Conv, node: Node) -> Tensor:
    x, y, weights = node.operands[0], node.outputs[0], layer.weights
    if x.rank == 3:
        flat = Tensor.of(weights.array[:, None], weights.quantization)
        return _as_image(w, layer, node, weights=flat)
    padding, bias = _padding_code(layer, x), _bias(w, layer, x, y)
    options = _window_options(layer, padding)
    source = _padded(w, layer, x, x.zero_point) if padding is None else x
    name = "CONV_2D"
    if x.rank == 5:
        if layer.groups > 1:
            raise w.lacks("grouped CONV_3D")
        name, weights = "CONV_3D", Tensor.of(np.moveaxis(weights.real(), 0, -1))
    elif layer.groups > 1 and weights.shape[-1] == 1:
        name, options["multiplier"] = "DEPTHWISE_CONV_2D", weights.sizes[0] // layer.groups
        stored = weights if x.quantization else Tensor.of(weights.real())
        weights = Tensor.of(stored.array.swapaxes(0, 3), stored.quantization)
        w.channel_axes[weights] = 3
    elif x.dtype == FLOAT32 and is_hybrid(w, weights) and layer.groups == 1:
        assert weights.quantization  # with a scale for each channel, inputs keep their offset
        scales = np.broadcast_to(weights.quantization.scales, weights.sizes[:1])
        weights = Tensor.of(weights.array, Quantization(tuple(scales)))
    elif x.dtype == FLOAT32:
        weights = as_float(w, weights)
    return emit_with_activation(w, name, [source, weights, bias], y, layer.bounds, **options)


def _pool(w: Emitter, layer: Pool, node: Node) -> Tensor:
    x, y = node.operands[0], node.outputs[0]
    if x.rank == 3:
        return _as_image(w, layer, node, window=(1, *layer.window))
    if x.rank == 5 or max(layer.dilations) > 1:
        raise w.lacks("pool that is dilated or has three axes of space")
    name = next(name for name, function in schema.POOLS.items() if function == layer.function)
    padding = _padding_code(layer, x)
    options = _window_options(layer, padding)
    if padding is not None:
        return emit_with_activation(w, name, [x], y, layer.bounds, **options)
    if layer.function == "max":
        lowest = np.finfo(FLOAT32).min if x.dtype == FLOAT32 else np.iinfo(x.dtype).min
        return emit_with_activation(
            w, name, [_padded(w, layer, x, float(lowest))], y, layer.bounds, **options
        )
    if x.dtype != FLOAT32:
        raise w.lacks(f"{name} for {x.dtype} with this padding")
    # The zeros count in the operator's mean, so divide by the share of each window that is real.
    ones = Tensor.of(np.ones((1, *x.sizes[1:-1], 1), FLOAT32))
    valid = layer.replace(padding=((0, 0), (0, 0)), bounds=UNBOUNDED)
    means, shares = (w.one(valid, _padded(w, layer, part, 0)) for part in (x, ones))
    return clamped(w, compose.apply(w, "divide", means, shares), layer.bounds)


WRITERS: dict[type[Layer], LayerWriter] = {
    Dense: _dense,
    MatMul: _matmul,
    Conv: _conv,
    Pool: _pool,
}
