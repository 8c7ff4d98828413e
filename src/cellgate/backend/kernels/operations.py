"""Which kernels compute each layer that is not recurrent."""

from __future__ import annotations

from collections.abc import Callable
from types import UnionType

from ...errors import UnsupportedError
from ...graph import Node, layers
from ...lowering.fused import Fused
from ...lowering.pointwise import Pointwise
from . import norms, reductions, requantization
from .conv import ConvOperation
from .copies import CopyOperation
from .cumulative_sum import CumulativeSumOperation
from .elementwise import ElementwiseOperation
from .indexing import AlongAxisOperation, GatherOperation
from .kernel import Operation
from .matmul import MatMulOperation
from .pooling import PoolOperation
from .top_k import TopKOperation

_FAMILIES: tuple[tuple[type | UnionType, Callable[[Node], Operation]], ...] = (
    (Fused | Pointwise, ElementwiseOperation),
    (layers.Movement, CopyOperation),
    (layers.MatMul, MatMulOperation),
    (layers.Reduce, reductions.ReduceOperation),
    (layers.Pool, PoolOperation),
    (layers.Softmax | layers.LayerNorm, norms.NormOperation),
    (layers.CumulativeSum, CumulativeSumOperation),
    (layers.ArgMax | layers.TopK, TopKOperation),
    (layers.Gather, GatherOperation),
    (layers.GatherElements | layers.ScatterElements, AlongAxisOperation),
)


def operation(node: Node, products: Callable[[Node], Operation] = ConvOperation) -> Operation:
    """The portable operation for a node.

    A backend may give its own `products`, for dense and convolution layers. Those compute either
    float results within the layer's bounds, or integer sums with the bias of
    `lowering.weighted.weights`: the type of the node's output says which.
    """
    if requantization.needs_requantization(node):
        return requantization.RequantizedOperation(node, lambda part: operation(part, products))
    if isinstance(node.layer, layers.Dense | layers.Conv):
        return products(node)
    for family, make in _FAMILIES:
        if isinstance(node.layer, family):
            return make(node)
    raise UnsupportedError(f"layer {node.name!r}: a {node.kind} layer cannot be run as it is")
