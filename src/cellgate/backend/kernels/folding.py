"""Kernels that combine many elements: reductions, pools, running sums, softmax and layer norm."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...arithmetic.folds import Combine, Fold, combined, neutral
from ...arithmetic.formula import Formula
from ...arithmetic.rows import Each, Row
from ...graph import DType, Node
from ...graph.layers import CumulativeSum, Pool, Reduce
from ...graph.layers.movement import row_major
from ...graph.tensor import INT64
from ...lowering import folds, rows
from . import numbers, walk, windows
from .code import Buffer, Code, Span, Symbolic
from .kernel import Argument, Call, Kernel, Operation

_COLUMNS = 256  # of one item, where lanes are results


class Total:
    """A running total in each lane."""

    def __init__(self, code: Code, combine: Combine, dtype: DType) -> None:
        self._code, self._combine, self._neutral = code, combine, neutral(combine, dtype)
        self._variable = code.variable(code.spread(code.literal(self._neutral, dtype), code.width))

    def add(self, value: Symbolic, span: Span | None = None) -> None:
        """Given the span, its lanes past the end are left out."""
        value = span.keep(value, self._neutral) if span else value
        self._variable.set(combined(self._code, self._combine, self.lanes, value))

    @property
    def lanes(self) -> Symbolic:
        return self._variable.get()

    @property
    def whole(self) -> Symbolic:
        return self._code.across(self._combine, self.lanes)


def around(shape: tuple[int, ...], axis: int) -> tuple[int, int, int]:
    """The same elements as [outer, length, inner]."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


@dataclass(frozen=True)
class _Folding(Kernel):
    fold: Fold
    source: DType
    result: DType

    def signature(self) -> dict[str, DType | None]:
        return {"x": self.source, "y": self.result, "columns": None, **numbers.signature(self.fold)}


@dataclass(frozen=True)
class Reducing(_Folding):
    """Lanes run along the input's last axis: `inward` if that is reduced, else they are results.

    The other reduced axes are `rows`, and `planes` of them.
    """

    inward: bool

    def signature(self) -> dict[str, DType | None]:
        sizes = dict.fromkeys(("count", "planes", "rows", "row"))
        return super().signature() | sizes | walk.signature("kept") | walk.signature("plane")

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        fold, count = numbers.loaded(code, args, self.fold), code.cast(args["count"], INT64)
        source, target, left = walk.offsets(code, args, "kept", item, 3)

        @contextmanager
        def each_row() -> Iterator[Buffer]:
            with code.loop(args["planes"]) as plane:
                (start,) = walk.offsets(code, args, "plane", plane, 1)
                with code.loop(args["rows"]) as row:
                    yield args["x"] + (source + start + row * args["row"])

        if self.inward:
            total = Total(code, fold.combine, np.dtype(fold.dtype))
            with each_row() as x:
                for span in code.spans(args["columns"]):
                    total.add(fold.read(code, span.load(x)), span)
            code.store(args["y"], target, fold.finish(code, total.whole, count))
            return
        for span in code.spans(code.minimum(args["columns"] - left, _COLUMNS)):
            total = Total(code, fold.combine, np.dtype(fold.dtype))
            with each_row() as x:
                total.add(fold.read(code, span.load(x)))
            span.store(args["y"] + target, fold.finish(code, total.lanes, count))


class _Folds(Operation):
    def __init__(self, node: Node) -> None:
        taken = numbers.Numbers()
        self._parts = (taken.take(folds.lower(node)), node.operands[0].dtype, node.dtype)
        self._numbers = taken.buffers()


