"""Scores quantized graphs with the user's own function, in place of the SNR."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np

from ...errors import InputError
from ...graph import Array, Graph
from ..config import Config, Metric
from .evaluation import Evaluator, Trial
from .fidelity import FLOOR, decibels
from .objective import Candidate, Objective, is_broken

# Shares of the way from the float model's score down to that of unrelated outputs.
_UNNOTICED, _TOLERABLE = 0.001, 0.05


def objective_for(evaluator: Evaluator, config: Config) -> Objective:
    return MetricObjective(evaluator, config.metric) if config.metric else Objective(evaluator)


class MetricObjective(Objective):
    """The score of a graph is the metric's mean over the samples."""

    def __init__(self, evaluator: Evaluator, metric: Metric) -> None:
        super().__init__(evaluator)
        self._metric = metric
        self._exact = self._outputs(evaluator.graph)
        self._defined = [not math.isnan(self._of_sample(each, each)) for each in self._exact]
        self._perfect, self._chance = self._mean(self._exact), self._mean(self._unrelated())
        if self._perfect == -math.inf:
            raise InputError(
                "metric gives NaN or -inf when it compares the float model with itself"
            )

    def score(self, candidate: Candidate) -> float:
        return self._measured(candidate.trial())

    def estimate(self, trial: Trial) -> float:
        """The SNR breaks the ties of a metric that counts errors."""
        rough = self.in_decibels(self._measured(trial, roughly=True))
        return min(rough, 100.0) + min(super().estimate(trial), 200.0) / 1000

    def in_decibels(self, score: float) -> float:
        if self._perfect == math.inf:
            return score
        return decibels(self._span(self._perfect), max(self._perfect - score, 0.0))

    def default_target(self, whole: Candidate, recurrent: Candidate) -> float:
        """The other layers may lose as much of the score as the recurrent ones lose alone."""
        attainable = recurrent.score
        if attainable < self.least_tolerable and is_broken(recurrent):
            return self.least_tolerable
        span = self._span(attainable)
        slack = min(max(self._perfect - attainable, _UNNOTICED * span), _TOLERABLE * span)
        return min(attainable, self._perfect) - slack if math.isfinite(attainable) else attainable

    @property
    def least_tolerable(self) -> float:
        """A metric that is infinite for equal outputs is taken to be in decibels."""
        if self._perfect == math.inf:
            return FLOOR
        return self._perfect - _TOLERABLE * self._span(self._perfect)

    def _measured(self, trial: Trial, roughly: bool = False) -> float:
        try:
            outputs = self._outputs(trial.graph, roughly)
        except InputError:  # rounding has led to 0 / 0 or a bad index
            return -math.inf
        return self._mean(outputs)

    def _outputs(self, graph: Graph, roughly: bool = False) -> list[list[Array]]:
        """For each sample, what `Session.run` returns."""
        return [
            list(map(np.asarray, outputs))
            for block in self.evaluator.observe(graph, graph.outputs, roughly)
            for outputs in zip(*(block[y] for y in graph.outputs), strict=True)
        ]

    def _span(self, score: float) -> float:
        """How far a score lies above that of unrelated outputs."""
        span = score - self._chance
        return span if 0 < span < math.inf else abs(score) or 1.0

    def _unrelated(self) -> Iterator[list[Array] | None]:
        """For each sample, the outputs of another one of the same shapes."""
        half = len(self._exact) // 2
        for own, other in zip(self._exact, self._exact[half:] + self._exact[:half], strict=True):
            yield other if [y.shape for y in own] == [y.shape for y in other] else None

    def _mean(self, found: Iterable[list[Array] | None]) -> float:
        """The mean score, without the samples, such as silence, for which it is never defined."""
        pairs = zip(self._exact, found, self._defined, strict=False)
        scores = [self._of_sample(wanted, given) for wanted, given, ok in pairs if ok and given]
        mean = sum(scores) / len(scores) if scores else math.nan
        return -math.inf if math.isnan(mean) else mean

    def _of_sample(self, wanted: list[Array], given: list[Array]) -> float:
        with np.errstate(all="ignore"):  # a metric in decibels divides by zero for equal outputs
            score = self._metric([y.copy() for y in wanted], [y.copy() for y in given])
        if (values := np.asarray(score)).dtype.kind not in "fiub":
            raise InputError(f"metric gives {score!r}, but needs to give a number")
        return float(values.mean())
