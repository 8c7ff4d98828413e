"""How close an output is to the float model's.

The SNR alone can flatter. A forecast of 1013 ± 5 hPa that is stuck at 1013 has 46 dB, and a channel
of small numbers counts for nothing beside one of large numbers. So the noise is also set against
the *variation*: what is left of each channel once its mean is taken off, all channels counting
alike.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ...graph import Array, Graph, Node, Tensor
from ..cells import recipe_of
from ..roles import channels, function_of, origins

FLOOR = 20  # dB; below this a model is taken to be wrong
AIM = 30  # dB; from here on, a model that is all in eight bits is worth its noise
_FEWEST_ROWS = 10  # from which to tell one channel's variance
_CONSTANT = 1e-11  # a variance, over the mean square, that float32's own rounding may cause


def decibels(signal: float, noise: float) -> float:
    """The ratio of two powers. A noise that is not finite drowns any signal."""
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if 0 < signal / noise < math.inf else -math.inf


def differences(exact: Array, found: Array) -> tuple[Array, Array]:
    """The signal and the errors. Where both have the same infinity or NaN, each of them is 0."""
    exact, found = exact.astype(np.float64), found.reshape(exact.shape)
    if not (finite := np.isfinite(exact)).all():
        same = (exact == found) | (np.isnan(exact) & np.isnan(found))
        found = np.where(finite, found, np.where(same, 0, np.inf))
        exact = np.where(finite, exact, 0)
    return exact, found - exact


@dataclass(frozen=True)
class Fidelity:
    """The accuracy of one output."""

    snr: float  # dB
    variation: float  # dB; the SNR about each channel's mean
    rows: int = 0  # of the output, on which these were measured
    power: float = field(default=0.0, repr=False)  # the mean square of the float output

    @property
    def grade(self) -> float:
        """The highest target that is met.

        The SNR has to reach a target, and the variation has to come halfway to it from `FLOOR`.
        """
        return min(self.snr, max(self.variation, 2 * self.variation - FLOOR))

    def __str__(self) -> str:
        varying = f", but {self.variation:.1f} dB about its mean" * (self.grade < self.snr)
        return f"{self.snr:.1f} dB{varying}"


def worst(outputs: Iterable[Fidelity]) -> float:
    return min((output.grade for output in outputs), default=math.inf)


def good_enough(outputs: Iterable[Fidelity]) -> bool:
    """Whether a model may be left in int8 throughout, unless the user asks for more."""
    return all(output.snr >= AIM and output.variation >= FLOOR for output in outputs)


def _is_bounded(node: Node) -> bool:
    """Whether its results are about within ±1, so that no offset can hide much."""
    if recipe := recipe_of(node):
        return recipe.has_bounded_output
    return function_of(node) in ("softmax", "sigmoid", "tanh")


class Errors:
    """Running totals for each channel of one of a graph's tensors."""

    def __init__(self, graph: Graph, y: Tensor) -> None:
        self._rows, self._sums = 0, np.zeros((3, channels(y)))  # of exact, exact² and error²
        makers = map(graph.producers.get, origins(graph, y))
        self._bounded = all(maker and _is_bounded(maker) for maker in makers)

    def add(self, exact: Array, found: Array) -> None:
        rows, errors = (x.reshape(-1, self._sums.shape[1]) for x in differences(exact, found))
        self._rows += len(rows)
        self._sums += np.stack([rows, rows * rows, errors * errors]).sum(1)

    @property
    def powers(self) -> tuple[float, float]:
        """The sums of squares of the signal, and of the noise."""
        _, signal, noise = self._sums.sum(1).tolist()
        return signal, noise

    def result(self) -> Fidelity:
        means, powers, noises = self._sums / max(self._rows, 1)
        snr, variances = decibels(*self.powers), powers - means**2
        varies = variances > _CONSTANT * powers
        if self._bounded or not varies.any():
            variation = snr
        elif self._rows < _FEWEST_ROWS:
            variation = decibels(variances[varies].sum(), noises[varies].sum())
        else:
            variation = decibels(1, np.mean(noises[varies] / variances[varies]))
        return Fidelity(snr, variation, self._rows, float(powers.mean()))
