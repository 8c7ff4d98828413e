"""A quantized dense or convolution layer as two layers: integer sums, then requantization."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ...graph import Node, Tensor
from ...graph.layers import Conv, Dense
from ...graph.tensor import INT16, INT32, INT64
from ...lowering import weighted
from ...lowering.pointwise import Lowered
from .kernel import Call, Operation


@dataclass(frozen=True, eq=False, kw_only=True)
class DenseSums(Dense):
    def outputs(self, x: Tensor) -> tuple[Tensor]:
        return (_sums_for(*super().outputs(x)),)


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvSums(Conv):
    def outputs(self, x: Tensor) -> tuple[Tensor]:
        return (_sums_for(*super().outputs(x)),)


def _sums_for(y: Tensor) -> Tensor:
    return Tensor(y.shape, INT64 if y.dtype == INT16 else INT32)


def needs_requantization(node: Node) -> bool:
    return isinstance(node.layer, Dense | Conv) and node.outputs[0].quantization is not None


def split(node: Node, name: str) -> tuple[Node, Node]:
    """The sums keep the node's name, and the requantization gets `name`."""
    (y,), kind = node.outputs, DenseSums if isinstance(node.layer, Dense) else ConvSums
    sums = (_sums_for(y),)
    product = Node(node.name, kind(**vars(node.layer)), node.inputs, sums)
    rescaling = Lowered(formula=weighted.finish(node), dtype=y.dtype, output=y.quantization)
    return product, Node(name, rescaling, sums, (y,))


class RequantizedOperation(Operation):
    """Both parts, for a node that `fuse` has not split."""

    def __init__(self, node: Node, operation: Callable[[Node], Operation]) -> None:
        self._parts = [operation(part) for part in split(node, node.name)]
        self.kernels = [kernel for part in self._parts for kernel in part.kernels]

    def calls(self, node: Node) -> list[Call]:
        pairs = zip(self._parts, split(node, node.name), strict=True)
        return [call for operation, part in pairs for call in operation.calls(part)]
