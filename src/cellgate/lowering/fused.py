"""Several elementwise layers as one, which reads slices and transposes in place."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from ..graph import Dim, Node, Size, Tensor
from ..graph.layers import Layer
from ..graph.layers.base import broadcast, expect_broadcast
from ..graph.layers.movement import View, Viewing, row_major


@dataclass(frozen=True, eq=False, kw_only=True)
class Fused(Layer):
    """Runs `body`, whose `sources` are the inputs, each seen through its chain of `views`.

    Every other tensor that the body reads is its own, or a constant of one element. All its
    results have one shape. The body's own shapes are not used.
    """

    kind = "fused"
    arity = (1, math.inf)
    body: tuple[Node, ...]
    sources: tuple[Tensor, ...]
    views: tuple[tuple[Viewing, ...], ...]
    results: tuple[Tensor, ...]

    def problems(self, *inputs: Tensor) -> Iterator[str]:
        shapes = []
        for x, chain in zip(inputs, self.views, strict=True):
            for layer in chain:
                if wrong := list(layer.problems(x)):
                    yield from wrong
                    return
                (x,) = layer.outputs(x)
            shapes.append(x.shape)
        yield from expect_broadcast(*shapes)

    def outputs(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        seen = (
            seen_through(x, chain)[-1].shape for x, chain in zip(inputs, self.views, strict=True)
        )
        shape = broadcast((1,) * self.results[0].rank, *seen)
        return tuple(y.like(shape) for y in self.results)

    def map_dims(self, function: Callable[[Size], Dim]) -> Self:
        views = tuple(tuple(layer.map_dims(function) for layer in chain) for chain in self.views)
        return self if views == self.views else self.replace(views=views)


def viewed(shape: tuple[int, ...], chain: Sequence[Viewing]) -> tuple[tuple[int, ...], View]:
    """The shape that these layers make of a row-major tensor, and where its elements lie."""
    view = View(0, row_major(shape))
    for layer in chain:
        shape, view = layer.view(shape, view)
    return shape, view


def seen_through(x: Tensor, chain: Sequence[Viewing]) -> list[Tensor]:
    """Descriptions of `x` and of the result of each view in turn."""
    seen = [x]
    for layer in chain:
        seen += layer.outputs(seen[-1])
    return seen
