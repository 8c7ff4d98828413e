"""Rounds weights to int8 so that the product changes little, rather than the weights.

With C the covariance of the rows that are multiplied, an error e in a row of weights adds noise
of power e'Ce. Factor C = (I + F) D (I + F)' with F strictly upper triangular. If columns are
rounded in turn, each after adding the earlier errors weighted by F, the noise falls from
sum(diag(C) * r²) to sum(D * r²), where r are the roundings. This is GPTQ (Frantar and others,
2022) in its LDL form. The error's mean is left to the bias.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..graph import Array, Quantization, Tensor
from ..graph.tensor import INT16, INT32, INT64
from .statistics import Moments
from .storage import Storage

LEVELS = 127  # of a weight, on each side of zero
BIAS_LEVELS = 2**29  # a bias may take this much of an int32 sum, and the products the rest
_BLOCK = 64  # columns whose errors are passed on in one matrix product
_DAMPING = 0.005  # of the mean variance


@dataclass(frozen=True)
class Columns:
    """Some columns of a matrix that have their own scales, such as an LSTM's input weights."""

    weights: Array  # [groups, scales, rows that share a scale, columns]
    finest: Array | float = 0.0  # [groups, scales]: below this scale, the bias would overflow

    def steps(self) -> Array:
        """[groups, scales]: the scales that clip nothing."""
        peak = np.abs(self.weights).max((2, 3))
        steps: Array = np.maximum(peak, (peak.max() or 1.0) * 2**-20) / LEVELS
        return np.maximum(steps, self.finest)


@dataclass(frozen=True)
class Rounded:
    values: list[Array]  # for each part, int8 and shaped like its weights
    steps: list[Array]  # for each part, [groups, scales]
    shift: Array  # [groups, scales, rows]: what to add to the bias


def finest_step(bias: Array, source: Storage) -> Array:
    """The least weight scale at which a bias of this magnitude fits its share of an int32 sum."""
    return bias / (source.scale.step * BIAS_LEVELS)


def integer_bias(values: Array, steps: Array | float, source: Storage) -> Tensor:
    """Quantize a bias to the accumulator's scale. 16x8 kernels take int64."""
    scale = Quantization(tuple(np.atleast_1d(np.multiply(steps, source.scale.step)).tolist()))
    stored = np.rint(values / scale.scales.astype(np.float64)).clip(-(2**30), 2**30)
    return Tensor.of(stored.astype(INT64 if source.dtype == INT16 else INT32), scale)


def nearest(weights: Array, step: Array) -> Array:
    rounded: Array = np.clip(np.rint(weights / step), -LEVELS, LEVELS)
    return rounded


def round_weights(parts: Sequence[Columns], moments: Moments | None) -> Rounded:
    """Round one matrix, whose parts stand side by side. `moments` describe what it multiplies.

    Without moments, each weight is rounded to nearest.
    """
    widths = [part.weights.shape[-1] for part in parts]
    cuts = np.cumsum(widths)[:-1]
    weights = np.concatenate([part.weights for part in parts], -1)
    steps = [part.steps().astype(np.float32) for part in parts]
    by_column = np.repeat(np.stack(steps, -1), widths, -1)[:, :, None]
    if moments is None:
        values = nearest(weights, by_column)
        shift = np.zeros(weights.shape[:-1])
    else:
        order, feedback, _ = _factor(moments, by_column.mean((0, 1, 2)))
        values = _compensated(weights, by_column, order, feedback)
        shift = np.einsum("gsrc,gc->gsr", weights - values * by_column, moments.mean)
    return Rounded(np.split(values.astype(np.int8), cuts, -1), steps, shift)


def per_tensor(
    weights: Array, bias: Array, source: Storage, moments: Moments | None
) -> tuple[Tensor, Tensor]:
    """A matrix in int8 with one scale, and its corrected bias in integers."""
    finest = finest_step(np.abs(bias).max(), source)
    rounded = round_weights([Columns(weights[None, None], finest)], moments)
    step = rounded.steps[0].item()
    matrix = Tensor.of(rounded.values[0][0, 0], Quantization(step))
    return matrix, integer_bias(bias + rounded.shift.ravel(), step, source)


def int8_matrix(weights: Tensor) -> Tensor:
    """Quantize weights per tensor, rounding to nearest."""
    rounded = round_weights([Columns(weights.real().reshape(1, 1, 1, -1))], None)
    return Tensor.of(
        rounded.values[0].reshape(weights.sizes), Quantization(rounded.steps[0].item())
    )


def column_costs(moments: Moments) -> Array:
    """[groups, columns]: the noise power that a rounding of 1 leaves after compensation."""
    variances = np.einsum("gcc->c", moments.covariance)
    return _factor(moments, 1 / np.sqrt(variances + (variances.mean() or 1.0) * 1e-6))[2]


def _factor(moments: Moments, steps: Array) -> tuple[Array, Array, Array]:
    """The order of rounding, F in that order, and D in the columns' own order."""
    depth = len(steps)
    diagonal = np.einsum("gcc->gc", moments.covariance) * steps**2
    # The fewer rows there were, the less their correlations are to be trusted.
    typical = diagonal.mean(1, keepdims=True)
    damping = _DAMPING * typical + depth / moments.count * (diagonal + typical) / 3
    damping = np.where(typical > 0, damping, 1.0) / steps**2
    order = np.argsort(-diagonal.sum(0), kind="stable")  # the costliest first
    back = order[::-1]
    damped = moments.covariance[:, back][:, :, back]
    damped[:, np.arange(depth), np.arange(depth)] += damping[:, back]
    upper = np.linalg.cholesky(damped)[:, ::-1, ::-1]
    roots = np.einsum("gcc->gc", upper)
    return order, (upper / roots[:, None, :]).astype(np.float32), roots[:, np.argsort(order)] ** 2


def _compensated(weights: Array, steps: Array, order: Array, feedback: Array) -> Array:
    """Round the columns in this order, each after adding the feedback of the earlier errors."""
    groups, depth = len(weights), len(order)

    def by_turn(array: Array) -> Array:
        """[groups, columns in the order of rounding, rows]"""
        rows = np.broadcast_to(array, weights.shape).reshape(groups, -1, depth)
        return np.ascontiguousarray(rows.swapaxes(1, 2)[:, order], np.float32)

    exact, sizes = by_turn(weights), by_turn(steps)
    values, errors = np.empty_like(exact), np.empty_like(exact)
    pull = np.ascontiguousarray(feedback.swapaxes(1, 2))
    for start in range(0, depth, _BLOCK):
        block = slice(start, start + _BLOCK)
        targets = exact[:, block] + pull[:, block, :start] @ errors[:, :start]
        for k in range(start, min(start + _BLOCK, depth)):
            target = targets[:, k - start] + (pull[:, k, None, start:k] @ errors[:, start:k])[:, 0]
            values[:, k] = nearest(target, sizes[:, k])
            errors[:, k] = exact[:, k] - values[:, k] * sizes[:, k]
    return values[:, np.argsort(order)].swapaxes(1, 2).reshape(weights.shape)
