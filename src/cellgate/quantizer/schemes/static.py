"""The schemes with fixed scales: int8, uint8 and int16."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

from ...errors import UnsupportedError
from ...graph import Graph
from ..calibrate.samples import Samples
from ..config import Config
from ..progress import silently
from ..roles import recurrent_layers
from ..search.evaluation import Evaluator
from ..search.metric import objective_for
from ..search.objective import Objective, TrialMaker
from ..search.selection import KEPT_IN_FLOAT, SearchSpace
from .static_trials import StaticTrials, Tuning, objections
from .tuning import Tuner


def search_space(
    graph: Graph, samples: Samples, config: Config, unsteady: Mapping[str, str]
) -> tuple[SearchSpace, Objective]:
    """Calibrate and tune. `unsteady` says which layers no fixed scale can serve, and why."""
    _check_full_integer(objections(graph, config), config)  # before any time is spent
    trials = StaticTrials(graph, samples, config)
    in_float = {n: unsteady[n] for n in trials.layers if n in unsteady} | trials.float_layers
    _check_full_integer(in_float, config)
    in_float = {} if config.full_integer else trials.doubts | in_float
    for name in (*trials.layers, *trials.float_layers):
        if name in config.keep_float:
            in_float[name] = KEPT_IN_FLOAT
    layers = [name for name in trials.layers if name not in in_float]
    objective = objective_for(Evaluator.of(graph, samples, config.backend), config)
    tuning = Tuner(trials, objective, frozenset(layers), config).best()

    def recalibrated(others: Samples) -> TrialMaker:
        again = StaticTrials(graph, others, replace(config, track=silently))
        unfitted = replace(tuning, refitted=())  # since those layers have seen every sample
        return _last_kept(lambda integer: again(integer.intersection(again.layers), unfitted))

    make = _last_kept(functools.partial(trials, tuning=tuning))
    notes = _type_notes(graph, trials, tuning, config) | trials.doubts | trials.notes
    return SearchSpace(make, layers, in_float, notes, recalibrated), objective


def _last_kept(make: TrialMaker) -> TrialMaker:
    """One graph is often measured several times in a row, as at several lengths."""
    return functools.lru_cache(1)(make)


def _type_notes(
    graph: Graph, trials: StaticTrials, tuning: Tuning, config: Config
) -> dict[str, str]:
    """Notes on the layers that do not have the scheme's own type."""
    if config.scheme == "int16":
        narrow = set(trials.layers).difference(trials.int16_layers)
        return dict.fromkeys(narrow, "int8, since TFLite Micro has no int16 form")
    wide = tuning.int16 - recurrent_layers(graph, tuning.int16)
    return dict.fromkeys(wide, "int16, since int8 is too coarse")


def _check_full_integer(in_float: Mapping[str, str], config: Config) -> None:
    lines = [f"layer {n!r}: {why}" for n, why in in_float.items() if n not in config.keep_float]
    if config.full_integer and lines:
        raise UnsupportedError("\n".join(["these layers cannot be in integers:", *lines]))
