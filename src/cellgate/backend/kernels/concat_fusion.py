"""Fuses a concatenation with the concatenations and slices that feed it.

Streaming models take their state apart and put it together again in several such steps. Fused,
each element is copied once, from where it lies to its final place.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from ...graph import Dim, Graph, Node, Shape, Size, Tensor, dims
from ...graph.layers import Concat, Movement, Recurrent, Reshape, Slice, Transpose
from ...graph.layers.base import expect
from ...graph.layers.movement import Move, View, Viewing
from ...lowering.fused import seen_through, viewed
from ...lowering.sliding import SlidingSlice
from .fusion import may_stretch

_DEEPEST = 12  # views between a part and the result

_Chain = tuple[Viewing, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Split(Reshape):
    """A reshape that only splits axes, so that it can view a tensor of any strides."""

    parents: tuple[int | None, ...]  # the input axis of each output axis; None for a unit axis

    def view(self, shape: tuple[int, ...], view: View) -> tuple[tuple[int, ...], View]:
        sizes, steps, strides = tuple(map(dims.known, self.shape)), list(view.strides), []
        for n, parent in zip(reversed(sizes), reversed(self.parents), strict=True):
            strides.append(0 if parent is None else steps[parent])
            if parent is not None:
                steps[parent] *= n
        return sizes, View(view.offset, tuple(reversed(strides)))


def _split(coarse: Shape, fine: Shape) -> _Split | None:
    """None if the reshape from one to the other merges any axes."""
    axes = iter([axis for axis, n in enumerate(coarse) if n != 1])
    parents: list[int | None] = []
    parent, covered = next(axes, None), dims.product(())
    for n in fine:
        parents.append(None if n == 1 else parent)
        covered *= n
        if parent is not None and covered == coarse[parent]:
            parent, covered = next(axes, None), 1
    return _Split(shape=fine, parents=tuple(parents)) if parent is None and covered == 1 else None


@dataclass(frozen=True, eq=False, kw_only=True)
class FusedConcat(Movement):
    """Copies each input, seen through its chain of `sources`, to a part of the output, which is
    seen through its chain of `targets`."""

    kind = "concat"
    arity = (1, math.inf)
    shape: Shape
    sources: tuple[_Chain, ...]
    targets: tuple[_Chain, ...]

    def problems(self, *inputs: Tensor) -> Iterator[str]:
        for x, source, target in zip(inputs, self.sources, self.targets, strict=True):
            seen = seen_through(x, source)
            for layer, before in zip(source, seen, strict=False):
                yield from layer.problems(before)
            yield from expect(
                "a part", seen[-1], seen_through(x.like(self.shape), target)[-1].shape
            )

    def outputs(self, *inputs: Tensor) -> tuple[Tensor]:
        return (inputs[0].like(self.shape),)

    def map_dims(self, function: Callable[[Size], Dim]) -> Self:
        sources, targets = (
            tuple(tuple(layer.map_dims(function) for layer in chain) for chain in chains)
            for chains in (self.sources, self.targets)
        )
        resized = super().map_dims(function)
        return self if resized is self else resized.replace(sources=sources, targets=targets)

    def moves(self, output: tuple[int, ...], *inputs: tuple[int, ...]) -> list[Move]:
        return [
            Move(i, *viewed(shape, source), viewed(output, target)[1])
            for i, (shape, source, target) in enumerate(
                zip(inputs, self.sources, self.targets, strict=True)
            )
        ]


class _Part(NamedTuple):
    tensor: Tensor
    source: _Chain
    target: _Chain


def fuse_concats(graph: Graph) -> Graph:
    if any(map(may_stretch, graph.nodes)):  # shapes that look equal need not be
        return graph
    return dataclasses.replace(graph, nodes=tuple(_fused(graph, n) for n in graph.nodes)).pruned()


def _fused(graph: Graph, node: Node) -> Node:
    y = node.outputs[0]
    if not _can_fuse(graph, node):
        return node
    parts = list(_parts(graph, node, ()))
    copies = (layer for part in parts for layer in part.source if not isinstance(layer, _Split))
    if len(parts) == len(node.operands) and not any(copies):
        return node
    inputs, sources, targets = zip(*parts, strict=True)
    layer = FusedConcat(shape=y.shape, sources=sources, targets=targets)
    return Node(node.name, layer, inputs, (y,))


def _is_plain(graph: Graph, x: Tensor) -> bool:
    """Whether only the batch is free, on the first axis."""
    free = {n for given in graph.inputs for n in given.shape[:1] if isinstance(n, Size)}
    return all(
        n != 0 and (isinstance(n, int) or (a == 0 and n in free)) for a, n in enumerate(x.shape)
    )


def _free(x: Tensor) -> list[Size]:
    return [n for n in x.shape if isinstance(n, Size)]


def _can_fuse(graph: Graph, node: Node) -> bool:
    """Recurrent layers write straight into a concatenation of their own, so that one stays."""
    layer, y = node.layer, node.outputs[0]
    if not isinstance(layer, Concat) or not isinstance(y.shape[layer.axis], int):
        return False
    makers = (graph.producers.get(x) for x in node.operands)
    if layer.axis == y.rank - 1 and all(n and isinstance(n.layer, Recurrent) for n in makers):
        return False
    same_batch = layer.axis == 0 or {x.shape[0] for x in node.operands} == {y.shape[0]}
    return same_batch and all(_is_plain(graph, x) for x in (y, *node.operands))


def _parts(graph: Graph, concat: Node, outer: _Chain) -> Iterator[_Part]:
    """What makes up a concatenation, whose result goes to this view of the final one."""
    assert isinstance(concat.layer, Concat)
    axis, start = concat.layer.axis, 0
    for x in concat.operands:
        starts = tuple(start if a == axis else 0 for a in range(x.rank))
        target = (*outer, Slice(starts=starts, counts=x.shape, steps=(1,) * x.rank))
        start += dims.known(x.shape[axis])
        private = graph.only_consumer(x) is not None
        while (node := graph.producers.get(x)) and isinstance(node.layer, Reshape):
            if not (split := _split(x.shape, node.operands[0].shape)):
                break
            if not _is_plain(graph, node.operands[0]):
                break
            x, target = node.operands[0], (*target, split)
            private &= graph.only_consumer(x) is not None
        if node and private and len(target) < _DEEPEST and _can_fuse(graph, node):
            yield from _parts(graph, node, target)
        else:
            yield _Part(*_origin(graph, x), target)


def _origin(graph: Graph, x: Tensor) -> tuple[Tensor, _Chain]:
    """The tensor that `x` is a view of, and the layers in between."""
    chain: _Chain = ()
    while (node := graph.producers.get(x)) and isinstance(layer := node.layer, Viewing):
        before = node.operands[0]
        view = _split(before.shape, x.shape) if isinstance(layer, Reshape) else layer
        # A transpose of the last axis has a faster kernel of its own.
        slow = isinstance(layer, Transpose) and layer.order[-1] != x.rank - 1
        plain = _is_plain(graph, before) and _free(before) == _free(x)
        if not view or slow or not (plain or isinstance(layer, SlidingSlice)):
            break
        x, chain = before, (view, *chain)
    return x, chain
