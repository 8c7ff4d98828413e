"""Chooses a centre and a unit for each channel of a tensor, by the noise that they would cause."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...graph import Array, Node
from ...graph.layers import Weighted
from ..cells import recipe_of
from ..config import Scheme
from ..roles import groups_of
from ..rounding import LEVELS, column_costs
from ..statistics import Moments, Spread

_POWERS = (0.0, 0.25, 0.5, 0.75, 1.0)  # the exponents that `choose_units` tries
_NARROWEST = 2.0**-20  # the least span that a channel is taken to have, beside the widest
_CENTRING_GAIN = 1.25  # a centre can take a further layer, so it has to earn that


class Units(NamedTuple):
    """The tensor is to be stored as (x - centre) / unit."""

    centre: Array  # [channels]
    unit: Array  # [channels]
    gain: float  # the predicted noise power before, over that after


class NoiseModel:
    """Predicts the noise in a layer's product from rounding its input, and its weights.

    For each input channel, `peaks` has the largest weight and `squares` the sum of their squares.
    """

    def __init__(self, node: Node, moments: Moments | None, spread: Spread, dynamic: bool) -> None:
        layer = node.layer
        if recipe := recipe_of(node):
            weights = recipe.input_weights
            by_row = recipe.dynamic_row_scales if dynamic else recipe.row_scales
            rows = 1 if by_row else recipe.layer.cells
            weights = weights.reshape(1, -1, rows, 1, weights.shape[-1])
        else:
            assert isinstance(layer, Weighted)
            groups, (rows, *_, depth) = groups_of(layer), layer.weights.sizes
            weights = layer.weights.real().reshape(groups, rows // groups, 1, -1, depth)
        # weights: [groups, scales, rows that share a scale, taps, channels of a group]
        groups, _, self._rows, taps, depth = weights.shape
        self._peaks = np.abs(weights).max((2, 3))
        self.peaks = self._peaks.max(1).ravel()
        self.squares = np.square(weights, dtype=np.float64).sum((1, 2, 3)).ravel()
        if moments is None:
            self._costs = taps * spread.reservoir.var(0).reshape(groups, depth)
        else:
            costs = column_costs(moments)[:, : taps * depth]
            self._costs = costs.reshape(groups, taps, depth).sum(1)

    def weight_noise(self, unit: Array) -> float:
        """The noise power from rounding the weights, once their columns are scaled by `unit`."""
        unit = unit.reshape(self._costs.shape)
        steps = (self._peaks * unit[:, None]).max(2) / LEVELS
        return float((steps**2).sum(1) @ (self._costs / unit**2).sum(1) * self._rows / 12)


def choose_units(
    spread: Spread, readers: Sequence[NoiseModel], centred: bool, scheme: Scheme
) -> Units:
    """The units with the least predicted noise, among those of the form span**a / peak weight**b.

    This generalizes cross-layer equalisation and SmoothQuant, which fix a and b.
    """
    squares = sum(reader.squares for reader in readers)
    peaks = _evened(np.max([reader.peaks for reader in readers], 0))
    variances = spread.reservoir.var(0, dtype=np.float64)

    def noise(centre: Array, unit: Array) -> float:
        low, high = ((end - centre) / unit for end in (spread.low, spread.high))
        span = max(high.max(), 0) - min(low.min(), 0)
        if scheme == "dynamic":  # each row has a range of its own
            rows = (spread.reservoir - centre) / unit
            span = np.sqrt(np.square(rows.max(1, initial=0) - rows.min(1, initial=0)).mean())
        step = unit * span / (2**15 if scheme == "int16" else 255)
        # A channel that is lost altogether does no more harm than its own variance.
        rounding = np.sum(squares * np.minimum(step**2 / 12, variances + step**2 / 120))
        return float(rounding) + sum(reader.weight_noise(unit) for reader in readers)

    zero, one = np.zeros_like(variances), np.ones_like(variances)
    best, before = Units(zero, one, 1.0), noise(zero, one)
    centres = [zero, spread.reservoir.mean(0), (spread.low + spread.high) / 2]
    for centre in centres if centred else centres[:1]:
        needed = best.gain * (1 if centre is zero else _CENTRING_GAIN)
        spans = _evened(np.maximum(spread.high - centre, centre - spread.low))
        for a, b in itertools.product(_POWERS, repeat=2):
            unit = spans**a / peaks**b
            unit /= np.exp(np.log(unit).mean())
            if (after := noise(centre, unit)) * needed < before and after:
                best, needed = Units(centre, unit, before / after), before / after
    return best


def _evened(sizes: Array) -> Array:
    """A channel that was always silent may not be in use, so it is given a typical size."""
    alive = sizes > sizes.max() * _NARROWEST
    return np.where(alive, sizes, np.median(sizes[alive]) if alive.any() else 1.0).astype(float)
