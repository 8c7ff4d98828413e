"""The cumulative sum along an axis."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...graph import DType, Node
from ...graph.layers import CumulativeSum
from .accumulators import Accumulator
from .code import Code, Symbolic
from .kernel import Argument, Call, Kernel, Operation
from .loop_nest import split_at


@dataclass(frozen=True)
class CumulativeSumKernel(Kernel):
    """An item is one [length, inner] matrix, vectorized over `inner`."""

    dtype: DType

    def signature(self) -> dict[str, DType | None]:
        return {"x": self.dtype, "y": self.dtype, "length": None, "inner": None}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        for span in code.spans(args["inner"]):
            total = Accumulator(code, "sum", self.dtype)
            with code.loop(args["length"]) as i:
                start = (item * args["length"] + i) * args["inner"]
                total.add(span.load(args["x"] + start))
                span.store(args["y"] + start, total.lanes)


class CumulativeSumOperation(Operation):
    def __init__(self, node: Node) -> None:
        self.kernels = (CumulativeSumKernel(node.dtype),)

    def calls(self, node: Node) -> list[Call]:
        assert isinstance(node.layer, CumulativeSum)
        (x,), (y,) = node.operands, node.outputs
        outer, length, inner = split_at(x.sizes, node.layer.axis)
        args: dict[str, Argument] = {"x": x, "y": y, "length": length, "inner": inner}
        return [Call(self.kernels[0], args, outer, math.prod(x.sizes) // 4)]
