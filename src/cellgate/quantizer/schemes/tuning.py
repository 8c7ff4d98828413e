"""Settles by trials what the statistics of a static scheme cannot tell."""

from __future__ import annotations

import functools
from dataclasses import replace

from ..cells import LARGEST_CELL
from ..config import Config
from ..roles import recurrent_layers
from ..search.fallback import fallback_layers
from ..search.fidelity import AIM, good_enough
from ..search.objective import Candidate, Objective
from .refitting import refitted
from .static_trials import StaticTrials, Tuning

_AMPLE, _AMPLE_IN_INT16 = 35.0, 50.0  # dB; above this, costlier techniques are not tried
_CLEAR_GAIN = 0.3  # dB; less may be luck
_CELL_LIMITS = (8.0, 16.0, 32.0, 4.0)
# New inputs will be clipped more than the samples are, so the trial clips harder than the result.
_TRIED_SHARE, _TAKEN_SHARE = 0.7, 0.85
_MANY_SEQUENCES = 100  # from here on, the samples show what clipping costs
_INT16_GAIN, _INT16_SLACK = 3.0, 1.0  # dB that int16 has to gain, and may give up for fewer layers


class Tuner:
    """Chooses a `Tuning`. `layers` are those that may be in integers."""

    def __init__(
        self, trials: StaticTrials, objective: Objective, layers: frozenset[str], config: Config
    ) -> None:
        self._trials, self._objective, self._config = trials, objective, config
        self._every, self._recurrent = layers, recurrent_layers(objective.evaluator.graph, layers)
        self._ample = _AMPLE_IN_INT16 if config.scheme == "int16" else _AMPLE
        self._target = None if config.target is None else objective.in_decibels(config.target)

        @functools.cache
        def candidate(integer: frozenset[str], tuning: Tuning) -> Candidate:
            return Candidate(functools.partial(trials, tuning=tuning), integer, objective)

        self._candidate = candidate

    def best(self) -> Tuning:
        if self._config.full_integer and self._config.scheme != "int16":
            return self._with_int16(self._for_recurrent_layers(Tuning()))
        return self._without_needless_scaling(self._for_recurrent_layers(Tuning(scaled=True)))

    def _whole(self, tuning: Tuning) -> Candidate:
        return self._candidate(self._every, tuning)

    def _for_recurrent_layers(self, start: Tuning) -> Tuning:
        """Only the recurrent layers are in integers here, so that no other noise hides theirs."""
        trials, evaluator = self._trials, self._objective.evaluator

        def grade(tuning: Tuning) -> float:
            return self._candidate(self._recurrent, tuning).grade

        def better(old: Tuning, new: Tuning) -> Tuning:
            return new if grade(new) > grade(old) + _CLEAR_GAIN else old

        # A few cells that count up for ever would leave too few bits for those that change slowly.
        # Since tanh is flat out there, clipping them often costs less. The step of a range of 32
        # rounds away what leaks through a shut gate, whose argument stops at -8.
        clipped = [replace(start, cell_limit=n) for n in _CELL_LIMITS if n < trials.cell_peak]
        # Where no range holds the cells anyway, it is the widest that has to show a clear gain.
        unbounded = trials.cell_peak > LARGEST_CELL
        best = functools.reduce(better, [*clipped, start] if unbounded else [start, *clipped])
        if trials.splittable and (start.scaled or start.int16) and grade(best) < self._ample:
            best = better(best, replace(best, split=trials.splittable))
        # Gates saturate, so a rare large input may be worth less than a finer step for the rest.
        if grade(best) < _AMPLE and evaluator.sequences >= _MANY_SEQUENCES:
            gains = better(best, replace(best, input_share=_TRIED_SHARE)) is not best
            best = replace(best, input_share=_TAKEN_SHARE) if gains else best
        return replace(best, refitted=refitted(trials(self._recurrent, best), evaluator))

    def _without_needless_scaling(self, tuning: Tuning) -> Tuning:
        """Drop the layers that equalise inputs, if the model is accurate enough without them."""
        plain = replace(tuning, scaled=False)
        if not self._whole(tuning).trial().added or self._whole(plain).grade < self._ample:
            return tuning
        reached = self._target is None or self._whole(plain).decibels >= self._target
        return plain if reached else tuning

    def _with_int16(self, narrow: Tuning) -> Tuning:
        """Put as few layers in int16 as come near the aim, or none if they would gain little."""
        before, aim = self._whole(narrow), AIM if self._target is None else self._target
        if before.decibels >= aim or (
            self._target is None and good_enough(before.outputs.values())
        ):
            return narrow
        names = self._trials.int16_layers
        widest = self._for_recurrent_layers(Tuning(int16=frozenset(names)))
        attainable = self._whole(widest).decibels
        if attainable < min(before.decibels + _INT16_GAIN, aim):
            return narrow

        def with_int8(layers: frozenset[str]) -> Candidate:
            return self._whole(replace(widest, int16=widest.int16 - layers))

        needed = fallback_layers(
            names,
            frozenset(),
            aim if attainable >= aim else attainable - _INT16_SLACK,
            lambda layers: with_int8(layers).decibels,
            lambda layers: with_int8(layers).estimate,
            self._config.track,
        )
        return replace(widest, int16=frozenset(needed))
