"""Reductions over any set of axes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...arithmetic.reductions import Reduction
from ...graph import DType, Node, dims
from ...graph.layers import Reduce
from ...graph.layers.movement import row_major
from ...graph.recording import clamped
from ...graph.tensor import FLOAT32, INT64
from ...lowering import reductions
from . import constant_pool, loop_nest
from .accumulators import BLOCK, accumulator_for, is_long
from .code import Buffer, Code, Symbolic
from .kernel import Argument, Call, Kernel, Operation
from .placeholder_shapes import placeholder_shape

_COLUMNS = 256  # results of one item in an outer reduction
# With threads, items get fewer columns until there are enough to share out.
_FEWEST_COLUMNS, _FEWEST_ITEMS = 16, 8


@dataclass(frozen=True)
class FoldKernel(Kernel):
    """What reductions and pools share: a `Reduction` from one type to another."""

    fold: Reduction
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
class ReduceKernel(FoldKernel):
    """An `inner` reduction is vectorized over the last axis, which it reduces. An outer one is
    vectorized over its results. The other reduced axes are `planes` of `rows` each.
    """

    inner: bool
    strided: bool  # the inputs of neighbouring results lie `column` apart
    long: bool  # whether it is a float32 sum that may need compensation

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

        if self.inner and self.long:  # a free axis may be short, and then compensation is waste
            for long, chosen in ((False, count <= BLOCK), (True, count > BLOCK)):
                with code.when(chosen):
                    one_result(long)
            return
        if self.inner:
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


class FoldOperation(Operation):
    def __init__(self, node: Node) -> None:
        taken = constant_pool.ConstantPool()
        self._parts = (taken.take(reductions.lower(node)), node.operands[0].dtype, node.dtype)
        self._constants = taken.buffers()


class ReduceOperation(FoldOperation):
    def __init__(self, node: Node, threaded: bool = False) -> None:
        super().__init__(node)
        self._threaded = threaded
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
        inner = reduced if self._kernel.inner else kept
        fits = inner and (self._kernel.strided or inner[-1].strides[0] == 1)
        columns, (column, *_) = loop_nest.take_last(inner if fits else [], 1)
        block = _COLUMNS
        if self._threaded:
            block = columns * math.prod(axis.length for axis in kept) // _FEWEST_ITEMS
            block = clamped(block // _FEWEST_COLUMNS * _FEWEST_COLUMNS, _FEWEST_COLUMNS, _COLUMNS)
        if not self._kernel.inner:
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
            **self._constants,
        }
        items = math.prod(axis.length for axis in kept)
        return [Call(self.kernels[0], args, items, math.prod(x.sizes) // 2)]
