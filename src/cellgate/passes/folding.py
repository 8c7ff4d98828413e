"""Constant folding, done while a graph is being built."""

from __future__ import annotations

from .. import limits, reference
from ..errors import InputError, ModelError
from ..graph import GraphBuilder, Node, Tensor
from ..graph.layers import Choose, Layer, PlannedConstant, Recurrent, Require
from ..graph.scan import Scan
from ..graph.tensor import FLOAT64

_LEAST_COST = 4096  # the fewest bytes that a layer counts for, so the limit bounds time too


class FoldingBuilder(GraphBuilder):
    """A builder whose `add` returns constants for a layer with constant inputs.

    Once `room` bytes have been computed, further layers are left for run time.
    """

    def __init__(self, room: int = limits.CONSTANT_BYTES) -> None:
        super().__init__()
        self._room = room

    def add(self, layer: Layer, *inputs: Tensor | None, name: str = "") -> tuple[Tensor, ...]:
        if not _foldable(layer, inputs):
            return super().add(layer, *inputs, name=name)
        name = name or layer.kind
        node = Node(name, layer, inputs, self._outputs(name, layer, inputs))
        if isinstance(layer, Choose):
            return (node.operands[0 if layer.condition else 1],)
        if isinstance(layer, Require):
            return node.operands
        size = sum(y.size * y.dtype.itemsize for y in node.outputs)
        if not isinstance(size, int) or size > self._room:
            return super().add(layer, *inputs, name=name)
        self._room -= max(size, _LEAST_COST)
        return _evaluated(node)


def _foldable(layer: Layer, inputs: tuple[Tensor | None, ...]) -> bool:
    if isinstance(layer, Choose | Require):
        return isinstance(layer.condition, int)
    return (
        all(x is None or x.data is not None for x in inputs)
        and not isinstance(layer, Recurrent | Scan)  # a stream would move their state on
        and layer.map_dims(lambda size: 0) is layer
    )


def _evaluated(node: Node) -> tuple[Tensor, ...]:
    try:
        if isinstance(node.layer, PlannedConstant):
            arrays = [node.layer.value()]
        else:
            arrays = reference.evaluate(node, [x.array for x in node.operands])
    except InputError as error:
        raise ModelError(str(error)) from None
    pairs = zip(arrays, node.outputs, strict=True)
    return tuple(
        (Tensor.exactly if y.dtype == FLOAT64 else Tensor.of)(array, y.quantization, node.name)
        for array, y in pairs
    )
