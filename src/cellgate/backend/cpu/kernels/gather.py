"""Gathers along the last axis, such as upsampling, where many rows have the same indices."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ....graph import Node
from ....graph.layers import Gather
from ....graph.tensor import INT32
from ...kernels.code import Code, Symbolic
from ...kernels.indexing import GatherKernel, GatherOperation, normalize_index
from ...kernels.kernel import Call
from ..llvm.code import LlvmCode

_ROWS = 32  # of one item


@dataclass(frozen=True)
class PermuteKernel(GatherKernel):
    """An item is a `block` of the indices in a few rows. Lanes are indices.

    Where a vector's indices lie close together, one load and one permutation fetch them all.
    """

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, LlvmCode)
        count, length, block, lanes = args["count"], args["length"], args["block"], code.width
        blocks = (count + block - 1) // block
        top, first = item // blocks * _ROWS, item % blocks * block
        bottom = code.minimum(top + _ROWS, args["sharing"])
        for span in code.spans(code.minimum(block, count - first)):
            index, inside = normalize_index(
                code, args, span.keep(span.load(args["indices"] + first), 0)
            )
            index = code.where(inside, index, 0)
            start = code.minimum(code.lane(index, 0), length - lanes)
            offsets = index - start
            close = (start >= 0) & code.across("min", (offsets >= 0) & (offsets < lanes))
            with code.when(close), code.loop(bottom, top) as row:
                near = code.load_vector(args["x"] + (row * length + start), lanes)
                span.store(
                    args["y"] + (row * count + first), code.permute(near, code.cast(offsets, INT32))
                )
            with code.when(~close & (length > 0)), code.loop(bottom, top) as row:
                span.store(
                    args["y"] + (row * count + first), code.load(args["x"] + row * length, index)
                )


def suits(node: Node) -> bool:
    layer, x = node.layer, node.operands[0]
    return (
        isinstance(layer, Gather)
        and (layer.axis, layer.batch_axes, x.dtype.itemsize) == (x.rank - 1, 0, 4)
        and x.rank > 1
    )


class LastAxisGather(GatherOperation):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.kernels = (PermuteKernel(**vars(self.kernels[0])),)

    def calls(self, node: Node) -> list[Call]:
        (call,) = super().calls(node)
        sizes: Any = call.args
        items = -(-sizes["sharing"] // _ROWS) * -(-sizes["count"] // sizes["block"])
        return [Call(call.kernel, call.args, items, call.work // 4)]
