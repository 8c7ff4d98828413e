"""The matrix product, with NumPy."""

from collections.abc import Callable

import numpy as np

from ..arithmetic import dynamic
from ..graph import Array
from ..lowering.matrix import Matrix
from .lanes import LANES


def multiplier_of(matrix: Matrix) -> Callable[[Array], Array]:
    """A function from rows [..., depth] to their products [..., targets, width]."""
    # float64 holds every integer sum exactly, and has a fast matrix product.
    centred = matrix.weights.astype(np.float64) - matrix.weight_zero[..., None]
    weights = centred.reshape(-1, centred.shape[-1]).T

    def sums(rows: Array) -> Array:
        return (rows @ weights).reshape(*rows.shape[:-1], *matrix.bias.shape)

    def multiply(rows: Array) -> Array:
        if matrix.form.dynamic:
            low = np.fmin.reduce(rows, -1, keepdims=True, initial=0)
            high = np.fmax.reduce(rows, -1, keepdims=True, initial=0)
            poison = (rows * 0).sum(-1, keepdims=True)
            scale = dynamic.row_scale(LANES, low, high, poison, matrix.form.dynamic == "symmetric")
            levels = dynamic.quantize(LANES, rows, scale).astype(np.float64) - scale.zero_point
            result = sums(levels).astype(np.float32) * (scale.scale[..., None] * matrix.scales)
            result += matrix.bias
            return np.asarray(result)
        result = sums(rows.astype(np.float64) - matrix.source_zero) + matrix.bias
        wide = result.astype(np.int64) if matrix.form.integer else result  # so that int32 wraps
        return np.asarray(wide, matrix.form.result)

    return multiply
