"""The dynamic scheme: int8 weights, and rows that are quantized at run time."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Set
from dataclasses import dataclass

import numpy as np

from ...graph import Graph, Node
from ...graph.layers import Layer, Recurrent, Weighted
from ...graph.scan import Scan
from ...graph.tensor import FLOAT32, INT8
from ..calibrate.calibration import Statistics, calibrate
from ..calibrate.samples import Samples
from ..cells import recipe_of
from ..config import Config
from ..convert.products import dynamic_product
from ..memo import Memo
from ..roles import groups_of
from ..search.evaluation import Evaluator, Trial
from ..search.fidelity import AIM, worst
from ..search.metric import objective_for
from ..search.objective import Objective
from ..search.selection import KEPT_IN_FLOAT, SearchSpace
from ..statistics import Moments
from ..transform.equalisation import Scaling, equalise, find_equalisers

# The largest weight over the root mean square. Past this, most weights would get only a few levels.
_HEAVY_TAILS = 25.0
_WORTH_A_LAYER, _WORTH_FLOAT_WEIGHTS = 1.0, 6.0  # dB


@dataclass(frozen=True)
class _DynamicTuning:
    scaled: bool = False  # whether layers may be added to equalise the channels of an input
    float_inputs: frozenset[str] = frozenset()  # recurrent layers whose input weights stay float


def uncalibrated_space(graph: Graph, config: Config) -> SearchSpace:
    """Without samples nothing can be tried, so input weights that look risky stay in float."""
    trials = _DynamicTrials(graph, None, config)
    return trials.space(_DynamicTuning(float_inputs=trials.heavy_tailed))


def search_space(graph: Graph, samples: Samples, config: Config) -> tuple[SearchSpace, Objective]:
    """Calibrate, and keep each costlier technique only if a trial shows that it is worth it."""
    trials = _DynamicTrials(graph, samples, config)
    objective = objective_for(Evaluator.of(graph, samples, config.backend), config)
    every = set(trials.layers) - config.keep_float

    @functools.cache
    def grade(tuning: _DynamicTuning) -> float:
        return worst(objective.evaluator.fidelity(trials(every, tuning)).values())

    best, scaled = _DynamicTuning(), _DynamicTuning(scaled=True)
    if trials(every, scaled).added and grade(scaled) > grade(best) + _WORTH_A_LAYER:
        best = scaled
    partly = dataclasses.replace(best, float_inputs=trials.heavy_tailed)
    if partly != best and grade(best) < min(AIM, grade(partly) - _WORTH_FLOAT_WEIGHTS):
        best = partly
    return trials.space(best), objective


class _DynamicTrials:
    """Call it with a set of layers and a tuning, to get the graph with their weights in int8."""

    def __init__(self, graph: Graph, samples: Samples | None, config: Config) -> None:
        self._graph, self._keep_float, self._memo = graph, config.keep_float, Memo()
        nodes = list(filter(_is_quantizable, graph.nodes))
        self.layers = [node.name for node in nodes]
        self.heavy_tailed = frozenset(node.name for node in nodes if _has_heavy_tails(node))
        self._statistics = Statistics({}, {}, {})
        if samples:
            self._statistics = _finite(calibrate(graph, samples, config.backend, config.track))
        usable = bool(samples and samples.varied)
        self._equalisers = [
            found
            for found in (find_equalisers(graph, self._statistics, "dynamic") if usable else ())
            if all(node.name in self.layers for node in found.readers)
        ]

    def __call__(self, integer: Set[str], tuning: _DynamicTuning) -> Trial:
        readers = integer - tuning.float_inputs
        scaling = Scaling(readers if tuning.scaled else set(), set(), in_int16=False)
        graph, statistics = equalise(
            self._graph, self._statistics, self._equalisers, readers, scaling, self._memo
        )

        def converted(node: Node) -> Node:
            moments, input_too = statistics.moments.get(node.name), node.name in readers
            key = node.name, node.layer, input_too
            layer = self._memo.get(key, _with_int8_weights, node, moments, input_too)
            return dataclasses.replace(node, layer=layer)

        nodes = tuple(converted(node) if node.name in integer else node for node in graph.nodes)
        own = {node.name for node in self._graph.nodes}
        added = [node.name for node in nodes if node.name not in own]
        return Trial(dataclasses.replace(graph, nodes=nodes), {}, added)

    def space(self, tuning: _DynamicTuning) -> SearchSpace:
        note = "its input weights stay float, since a few dwarf the rest"
        return SearchSpace(
            functools.partial(self, tuning=tuning),
            [name for name in self.layers if name not in self._keep_float],
            {name: KEPT_IN_FLOAT for name in self.layers if name in self._keep_float},
            dict.fromkeys(tuning.float_inputs, note),
        )


def _is_quantizable(node: Node) -> bool:
    """A grouped convolution's rows are too short to gain anything."""
    layer = node.layer
    if isinstance(layer, Scan):
        return any(map(_is_quantizable, layer.body.nodes))
    grouped = isinstance(layer, Weighted) and groups_of(layer) > 1
    done = any(parameter.dtype == INT8 for _, parameter in layer.parameters())
    return (
        isinstance(layer, Recurrent | Weighted) and node.dtype == FLOAT32 and not (grouped or done)
    )


def _has_heavy_tails(node: Node) -> bool:
    """Whether a few input weights dwarf the rest, as they do for a raw power spectrum."""
    if not (recipe := recipe_of(node)):
        return False
    weights = recipe.input_weights
    return bool(np.abs(weights).max() > _HEAVY_TAILS * np.sqrt(np.square(weights).mean()))


def _finite(statistics: Statistics) -> Statistics:
    moments = {n: m for n, m in statistics.moments.items() if np.isfinite(m.covariance).all()}
    return dataclasses.replace(statistics, moments=moments)


def _with_int8_weights(node: Node, moments: Moments | None = None, input_too: bool = True) -> Layer:
    if recipe := recipe_of(node):
        return recipe.with_int8_weights(moments, input_too)
    if isinstance(node.layer, Scan):
        body = node.layer.body
        nodes = tuple(
            dataclasses.replace(n, layer=_with_int8_weights(n)) if _is_quantizable(n) else n
            for n in body.nodes
        )
        return node.layer.replace(body=dataclasses.replace(body, nodes=nodes))
    assert isinstance(node.layer, Weighted)
    return dynamic_product(node.layer, moments)
