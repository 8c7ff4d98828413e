"""The matrix product, with NumPy."""

from collections.abc import Callable

import numpy as np

from ..arithmetic import dynamic
from ..graph import Array
from ..lowering.matrix import Matrix
from .lanes import LANES


def product_with(matrix: Matrix, groups: int = 1, wide: bool = False) -> Callable[[Array], Array]:
    """A function from rows [..., groups * depth] to their products [..., targets, width].

    Integer sums wrap at 32 bits, or with `wide` are int64.
    """
    # float64 holds every integer sum exactly, and has a fast matrix product.
    centred = matrix.weights.astype(np.float64) - matrix.weight_zero[..., None]
    depth = centred.shape[-1]
    columns = centred.reshape(groups, -1, depth).swapaxes(1, 2)
    dtype = np.int64 if wide else matrix.form.result

    def sums(rows: Array) -> Array:
        products: Array = rows.reshape(-1, groups, depth).swapaxes(0, 1) @ columns
        return products.swapaxes(0, 1).reshape(*rows.shape[:-1], *matrix.bias.shape)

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
        whole = result.astype(np.int64) if matrix.form.integer else result  # so that int32 wraps
        return np.asarray(whole, dtype)

    return multiply
