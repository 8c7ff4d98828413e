"""What the search maximizes: by default, the SNR of the worst output."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from .evaluation import Evaluator, Trial
from .fidelity import AIM, FLOOR, Fidelity, good_enough, worst

TrialMaker: TypeAlias = Callable[[frozenset[str]], Trial]  # from the layers to put in integers

_AIM_IF_MIXED = 40  # dB
_SLACK, _SLACK_IF_MIXED = 1.5, 3.0  # dB that other layers may add to the recurrent layers' noise


@dataclass(frozen=True, eq=False)
class Candidate:
    """One way to quantize the model. Each figure is measured once, when it is first needed.

    It keeps no graph, since a search has hundreds of candidates.
    """

    make: TrialMaker
    integer: frozenset[str]  # the layers in integers
    objective: Objective

    def trial(self) -> Trial:
        return self.make(self.integer)

    @functools.cached_property
    def outputs(self) -> dict[str, Fidelity]:
        return self.objective.evaluator.fidelity(self.trial())

    @property
    def grade(self) -> float:
        """The worst output's grade in dB, whatever the objective is."""
        return worst(self.outputs.values())

    @functools.cached_property
    def score(self) -> float:
        return self.objective.score(self)

    @property
    def decibels(self) -> float:
        return self.objective.in_decibels(self.score)

    @functools.cached_property
    def estimate(self) -> float:
        """Roughly `decibels`, from a few of the samples."""
        return self.objective.estimate(self.trial())


class Objective:
    """The SNR. `MetricObjective` puts the user's own score in its place."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator = evaluator

    def score(self, candidate: Candidate) -> float:
        """Higher is better, and targets are in the same unit."""
        return candidate.grade

    def in_decibels(self, score: float) -> float:
        """A score on a scale where the losses of layers add up as noises do. The order is kept."""
        return score

    def estimate(self, trial: Trial) -> float:
        return worst(self.evaluator.fidelity(trial, roughly=True).values())

    @property
    def least_tolerable(self) -> float:
        """The score below which a model is taken to be wrong."""
        return FLOOR

    def default_target(self, whole: Candidate, recurrent: Candidate) -> float:
        """The target, given the model with all its layers in integers and only its recurrent ones.

        A model that is all in integers is worth some noise, and one that is mixed anyway is not.
        Neither aim is kept at the price of the recurrent layers, which are most of the gain.
        """
        if good_enough(whole.outputs.values()):
            return math.floor(min(whole.score, AIM))
        attainable = recurrent.score
        if is_broken(recurrent) or not math.isfinite(min(attainable, AIM)):
            return FLOOR
        target = round(min(max(attainable - _SLACK, min(attainable - 0.5, FLOOR)), AIM))
        if whole.score >= target:
            return target
        return round(max(min(attainable - _SLACK_IF_MIXED, _AIM_IF_MIXED), target))


def is_broken(candidate: Candidate) -> bool:
    """Only the plain SNR counts here, since an output may be meant to vary little."""
    return any(output.snr < FLOOR for output in candidate.outputs.values())
