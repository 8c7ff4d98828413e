"""Evens out the channels of a tensor before it is quantized, without changing the model.

An int8 tensor has one scale, so a channel with a small range gets few steps. Storing
(x - centre) / unit instead, with a centre and a unit for each channel, costs nothing if the layer
before makes that directly and the layers after have their weights' columns multiplied back.
Where x is finer than int8 anyway, as an input can be, a subtraction and a product are put in.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence, Set
from dataclasses import dataclass

import numpy as np

from ...graph import Array, Graph, Node, Tensor
from ...graph import layers as kinds
from ...graph.layers import RELU, UNBOUNDED, Conv, Elementwise, Layer, Recurrent, Weighted
from ...graph.tensor import INT16
from ...graph.variants import beside
from ..calibrate.calibration import Statistics
from ..cells import recipe_of
from ..cells.recipe import with_gates
from ..config import Scheme
from ..convert.products import bias_of
from ..memo import Memo
from ..roles import groups_of, origins
from ..statistics import Moments
from ..storage import Storage
from .channel_units import NoiseModel, Units, choose_units

# By how much the predicted noise must fall: when it is free, and when it takes more layers.
_WORTHWHILE, _WORTH_LAYERS = 1.1, 2.0


@dataclass(frozen=True, eq=False)
class Equaliser:
    """New units for a tensor, and everything that would see the change."""

    tensors: Sequence[Tensor]  # one tensor, then its rearrangements
    readers: Sequence[Node]  # the only layers that use them
    units: Units


@dataclass(frozen=True)
class Scaling:
    """Where layers may be added to equalise a tensor whose producer cannot, and in what type."""

    readers: Set[str]  # the layers whose inputs may get them
    coarse: Set[str]  # the layers whose results are rounded too coarsely to gain from them
    in_int16: bool  # or else in float


def find_equalisers(graph: Graph, statistics: Statistics, scheme: Scheme) -> list[Equaliser]:
    """One for each tensor that only matrix products read, if its predicted noise falls enough."""
    found: list[Equaliser] = []
    dynamic = scheme == "dynamic"
    taken = {variable.read for variable in graph.variables}
    for x, spread in statistics.spreads.items():
        if x in taken or not spread.finite or x.shape[-1:] != spread.low.shape:
            continue
        tensors, readers = _family(graph, x)
        results = [statistics.spreads.get(node.outputs[0]) for node in readers]
        if not (readers and all(result and result.finite for result in results)):
            continue
        taken.update(tensors)
        models = [NoiseModel(n, statistics.moments.get(n.name), spread, dynamic) for n in readers]
        maker = graph.producers.get(x)
        centred = all(_allows_centre(node) for t in tensors for node in graph.consumers[t])
        centred = centred and not dynamic  # which would spoil the fine steps of quiet rows
        centred = centred and not (maker and _has_relu(maker))  # which cannot absorb a centre
        units = choose_units(spread, models, centred, scheme)
        if units.gain > _WORTHWHILE:
            found.append(Equaliser(tensors, readers, units))
    return found


def equalise(
    graph: Graph,
    statistics: Statistics,
    equalisers: Sequence[Equaliser],
    integer: Set[str],
    scaling: Scaling,
    memo: Memo,
) -> tuple[Graph, Statistics]:
    """Apply those that help the `integer` layers. The graph's tensors stay the same objects."""
    layers = {node.name: node.layer for node in graph.nodes}
    spreads, moments = dict(statistics.spreads), dict(statistics.moments)
    builder = beside(graph)
    inserted: dict[Tensor, list[Node]] = {}
    for equaliser in equalisers:
        x, (centre, unit, gain) = equaliser.tensors[0], equaliser.units
        maker, changed = graph.producers.get(x), list(equaliser.tensors)
        readers = integer & {node.name for node in equaliser.readers}
        if not readers:
            continue
        if maker and _absorbs(maker):
            layer = layers[maker.name]
            layers[maker.name] = memo.get((equaliser, layer), _making, layer, centre, unit)
        elif (
            gain > _WORTH_LAYERS
            and readers & scaling.readers
            and is_unrounded(graph, x, scaling.coarse)
        ):
            if scaling.in_int16:  # so that the readers undo what is really done
                centre, factors = _as_int16(centre), _as_int16(1 / unit)
                unit = 1 / np.maximum(factors, factors.max() / np.iinfo(INT16).max)
            start, name, y = len(builder.nodes), maker.name if maker else x.name, x
            if centre.any():
                layer = Elementwise(function="subtract")
                y = builder.one(layer, y, _constant(centre), name=f"{name} centred")
                spreads[y] = spreads[x].rescaled(centre, np.ones_like(unit))
            layer = Elementwise(function="multiply")
            changed[0] = builder.one(layer, y, _constant(1 / unit), name=f"{name} equalised")
            spreads[changed[0]], inserted[x] = spreads[x], builder.nodes[start:]
        else:
            continue
        spreads |= {t: spreads[t].rescaled(centre, unit) for t in changed if t in spreads}
        for node in equaliser.readers:
            name, layer = node.name, layers[node.name]
            layers[name] = memo.get((equaliser, layer), _reading, layer, centre, unit)
            if name in moments:
                own = moments[name]
                moments[name] = memo.get((equaliser, own), _rescaled, own, layer, centre, unit)

    nodes = [new for x in graph.inputs for new in inserted.get(x, ())]
    for node in graph.nodes:
        inputs = tuple(inserted[x][-1].outputs[0] if x in inserted else x for x in node.inputs)
        nodes.append(dataclasses.replace(node, layer=layers[node.name], inputs=inputs))
        nodes += [new for y in node.outputs for new in inserted.get(y, ())]
    return (
        dataclasses.replace(graph, nodes=tuple(nodes)),
        dataclasses.replace(statistics, spreads=spreads, moments=moments),
    )


