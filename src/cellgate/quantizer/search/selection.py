"""Chooses the target, and the layers that can be in integers while the model reaches it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..calibrate.samples import Samples
from ..config import Config
from ..roles import recurrent_layers
from .fallback import fallback_layers
from .objective import Candidate, Objective, TrialMaker

KEPT_IN_FLOAT = "as keep_float asks"


@dataclass(frozen=True)
class SearchSpace:
    """What a scheme can make of a graph."""

    make: TrialMaker
    layers: Sequence[str]  # those that may be in integers, in the graph's order
    float_layers: Mapping[str, str]  # why each of the others stays in float
    notes: Mapping[str, str]  # what the report is to say of a layer that is in integers
    recalibrated: Callable[[Samples], TrialMaker] | None = None  # `make`, from other samples


def candidates(make: TrialMaker, objective: Objective) -> Callable[[frozenset[str]], Candidate]:
    """A function that gives the one candidate for each set of integer layers."""
    return functools.cache(lambda integer: Candidate(make, integer, objective))


def select(space: SearchSpace, objective: Objective, config: Config) -> tuple[Candidate, float]:
    """The candidate that has few layers in float and reaches the target, and that target."""
    candidate, every = candidates(space.make, objective), frozenset(space.layers)
    recurrent, target = recurrent_layers(objective.evaluator.graph, every), config.target
    if config.full_integer:
        return candidate(every), objective.least_tolerable if target is None else target
    if target is None:
        target = objective.default_target(candidate(every), candidate(recurrent))
    in_float = fallback_layers(
        space.layers,
        recurrent,
        objective.in_decibels(target),
        lambda integer: candidate(integer).decibels,
        lambda integer: candidate(integer).estimate,
        config.track,
    )
    return candidate(every - in_float), target
