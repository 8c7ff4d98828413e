"""Writes the layers that move elements."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ....graph import Node, Tensor, compose, dims
from ....graph.layers import (
    Broadcast,
    Concat,
    Gather,
    GatherElements,
    Layer,
    Pad,
    Reduce,
    Reshape,
    ScatterElements,
    Slice,
    Transpose,
)
from ....graph.layers.movement import row_major
from ....graph.tensor import BOOL, FLOAT32, INT32
from .emitter import Emitter, LayerWriter, ints

_MICRO_CONCAT = 10  # the most inputs


def _slice(w: Emitter, layer: Slice, node: Node) -> Tensor:
    x, y = node.operands[0], node.outputs[0]
    if x.rank > 4 and 1 in x.shape and y.size:  # Micro's kernel stops at four axes
        kept = [axis for axis, n in enumerate(x.shape) if n != 1]
        shape, starts, counts, steps = (
            tuple(values[axis] for axis in kept)
            for values in (x.shape, layer.starts, layer.counts, layer.steps)
        )
        smaller = layer.replace(starts=starts, counts=counts, steps=steps)
        return compose.reshape(w, w.one(smaller, compose.reshape(w, x, shape)), y.shape)
    axes = zip(layer.starts, layer.counts, layer.steps, strict=True)
    stops = [
        dims.known(start + (count - 1) * step) + (1 if step > 0 else -1)
        for start, count, step in axes
    ]
    if 0 in layer.steps:
        raise w.lacks("STRIDED_SLICE with a step of 0")
    to_start = sum(1 << axis for axis, stop in enumerate(stops) if stop < 0)
    operands = [x, ints(layer.starts), ints(stops), ints(layer.steps)]
    return w.op("STRIDED_SLICE", operands, y, end=to_start) if x.rank else x


def _transpose(w: Emitter, layer: Transpose, node: Node) -> Tensor:
    x, y = node.operands[0], node.outputs[0]
    long = [axis for axis in layer.order if x.shape[axis] != 1]
    if long == sorted(long):
        return compose.reshape(w, x, y.shape)
    return _via_float(
        w, "TRANSPOSE", x, y, lambda x, y: w.op("TRANSPOSE", [x, ints(layer.order)], y)
    )


def _via_float(
    w: Emitter, name: str, x: Tensor, y: Tensor, move: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Move bools or quantized values as floats, which is exact, if the kernel lacks their type."""
    if w.has(name, x.dtype) or not (x.dtype == BOOL or x.quantization):
        return move(x, y)
    moved = move(w.convert(x, FLOAT32), Tensor(y.shape, FLOAT32))
    return w.convert(moved, y.dtype, y.quantization)


def _concat(w: Emitter, layer: Concat, node: Node) -> Tensor:
    parts = [part for part in node.operands if part.size]
    if w.target == "micro" and len(parts) > _MICRO_CONCAT:
        runs = (parts[i : i + _MICRO_CONCAT] for i in range(0, len(parts), _MICRO_CONCAT))
        return compose.concat(w, [compose.concat(w, run, layer.axis) for run in runs], layer.axis)
    if len(parts) == 1:
        return parts[0]
    return w.op("CONCATENATION", parts or node.operands, node.outputs[0], axis=layer.axis)


def _pad(w: Emitter, layer: Pad, node: Node) -> Tensor:
    x, fill = node.operands
    operands = [x, ints(layer.widths), compose.reshape(w, fill, ())]
    return w.op("PADV2", operands, node.outputs[0]) if x.rank else x


def _wrap_negative(w: Emitter, indices: Tensor, length: int) -> Tensor:
    """Turn the indices that count from the end into ones that count from the start."""
    negative = w.convert(compose.apply(w, "less", indices, 0), indices.dtype)
    return compose.apply(w, "add", indices, compose.apply(w, "multiply", negative, length))


def _gather(w: Emitter, layer: Gather, node: Node) -> Tensor:
    (data, indices), y = node.operands, node.outputs[0]
    if w.target == "micro":
        indices = w.convert(indices, INT32)
    if layer.from_end:
        indices = _wrap_negative(w, indices, data.sizes[layer.axis])
    options: dict[str, Any] = {"axis": layer.axis, "batch_dims": layer.batch_axes}
    return _via_float(w, "GATHER", data, y, lambda x, y: w.op("GATHER", [x, indices], y, **options))


def _gather_elements(w: Emitter, layer: GatherElements, node: Node) -> Tensor:
    """The format has no such operator, so this gathers from the flattened data."""
    (data, indices), axis = node.operands, layer.axis
    strides = row_major(data.sizes)
    others = np.tensordot(
        np.where(np.arange(data.rank) == axis, 0, strides), np.indices(indices.sizes), 1
    )
    along = _wrap_negative(w, w.convert(indices, INT32), data.sizes[axis])
    places = compose.apply(
        w,
        "add",
        compose.apply(w, "multiply", along, strides[axis]),
        Tensor.of(others.astype(INT32)),
    )
    return w.one(Gather(from_end=False), compose.reshape(w, data, (-1,)), places)


def _scatter_elements(w: Emitter, layer: ScatterElements, node: Node) -> Tensor:
    """The format has no such operator, so each position gathers the last update that names it."""
    data, indices, updates = node.operands
    data, indices, updates = (
        compose.move_axis(w, x, layer.axis, -1)
        for x in (data, w.convert(indices, FLOAT32), updates)
    )
    length, count, last = data.sizes[-1], updates.sizes[-1], data.rank
    named = compose.unsqueeze(w, _wrap_negative(w, indices, length), last - 1)
    places = np.arange(length, dtype=FLOAT32)[:, None]
    hits = compose.apply(w, "equal", named, Tensor.of(places))
    candidates = Tensor.of(length + np.arange(count, dtype=FLOAT32)), Tensor.of(places)
    sources = w.one(
        Reduce(function="max", axes=(last,)), compose.apply(w, "where", hits, *candidates)
    )
    choices = compose.concat(w, [data, updates], -1)
    y = w.one(
        GatherElements(axis=last - 1), choices, compose.squeeze(w, w.convert(sources, INT32), last)
    )
    return compose.move_axis(w, y, -1, layer.axis)


WRITERS: dict[type[Layer], LayerWriter] = {
    Reshape: lambda w, layer, node: w.copy(node.operands[0], node.outputs[0]),
    Slice: _slice,
    Transpose: _transpose,
    Broadcast: lambda w, layer, node: w.op(
        "BROADCAST_TO", [node.inputs[0], ints(layer.shape)], node.outputs[0]
    ),
    Concat: _concat,
    Pad: _pad,
    Gather: _gather,
    GatherElements: _gather_elements,
    ScatterElements: _scatter_elements,
}
