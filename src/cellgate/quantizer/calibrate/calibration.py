"""Runs the float graph over the samples once, and keeps statistics."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ...errors import InputError
from ...graph import Array, Graph, Tensor
from ...graph.layers import Softmax, Weighted
from ...graph.tensor import FLOAT32
from ...session.watching import KernelCache
from ..cells import recipe_of
from ..progress import Track
from ..roles import channels, function_of
from ..statistics import CellStatistics, Moments, Spread, SpreadCollector
from .observer import Observer, flattened
from .recurrent import RecurrentCollector
from .samples import Samples
from .weighted import WeightedCollector

_MASKED = -9000  # a logit from here down is meant as -inf
_NEGLIGIBLE = 10  # a logit that lies this far below the others has no weight in a softmax


@dataclass(frozen=True)
class Statistics:
    """A tensor or layer that no sample reaches is in none of these."""

    spreads: Mapping[Tensor, Spread]
    moments: Mapping[str, Moments]  # by layer; a recurrent layer's rows are x and h side by side
    cells: Mapping[str, CellStatistics]  # by recurrent layer


def calibrate(graph: Graph, samples: Samples, backend: str, track: Track) -> Statistics:
    """This reads the samples, which then know how many they are and which of them are kept."""
    tensors = (*graph.sources, *graph.producers)
    spreads = {x: SpreadCollector(channels(x)) for x in tensors if x.dtype == FLOAT32}
    real = [node for node in graph.nodes if node.dtype == FLOAT32]
    weighted = [WeightedCollector(node) for node in real if isinstance(node.layer, Weighted)]
    recurrent = [RecurrentCollector(n, recipe, backend) for n in real if (recipe := recipe_of(n))]
    layers: list[WeightedCollector | RecurrentCollector] = [*weighted, *recurrent]
    operands = [x for layer in recurrent for x in layer.node.operands if x.data is None]
    logits = {x for x in spreads if _is_masked(graph, x)}

    watched, expected = [*spreads, *operands], operator.length_hint(samples)
    observer = Observer(graph, watched, samples, KernelCache(backend), expected)
    for block in observer.blocks(track(samples, "Calibrating")):
        for x, values in block.values.items():
            if x in spreads:
                spreads[x].add(flattened(list(map(_floored, values)) if x in logits else values))
        for layer in layers:
            if layer.node.outputs[0] in block.values:
                layer.add(block)

    cells = {layer.node.name: seen for layer in recurrent if (seen := layer.result())}
    found = Statistics(
        {x: collector.result() for x, collector in spreads.items() if collector},
        {layer.node.name: layer.moments.result() for layer in layers if layer.moments},
        cells,
    )
    for name, y in zip(graph.output_names, graph.outputs, strict=True):
        if y in found.spreads and not found.spreads[y].finite:
            raise InputError(f"on these samples the float model's output {name!r} is not finite")
    return found


def _is_masked(graph: Graph, x: Tensor) -> bool:
    """Whether a tensor holds masked logits that only a plain softmax reads."""
    maker, readers = graph.producers.get(x), [node.layer for node in graph.consumers[x]]
    if not (maker and function_of(maker) == "where" and readers) or x in graph.results:
        return False
    return all(isinstance(each, Softmax) and not each.log and each.beta == 1 for each in readers)


def _floored(logits: Array) -> Array:
    """A mask's -inf or -1e9 needs no room in a range: any value that is low enough will do."""
    real = logits[logits > _MASKED]
    return np.where(logits <= _MASKED, real.min(initial=0) - _NEGLIGIBLE, logits)
