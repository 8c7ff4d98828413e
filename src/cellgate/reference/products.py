"""Dense layers, convolutions and matrix products, with NumPy."""

import numpy as np

from ..graph import Array, Node
from ..graph.layers import Conv
from ..graph.tensor import INT16, INT32, INT64
from ..lowering import weighted
from .lanes import LANES
from .matrix import product_with
from .windows import taps


def dense(node: Node, x: Array) -> Array:
    return _finished(node, x[..., None, :])


def conv(node: Node, x: Array) -> Array:
    assert isinstance(node.layer, Conv)
    windows = np.stack(list(taps(node, x, node.operands[0].zero_point)), -2)
    grouped = windows.reshape(*windows.shape[:-1], node.layer.groups, -1).swapaxes(-2, -3)
    return _finished(node, grouped.reshape(*grouped.shape[:-2], -1))


def _finished(node: Node, rows: Array) -> Array:
    """The result for rows [..., groups, depth]. Each group has its own share of the outputs."""
    multiply = product_with(weighted.weights(node), rows.shape[-2], wide=rows.dtype == INT16)
    sums = multiply(rows.reshape(*rows.shape[:-2], -1))[..., 0, :]
    if node.dtype in (INT32, INT64):  # a backend has made the rescaling a layer of its own
        return sums
    return np.asarray(weighted.finish(node)(LANES, sums))


def matmul(node: Node, *arrays: Array) -> Array:
    wide = np.float64 if node.dtype.kind == "f" else np.int64
    a, b = (x.astype(wide) - t.zero_point for x, t in zip(arrays, node.operands, strict=True))
    return np.asarray(a @ b).astype(node.dtype)
