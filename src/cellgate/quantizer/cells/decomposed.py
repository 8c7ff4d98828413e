"""Recipes for the cells that become standard operators: GRU, simple RNN and unusual LSTMs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...arithmetic.decomposed import CLAMPING, SQUASHING
from ...arithmetic.functions import Activation
from ...graph import Array, DType, Quantization, Tensor
from ...graph.layers import Gate, Gru, LstmScales, Recurrent
from ...graph.tensor import INT16, INT32
from ...lowering.decomposed import LARGEST_MULTIPLIER, LEAST_MULTIPLIER, Q15
from ..config import Scheme
from ..rounding import BIAS_LEVELS, LEVELS, integer_bias
from ..statistics import CellStatistics, Moments
from ..storage import Content, Storage
from .lstm import LstmRecipe
from .recipe import Recipe, with_gates

_SUM_LEVELS = 0.8 * 2**31  # of an int32 sum; the rest is room for the rounding of the weights
_TABLE_END = 11.0  # from here on, the int16 sigmoid and tanh are constant
_SPARE = 1.001  # keeps a multiplier inside its interval when scales are rounded to float32


class DecomposedRecipe(Recipe):
    """The scales of the gates' sums follow from the weights, so they hold for every input."""

    def objection(self, scheme: Scheme) -> str | None:
        return next(self.layer.decomposition_problems(), None)

    def _with_integer_gates(
        self, source: Storage, state: Storage, moments: Moments | None, **scales: Any
    ) -> Recurrent:
        layer, sides = self.layer, (source, state)
        sums, finest = {}, {}
        for name, gate in layer.gates.items():
            biases = gate.bias, layer.recurrent_biases.get(name)
            terms = list(map(_Term, (gate.input, gate.recurrent), biases, sides))
            sums[name] = _sum_scale(layer.activation_of(name), *terms)
            finest[name] = terms[0].finest(sums[name]), terms[1].finest(sums[name])
        gates = {}
        for name, rounded in self._rounded(moments, finest).items():
            w = _within_multipliers(rounded.input, sums[name] / source.scale.step)
            r = _within_multipliers(rounded.recurrent, sums[name] / state.scale.step)
            bias = _bias(layer.gates[name].bias, rounded.shift, rounded.input, source)
            gates[name] = Gate(input=w, recurrent=r, bias=bias, scale=sums[name])
            if own := layer.recurrent_biases.get(name):
                shift = rounded.recurrent_shift
                scales[f"{name}_bias"] = _bias(own, shift, rounded.recurrent, state)
        return with_gates(layer, gates).replace(**scales)


class RnnRecipe(DecomposedRecipe):
    def state_contents(self, output: Content) -> tuple[Content, ...]:
        return (output,)

    def output_storage(self, low: float, high: float, dtype: DType) -> Storage:
        """An int16 state within ±1 takes the result of tanh as it is."""
        if dtype == INT16 and self.has_bounded_output and max(-low, high) <= 1:
            return Storage.of(Q15)
        return super().output_storage(low, high, dtype)

    def in_integers(
        self,
        source: Storage,
        results: Sequence[Storage],
        moments: Moments | None,
        seen: CellStatistics,
    ) -> Recurrent:
        return self._with_integer_gates(source, results[0], moments, output=results[0].scale)


class GruRecipe(RnnRecipe):
    layer: Gru

    def state_contents(self, output: Content) -> tuple[Content, ...]:
        return (Content.WIDE,)

    @property
    def _reset_gates(self) -> tuple[str, ...]:
        return ("candidate",)

    def in_integers(
        self,
        source: Storage,
        results: Sequence[Storage],
        moments: Moments | None,
        seen: CellStatistics,
    ) -> Recurrent:
        made = super().in_integers(source, results, moments, seen)
        return made if source.dtype == INT16 else made.replace(state=results[1].scale)


class DecomposedLstmRecipe(LstmRecipe, DecomposedRecipe):
    def cell_storage(self, peak: float) -> Storage:
        return Storage(INT16, Quantization(_no_power_of_two((peak or 1.0) / 32767)))

    def in_integers(
        self,
        source: Storage,
        results: Sequence[Storage],
        moments: Moments | None,
        seen: CellStatistics,
    ) -> Recurrent:
        _, state, cell = results
        h = state.scale
        scales = LstmScales(state=h, cell=cell.scale, hidden=h, output=h)
        return self._with_integer_gates(source, state, moments, scales=scales)


class _Term:
    """One of a gate's two products."""

    def __init__(self, weights: Tensor, bias: Tensor | None, source: Storage) -> None:
        magnitudes = np.abs(weights.real().astype(np.float64))
        self._bias = np.abs(bias.real()) if bias else np.zeros(len(magnitudes))
        self._step = source.scale.step
        self._bounds = magnitudes.sum(1) * source.reach + self._bias  # of each row's result
        self.bound = float(self._bounds.max())
        self.coarsest = float(magnitudes.max()) / LEVELS * self._step  # step of any row's sum

    def finest(self, scale: float) -> Array:
        """For each row, the least weight scale with which nothing overflows or underflows."""
        steps = np.maximum(self._bounds / _SUM_LEVELS, self._bias / BIAS_LEVELS)
        least: Array = np.maximum(steps, scale * LEAST_MULTIPLIER * _SPARE) / self._step
        return least


def _sum_scale(function: Activation, first: _Term, second: _Term) -> float:
    """The scale of a gate's int16 sum of its input term, `first`, and its recurrent term.

    The input term may saturate only where no recurrent term can bring the sum back from the flat
    part of the activation.
    """
    if function.name == "hard_sigmoid":
        flat = 1 / abs(function.alpha) if function.alpha else 0.0
    else:
        flat = max(map(abs, CLAMPING.get(function.name, (_TABLE_END,))))
    scale = max(
        (min(first.bound, flat) + second.bound) / 32767,
        max(first.coarsest, second.coarsest) * _SPARE,
        2**-24,
    )
    return _no_power_of_two(min(scale, 0.99)) if function.name in SQUASHING else _single(scale)


def _no_power_of_two(scale: float) -> float:
    """Move off a power of two, for which LiteRT's optimized sigmoid and tanh give other bits."""
    exponent = math.log2(scale)
    return _single(scale * (1.005 if abs(exponent - round(exponent)) < 0.002 else 1))


def _single(scale: float) -> float:
    """Round to float32, as a file stores it."""
    return Quantization(scale).step


def _within_multipliers(weights: Tensor, unit: float) -> Tensor:
    """Shrinks any row whose single steps would swing its gate from end to end."""
    assert weights.quantization
    scales = np.minimum(weights.quantization.scales, unit * LARGEST_MULTIPLIER / _SPARE**0.5)
    return Tensor.of(weights.array, Quantization(tuple(scales.tolist())))


def _bias(bias: Tensor, shift: Array, weights: Tensor, source: Storage) -> Tensor:
    assert weights.quantization
    wide = integer_bias(bias.real() + shift, weights.quantization.scales, source)
    return Tensor.of(wide.array.astype(INT32))
