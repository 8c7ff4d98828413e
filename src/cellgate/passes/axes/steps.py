"""Frees the number of steps, on the user's word that the model works the same at other lengths."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...graph import Dim, Graph, Node, Size, Specialization, Tensor
from ...graph.layers import Broadcast, Conv, Pool, Recurrent, Slice
from ...graph.scan import Scan
from .axis_maps import Axis, AxisMap, recurrent_map, scan_map
from .axis_placement import AxisPlacement
from .request import refusal
from .resizing import freed
from .slices import SliceKind, slice_kind
from .solver import Conflict, solve
from .usage import main_input

_MOST_LAYERS = 16  # that are tried as seeds; each costs a walk through the graph
_CLEAR_SLICES = {
    SliceKind.ALL,
    SliceKind.REVERSED,
    SliceKind.FIRST,
    SliceKind.LAST,
    SliceKind.CHOMP,
}


class _Seed(NamedTuple):
    """A guess at the steps: they have this length in the inputs, and pass a node or input so."""

    length: int
    at: Node | Tensor
    axis_map: AxisMap


def with_free_steps(graph: Graph, specializations: tuple[Specialization, ...]) -> Graph:
    """Free the steps of the recurrent layers, or else the axes that the first window slides along.

    The graph's last outputs are the tensors of `specializations`.
    """
    conflicts: list[str] = []

    def first_that_solves(graph: Graph, seeds: Iterable[_Seed]) -> Graph | None:
        for seed in seeds:
            try:
                placement = solve(graph, Axis("steps", seed.length), seed.at, [seed.axis_map])
            except Conflict as conflict:
                conflicts.append(str(conflict))
                continue
            for reason in _ambiguities(placement, specializations):
                raise refusal("steps", reason)
            return freed(placement)
        return None

    if not _sequence_layers(graph):
        seeds, has_free_axis = _input_seeds(graph)
        if result := first_that_solves(graph, seeds) or (has_free_axis and graph):
            return result
        raise refusal("steps", [*conflicts, "no input has an axis of steps"][0])
    # Several steps are unmistakable, so they go before a single one, which any unit axis resembles.
    for single in (False, True):
        for i in range(min(len(_sequence_layers(graph)), _MOST_LAYERS)):
            seeds = _layer_seeds(graph, _sequence_layers(graph)[i], single)
            graph = first_that_solves(graph, seeds) or graph
    if not any(isinstance(n, Size) for node in _sequence_layers(graph) for _, n in _steps(node)):
        raise refusal("steps", [*conflicts, "they do not come from an axis of an input"][0])
    return graph


def _sequence_layers(graph: Graph) -> list[Node]:
    recurrent = [n for n in graph.nodes if isinstance(n.layer, Recurrent | Scan) and _steps(n)]
    return recurrent or [n for n in graph.nodes if isinstance(n.layer, Conv | Pool)][:1]


def _steps(node: Node) -> list[tuple[AxisMap, Dim]]:
    """Return the maps by which steps may pass through a layer, each with their number."""
    layer, x = node.layer, node.operands[0]
    if isinstance(layer, Scan):
        return [(scan_map(node, layer), layer.steps)] if layer.sequences else []
    if isinstance(layer, Recurrent):
        return [(recurrent_map(node, layer, time=True), layer.steps(x))] if x.rank == 3 else []
    return [((axis, axis), x.shape[axis]) for axis in range(1, x.rank - 1)]


def _layer_seeds(graph: Graph, node: Node, single: bool) -> list[_Seed]:
    """Return a seed for each input length that may give a layer its steps, the likeliest first."""
    # Strides and windows change the number of steps on the way from the input.
    lengths = {n for x in graph.inputs for n in x.shape if isinstance(n, int) and n > 1}
    seeds = []
    for axis_map, steps in _steps(node):
        if isinstance(steps, int) and steps and (steps == 1) == single:
            likely = [1] if single else sorted(lengths, key=lambda n: (n != steps, n < steps, n))
            seeds += [_Seed(length, node, axis_map) for length in likely]
    return seeds


def _input_seeds(graph: Graph) -> tuple[list[_Seed], bool]:
    """Return seeds for the main input's axes between its batch and its first free axis.

    The second result says whether there is such a free axis, which may be the steps already.
    """
    seeds: list[_Seed] = []
    if x := main_input(graph.inputs):
        for axis, n in enumerate(x.shape[1:], 1):
            if isinstance(n, Size):
                return seeds, True
            if n > 1:
                seeds.append(_Seed(n, x, (axis,)))
    return seeds, False


def _ambiguities(
    placement: AxisPlacement, specializations: tuple[Specialization, ...]
) -> Iterator[str]:
    """Yield the reasons why the graph could mean more than one thing at another length."""
    graph, lengths = placement.graph, {placement.axis.length}
    for each, x in zip(reversed(specializations), reversed(graph.outputs), strict=False):
        if each.axis in placement.of(x):
            yield each.reason
    for node, axis in placement.entries():
        lengths.add(node.operands[0].sizes[axis])
        layer = node.layer
        if (
            isinstance(layer, Slice)
            and slice_kind(placement, node, layer, axis) not in _CLEAR_SLICES
        ):
            yield f"layer {node.name!r} takes a part of the steps, which may count from either end"
    for node in graph.nodes:
        if not (lengths - {0, 1}).isdisjoint(_copies(node)):
            yield f"layer {node.name!r} makes as many copies as there are steps, maybe by chance"


def _copies(node: Node) -> list[Dim]:
    """Return how often a broadcast repeats a computed value, as an autoencoder does its code."""
    if not isinstance(node.layer, Broadcast) or (x := node.operands[0]).data is not None:
        return []
    before = (1,) * (len(node.layer.shape) - x.rank) + x.shape
    return [n for m, n in zip(before, node.layer.shape, strict=True) if m == 1]
