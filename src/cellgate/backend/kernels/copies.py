"""The strided copy behind every layer that only moves elements."""

from __future__ import annotations

import math

from ...graph import DType, Node, Tensor
from ...graph.layers import Movement
from ...graph.layers.movement import Move, View
from .kernel import Call, Operation
from .map_kernel import MapKernel, MapOperand
from .placeholder_shapes import placeholder_shape, with_placeholders

_BYTES = MapKernel((MapOperand("uint8", 1),) * 2, 1, (), (0,), vectors=4)
COPY = (_BYTES,)


def copy(source: Tensor, target: Tensor) -> Call:
    """A call that copies the bytes of one tensor to another of the same size."""
    size = math.prod(source.sizes) * source.dtype.itemsize
    return _BYTES.call((size,), [(source, View(0, (1,))), (target, View(0, (1,)))], {})


def storage_type(dtype: DType) -> str:
    """The unsigned type of the same width. Copying in it lets all such types share a kernel."""
    return f"uint{8 * dtype.itemsize}"


class CopyOperation(Operation):
    def __init__(self, node: Node, maps: type[MapKernel] = MapKernel) -> None:
        layer = with_placeholders(node.layer)
        shapes = [placeholder_shape(x) for x in (*node.outputs, *node.operands)]
        assert isinstance(layer, Movement)
        moves = layer.moves(*shapes)
        self.kernels = self._maps = [_kernel(move, node.dtype, maps) for move in moves]

    def calls(self, node: Node) -> list[Call]:
        assert isinstance(node.layer, Movement)
        (y,), inputs = node.outputs, node.operands
        moves = node.layer.moves(y.sizes, *(x.sizes for x in inputs))
        return [
            kernel.call(move.extents, [(inputs[move.input], move.source), (y, move.target)], {})
            for kernel, move in zip(self._maps, moves, strict=True)
        ]


def _kernel(move: Move, dtype: DType, maps: type[MapKernel]) -> MapKernel:
    views = (move.source, move.target)
    dtypes = [storage_type(dtype)] * 2
    return maps.fitting(dtypes, move.extents, views, inputs=1, steps=(), results=(0,))
