"""The steps of quantization, in order."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Set

from ..errors import InputError, UnsupportedError
from ..graph import Graph, Node
from ..graph.layers import Lstm, Recurrent
from . import dynamic
from .abilities import Recipe, compares, computes, objection, real_operands
from .calibration import Statistics, calibrate
from .conversion import Conversion, Memory
from .equalisation import equalise, find_equalisers
from .fallback import layers_to_spare
from .judging import Judge, Trial
from .lstms import byte_misfit
from .outcome import Report
from .progress import Track
from .samples import Samples
from .saturation import with_shared_bias

# Layers are ranked on this share of the kept samples, and on no fewer than these many.
_RANKING_SHARE, _RANKING_LEAST = 0.25, 4


class Static:
    """Calibrates once, and then makes the graph for any choice of integer layers."""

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
        self.candidates = [node.name for node in nodes if node.name not in self.unable]
        self.notes: dict[str, str] = {}
        self._bytewise = set()
        for node in nodes if recipe.scheme == "uint8" else ():
            if isinstance(node.layer, Lstm) and node.name in self.candidates:
                source = statistics.spreads[node.operands[0]]
                if why := byte_misfit(node.layer, source, statistics.lstms[node.name]):
                    self.notes[node.name] = f"int8, because {why}"
                else:
                    self._bytewise.add(node.name)
        self._relieved = {
            node.name: with_shared_bias(node.layer, statistics.lstms[node.name].rows)
            for node in nodes
            if isinstance(node.layer, Lstm)
            and node.name in self.candidates
            and node.name not in self._bytewise
        }
        self._equalisers = [
            equaliser
            for equaliser in find_equalisers(graph, statistics, recipe)
            if self._bytewise.isdisjoint(node.name for node in equaliser.readers)
        ]
        self._memory: Memory = {}

    def __call__(self, integer: Set[str]) -> Trial:
        recipe = self._recipe
        nodes = tuple(
            dataclasses.replace(node, layer=self._relieved.get(node.name, node.layer))
            if node.name in integer
            else node
            for node in self._graph.nodes
        )
        graph, statistics = equalise(
            dataclasses.replace(self._graph, nodes=nodes),
            self._statistics,
            self._equalisers,
            integer,
            not recipe.full_integer,
        )
        bytewise = self._bytewise & integer
        made = Conversion(graph, statistics, recipe, integer, bytewise, self._carry, self._memory)
        return Trial(made.graph, made.new)

    def _check_none_left(self) -> None:
        if self._recipe.full_integer and self.unable:
            lines = (f"layer {name!r}: {why}" for name, why in self.unable.items())
            raise UnsupportedError("\n".join(["these layers cannot be in integers:", *lines]))


def _unknown(node: Node, statistics: Statistics) -> str | None:
    """Why calibration gave no scales for a node."""
    tensors = [x for x in (*real_operands(node), *node.outputs) if x.dtype.kind == "f"]
    spreads = [statistics.spreads.get(x) for x in tensors if x.data is None]
    if None in spreads or (isinstance(node.layer, Lstm) and node.name not in statistics.lstms):
        return "no sample reaches it; add some, or load the model with its branch fixed"
    constants = [x.data for x in tensors if x.data is not None]
    constants += [parameter.real() for _, parameter in node.layer.parameters()]
    finite = all(spread and spread.finite for spread in spreads)
    if not finite or not all(math.isfinite(abs(c).max(initial=0)) for c in constants):
        return "its values are not all finite"
    return None


def quantize(
    graph: Graph, samples: Samples | None, recipe: Recipe, target: float, backend: str, track: Track
) -> tuple[Graph, Report]:
    make: Callable[[Set[str]], Trial]
    if recipe.scheme == "dynamic":
        candidates = [node.name for node in graph.nodes if dynamic.is_candidate(node)]
        unable: dict[str, str] = {}
        notes: dict[str, str] = {}

        def make(integer: Set[str]) -> Trial:
            return Trial(dynamic.with_int8_weights(graph, integer), {})

        if samples is None:
            return make(set(candidates)).graph, Report(recipe.scheme, 0, {}, target, {}, {})
        for _ in samples:
            pass
    elif samples is None:
        raise InputError(f"scheme {recipe.scheme!r} needs samples; only 'dynamic' needs none")
    else:
        make = static = Static(graph, samples, recipe, backend, track)
        candidates, unable, notes = static.candidates, static.unable, static.notes

    judge = Judge(graph, samples, backend)
    measured: dict[tuple[frozenset[str], int], dict[str, float]] = {}

    def worst(integer: frozenset[str], count: int = len(judge)) -> float:
        if (integer, count) not in measured:
            measured[integer, count] = judge.snr(make(integer), count)
        return min(measured[integer, count].values(), default=math.inf)

    spared: set[str] = set()
    if not recipe.full_integer:
        few = max(int(len(judge) * _RANKING_SHARE), _RANKING_LEAST)
        recurrent = {node.name for node in graph.nodes if isinstance(node.layer, Recurrent)}
        spared = layers_to_spare(
            candidates, recurrent, target, worst, lambda integer: worst(integer, few), track
        )
    integer = frozenset(candidates) - spared
    worst(integer)
    reasons = unable | {name: f"to reach {target:g} dB" for name in candidates if name in spared}
    notes = {name: note for name, note in notes.items() if name in integer}
    snr = measured[integer, len(judge)]
    return make(integer).graph, Report(recipe.scheme, samples.count, snr, target, reasons, notes)
