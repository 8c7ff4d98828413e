"""Gives a recurrent layer several copies of the input channels that strain its scales most.

Equalising can trade a channel's range against the size of its weights, but not lower their
product, and the channel with the largest product sets the steps of all the others. With k copies,
each has weights k times smaller. If the copies are also offset by fractions of a step, their
roundings add up to one that is k times finer.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Set

import numpy as np

from ...graph import Array, Graph, Node, Tensor
from ...graph.layers import Gather, Recurrent
from ...graph.variants import beside
from ..calibrate import ranges
from ..calibrate.calibration import Statistics
from ..cells import Recipe, recipe_of
from ..cells.recipe import with_gates
from ..statistics import Spread
from .channel_units import Units
from .equalisation import Equaliser, is_unrounded

_GROWTH = 1 / 4  # of the input's width
_LEAST_RELIEF = 2.0  # by which the largest product has to fall


def splittable(graph: Graph, node: Node, statistics: Statistics, integer: Set[str]) -> bool:
    """Whether a recurrent layer gains from copies, and can have them.

    Its input has to be in float still, and its biases have to be able to undo the offsets.
    """
    recipe, x = recipe_of(node), node.operands[0]
    if not (recipe and recipe.absorbs_offsets and x in statistics.spreads):
        return False
    copies = _copies(recipe, statistics.spreads[x])
    return is_unrounded(graph, x, integer) and bool(copies.max() > 1)


def split_inputs(
    graph: Graph, statistics: Statistics, names: Set[str]
) -> tuple[Graph, Statistics, dict[Tensor, Array]]:
    """Widen the inputs of these layers. Also gives each widened tensor's offsets, in steps."""
    builder, nodes, offsets = beside(graph), [], {}
    spreads, moments = dict(statistics.spreads), dict(statistics.moments)
    for node in graph.nodes:
        if node.name not in names or not (recipe := recipe_of(node)):
            nodes.append(node)
            continue
        layer, x = recipe.layer, node.operands[0]
        copies = _copies(recipe, spreads[x])
        sources = np.repeat(np.arange(len(copies), dtype=np.int32), copies)
        gather = Gather(axis=x.rank - 1, from_end=False)
        wide = builder.one(gather, x, Tensor.of(sources), name=f"{node.name} copies")
        offsets[wide] = np.concatenate([(np.arange(k) + 0.5) / k - 0.5 for k in copies])
        spreads[wide] = spreads[x].taken(sources)
        if node.name in moments:
            columns = np.concatenate([sources, len(copies) + np.arange(layer.output_size)])
            moments[node.name] = moments[node.name].taken(columns)
        nodes += [builder.nodes[-1], _widened(node, layer, wide, sources, copies)]
    return (
        dataclasses.replace(graph, nodes=tuple(nodes)),
        dataclasses.replace(statistics, spreads=spreads, moments=moments),
        offsets,
    )


def staggered(
    equaliser: Equaliser,
    statistics: Statistics,
    offsets: Mapping[Tensor, Array],
    input_share: float | None,
) -> Equaliser:
    """Move the centre of each copy by its fraction of a step, if the tensor is a widened one."""
    x, (centre, unit, _) = equaliser.tensors[0], equaliser.units
    if x not in offsets:
        return equaliser
    spread = statistics.spreads[x].rescaled(centre, unit)
    low, high = ranges.hull(spread.extremes) if input_share else ranges.likely_range(spread)
    centre = centre + offsets[x] * unit * (high - low) * (input_share or 1) / 255
    return dataclasses.replace(equaliser, units=Units(centre, unit, math.inf))


def _copies(recipe: Recipe, spread: Spread) -> Array:
    """How many copies each input channel gets."""
    peaks = np.abs(recipe.input_weights).max((0, 1))
    products = peaks * (spread.high - spread.low)
    copies = np.ones(len(products), int)
    for _ in range(int(len(products) * _GROWTH)):
        copies[np.argmax(products / copies)] += 1
    worthwhile = (products / copies).max() * _LEAST_RELIEF < products.max()
    return copies if worthwhile else np.ones_like(copies)


def _widened(node: Node, layer: Recurrent, wide: Tensor, sources: Array, copies: Array) -> Node:
    gates = {
        name: gate.replace(input=(gate.input.real() / copies)[:, sources])
        for name, gate in layer.gates.items()
    }
    return dataclasses.replace(
        node, layer=with_gates(layer, gates), inputs=(wide, *node.inputs[1:])
    )
