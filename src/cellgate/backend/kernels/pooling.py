"""Max and average pooling, with channels last."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...graph import DType, Node
from ...graph.layers import Pool
from ...graph.tensor import INT64
from . import constant_pool, windows
from .accumulators import Accumulator
from .code import Code, Symbolic
from .kernel import Call
from .reductions import FoldKernel, FoldOperation


@dataclass(frozen=True)
class PoolKernel(FoldKernel):
    """An item is a segment of a line, vectorized over channels.

    Away from the padding, `unroll` neighbouring windows share one loop over the taps.
    """

    rank: int
    unroll: int

    def signature(self) -> dict[str, DType | None]:
        return super().signature() | windows.signature(self.rank)

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        fold, channels = constant_pool.loaded(code, args, self.fold), args["columns"]
        outer, line, first, stop = windows.Segment.at(code, args, self.rank, item)
        stride, extent = (args[f"{name} {self.rank - 1}"] for name in ("stride", "extent"))

        def pool(at: Symbolic, window: windows.Window, count: int) -> None:
            for span in code.spans(channels):
                totals = [
                    Accumulator(code, fold.combine, np.dtype(fold.dtype)) for _ in range(count)
                ]
                with window.taps() as (_, place):
                    for i, total in enumerate(totals):
                        x = span.load(args["x"] + (place + i * stride) * channels)
                        total.add(fold.read(code, x))
                for i, total in enumerate(totals):
                    y = fold.finish(code, total.lanes, code.cast(window.size, INT64))
                    span.store(args["y"] + (line + at + i) * channels, y)

        with code.loop(stop, first, self.unroll) as at:
            window, end = outer.further(at), at + self.unroll
            if self.unroll == 1:
                pool(at, window, 1)
                return
            last = outer.further(end - 1).reaches[-1]
            whole = (end <= stop) & (window.reaches[-1].first == 0) & (last.stop == extent)
            with code.when(whole):
                pool(at, window, self.unroll)
            with code.when(~whole), code.loop(code.minimum(end, stop), at) as single:
                pool(single, outer.further(single), 1)


class PoolOperation(FoldOperation):
    def __init__(self, node: Node, unroll: int = 1) -> None:
        super().__init__(node)
        self.kernels = (PoolKernel(*self._parts, windows.rank_of(node), unroll),)

    def calls(self, node: Node) -> list[Call]:
        assert isinstance(node.layer, Pool)
        (x,), (y,) = node.operands, node.outputs
        args = {
            "x": x,
            "y": y,
            "columns": y.sizes[-1],
            **windows.arguments(node),
            **self._constants,
        }
        work = math.prod((*y.sizes, *node.layer.window)) // 2
        return [Call(self.kernels[0], args, windows.segments(y), work)]