def _family(graph: Graph, x: Tensor) -> tuple[list[Tensor], list[Node]]:
    """The tensor with its rearrangements, and the matrix products that read them.

    Both are empty if anything else would see a change of units.
    """
    tensors, readers = [x], []
    for tensor in tensors:
        if tensor in graph.results:
            return [], []
        for node in graph.consumers[tensor]:
            if tensor in node.inputs[1:]:
                return [], []
            if isinstance(node.layer, Weighted | Recurrent):
                readers.append(node)
            elif _keeps_channels(node):
                tensors.append(node.outputs[0])
            else:
                return [], []
    return tensors, readers


def _keeps_channels(node: Node) -> bool:
    """Whether a layer only rearranges whole rows, and so commutes with a change of units."""
    layer, x, y = node.layer, node.operands[0], node.outputs[0]
    if isinstance(layer, kinds.Transpose):
        return layer.order[-1] == x.rank - 1
    if isinstance(layer, kinds.Slice):
        return layer.steps[-1] == 1 and layer.counts[-1] == x.shape[-1]
    if isinstance(layer, kinds.Pad):
        fill = node.operands[1].data
        return layer.widths[-1] == (0, 0) and fill is not None and not fill.any()
    if isinstance(layer, kinds.Gather):
        return layer.axis < x.rank - 1
    if isinstance(layer, kinds.Pool):
        return layer.bounds == UNBOUNDED
    return isinstance(layer, kinds.Reshape | kinds.Require) and y.shape[-1:] == x.shape[-1:]


def _allows_centre(node: Node) -> bool:
    """Padding would no longer mean zero, and layer norm comes before the bias that undoes it."""
    if isinstance(node.layer, Conv):
        return all(pair == (0, 0) for pair in node.layer.padding)
    if recipe := recipe_of(node):
        return recipe.absorbs_offsets
    return not isinstance(node.layer, kinds.Pad)


def _absorbs(node: Node) -> bool:
    """Whether a layer's weights can make its result in other units, at no cost."""
    return isinstance(node.layer, Weighted) and node.layer.bounds in (UNBOUNDED, RELU)


def _has_relu(node: Node) -> bool:
    return isinstance(node.layer, Weighted) and node.layer.bounds == RELU


def is_unrounded(graph: Graph, x: Tensor, integer: Set[str]) -> bool:
    """Whether the tensor has not been rounded on its way here."""
    makers = filter(None, map(graph.producers.get, origins(graph, x)))
    return not any(maker.name in integer or maker.operands[0].quantization for maker in makers)


def _constant(values: Array) -> Tensor:
    return Tensor.of(values.astype(np.float32))


def _as_int16(values: Array) -> Array:
    return Storage.holding(values, INT16).constant(values).real()


def _making(layer: Layer, centre: Array, unit: Array) -> Layer:
    """The layer that gives (y - centre) / unit."""
    assert isinstance(layer, Weighted)
    return layer.replace(
        weights=_constant((layer.weights.real().T / unit).T),
        bias=_constant((bias_of(layer) - centre) / unit),
    )


def _reading(layer: Layer, centre: Array, unit: Array) -> Layer:
    """The layer that takes (x - centre) / unit."""
    if isinstance(layer, Recurrent):
        gates = {
            name: gate.replace(
                input=_constant(gate.input.real() * unit),
                bias=_constant(gate.bias.real() + gate.input.real() @ centre),
            )
            for name, gate in layer.gates.items()
        }
        return with_gates(layer, gates)
    assert isinstance(layer, Weighted)
    groups, shape = groups_of(layer), layer.weights.sizes
    weights = layer.weights.real().reshape(groups, shape[0] // groups, -1, shape[-1])
    shift = (weights * centre.reshape(groups, 1, 1, -1)).sum((2, 3)).ravel()
    return layer.replace(
        weights=_constant((weights * unit.reshape(groups, 1, 1, -1)).reshape(shape)),
        bias=_constant(bias_of(layer) + shift),
    )


def _rescaled(moments: Moments, layer: Layer, centre: Array, unit: Array) -> Moments:
    """The moments of what that layer multiplies."""
    groups, depth = moments.mean.shape

    def by_column(values: Array, untouched: float) -> Array:
        if isinstance(layer, Recurrent):
            return np.pad(values, (0, depth - len(values)), constant_values=untouched)[None]
        return np.tile(values.reshape(groups, -1), groups * depth // len(values))

    return moments.rescaled(by_column(centre, 0.0), by_column(unit, 1.0))
