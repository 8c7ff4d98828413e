"""Tries to make a quantized model hold at the lengths where it fails, before those are refused."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..config import Config
from ..progress import Track
from ..roles import recurrent_layers
from ..search.fallback import fallback_layers
from ..search.objective import Candidate
from ..search.selection import SearchSpace, candidates
from .checker import LengthChecker, Probe

_MOST_LAYERS = 48  # of a model in which to search again; each costs a trial on the probes
_SLACK = 1.0  # dB that wider scales may cost a model that misses its target anyway


def repaired(
    first: Candidate, target: float, space: SearchSpace, checker: LengthChecker, config: Config
) -> Candidate:
    """The first candidate, or one that holds on more of the shortest and longest probes.

    The remedies are to calibrate on the failing probes too, and to leave further layers in float.
    A recurrent layer never falls back for lengths that the samples do not have.
    """
    objective, probes = first.objective, checker.extremes
    failing = [probe for probe in probes if checker.margin(first, probe) < 0]
    if not (failing and space.recalibrated):
        return first
    graph, samples = objective.evaluator.graph, objective.evaluator.samples
    recalibrated = space.recalibrated(samples.like([*samples.kept, *checker.samples(failing)]))
    least = objective.in_decibels(target)
    least = least if first.decibels >= least else first.decibels - _SLACK
    searches = config.may_fall_back and len(space.layers) <= _MOST_LAYERS
    fewest = recurrent_layers(graph, first.integer) if searches else first.integer

    best, most = first, len(probes) - len(failing)
    for make in (recalibrated, space.make):
        candidate = candidates(make, objective)
        passing = [probe for probe in probes if checker.margin(candidate(fewest), probe) >= 0]
        if len(passing) > most and candidate(fewest).decibels >= least:
            layers = [name for name in space.layers if name in first.integer]
            best = _with_most_layers(candidate, layers, passing, least, checker, config.track)
            most = len(passing)
    return best


def _with_most_layers(
    candidate: Callable[[frozenset[str]], Candidate],
    layers: Sequence[str],
    probes: Sequence[Probe],
    least: float,
    checker: LengthChecker,
    track: Track,
) -> Candidate:
    """The candidate with most of these layers in integers that holds on the samples and probes."""
    whole = candidate(frozenset(layers))
    hardest = min(probes, key=lambda probe: checker.margin(whole, probe))

    def margin(integer: frozenset[str]) -> float:
        tried = candidate(integer)
        on_samples = 0.0 if tried.decibels == least else tried.decibels - least  # both may be inf
        return min(on_samples, *(checker.margin(tried, probe) for probe in probes))

    def estimate(integer: frozenset[str]) -> float:
        return checker.estimate(candidate(integer), hardest)

    recurrent = recurrent_layers(whole.objective.evaluator.graph, layers)
    return candidate(whole.integer - fallback_layers(layers, recurrent, 0, margin, estimate, track))
