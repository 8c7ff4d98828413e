"""Gives a float convolution of merged groups the plain sum's results where an input is not finite.

Merged groups multiply their neighbours' inputs by zero. That can make NaN of an output that the
plain sum does not, and is wrong in no other way. So one pass looks for NaN in the output, and
computes those parts again.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .....graph import DType, Node
from .....graph.recording import larger
from .....graph.tensor import FLOAT32
from ....kernels.accumulators import Accumulator
from ....kernels.code import Buffer, Code, Symbolic
from ....kernels.conv import ConvOperation
from ....kernels.kernel import Call, Kernel, Operation

_BLOCK = 4096  # output elements, roughly, that one item looks at
_VECTORS = 4  # that are added up side by side


@dataclass(frozen=True)
class RepairNan(Kernel):
    """An item is a `block` of positions. Each position is `parts` items of the plain kernel."""

    plain: Kernel

    def signature(self) -> dict[str, DType | None]:
        return {**self.plain.signature(), **dict.fromkeys(("total", "block", "parts"))}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        first = item * args["block"]
        stop = code.minimum(first + args["block"], args["total"])
        y, outputs = args["y"], args["outputs"]
        with (
            code.when(_may_hold_nan(code, y + first * outputs, (stop - first) * outputs)),
            code.loop(stop, first) as position,
            # No other position may change: it may belong to another row of the batch.
            code.when(_may_hold_nan(code, y + position * outputs, outputs)),
            code.loop((position + 1) * args["parts"], position * args["parts"]) as i,
        ):
            self.plain.emit(code, args, i)


def _may_hold_nan(code: Code, y: Buffer, count: Symbolic) -> Symbolic:
    """Whether the sum of these elements is NaN."""
    totals, share = [Accumulator(code, "sum", FLOAT32) for _ in range(_VECTORS)], count // _VECTORS
    for span in code.spans(share):
        for k, total in enumerate(totals):
            total.add(span.load(y + k * share), span)
    for span in code.spans(count - _VECTORS * share):
        totals[0].add(span.load(y + _VECTORS * share), span)
    for total in totals[1:]:
        totals[0].add(total.lanes)
    whole = totals[0].whole
    return whole != whole


class WithNanRepair(Operation):
    def __init__(self, node: Node, fast: Operation) -> None:
        self._fast, self._plain = fast, ConvOperation(node)
        self._kernel = RepairNan(*self._plain.kernels)
        self.kernels = [*fast.kernels, self._kernel]

    def calls(self, node: Node) -> list[Call]:
        (plain,), (*space, outputs) = self._plain.calls(node), node.outputs[0].sizes
        total, block = math.prod(space), max(_BLOCK // outputs, 1)
        parts = plain.items // larger(total, 1)
        args = {**plain.args, "total": total, "block": block, "parts": parts}
        repair = Call(self._kernel, args, -(-total // block), total * outputs // 8)
        return [*self._fast.calls(node), repair]
