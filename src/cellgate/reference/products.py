"""Dense layers, convolutions and matrix products, with NumPy."""

import numpy as np

from ..graph import Array, Node
from ..graph.layers import Conv
from ..graph.tensor import INT16, INT32, INT64
from ..lowering import weighted
from .lanes import LANES
from .matrix import multiplier_of
from .windows import taps


def dense(node: Node, x: Array) -> Array:
    return _finished(node, x[..., None, :])


def conv(node: Node, x: Array) -> Array:
    assert isinstance(node.layer, Conv)
    windows = np.stack(list(taps(node, x, node.operands[0].zero_point)), -2)
    grouped = windows.reshape(*windows.shape[:-1], node.layer.groups, -1).swapaxes(-2, -3)
    return _finished(node, grouped.reshape(*grouped.shape[:-2], -1))


def _finished(node: Node, rows: Array) -> Array:
    """From rows [..., groups, depth]; each group has its own share of the outputs."""
    matrix, groups = weighted.weights(node), rows.shape[-2]
    if matrix.form.dynamic:
        sums = multiplier_of(matrix)(rows[..., 0, :])[..., 0, :]
    else:
        # float64 holds every integer sum exactly, and has a fast matrix product.
        weights = matrix.weights[0].astype(np.float64) - matrix.weight_zero[0, :, None]
        columns = weights.reshape(groups, -1, rows.shape[-1]).swapaxes(1, 2)
        centred = rows.reshape(-1, *rows.shape[-2:]).astype(np.float64) - matrix.source_zero
        sums = (centred.swapaxes(0, 1) @ columns).swapaxes(0, 1).reshape(node.outputs[0].sizes)
        sums = (sums + matrix.bias[0]).astype(np.int64 if matrix.form.integer else np.float32)
        sums = sums if rows.dtype == INT16 else sums.astype(matrix.form.result)
    if node.dtype in (INT32, INT64):  # a backend has made the rescaling a layer of its own
        return sums
    return np.asarray(weighted.finish(node)(LANES, sums))


def matmul(node: Node, *arrays: Array) -> Array:
    wide = np.float64 if node.dtype.kind == "f" else np.int64
    a, b = (x.astype(wide) - t.zero_point for x, t in zip(arrays, node.operands, strict=True))
    return np.asarray(a @ b).astype(node.dtype)
