"""Which operation runs each layer on a CPU."""

from __future__ import annotations

from ...graph import Node
from ...graph.layers import Recurrent
from ..kernels.kernel import Operation
from .isa import InstructionSet
from .recurrent import RecurrentOperation


def operation(node: Node, isa: InstructionSet, threads: int = 1) -> Operation:
    if isinstance(node.layer, Recurrent):
        return RecurrentOperation(node, isa, threads)
    from ..kernels import operations

    return operations.operation(node)
