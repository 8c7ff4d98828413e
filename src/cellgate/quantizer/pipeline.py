"""The steps of quantization, in order."""

from __future__ import annotations

import functools
import math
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
from .preparing import with_usual_lengths, without_layer_norms
from .progress import Track
from .samples import Samples
from .static import Static
from .storage import LARGEST_CELL

_AIM, _FLOOR, _SHARE_OF_THE_REST = 30.0, 20.0, 1.5  # dB
_CELL_LIMITS = (16.0, 8.0, 4.0)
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
            return result, Report(recipe.scheme, 0, {}, _AIM if target is None else target, {}, {})
        samples.read()
        judge = Judge(graph, samples, backend)
    elif samples is None:
        raise InputError(f"scheme {recipe.scheme!r} needs samples; only 'dynamic' needs none")
    else:
        graph = without_layer_norms(graph) if recipe.full_integer else graph
        static = Static(graph, samples, recipe, backend, track)
        judge = Judge(graph, samples, backend)
        make = functools.partial(static, cell_limit=_best_cell_limit(static, judge))
        options = _Options(make, static.candidates, static.unable, static.notes)

    @functools.cache
    def snr(integer: frozenset[str], roughly: bool = False) -> dict[str, float]:
        return judge.snr(options.make(integer), roughly)

    recurrent = frozenset(n.name for n in graph.nodes if isinstance(n.layer, Recurrent))
    recurrent &= set(options.candidates)
    if target is None:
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
    report = Report(recipe.scheme, samples.count, snr(integer), target, reasons, notes)
    return with_usual_lengths(options.make(integer).graph, samples), report


def _default_target(measure: Measure, every: Sequence[str], recurrent: frozenset[str]) -> float:
    """The aim, unless the recurrent layers alone cannot reach it: they are what was to be gained."""
    if measure(frozenset(every)) >= _AIM:
        return _AIM
    return float(round(min(max(measure(recurrent) - _SHARE_OF_THE_REST, _FLOOR), _AIM)))


def _dynamic(graph: Graph) -> _Options:
    return _Options(
        lambda integer: Trial(dynamic.with_int8_weights(graph, integer), {}),
        [node.name for node in graph.nodes if dynamic.is_candidate(node)],
        {},
        {},
    )


def _best_cell_limit(static: Static, judge: Judge) -> float:
    """A few cells that count up for ever would leave too few bits for those that change slowly.

    Since tanh is flat out there, clipping them often costs less. Only a trial can tell.
    """
    peaks = {name: seen.cell_peak for name, seen in static.statistics.lstms.items()}
    lstms = peaks.keys() & static.candidates
    limits = [limit for limit in _CELL_LIMITS if any(peaks[name] > limit for name in lstms)]
    best, needed = LARGEST_CELL, -math.inf
    for limit in [LARGEST_CELL, *limits] if limits else []:
        if (found := worst(judge.snr(static(lstms, limit)))) > needed:
            best, needed = limit, found + _CLEAR_GAIN
    return best
