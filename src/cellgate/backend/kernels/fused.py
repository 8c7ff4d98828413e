"""Several elementwise layers as one, which reads slices and transposes in place."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from ...arithmetic.formula import formula
from ...arithmetic.lanes import Lanes, Value
from ...graph import Array, Dim, Node, Size, Tensor
from ...graph.layers import Layer
from ...graph.layers.base import broadcast, expect_broadcast
from ...graph.layers.movement import View, Viewing, broadcast_strides, row_major, spread
from ...lowering import pointwise
from .kernel import Call, Operation
from .maps import Map, Step
from .numbers import Numbers
from .typical import typical, typical_shape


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
        seen = (_through(x, chain)[-1].shape for x, chain in zip(inputs, self.views, strict=True))
        shape = broadcast((1,) * self.results[0].rank, *seen)
        return tuple(y.like(shape) for y in self.results)

    def map_dims(self, function: Callable[[Size], Dim]) -> Self:
        views = tuple(tuple(layer.map_dims(function) for layer in chain) for chain in self.views)
        return self if views == self.views else self.replace(views=views)


def alone(node: Node) -> Fused:
    """An elementwise node that was not fused."""
    sources = tuple(x.like(x.shape) for x in node.operands)
    body = (Node(node.name, node.layer, sources, node.outputs),)
    return Fused(body=body, sources=sources, views=((),) * len(sources), results=node.outputs)


def _through(x: Tensor, chain: Sequence[Viewing]) -> list[Tensor]:
    seen = [x]
    for layer in chain:
        seen += layer.outputs(seen[-1])
    return seen


def _constant(lanes: Lanes, *, value: Value) -> Value:
    return value


class Elements(Operation):
    def __init__(self, node: Node) -> None:
        layer = node.layer if isinstance(node.layer, Fused) else alone(node)
        self._layer, self._numbers = layer, Numbers()
        values, steps = {x: i for i, x in enumerate(layer.sources)}, list[Step]()
        for member in layer.body:
            for x in member.operands:
                if x not in values:
                    values[x] = len(values)
                    steps.append(Step(formula(_constant, value=x.array.flat[0]), ()))
            operands = tuple(values[x] for x in member.operands)
            steps.append(Step(pointwise.lower(member), operands, pointwise.refuses_nan(member)))
            values[member.outputs[0]] = len(values)
        taken = self._numbers.take(tuple(steps))
        self._constants = self._numbers.buffers()
        shape = typical_shape(node.outputs[0])
        self._kernel = Map.fitting(
            [x.dtype.name for x in self._streams(node)],
            shape,
            self._views(typical(layer), map(typical_shape, node.operands), shape),
            inputs=len(layer.sources),
            steps=taken,
            results=tuple(values[y] for y in layer.results),
        )
        self.kernels = (self._kernel,)

    def calls(self, node: Node) -> list[Call]:
        layer, shape = (
            node.layer if isinstance(node.layer, Fused) else self._layer,
            node.outputs[0].sizes,
        )
        views = self._views(layer, (x.sizes for x in node.operands), shape)
        return [
            self._kernel.call(
                shape, list(zip(self._streams(node), views, strict=True)), self._constants
            )
        ]

    def _streams(self, node: Node) -> list[Tensor | Array]:
        return [*node.operands, *self._numbers.vectors, *node.outputs]

    def _views(
        self, layer: Fused, inputs: Iterable[tuple[int, ...]], shape: tuple[int, ...]
    ) -> list[View]:
        views = []
        for own, chain in zip(inputs, layer.views, strict=True):
            view = View(0, row_major(own))
            for step in chain:
                own, view = step.view(own, view)
            views.append(spread(own, view, len(shape)))
        views += [View(0, broadcast_strides(v.shape, len(shape))) for v in self._numbers.vectors]
        return views + [View(0, row_major(shape))] * len(layer.results)
