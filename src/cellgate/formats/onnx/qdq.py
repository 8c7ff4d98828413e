"""Recovers int8 layers from a QDQ file's dequantize, float operator and quantize."""

from __future__ import annotations

import numpy as np

from ...graph import Array, Node, Quantization, Tensor
from ...graph.layers import UNBOUNDED, Bounds, Convert, Elementwise, Weighted
from ...graph.tensor import FLOAT32, INT8, INT32
from .builder import OnnxBuilder, commutes_with_quantization


def fused_int8(b: OnnxBuilder, y: Tensor, output: Quantization) -> Tensor | None:
    """y quantized to `output`, if int8 layers can compute it from an int8 input."""
    if (moved := _as_int8(b, y)) and moved.quantization == output:
        return moved
    bounds, node = UNBOUNDED, b.producers.get(y)
    if node and isinstance(node.layer, Elementwise) and node.layer.function == "identity":
        bounds, y = node.layer.bounds, node.operands[0]
    moves, product = _moves_before(b, y)
    if product is None or not isinstance(product.layer, Weighted):
        return None
    x = _as_int8(b, product.operands[0])
    if x is None or not (layer := _integer_layer(b, product.layer, x.scale, bounds, output)):
        return None
    return _moved(b, b.one(layer, x, name=product.name), moves)


def _as_int8(b: OnnxBuilder, x: Tensor) -> Tensor | None:
    """The int8 tensor that x was dequantized from, if there is one."""
    moves, node = _moves_before(b, x)
    if node is None or not isinstance(node.layer, Convert):
        return None
    (stored,) = node.operands
    return _moved(b, stored, moves) if stored.dtype == INT8 and stored.quantization else None


def _moves_before(b: OnnxBuilder, x: Tensor) -> tuple[list[Node], Node | None]:
    """The nodes before x that commute with quantization, and the node before those."""
    moves: list[Node] = []
    while (node := b.producers.get(x)) and commutes_with_quantization(node.layer):
        moves.append(node)
        (x,) = node.operands
    return moves[::-1], node


def _moved(b: OnnxBuilder, x: Tensor, moves: list[Node]) -> Tensor:
    for node in moves:
        x = b.one(node.layer, x)
    return x


def _integer_layer(
    b: OnnxBuilder, layer: Weighted, input_scale: float, bounds: Bounds, output: Quantization
) -> Weighted | None:
    if layer.weights.dtype != FLOAT32:
        return None
    real = layer.weights.array
    for scales in reversed(b.context.weight_scales[real.size]):
        if (integers := _recover_int8(real, scales)) is not None:
            steps = scales * np.float32(input_scale)
            bias = np.rint(layer.bias.array / steps) if layer.bias else np.zeros(len(real))
            if np.abs(bias).max() < 2**30 and (steps < output.step).all():
                weights = Tensor.of(integers, Quantization(tuple(scales.tolist())))
                whole = bias.astype(INT32)
                return layer.replace(weights=weights, bias=whole, bounds=bounds, output=output)
    return None


def _recover_int8(weights: Array, scales: Array) -> Array | None:
    """The int8 values that give exactly these weights, with one scale or one for each output."""
    if len(scales) not in (1, len(weights)) or not (scales > 0).all():
        return None
    by_output = scales.reshape(-1, *[1] * (weights.ndim - 1))
    integers = np.rint(weights / by_output).clip(-127, 127)
    return integers.astype(INT8) if np.array_equal(integers * by_output, weights) else None
