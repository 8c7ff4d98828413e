"""Writes the layers that combine elements along an axis."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ....graph import Node, Quantization, Tensor, compose
from ....graph.layers import ArgMax, CumulativeSum, Layer, LayerNorm, Reduce, Softmax, TopK
from ....graph.tensor import BOOL, FLOAT32, INT16, INT32, INT64
from ..file import schema
from .emitter import Emitter, LayerWriter, PendingOperator, ints

_LOGICAL = ("REDUCE_ANY", "REDUCE_ALL")


def _reduce(w: Emitter, layer: Reduce, node: Node) -> Tensor:
    x, y = node.operands[0], node.outputs[0]
    if not layer.axes:
        return w.convert(x, y.dtype, y.quantization)
    name = next(
        (
            name
            for name, function in schema.REDUCTIONS.items()
            if function == layer.function and (name in _LOGICAL) == (x.dtype == BOOL)
        ),
        layer.function,
    )
    if x.dtype == BOOL:
        in_float = not w.has(name, BOOL)
    else:  # our own layer also computes a rescaling min or max in float
        direct = x.quantization == y.quantization and w.has(name, x.dtype)
        in_float = bool(x.quantization) and layer.function in ("min", "max") and not direct
    if in_float:
        real = w.one(layer.replace(output=None), w.convert(x, FLOAT32))
        return w.convert(real, y.dtype, y.quantization)
    if x.dtype.kind in "iu" and x.dtype.itemsize < 4 and not x.quantization:
        return w.convert(w.one(layer, w.convert(x, INT32)), y.dtype)
    return w.op(name, [x, ints(layer.axes)], y, keep_dims=True)


def _arg_max(w: Emitter, layer: ArgMax, node: Node) -> Tensor:
    x, y, axis = node.operands[0], node.outputs[0], layer.axis
    if layer.last:
        first = w.one(layer.replace(last=False), compose.flip(w, x, axis))
        return compose.apply(w, "subtract", x.sizes[axis] - 1, first)
    dtype = INT32 if w.target == "micro" else INT64
    found = Tensor(y.shape[:axis] + y.shape[axis + 1 :], dtype)
    name = "ARG_MIN" if layer.smallest else "ARG_MAX"
    x = w.convert(x, FLOAT32) if x.quantization and not w.has(name, x.dtype) else x
    w.op(name, [x, ints(axis)], found, type=schema.TYPE_CODES[dtype])
    return compose.reshape(w, found, y.shape)


def _top_k(w: Emitter, layer: TopK, node: Node) -> Sequence[Tensor]:
    x = compose.move_axis(w, node.operands[0], layer.axis, -1)
    if not layer.largest and x.dtype not in (FLOAT32, INT32, INT64):
        raise w.lacks(f"operator for the smallest elements of {x.dtype}")

    def ordered(values: Tensor) -> Tensor:
        """Reverses the order if the smallest are wanted, and is its own inverse."""
        if layer.largest:
            return values
        if x.dtype == FLOAT32:
            return compose.apply(w, "negative", values)
        return compose.apply(w, "subtract", -1, values)  # which cannot overflow

    key = ordered(x)
    shape = (*x.shape[:-1], layer.count)
    values, indices = x.like(shape), Tensor(shape, INT32)
    w.emit(PendingOperator("TOPK_V2", [key, ints(values.sizes[-1])], [values, indices]))
    values = ordered(values)
    return [compose.move_axis(w, y, -1, layer.axis) for y in (values, w.convert(indices, INT64))]


def _softmax(w: Emitter, layer: Softmax, node: Node) -> Tensor:
    x, y = node.operands[0], node.outputs[0]
    if x.quantization and not _has_integer_kernel(layer, x, y):
        real = w.one(layer.replace(output=None), w.convert(x, FLOAT32))
        return w.convert(real, y.dtype, y.quantization)
    if not layer.log and (layer.beta > 0 or x.quantization):
        return w.op("SOFTMAX", [x], y, beta=layer.beta)
    if layer.beta != 1 and x.quantization:
        raise w.lacks("integer LOG_SOFTMAX with a factor")
    scaled = x if layer.beta == 1 else compose.apply(w, "multiply", x, layer.beta)
    return w.op("LOG_SOFTMAX" if layer.log else "SOFTMAX", [scaled], y, beta=1.0)


def _has_integer_kernel(layer: Softmax, x: Tensor, y: Tensor) -> bool:
    ends = np.iinfo(y.dtype)
    if layer.beta * x.scale <= 2**-26:
        return False
    if y.dtype == INT16:
        return not layer.log and y.quantization == Quantization(2**-15)
    wanted = Quantization(2**-4, ends.max) if layer.log else Quantization(2**-8, ends.min)
    return y.quantization == wanted


def _layer_norm(w: Emitter, layer: LayerNorm, node: Node) -> Tensor:
    x = node.operands[0]
    if x.dtype != FLOAT32:
        raise w.lacks(f"layer norm for {x.dtype} outside an LSTM")
    mean = Reduce(function="mean", axes=(x.rank - 1,))
    centred = compose.apply(w, "subtract", x, w.one(mean, x))
    variance = w.one(mean, compose.apply(w, "multiply", centred, centred))
    gain = compose.apply(w, "rsqrt", compose.apply(w, "add", variance, layer.epsilon))
    unit = compose.apply(w, "multiply", centred, gain)
    return compose.apply(w, "add", compose.apply(w, "multiply", unit, layer.weights), layer.bias)


WRITERS: dict[type[Layer], LayerWriter] = {
    Reduce: _reduce,
    ArgMax: _arg_max,
    TopK: _top_k,
    CumulativeSum: lambda w, layer, node: w.op(
        "CUMSUM", [node.inputs[0], ints(layer.axis)], node.outputs[0]
    ),
    Softmax: _softmax,
    LayerNorm: _layer_norm,
}
