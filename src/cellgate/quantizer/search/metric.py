"""Scores quantized graphs with the user's own function, in place of the SNR."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import numpy as np

from ...errors import InputError
from ...graph import Array, Graph
from .evaluation import Evaluator, Trial
from .fidelity import FLOOR, decibels

# Takes the float model's outputs for one sample, then the quantized model's. Higher is better.
Metric: TypeAlias = Callable[[list[Array], list[Array]], float]

# Shares of the way from the float model's score down to that of unrelated outputs.
_UNNOTICED, _TOLERABLE = 0.001, 0.05


class Scorer:
    """The score of a graph is the metric's mean over the samples."""

    def __init__(self, evaluator: Evaluator, metric: Metric) -> None:
        self._evaluator, self._metric = evaluator, metric
        self._exact = self._outputs(evaluator.graph)
        self._defined = [not math.isnan(self._score(each, each)) for each in self._exact]
        self.perfect, self._chance = self._mean(self._exact), self._mean(self._unrelated())
        if self.perfect == -math.inf:
            raise InputError(
                "metric gives NaN or -inf when it compares the float model with itself"
            )

    def __call__(self, trial: Trial, roughly: bool = False) -> float:
        """A rough score comes from a few of the samples."""
        try:
            outputs = self._outputs(trial.graph, roughly)
        except InputError:  # rounding has led to 0 / 0 or a bad index
            return -math.inf
        return self._mean(outputs)

    def in_decibels(self, score: float) -> float:
        """Keeps the order of scores, on a scale where the losses of layers add up as noises do."""
        if self.perfect == math.inf:
            return score
        return decibels(self._span(self.perfect), max(self.perfect - score, 0.0))

    def default_target(self, attainable: float) -> float:
        """Other layers may lose as much as the recurrent ones, which alone score `attainable`."""
        span = self._span(attainable)
        slack = min(max(self.perfect - attainable, _UNNOTICED * span), _TOLERABLE * span)
        return min(attainable, self.perfect) - slack if math.isfinite(attainable) else attainable

    @property
    def least_tolerable(self) -> float:
        """A metric that is infinite for equal outputs is taken to be in decibels."""
        if self.perfect == math.inf:
            return FLOOR
        return self.perfect - _TOLERABLE * self._span(self.perfect)

    def _outputs(self, graph: Graph, roughly: bool = False) -> list[list[Array]]:
        """For each sample, what `Session.run` returns."""
        return [
            list(map(np.asarray, outputs))
            for block in self._evaluator.observe(graph, graph.outputs, roughly)
            for outputs in zip(*(block[y] for y in graph.outputs), strict=True)
        ]

    def _span(self, score: float) -> float:
        span = score - self._chance
        return span if 0 < span < math.inf else abs(score) or 1.0

    def _unrelated(self) -> Iterator[list[Array] | None]:
        """For each sample, the outputs of another one of the same shapes."""
        half = len(self._exact) // 2
        for own, other in zip(self._exact, self._exact[half:] + self._exact[:half], strict=True):
            yield other if [y.shape for y in own] == [y.shape for y in other] else None

    def _mean(self, found: Iterable[list[Array] | None]) -> float:
        """Without the samples, such as silence, for which the metric is undefined anyway."""
        pairs = zip(self._exact, found, self._defined, strict=False)
        scores = [self._score(wanted, given) for wanted, given, ok in pairs if ok and given]
        mean = sum(scores) / len(scores) if scores else math.nan
        return -math.inf if math.isnan(mean) else mean

    def _score(self, wanted: list[Array], given: list[Array]) -> float:
        with np.errstate(all="ignore"):  # a metric in decibels divides by zero for equal outputs
            score = self._metric([y.copy() for y in wanted], [y.copy() for y in given])
        if (values := np.asarray(score)).dtype.kind not in "fiub":
            raise InputError(f"metric gives {score!r}, but needs to give a number")
        return float(values.mean())
