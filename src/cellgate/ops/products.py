"""Matrix products of any rank, and their int8 weights."""

from __future__ import annotations

import numpy as np

from ..errors import ModelError
from ..graph import Array, Quantization, Tensor
from ..graph.layers import Dense, MatMul
from ..graph.tensor import FLOAT32, INT8, INT32
from .values import Value, promoted

# A dense layer with up to this many inputs gets a float64 twin, for `sin(linear(time))`.
_FEW_INPUTS = 4
_ROUNDED_AGAIN = 0.1  # the share of a matrix's rows that may be requantized


def matmul(left: Value, right: Value) -> Value:
    """`numpy.matmul`. A constant float matrix on the right makes it a dense layer."""
    if not left.rank or not right.rank:
        raise ModelError(f"shapes {list(left.shape)} and {list(right.shape)} cannot be multiplied")
    left, right = promoted(left, right)
    if right.rank == 1:
        return matmul(left, right.unsqueeze(1)).squeeze(-1)
    matrix = right.tensor
    if matrix.rank == 2 and matrix.data is not None and matrix.dtype == FLOAT32 and matrix.size:
        narrow = len(matrix.data) <= _FEW_INPUTS
        return dense(left, right.swap_axes(0, 1) if narrow else left.lift(matrix.data.T))
    if left.rank == 1:
        return left.unsqueeze(0).through(MatMul(), right).squeeze(-2)
    return left.through(MatMul(), right)


def dense(x: Value, weights: Value, bias: Value | None = None) -> Value:
    """`x @ weights.T + bias`, as one dense layer if the weights and the bias are constants."""
    fixed = weights.rank == 2 and weights.tensor.data is not None
    if fixed and (bias is None or bias.tensor.data is not None):
        y = x.through(Dense(weights=weights.tensor, bias=bias.tensor if bias else None))
        if x.builder.is_float64(x.tensor) and weights.tensor.sizes[1] <= _FEW_INPUTS:
            sums = (x.unsqueeze(-2) * weights).reduce("sum", -1)
            x.builder.adopt_twin(y.tensor, (sums + bias if bias else sums).tensor)
        return y
    y = matmul(x, weights.swap_axes(0, -1))
    return y if bias is None else y + bias


def dynamic_weights(stored: Array, scales: Array, zeros: Array) -> Tensor:
    """A matrix [outputs, inputs] as int8 around zero or, if too many rows do not fit, as floats.

    There is one scale and one zero point, or one for each output. A row that reaches further than
    127 steps from zero is rounded again, to a scale of its own.
    """
    if (
        stored.dtype.kind not in "iu"
        or not stored.size
        or not {scales.size, zeros.size} <= {1, len(stored)}
    ):
        raise ModelError(
            f"{stored.dtype} weights {list(stored.shape)} do not go with "
            f"{scales.size} scales and {zeros.size} zero points"
        )
    centred = stored.astype(INT32) - zeros.astype(INT32).reshape(-1, 1)
    scales = scales.astype(FLOAT32).reshape(-1, 1)
    growth = np.abs(centred).max(1, initial=127, keepdims=True) / 127
    if np.mean(growth > 1) > _ROUNDED_AGAIN or not (scales > 0).all():
        return Tensor.of(centred.astype(FLOAT32) * scales)
    scales = scales * growth if (growth > 1).any() else scales
    levels = np.rint(centred / growth).astype(INT8)
    return Tensor.of(levels, Quantization(tuple(scales.ravel().tolist())))
