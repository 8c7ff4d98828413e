"""The operation behind elementwise layers, fused or alone."""

from __future__ import annotations

from collections.abc import Iterable

from ...arithmetic.formula import formula
from ...arithmetic.lanes import Lanes
from ...arithmetic.primitives import Value
from ...graph import Array, Node, Tensor
from ...graph.layers import Elementwise
from ...graph.layers.movement import View, broadcast_strides, row_major, spread
from ...graph.tensor import FLOAT32
from ...lowering import pointwise
from ...lowering.fused import Fused, viewed
from .constant_pool import ConstantPool
from .kernel import Call, Operation
from .map_kernel import MapKernel, MapStep
from .placeholder_shapes import placeholder_shape, with_placeholders

_TRANSCENDENTAL = {
    "sigmoid",
    "tanh",
    "erf",
    "exp",
    "expm1",
    "log",
    "log1p",
    "softplus",
    "atan",
    "atan2",
}


def _as_fused(node: Node) -> Fused:
    """A single elementwise node, as a fused layer with one member."""
    sources = tuple(x.like(x.shape) for x in node.operands)
    body = (Node(node.name, node.layer, sources, node.outputs),)
    return Fused(body=body, sources=sources, views=((),) * len(sources), results=node.outputs)


def _constant(lanes: Lanes, *, value: Value) -> Value:
    return value


def _is_transcendental(node: Node) -> bool:
    return (
        node.dtype == FLOAT32
        and isinstance(node.layer, Elementwise)
        and node.layer.function in _TRANSCENDENTAL
    )


class ElementwiseOperation(Operation):
    def __init__(self, node: Node, maps: type[MapKernel] = MapKernel) -> None:
        layer = node.layer if isinstance(node.layer, Fused) else _as_fused(node)
        self._layer, self._pool = layer, ConstantPool()
        values, steps = {x: i for i, x in enumerate(layer.sources)}, list[MapStep]()
        for member in layer.body:
            for x in member.operands:
                if x not in values:
                    values[x] = len(values)
                    steps.append(MapStep(formula(_constant, value=x.array.flat[0]), ()))
            operands = tuple(values[x] for x in member.operands)
            steps.append(MapStep(pointwise.lower(member), operands, pointwise.refuses_nan(member)))
            values[member.outputs[0]] = len(values)
        taken = self._pool.take(tuple(steps))
        self._constants = self._pool.buffers()
        shape = placeholder_shape(node.outputs[0])
        self._kernel = maps.fitting(
            [x.dtype.name for x in self._operands(node)],
            shape,
            self._views(with_placeholders(layer), map(placeholder_shape, node.operands), shape),
            transcendental=any(map(_is_transcendental, layer.body)),
            inputs=len(layer.sources),
            steps=taken,
            results=tuple(values[y] for y in layer.results),
        )
        self.kernels = (self._kernel,)

    def calls(self, node: Node) -> list[Call]:
        layer = node.layer if isinstance(node.layer, Fused) else self._layer
        shape = node.outputs[0].sizes
        views = self._views(layer, (x.sizes for x in node.operands), shape)
        return [
            self._kernel.call(
                shape, list(zip(self._operands(node), views, strict=True)), self._constants
            )
        ]

    def _operands(self, node: Node) -> list[Tensor | Array]:
        return [*node.operands, *self._pool.vectors, *node.outputs]

    def _views(
        self, layer: Fused, inputs: Iterable[tuple[int, ...]], shape: tuple[int, ...]
    ) -> list[View]:
        pairs = zip(inputs, layer.views, strict=True)
        views = [spread(*viewed(own, chain), len(shape)) for own, chain in pairs]
        views += [View(0, broadcast_strides(v.shape, len(shape))) for v in self._pool.vectors]
        return views + [View(0, row_major(shape))] * len(layer.results)
