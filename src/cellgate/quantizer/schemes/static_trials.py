"""Calibrates a graph once, and then quantizes any set of its layers with fixed scales."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...graph import Array, Graph, Node, Tensor
from ...graph.layers import Elementwise
from ..calibrate.calibration import Statistics, calibrate
from ..calibrate.samples import Samples
from ..cells import LARGEST_CELL, Recipe, recipe_of
from ..config import Config
from ..convert.assignment import Precision
from ..convert.conversion import Conversion
from ..memo import Memo
from ..operator_support import has_int16, objection
from ..roles import compares, computes, float_operands, function_of, is_embedding
from ..search.evaluation import Trial
from ..transform.equalisation import Equaliser, Scaling, equalise, find_equalisers
from ..transform.splitting import split_inputs, splittable, staggered

_FEWEST_VALUES = 10  # of a tensor, from which to tell its range
# The largest product of a recurrent layer's input and a weight. Its multipliers hold a little more.
_LARGEST_TERM = 1e9


@dataclass(frozen=True)
class Tuning:
    """Settings whose worth only a trial can tell."""

    cell_limit: float = LARGEST_CELL  # no cell state's range is wider
    input_share: float | None = None  # of the range seen, to which recurrent inputs are clipped
    split: frozenset[str] = frozenset()  # recurrent layers that get copies of some input channels
    scaled: bool = False  # whether layers may be added to equalise the channels of an input
    int16: frozenset[str] = frozenset()  # layers; a recurrent one has only its input scaled so
    refitted: tuple[Node, ...] = ()  # dense layers that make up for recurrent layers' errors


class _Variant(NamedTuple):
    """The float graph with its recurrent layers prepared, and the inputs of some of them split."""

    graph: Graph
    statistics: Statistics
    equalisers: list[Equaliser]
    offsets: dict[Tensor, Array]


class StaticTrials:
    """Call it with a set of layers and a tuning, to get the graph with those layers in integers."""

    def __init__(self, graph: Graph, samples: Samples, config: Config) -> None:
        self._graph, self._config, self._carry, self._memo = graph, config, samples.carry, Memo()
        self._statistics = statistics = calibrate(graph, samples, config.backend, config.track)
        nodes = _convertible(graph, config)
        # Why some layers that compute have no integer form or no scales.
        self.float_layers = objections(graph, config)
        self.float_layers |= {n.name: why for n in nodes if (why := _uncalibrated(n, statistics))}
        nodes = [node for node in nodes if node.name not in self.float_layers]
        self.layers = [node.name for node in nodes]  # the others
        self.int16_layers = [node.name for node in nodes if has_int16(node, config)]
        # Why the scales of some of those may be poor ones.
        self.doubts = {n.name: why for n in nodes if (why := _doubt(n, statistics, samples))}
        self.notes: dict[str, str] = {}

        self._uint8: set[str] = set()
        self._prepared: dict[str, Node] = {}  # the other recurrent layers
        self.cell_peak = 0.0  # the largest in any cell state that may be clipped
        for node in nodes:
            if recipe := recipe_of(node):
                self._prepare(node, recipe)
        self.splittable = frozenset(
            name
            for name, node in self._prepared.items()
            if splittable(graph, node, statistics, set(self.layers))
        )
        self._variants: dict[frozenset[str], _Variant] = {}

    def __call__(self, integer: Set[str], tuning: Tuning) -> Trial:
        recurrent = self._uint8.union(self._prepared)
        all_int16 = self._config.scheme == "int16"
        int16 = integer & (set(self.int16_layers) if all_int16 else tuning.int16 - recurrent)
        scaled = tuning.int16.union(integer if tuning.scaled else ())
        graph, statistics, equalisers, offsets = self._variant(tuning.split & scaled & integer)
        share = tuning.input_share
        equalisers = [
            self._memo.get((each, share), staggered, each, statistics, offsets, share)
            for each in equalisers
        ]
        if recurrent <= integer:
            graph = _with_nodes(graph, tuning.refitted)
        # A recipe's preparation is an approximation, which a layer in float can do without.
        graph = _with_nodes(graph, [n for n in self._graph.nodes if n.name not in integer])

        # The samples need not show every row of an embedding, so they cannot scale its channels.
        tables = {node.name for node in graph.nodes if is_embedding(node)}
        scaling = Scaling(scaled, (integer - int16) | tables, in_int16=self._config.full_integer)
        graph, statistics = equalise(graph, statistics, equalisers, integer, scaling, self._memo)
        own = {node.name for node in self._graph.nodes}
        new = (node for node in graph.nodes if node.name not in own)
        added = [node.name for node in new if isinstance(node.layer, Elementwise)]
        if scaling.in_int16:
            integer, int16 = {*integer, *added}, {*int16, *added}

        precision = Precision(integer, self._uint8 & integer, int16, tuning.cell_limit, share)
        made = Conversion(graph, statistics, precision, self._carry, self._memo)
        return Trial(made.graph, made.new, added)

    def _variant(self, split: frozenset[str]) -> _Variant:
        if split not in self._variants:
            graph = _with_nodes(self._graph, self._prepared.values())
            graph, statistics, offsets = split_inputs(graph, self._statistics, split)
            equalisers = [
                found
                for found in find_equalisers(graph, statistics, self._config.scheme)
                if self._uint8.isdisjoint(node.name for node in found.readers)
            ]
            self._variants[split] = _Variant(graph, statistics, equalisers, offsets)
        return self._variants[split]

    def _prepare(self, node: Node, recipe: Recipe) -> None:
        """Decide whether a recurrent layer is uint8, and otherwise let its recipe prepare it."""
        seen = self._statistics.cells[node.name]
        if self._config.scheme == "uint8":
            why = recipe.uint8_objection(self._statistics.spreads[node.operands[0]], seen)
            if not why:
                self._uint8.add(node.name)
                return
            self.notes[node.name] = f"int8, because {why}"
        self._prepared[node.name] = dataclasses.replace(node, layer=recipe.prepared(seen))
        if recipe.has_squashed_cell:
            self.cell_peak = max(self.cell_peak, seen.cell_peak)


def objections(graph: Graph, config: Config) -> dict[str, str]:
    """Why some layers stay in float, whatever the samples are."""
    found = {}
    for node in _convertible(graph, config):
        recipe = recipe_of(node)
        if why := recipe.objection(config.scheme) if recipe else objection(node, config):
            found[node.name] = why
    return found


def _convertible(graph: Graph, config: Config) -> list[Node]:
    return [n for n in graph.nodes if computes(n) or (config.full_integer and compares(n))]


def _with_nodes(graph: Graph, nodes: Iterable[Node]) -> Graph:
    """The graph with each of these nodes in place of the one that has its name."""
    new = {node.name: node for node in nodes}
    return dataclasses.replace(graph, nodes=tuple(new.get(n.name, n) for n in graph.nodes))


def _uncalibrated(node: Node, statistics: Statistics) -> str | None:
    """Why calibration gave no scales for a node."""
    tensors = [x for x in (*float_operands(node), *node.outputs) if x.dtype.kind == "f"]
    spreads = [statistics.spreads.get(x) for x in tensors if x.data is None]
    recipe = recipe_of(node)
    if None in spreads or (recipe and node.name not in statistics.cells):
        return "no sample reaches it; add some, or load the model with its branch fixed"
    # What `where` picks shows in its result, so its constants need no check of their own.
    constants = [x.data for x in tensors if x.data is not None and function_of(node) != "where"]
    constants += [parameter.real() for _, parameter in node.layer.parameters()]
    if not all(s and s.finite for s in spreads) or not all(np.isfinite(c).all() for c in constants):
        return "its values are not all finite"
    if recipe and (source := statistics.spreads.get(node.operands[0])):
        weight = float(np.abs(recipe.input_weights).max())
        if weight * max(map(abs, source.extremes)) > _LARGEST_TERM:
            return "its input is too large for its weights"
    return None


def _doubt(node: Node, statistics: Statistics, samples: Samples) -> str | None:
    """Why a node's scales may fail on other inputs, which no trial on the samples would show."""
    if not samples.varied:
        return "the samples are constant; give some like those in real use"
    spreads = filter(None, map(statistics.spreads.get, (node.operands[0], node.outputs[0])))
    if any(spread.count * len(spread.low) < _FEWEST_VALUES for spread in spreads):
        return "too few samples to tell its range"
    return None
