"""The layers whose positions come from data, with NumPy."""

import numpy as np

from ..errors import InputError
from ..graph import Array, Node, dims
from ..graph.layers import Gather, GatherElements, ScatterElements, TopK


def gather(node: Node, data: Array, indices: Array) -> Array:
    layer = node.layer
    assert isinstance(layer, Gather)
    _check(node, indices, data.shape[layer.axis], layer.from_end)
    parts = [
        np.take(data[row], indices[row], layer.axis - layer.batch_axes)
        for row in np.ndindex(data.shape[: layer.batch_axes])
    ]
    return np.stack(parts).reshape(node.outputs[0].sizes)


def gather_elements(node: Node, data: Array, indices: Array) -> Array:
    assert isinstance(node.layer, GatherElements)
    _check(node, indices, data.shape[node.layer.axis])
    return np.take_along_axis(data, indices, node.layer.axis)


def scatter_elements(node: Node, data: Array, indices: Array, updates: Array) -> Array:
    assert isinstance(node.layer, ScatterElements)
    _check(node, indices, data.shape[node.layer.axis])
    result = data.copy()
    np.put_along_axis(result, indices, updates, node.layer.axis)
    return result


def top_k(layer: TopK, x: Array) -> list[Array]:
    """NaN counts as the largest."""
    if layer.largest:  # sorting backwards and reversing the result keeps equal values in order
        backwards = np.argsort(np.flip(x, layer.axis), layer.axis, kind="stable")
        order = x.shape[layer.axis] - 1 - np.flip(backwards, layer.axis)
    else:
        order = np.argsort(x, layer.axis, kind="stable")
    indices = order.take(np.arange(dims.known(layer.count)), layer.axis)
    return [np.take_along_axis(x, indices, layer.axis), indices.astype(np.int64)]


def _check(node: Node, indices: Array, length: int, from_end: bool = True) -> None:
    if ((indices < -length * from_end) | (indices >= length)).any():
        raise InputError(f"layer {node.name!r}: an index is outside its axis")
