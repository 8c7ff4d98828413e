"""Which operation runs each layer on a device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from ...graph import Node
from ...graph.layers import (
    Conv,
    Dense,
    Gather,
    LayerNorm,
    MatMul,
    Movement,
    Pool,
    Recurrent,
    Reduce,
    Softmax,
)
from ...graph.scan import Scan
from ...graph.tensor import FLOAT32, INT16
from ...lowering import weighted
from ...lowering.cells import lower
from ...lowering.fused import Fused
from ...lowering.pointwise import Pointwise
from ..kernels import operations
from ..kernels.conv import ConvOperation, bounds_of
from ..kernels.kernel import Call, Operation
from ..kernels.loops import LoopOperation
from .kernels.limits import Limits
from .kernels.product import PackedMatrix, Rows
from .kernels.recurrent import PortableRecurrent
from .kernels.sequence import valid_type
from .nvidia.dense_conv import TunedProduct
from .nvidia.elementwise import TunedElementwise
from .nvidia.gather import TunedGather
from .nvidia.matmul import TunedMatMul
from .nvidia.norms import TunedNorm
from .nvidia.operation import TunedOperation
from .nvidia.recurrent import TunedRecurrent
from .nvidia.reductions import TunedPool, TunedReduction

ALIGNMENT = 256  # bytes, of the tensors in an arena


class Prepared(Operation):
    """Where there is a tuned operation, the portable one is made only if a plan needs it."""

    def __init__(self, tuned: Operation | None, portable: Callable[[], Operation]) -> None:
        self._tuned, self.portable = tuned, functools.cache(portable)
        self.kernels = (tuned or self.portable()).kernels

    def choose(self, node: Node) -> Operation:
        """The tuned operation if it suits a bound node, and otherwise the portable one."""
        unsuited = isinstance(self._tuned, TunedOperation) and not self._tuned.suits(node)
        return self.portable() if unsuited or not self._tuned else self._tuned

    def calls(self, node: Node) -> list[Call]:
        return self.choose(node).calls(node)


class PortableDense(Operation):
    def __init__(self, matrix: PackedMatrix, layer: Dense) -> None:
        self._matrix, self._bounds, self.kernels = matrix, bounds_of(layer), matrix.kernels

    def calls(self, node: Node) -> list[Call]:
        (x,), (y,) = node.operands, node.outputs
        return self._matrix.calls(Rows(x, math.prod(y.sizes[:-1])), y, self._bounds)


class Operations:
    """Prepares the nodes of one session."""

    def __init__(self, limits: Limits, float16: bool) -> None:
        self.limits, self._float16 = limits, float16
        self._packed: dict[Any, PackedMatrix] = {}  # an unrolled loop repeats its weights

    def prepare(self, node: Node) -> Prepared:
        if isinstance(node.layer, Scan):
            return self._loop(node)
        tuned = self._tuned(node) if self.limits.tuned_shared_bytes else None
        return Prepared(tuned, lambda: self._portable(node))

    def _loop(self, node: Node) -> Prepared:
        body = functools.cache(self.prepare)
        tuned = LoopOperation(node, body, ALIGNMENT) if self.limits.tuned_shared_bytes else None
        return Prepared(tuned, lambda: LoopOperation(node, lambda n: body(n).portable(), ALIGNMENT))

    def _tuned(self, node: Node) -> TunedOperation | None:
        layer, limits = node.layer, self.limits
        if isinstance(layer, Recurrent):
            return TunedRecurrent.of(lower(layer, node.operands[0]), limits, self._float16)
        if isinstance(layer, Dense | Conv):
            return TunedProduct.of(node, limits, self._float16)
        if isinstance(layer, MatMul) and node.dtype == FLOAT32:
            return TunedMatMul(limits)
        if isinstance(layer, Fused | Pointwise | Movement):
            return TunedElementwise(node)
        if isinstance(layer, Reduce | Pool):
            return (TunedPool if isinstance(layer, Pool) else TunedReduction)(node, limits)
        if isinstance(layer, Softmax | LayerNorm):
            return TunedNorm(node, limits)
        return TunedGather(node) if isinstance(layer, Gather) else None

    def _portable(self, node: Node) -> Operation:
        if isinstance(node.layer, Recurrent):
            recurrence = lower(node.layer, node.operands[0])
            return PortableRecurrent(recurrence, valid_type(node), self.limits, self._float16)
        return operations.operation(node, self._weighted)

    def _weighted(self, node: Node) -> Operation:
        layer, x = node.layer, node.operands[0]
        if not isinstance(layer, Dense) or x.dtype == INT16:  # whose sums have 64 bits
            return ConvOperation(node)
        key = (layer.weights, layer.bias, layer.symmetric, x.dtype, x.zero_point)
        if key not in self._packed:
            self._packed[key] = PackedMatrix(weighted.weights(node), self._float16)
        return PortableDense(self._packed[key], layer)