class Reduction(_Folds):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        assert isinstance(node.layer, Reduce)
        axes = [axis for axis, n in enumerate(node.operands[0].shape) if n != 1]
        self._inward = not axes or axes[-1] in node.layer.axes
        self.kernels = (Reducing(*self._parts, self._inward),)

    def calls(self, node: Node) -> list[Call]:
        assert isinstance(node.layer, Reduce)
        (x,), (y,), axes = node.operands, node.outputs, node.layer.axes
        shape, strides = (
            [n if axis in axes else 1 for axis, n in enumerate(x.sizes)],
            row_major(x.sizes),
        )
        reduced = walk.collapsed(shape, [strides])
        kept = walk.collapsed(y.sizes, [strides, row_major(y.sizes), (0,) * y.rank])
        inner = reduced if self._inward else kept
        columns = inner.pop().length if inner and inner[-1].strides[0] == 1 else 1
        if not self._inward:
            kept.append(walk.Axis(-(-columns // _COLUMNS), (_COLUMNS,) * 3))
        rows, (stride,) = walk.take_last(reduced, 1)
        args: dict[str, Argument] = {
            "x": x,
            "y": y,
            "count": math.prod(shape),
            "planes": math.prod(axis.length for axis in reduced),
            "rows": rows,
            "row": stride,
            "columns": columns,
            **walk.arguments("kept", kept),
            **walk.arguments("plane", reduced),
            **self._numbers,
        }
        items = math.prod(axis.length for axis in kept)
        return [Call(self.kernels[0], args, items, math.prod(x.sizes) // 4)]


@dataclass(frozen=True)
class Pooling(_Folding):
    """An item is one position; lanes are channels."""

    rank: int

    def signature(self) -> dict[str, DType | None]:
        return super().signature() | windows.signature(self.rank)

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        fold, channels = numbers.loaded(code, args, self.fold), args["columns"]
        window = windows.Window(code, args, self.rank, item)
        count = code.cast(window.count, INT64)
        for span in code.spans(channels):
            total = Total(code, fold.combine, np.dtype(fold.dtype))
            with window.taps() as (_, place):
                total.add(fold.read(code, span.load(args["x"] + place * channels)))
            span.store(args["y"] + item * channels, fold.finish(code, total.lanes, count))


class Pools(_Folds):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.kernels = (Pooling(*self._parts, windows.rank_of(node)),)

    def calls(self, node: Node) -> list[Call]:
        assert isinstance(node.layer, Pool)
        (x,), (y,) = node.operands, node.outputs
        args = {"x": x, "y": y, "columns": y.sizes[-1], **windows.arguments(node), **self._numbers}
        work = math.prod((*y.sizes, *node.layer.window)) // 4
        return [Call(self.kernels[0], args, math.prod(y.sizes[:-1]), work)]


@dataclass(frozen=True)
class Accumulating(Kernel):
    """An item is one [length, inner] matrix; lanes run along `inner`."""

    dtype: DType

    def signature(self) -> dict[str, DType | None]:
        return {"x": self.dtype, "y": self.dtype, "length": None, "inner": None}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        for span in code.spans(args["inner"]):
            total = Total(code, "sum", self.dtype)
            with code.loop(args["length"]) as i:
                start = (item * args["length"] + i) * args["inner"]
                total.add(span.load(args["x"] + start))
                span.store(args["y"] + start, total.lanes)


class RunningSums(Operation):
    def __init__(self, node: Node) -> None:
        self.kernels = (Accumulating(node.dtype),)

    def calls(self, node: Node) -> list[Call]:
        assert isinstance(node.layer, CumulativeSum)
        (x,), (y,) = node.operands, node.outputs
        outer, length, inner = around(x.sizes, node.layer.axis)
        args = {"x": x, "y": y, "length": length, "inner": inner}
        return [Call(self.kernels[0], args, outer, math.prod(x.sizes) // 4)]


@dataclass(frozen=True)
class Normalizing(Kernel):
    """An item is one row."""

    formula: Formula
    dtype: DType
    vectors: tuple[DType, ...]

    def signature(self) -> dict[str, DType | None]:
        vectors = {f"vector {i}": dtype for i, dtype in enumerate(self.vectors)}
        buffers = {"x": self.dtype, "y": self.dtype, **vectors}
        return {**buffers, "count": None, **numbers.signature(self.formula)}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        count = args["count"]
        x, y = args["x"] + item * count, args["y"] + item * count

        def fold(combine: Combine, dtype: DTypeLike, term: Each) -> Symbolic:
            total = Total(code, combine, np.dtype(dtype))
            for span in code.spans(count):
                total.add(term(span.load(x)), span)
            return total.whole

        each = numbers.loaded(code, args, self.formula)(code, Row(count, fold))
        for span in code.spans(count):
            vectors = (span.load(args[f"vector {i}"]) for i in range(len(self.vectors)))
            span.store(y, each(span.load(x), *vectors))


class Rows(Operation):
    """Softmax or layer norm."""

    def __init__(self, node: Node) -> None:
        (formula, vectors), taken = rows.lower(node), numbers.Numbers()
        self.kernels = (
            Normalizing(taken.take(formula), node.dtype, tuple(v.dtype for v in vectors)),
        )
        self._constants = taken.buffers() | {f"vector {i}": v for i, v in enumerate(vectors)}

    def calls(self, node: Node) -> list[Call]:
        (x,), (y,) = node.operands, node.outputs
        args = {"x": x, "y": y, "count": x.sizes[-1], **self._constants}
        return [Call(self.kernels[0], args, math.prod(x.sizes[:-1]), 2 * math.prod(x.sizes))]
