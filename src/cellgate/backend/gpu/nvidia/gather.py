"""Lookups, such as embeddings."""

from __future__ import annotations

import math

from ....graph import Node
from ...kernels.indexing import GatherKernel, GatherOperation
from ...kernels.kernel import Call
from .operation import TunedOperation, resized
from .ptx import WARP


class TunedGather(TunedOperation):
    """Where an index selects a run of elements, as in an embedding, each index gets a block."""

    def __init__(self, node: Node) -> None:
        self._gathers = GatherOperation(node)

    def calls(self, node: Node) -> list[Call]:
        (call,) = self._gathers.calls(node)
        inner = call.args["inner"]
        assert isinstance(call.kernel, GatherKernel)
        assert isinstance(inner, int)
        if call.kernel.single or inner < WARP:
            return [call]
        items = math.prod(node.outputs[0].sizes) // inner
        return [resized(Call(call.kernel, {**call.args, "block": 1}, items), inner)]
