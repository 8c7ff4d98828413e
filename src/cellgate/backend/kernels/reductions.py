"""The kernels of reductions and pools."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...arithmetic.folds import Fold
from ...graph import DType, Node, dims
from ...graph.layers import Pool, Reduce
from ...graph.layers.movement import row_major
from ...graph.recording import clamped
from ...graph.tensor import FLOAT32, INT64
from ...lowering import folds
from . import constant_pool, loop_nest, windows
from .accumulators import BLOCK, Accumulator, accumulator_for, is_long
from .code import Buffer, Code, Symbolic
from .kernel import Argument, Call, Kernel, Operation
from .placeholder_shapes import placeholder_shape

_COLUMNS = 256  # of one item, where lanes are results
_FEWEST_COLUMNS, _FEWEST_ITEMS = (
    16,
    8,
)  # items get fewer columns until there are enough to share out


@dataclass(frozen=True)
class _FoldKernel(Kernel):
    fold: Fold
    source: DType
    result: DType

    def signature(self) -> dict[str, DType | None]:
        return {
            "x": self.source,
            "y": self.result,
            "columns": None,
            **constant_pool.signature(self.fold),
        }


@dataclass(frozen=True)
class ReduceKernel(_FoldKernel):
    """Lanes run `inward` along the input's last axis if that is reduced, or else are results.

    The other reduced axes are `rows`, and `planes` of them.
    """

    inward: bool
    strided: bool  # the inputs of neighbouring results lie `column` apart
    long: bool  # whether it is a float32 sum that may need blocks

    def signature(self) -> dict[str, DType | None]:
        sizes = dict.fromkeys(("count", "planes", "rows", "row", "column", "block"))
        return (
            super().signature() | sizes | loop_nest.signature("kept") | loop_nest.signature("plane")
        )

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        fold, count = constant_pool.loaded(code, args, self.fold), code.cast(args["count"], INT64)
        source, target, left = loop_nest.offsets(code, args, "kept", item, 3)

        @contextmanager
        def each_row() -> Iterator[Buffer]:
            with code.loop(args["planes"]) as plane:
                (start,) = loop_nest.offsets(code, args, "plane", plane, 1)
                with code.loop(args["rows"]) as row:
                    yield args["x"] + (source + start + row * args["row"])

        def one_result(long: bool) -> None:
            total = accumulator_for(code, fold.combine, np.dtype(fold.dtype), long)
            with each_row() as x:
                for span in code.spans(args["columns"]):
                    total.add(fold.read(code, span.load(x)), span)
            code.store(args["y"], target, fold.finish(code, total.whole, count))

        if self.inward and self.long:  # a free axis may be short, and then blocks only cost time
            for long, chosen in ((False, count <= BLOCK), (True, count > BLOCK)):
                with code.when(chosen):
                    one_result(long)
            return
        if self.inward:
            one_result(long=False)
            return
        vectors = 4 if self.source == FLOAT32 and not self.strided else 1
        for span in code.wide_spans(code.minimum(args["columns"] - left, args["block"]), vectors):
            total = accumulator_for(
                code, fold.combine, np.dtype(fold.dtype), self.long, span.index.width
            )
            with each_row() as x:
                total.add(fold.read(code, span.load(x, args["column"] if self.strided else 1)))
            span.store(args["y"] + target, fold.finish(code, total.lanes, count))


class _FoldOperation(Operation):
    def __init__(self, node: Node) -> None:
        taken = constant_pool.ConstantPool()
        self._parts = (taken.take(folds.lower(node)), node.operands[0].dtype, node.dtype)
        self._numbers = taken.buffers()


class ReduceOperation(_FoldOperation):
    def __init__(self, node: Node, shared: bool = False) -> None:
        """A `shared` one is for several threads of a CPU."""
        super().__init__(node)
        self._shared = shared
        assert isinstance(node.layer, Reduce)
        shape = placeholder_shape(node.operands[0])
        kept = [axis for axis, n in enumerate(shape) if n != 1 and axis not in node.layer.axes]
        run = math.prod(shape[kept[-1] + 1 :]) if kept else loop_nest.SHORT
        count = dims.product(node.operands[0].shape[axis] for axis in node.layer.axes)
        long = node.dtype == FLOAT32 and node.layer.function in ("sum", "mean") and is_long(count)
        self._kernel = ReduceKernel(
            *self._parts, run >= loop_nest.SHORT, 1 < run < loop_nest.SHORT, long
        )
        self.kernels = (self._kernel,)

    def calls(self, node: Node) -> list[Call]:
        assert isinstance(node.layer, Reduce)
        (x,), (y,), axes = node.operands, node.outputs, node.layer.axes
        shape = [n if axis in axes else 1 for axis, n in enumerate(x.sizes)]
        strides = row_major(x.sizes)
        reduced = loop_nest.coalesced(shape, [strides])
        kept = loop_nest.coalesced(y.sizes, [strides, row_major(y.sizes), (0,) * y.rank])
        inner = reduced if self._kernel.inward else kept
        fits = inner and (self._kernel.strided or inner[-1].strides[0] == 1)
        columns, (column, *_) = loop_nest.take_last(inner if fits else [], 1)
        block = _COLUMNS
        if self._shared:
            block = columns * math.prod(axis.length for axis in kept) // _FEWEST_ITEMS
            block = clamped(block // _FEWEST_COLUMNS * _FEWEST_COLUMNS, _FEWEST_COLUMNS, _COLUMNS)
        if not self._kernel.inward:
            kept.append(loop_nest.Axis(-(-columns // block), (block * column, block, block)))
        rows, (stride,) = loop_nest.take_last(reduced, 1)
        args: dict[str, Argument] = {
            "x": x,
            "y": y,
            "count": math.prod(shape),
            "planes": math.prod(axis.length for axis in reduced),
            "rows": rows,
            "row": stride,
            "columns": columns,
            "column": column,
            "block": block,
            **loop_nest.arguments("kept", kept),
            **loop_nest.arguments("plane", reduced),
            **self._numbers,
        }
        items = math.prod(axis.length for axis in kept)
        return [Call(self.kernels[0], args, items, math.prod(x.sizes) // 2)]


@dataclass(frozen=True)
class PoolKernel(_FoldKernel):
    """An item is a segment; lanes are channels. Whole windows share their loops, `together`."""

    rank: int
    together: int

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

        with code.loop(stop, first, self.together) as at:
            window, end = outer.further(at), at + self.together
            if self.together == 1:
                pool(at, window, 1)
                return
            last = outer.further(end - 1).reaches[-1]
            whole = (end <= stop) & (window.reaches[-1].first == 0) & (last.stop == extent)
            with code.when(whole):
                pool(at, window, self.together)
            with code.when(~whole), code.loop(code.minimum(end, stop), at) as single:
                pool(single, outer.further(single), 1)


class PoolOperation(_FoldOperation):
    def __init__(self, node: Node, together: int = 1) -> None:
        super().__init__(node)
        self.kernels = (PoolKernel(*self._parts, windows.rank_of(node), together),)

    def calls(self, node: Node) -> list[Call]:
        assert isinstance(node.layer, Pool)
        (x,), (y,) = node.operands, node.outputs
        args = {"x": x, "y": y, "columns": y.sizes[-1], **windows.arguments(node), **self._numbers}
        work = math.prod((*y.sizes, *node.layer.window)) // 2
        return [Call(self.kernels[0], args, windows.segments(y), work)]
