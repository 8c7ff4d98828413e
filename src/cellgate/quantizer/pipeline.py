"""The steps of quantization, in order."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass

from ..errors import InputError
from ..graph import Graph
from ..graph.layers import Recurrent
from . import dynamic
from .abilities import Recipe
from .fallback import Measure, layers_to_spare
from .judging import Judge, Trial, worst
from .outcome import Report
from .preparing import with_usual_lengths, without_constant_divisors, without_layer_norms
from .progress import Track
from .refitting import refitted
from .samples import Samples
from .static import Static, Tuning
from .storage import LARGEST_CELL

_FLOOR, _AIM, _AIM_IF_MIXED = 20, 30, 40  # dB
_SLACK, _SLACK_IF_MIXED = 1.5, 3.0  # dB that other layers may add to the noise of the LSTMs
_AMPLE = 35.0  # dB; above this, costlier means to accuracy are not tried
_CELL_LIMITS = (8.0, 16.0, 4.0)
_CLEAR_GAIN = 0.3  # dB; less may be luck


@dataclass(frozen=True)
class _Options:
    make: Callable[[Set[str]], Trial]  # the graph with these layers in integers
    candidates: Sequence[str]
    unable: Mapping[str, str]
    notes: Mapping[str, str]


def quantize(
    graph: Graph,
    samples: Samples | None,
    recipe: Recipe,
    target: float | None,
    backend: str,
    track: Track,
) -> tuple[Graph, Report]:
    if recipe.scheme == "dynamic":
        options = _dynamic(graph)
        if samples is None:
            result = options.make(set(options.candidates)).graph
            return result, Report(recipe.scheme, 0, {}, _AIM, {}, _integer_already(graph))
        samples.read()
        judge = Judge(graph, samples, backend)
    elif samples is None:
        raise InputError(f"scheme {recipe.scheme!r} needs samples; only 'dynamic' needs none")
    else:
        options, judge = _static(graph, samples, recipe, backend, track)

    @functools.cache
    def snr(integer: frozenset[str], roughly: bool = False) -> dict[str, float]:
        return judge.snr(options.make(integer), roughly)

    recurrent = _recurrent(graph, options.candidates)
    if target is None and recipe.full_integer:
        target = _FLOOR
    elif target is None:
        target = _default_target(lambda names: worst(snr(names)), options.candidates, recurrent)
    spared: set[str] = set()
    if not recipe.full_integer:
        spared = layers_to_spare(
            options.candidates,
            recurrent,
            target,
            lambda integer: worst(snr(integer)),
            lambda integer: worst(snr(integer, roughly=True)),
            track,
        )
    integer = frozenset(options.candidates) - spared
    reasons = dict(options.unable)
    reasons |= {name: f"to reach {target:g} dB" for name in options.candidates if name in spared}
    notes = {name: note for name, note in options.notes.items() if name in integer}
    notes |= _integer_already(graph)
    report = Report(recipe.scheme, samples.count, snr(integer), target, reasons, notes)
    return with_usual_lengths(options.make(integer).graph, samples), report


def _integer_already(graph: Graph) -> dict[str, str]:
    """Notes, lest the report seem to say that quantizing these cost nothing."""
    return {
        node.name: f"{node.dtype} already, and left as it was"
        for node in graph.nodes
        if isinstance(node.layer, Recurrent) and node.outputs[0].quantization
    }


def _default_target(measure: Measure, every: Sequence[str], recurrent: frozenset[str]) -> float:
    """A model that is all in integers is worth some noise; one that is mixed anyway is not.

    Neither aim is kept at the price of the recurrent layers, which are most of the gain.
    """
    whole = measure(frozenset(every))
    if whole >= _AIM:
        return _AIM
    attainable = measure(recurrent)
    target = round(max(min(attainable - _SLACK, _AIM), _FLOOR))
    if whole >= target:
        return target
    return round(max(min(attainable - _SLACK_IF_MIXED, _AIM_IF_MIXED), target))


def _dynamic(graph: Graph) -> _Options:
    return _Options(
        lambda integer: Trial(dynamic.with_int8_weights(graph, integer), {}),
        [node.name for node in graph.nodes if dynamic.is_candidate(node)],
        {},
        {},
    )


def _static(
    graph: Graph, samples: Samples, recipe: Recipe, backend: str, track: Track
) -> tuple[_Options, Judge]:
    graph = without_constant_divisors(without_layer_norms(graph) if recipe.full_integer else graph)
    static = Static(graph, samples, recipe, backend, track)
    judge, lstms = Judge(graph, samples, backend), _recurrent(graph, static.candidates)
    tuning = _tuned(static, judge, lstms)
    trial = static(lstms, tuning)
    if worst(judge.snr(trial, roughly=True)) < _AMPLE:
        nodes = refitted(graph, trial, judge.samples, samples, backend)
        tuning = dataclasses.replace(tuning, refitted=nodes)
    make = functools.partial(static, tuning=tuning)
    return _Options(make, static.candidates, static.unable, static.notes), judge


def _recurrent(graph: Graph, among: Sequence[str]) -> frozenset[str]:
    return frozenset(n.name for n in graph.nodes if isinstance(n.layer, Recurrent)) & set(among)


def _tuned(static: Static, judge: Judge, recurrent: Set[str]) -> Tuning:
    """Judged with only the LSTMs in integers, so that other layers' noise hides nothing."""

    @functools.cache
    def snr(tuning: Tuning) -> float:
        return worst(judge.snr(static(recurrent, tuning)))

    # A few cells that count up for ever would leave too few bits for those that change slowly.
    # Since tanh is flat out there, clipping them often costs less.
    clipped = [Tuning(limit) for limit in _CELL_LIMITS if limit < static.cell_peak]
    # Where no range holds them anyway, it is the widest that has to prove itself.
    unbounded = static.cell_peak > LARGEST_CELL
    best, *others = [*clipped, Tuning()] if unbounded else [Tuning(), *clipped]
    for other in others:
        best = other if snr(other) > snr(best) + _CLEAR_GAIN else best
    if static.splittable and snr(best) < _AMPLE:
        split = dataclasses.replace(best, split=static.splittable)
        best = split if snr(split) > snr(best) + _CLEAR_GAIN else best
    return best
