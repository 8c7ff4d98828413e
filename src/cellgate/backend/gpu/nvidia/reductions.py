"""Reductions and pools, spread over enough threads to fill a GPU."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....arithmetic.reductions import Reduction
from ....graph import DType, Node
from ....graph.layers import Reduce
from ....graph.tensor import INT64
from ....lowering import reductions
from ...kernels import constant_pool, windows
from ...kernels.accumulators import Accumulator
from ...kernels.code import Symbolic
from ...kernels.kernel import Argument, Call, Scratch
from ..kernels.limits import Limits
from ..kernels.product import ceil_div
from .elementwise import THREADS, FlatMapKernel
from .operation import NvidiaKernel, TunedOperation
from .ptx import WARP, NvidiaCode

_PROLOGUE = "prologue "  # before the names of its arguments
_LOADS = 8  # that a thread has in flight
_SHORTEST = 32  # elements for each result; the portable kernel suits fewer
_ONE_LAUNCH = 4 * _LOADS  # elements for each thread that take less time than a second launch


@dataclass(frozen=True)
class _FoldKernel(NvidiaKernel):
    fold: Reduction
    source: DType
    result: DType

    def new_code(self, max_threads: int) -> NvidiaCode:
        return NvidiaCode(THREADS)

    def signature(self) -> dict[str, DType | None]:
        return {
            "x": self.source,
            "y": self.result,
            "inner": None,
            **constant_pool.signature(self.fold),
        }


@dataclass(frozen=True)
class SplitReduceKernel(_FoldKernel):
    """Reduces [outer, length, inner] to [outer, parts, inner], `part` elements at a time.

    A block has `columns` neighbouring results. Only the `first` launch reads the layer's elements,
    and only the `last` finishes the totals.
    """

    columns: int
    first: bool
    last: bool
    prologue: FlatMapKernel | None = None  # computes the elements, which are then never stored

    def signature(self) -> dict[str, DType | None]:
        own = super().signature() | dict.fromkeys(("length", "part", "parts", "count"))
        before = self.prologue.signature() if self.prologue else {}
        return own | {_PROLOGUE + name: dtype for name, dtype in before.items()}

    def _elements(
        self, code: NvidiaCode, args: Mapping[str, Any], places: list[Symbolic]
    ) -> list[Symbolic]:
        if not self.prologue:
            return [code.read(args["x"], place) for place in places]
        own = {name: args[_PROLOGUE + name] for name in self.prologue.signature()}
        return [value for ((_, _, value),) in self.prologue.compute(code, own, places)]

    def write(self, code: NvidiaCode, args: Mapping[str, Any], item: Symbolic) -> None:
        fold, inner = constant_pool.loaded(code, args, self.fold), args["inner"]
        across, down = ceil_div(inner, self.columns), THREADS // self.columns
        line, column = item // across, item % across * self.columns + code.thread % self.columns
        top = line % args["parts"] * args["part"]
        stop = code.minimum(top + args["part"], args["length"])
        first = line // args["parts"] * args["length"] * inner + column
        total = Accumulator(code, fold.combine, np.dtype(fold.dtype))
        with code.when(column < inner):
            with code.loop(stop, top + code.thread // self.columns, down * _LOADS) as start:
                rows = [start + i * down for i in range(_LOADS)]
                places = [first + code.minimum(row, stop - 1) * inner for row in rows]
                loaded = self._elements(code, args, places)
                for row, value in zip(rows, loaded, strict=True):
                    with code.when(row < stop):
                        total.add(fold.read(code, value) if self.first else value)
        value = code.across(fold.combine, total.lanes, self.columns)
        if self.last:
            value = fold.finish(code, value, code.cast(args["count"], INT64))
        writes = (code.thread < self.columns) & (column < inner)
        code.write(args["y"], line * inner + column, value, writes)


@dataclass(frozen=True)
class FlatPoolKernel(_FoldKernel):
    """A thread has one element of the output."""

    rank: int

    def signature(self) -> dict[str, DType | None]:
        return super().signature() | windows.signature(self.rank) | {"count": None}

    def write(self, code: NvidiaCode, args: Mapping[str, Any], item: Symbolic) -> None:
        fold, channels = constant_pool.loaded(code, args, self.fold), args["inner"]
        index = item * THREADS + code.thread
        with code.when(index < args["count"]):
            window = windows.Window.at(code, args, self.rank, index // channels)
            total, x = (
                Accumulator(code, fold.combine, np.dtype(fold.dtype)),
                args["x"] + index % channels,
            )
            with window.taps() as (_, place):
                total.add(fold.read(code, code.read(x, place * channels)))
            size = code.cast(window.size, INT64)
            code.write(args["y"], index, fold.finish(code, total.lanes, size))


class _FoldOperation(TunedOperation):
    def __init__(self, node: Node, limits: Limits) -> None:
        taken = constant_pool.ConstantPool()
        self._fold, self._limits = taken.take(reductions.lower(node)), limits
        self._numbers = taken.buffers()


class TunedPool(_FoldOperation):
    def calls(self, node: Node) -> list[Call]:
        (x,), (y,), count = node.operands, node.outputs, math.prod(node.outputs[0].sizes)
        args = {"x": x, "y": y, "inner": y.sizes[-1], "count": count, **windows.arguments(node)}
        kernel = FlatPoolKernel(self._fold, x.dtype, y.dtype, windows.rank_of(node))
        return [Call(kernel, {**args, **self._numbers}, ceil_div(count, THREADS))]


def _around(node: Node) -> tuple[int, int, int] | None:
    """A reduction's input as [outer, length, inner], if no kept axis lies between reduced ones."""
    assert isinstance(node.layer, Reduce)
    shape, axes = node.operands[0].sizes, node.layer.axes
    first, stop = min(axes, default=0), max(axes, default=0) + 1
    length = math.prod(shape[first:stop])
    if length != math.prod(shape[axis] for axis in axes):
        return None
    return math.prod(shape[:first]), length, math.prod(shape[stop:])


