"""The one matrix product behind dense, convolution and recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from ..graph import Array, DType, Tensor
from ..graph.tensor import FLOAT32, INT8, INT16, UINT8


@dataclass(frozen=True)
class Form:
    """How a product is computed, apart from its sizes and numbers."""

    source: DType  # of the rows that are multiplied
    dynamic: Literal["symmetric", "asymmetric"] | None = None  # float rows, int8 weights
    offset_weights: bool = False  # the weights have zero points

    @property
    def integer(self) -> bool:
        """Whether the multiplying is done in integers."""
        return self.source != FLOAT32 or self.dynamic is not None

    @property
    def result(self) -> DType:
        return FLOAT32 if self.source == FLOAT32 else np.dtype(np.int32)


@dataclass(frozen=True, eq=False)
class Matrix:
    """result = (weights - weight_zero) @ (row - source_zero) + bias, for each target.

    A target is one of the matrices that multiply the same row, such as one gate of an LSTM.

    Integer sums wrap at 32 bits. In a dynamic product the row is quantized first (see
    `arithmetic.dynamic`), and the sum is multiplied by `row scale * scales[t, n]` before the bias.
    """

    form: Form
    parts: Sequence[Array] | Array  # the weights of each target: [width, depth], float32 or int8
    bias: Array  # [targets, width], of the result's type
    weight_zero: Array  # [targets, width], int32
    scales: Array  # [targets, width], float32
    source_zero: int

    @cached_property
    def weights(self) -> Array:
        """[targets, width, depth]. Stacking copies them, so code for large layers reads `parts`."""
        return self.parts[0][None] if len(self.parts) == 1 else np.asarray(self.parts)

    def sums_fit(self) -> bool:
        """Whether 32-bit accumulators are enough. Only int16 rows are defined to have 64 bits."""
        if self.form.source != INT16:
            return True
        weight = int(np.abs(self.weights - self.weight_zero[..., None]).sum(-1).max())
        return weight * (2**15 + abs(self.source_zero)) < 2**31

    def largest(self) -> list[int]:
        """For each target, the largest magnitude of a result from any integer row."""
        span, depth = np.iinfo(self.form.source), self.weights.shape[-1]
        zero = self.weight_zero[..., None].astype(np.int16)
        total = self.weights.sum(-1, dtype=np.int64) - depth * self.weight_zero
        magnitude = np.abs(self.weights - zero).sum(-1, dtype=np.int64)
        middle, reach = (span.min + span.max) / 2 - self.source_zero, (span.max - span.min) / 2
        return [int(n) for n in (np.abs(total * middle + self.bias) + magnitude * reach).max(-1)]


def matrix(
    source: DType,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] = (),
    *,
    source_zero: int = 0,
    symmetric: bool = False,
    ignore_weight_zero: bool = False,
) -> Matrix:
    """Join equally shaped weights [width, ...], each with its bias, for rows of type `source`."""
    real = source == FLOAT32
    dynamic = real and all(w.dtype == INT8 for w in weights)
    shape = (len(weights), weights[0].sizes[0])
    zero, scales = np.zeros(shape, np.int32), np.ones(shape, np.float32)
    if real and not dynamic:
        parts = [w.real() for w in weights]
    else:
        # uint8 becomes int8 by moving the values and the zero point down by 128.
        parts = [(w.array ^ 128).view(INT8) if w.dtype == UINT8 else w.array for w in weights]
        for target, w in enumerate(weights):
            zero[target] = 0 if ignore_weight_zero else w.zero_point - 128 * (w.dtype == UINT8)
            scales[target] = w.quantization.scales if w.quantization else 1
    scheme: Literal["symmetric", "asymmetric"] = "symmetric" if symmetric else "asymmetric"
    form = Form(source, scheme if dynamic else None, source == UINT8 or bool(zero.any()))
    bias = np.zeros(shape, form.result)
    for target, b in enumerate(biases):
        if b is not None:
            bias[target] = b.real() if real else b.array
    return Matrix(
        form, [part.reshape(shape[1], -1) for part in parts], bias, zero, scales, source_zero
    )
