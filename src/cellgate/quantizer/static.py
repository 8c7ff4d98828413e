"""Quantization with fixed scales: calibrates once, then makes a graph for any choice of layers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Set
from dataclasses import dataclass

import numpy as np

from ..errors import UnsupportedError
from ..graph import Graph, Node
from ..graph.layers import Lstm
from .abilities import Recipe, compares, computes, objection, real_operands
from .calibration import Statistics, calibrate
from .conversion import Conversion, Memory
from .equalisation import Equaliser, equalise, find_equalisers
from .judging import Trial
from .layout import Choice
from .lstms import byte_misfit
from .progress import Track
from .samples import Samples
from .saturation import relieved
from .splitting import split_inputs, splittable, staggered
from .storage import LARGEST_CELL

_FEWEST_VALUES = 10  # of a tensor, from which to tell its range
_LARGEST_TERM = 1e9  # of an LSTM's input times a weight; its multipliers hold a little more


@dataclass(frozen=True)
class Tuning:
    """Settings whose worth only a trial can tell."""

    cell_limit: float = LARGEST_CELL  # no cell's range is wider
    split: frozenset[str] = frozenset()  # the LSTMs that get copies of some input channels
    refitted: tuple[Node, ...] = ()  # layers that make up for the errors of the integer LSTMs


class Static:
    """`candidates` may be in integers. `unable` says why the others that compute may not."""

    def __init__(
        self, graph: Graph, samples: Samples, recipe: Recipe, backend: str, track: Track
    ) -> None:
        self._graph, self._recipe, self._carry = graph, recipe, samples.carry
        nodes = [n for n in graph.nodes if computes(n) or (recipe.full_integer and compares(n))]
        self.unable = {node.name: why for node in nodes if (why := objection(node, recipe))}
        self._check_none_left()
        self._statistics = statistics = calibrate(graph, samples, backend, track)
        self.unable |= {node.name: why for node in nodes if (why := _unknown(node, statistics))}
        self._check_none_left()
        doubts = {node.name: why for node in nodes if (why := _doubt(node, statistics, samples))}
        self.notes = doubts if recipe.full_integer else {}
        if not recipe.full_integer:
            self.unable = doubts | self.unable
        self.candidates = [node.name for node in nodes if node.name not in self.unable]

        self._bytewise: set[str] = set()
        self._relieved: dict[str, Node] = {}
        for node in nodes:
            if isinstance(node.layer, Lstm) and node.name not in self.unable:
                self._prepare_lstm(node, node.layer)
        self.cell_peak = max((statistics.lstms[n].cell_peak for n in self._relieved), default=0)
        self.splittable = frozenset(
            name
            for name, node in self._relieved.items()
            if (recipe.scheme, recipe.full_integer) == ("int8", False)
            and splittable(graph, node, statistics, set(self.candidates))
        )
        self._variants: dict[frozenset[str], tuple[Graph, Statistics, list[Equaliser]]] = {}
        self._memory: Memory = {}

    def __call__(self, integer: Set[str], tuning: Tuning) -> Trial:
        """With these layers in integers."""
        recipe, split = self._recipe, tuning.split.intersection(integer)
        if split not in self._variants:
            self._variants[split] = self._variant(split)
        graph, statistics, equalisers = self._variants[split]
        if all(name in integer for name in self._relieved):
            graph = _with_nodes(graph, tuning.refitted)
        # Relief is an approximation, which a layer in float can do without.
        graph = _with_nodes(graph, [n for n in self._graph.nodes if n.name not in integer])
        graph, statistics = equalise(
            graph, statistics, equalisers, integer, not recipe.full_integer
        )
        choice = Choice(recipe.dtype, integer, self._bytewise & integer, tuning.cell_limit)
        made = Conversion(graph, statistics, choice, self._carry, self._memory)
        return Trial(made.graph, made.new)

    def _variant(self, split: Set[str]) -> tuple[Graph, Statistics, list[Equaliser]]:
        graph = _with_nodes(self._graph, self._relieved.values())
        graph, statistics, offsets = split_inputs(graph, self._statistics, split)
        equalisers = [
            staggered(found, statistics, offsets)
            for found in find_equalisers(graph, statistics, self._recipe)
            if self._bytewise.isdisjoint(node.name for node in found.readers)
        ]
        return graph, statistics, equalisers

    def _prepare_lstm(self, node: Node, layer: Lstm) -> None:
        seen = self._statistics.lstms[node.name]
        if self._recipe.scheme == "uint8":
            if not (why := byte_misfit(layer, self._statistics.spreads[node.operands[0]], seen)):
                self._bytewise.add(node.name)
                return
            self.notes[node.name] = f"int8, because {why}"
        self._relieved[node.name] = dataclasses.replace(node, layer=relieved(layer, seen.rows))

    def _check_none_left(self) -> None:
        if self._recipe.full_integer and self.unable:
            lines = (f"layer {name!r}: {why}" for name, why in self.unable.items())
            raise UnsupportedError("\n".join(["these layers cannot be in integers:", *lines]))


def _with_nodes(graph: Graph, nodes: Iterable[Node]) -> Graph:
    new = {node.name: node for node in nodes}
    return dataclasses.replace(graph, nodes=tuple(new.get(n.name, n) for n in graph.nodes))


def _unknown(node: Node, statistics: Statistics) -> str | None:
    """Why calibration gave no scales for a node."""
    tensors = [x for x in (*real_operands(node), *node.outputs) if x.dtype.kind == "f"]
    spreads = [statistics.spreads.get(x) for x in tensors if x.data is None]
    if None in spreads or (isinstance(node.layer, Lstm) and node.name not in statistics.lstms):
        return "no sample reaches it; add some, or load the model with its branch fixed"
    constants = [x.data for x in tensors if x.data is not None]
    constants += [parameter.real() for _, parameter in node.layer.parameters()]
    if not all(s and s.finite for s in spreads) or not all(np.isfinite(c).all() for c in constants):
        return "its values are not all finite"
    if isinstance(node.layer, Lstm) and (source := statistics.spreads.get(node.operands[0])):
        weight = max(float(np.abs(gate.input.real()).max()) for gate in node.layer.gates.values())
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