class TunedReduction(_FoldOperation):
    """A long reduction with few results takes two launches, which keeps its order fixed."""

    def suits(self, node: Node) -> bool:
        sizes = _around(node)
        return super().suits(node) and sizes is not None and sizes[1] >= _SHORTEST

    def calls(self, node: Node, before: Call | None = None) -> list[Call]:
        """`before` is the call of an elementwise layer whose one result only this layer reads."""
        (x,), (y,), sizes = node.operands, node.outputs, _around(node)
        assert sizes
        (outer, length, inner), dtype = sizes, np.dtype(self._fold.dtype)
        columns = min(WARP, 1 << (inner - 1).bit_length())
        blocks, down = outer * ceil_div(inner, columns), THREADS // columns

        def call(source: Argument, target: Argument, size: int, parts: int) -> Call:
            first, last = source is x, target is y
            types = x.dtype if first else dtype, y.dtype if last else dtype
            args = {"x": source, "y": target, "inner": inner, "count": length, **self._numbers}
            args |= {"length": size, "parts": parts, "part": ceil_div(size, parts)}
            kernel = SplitReduceKernel(self._fold, *types, columns, first, last)
            if before and first:
                assert isinstance(before.kernel, FlatMapKernel)
                kernel = dataclasses.replace(
                    kernel, prologue=dataclasses.replace(before.kernel, each=1)
                )
                args |= {_PROLOGUE + name: value for name, value in before.args.items()}
                args = {name: None if value is x else value for name, value in args.items()}
            return Call(kernel, args, blocks * parts)

        parts = min(
            ceil_div(length, down * _LOADS), ceil_div(4 * self._limits.multiprocessors, blocks)
        )
        if parts == 1 or length <= down * _ONE_LAUNCH:
            return [call(x, y, length, 1)]
        totals = Scratch(outer * parts * inner * dtype.itemsize)
        return [call(x, totals, length, parts), call(totals, y, parts, 1)]
