"""The kernel that computes each element from the same element of strided operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...arithmetic.formula import Formula
from ...graph import Array, DType, Tensor
from ...graph.layers.movement import View
from ...graph.recording import clamped, larger, smaller
from . import constant_pool, loop_nest
from .code import Code, Failure, Symbolic
from .kernel import Argument, Call, Kernel

_VECTORS, _LONG = 4, 64  # the unroll factor, and the least inner length that gets it
_INTERLEAVED = 16  # rows of an output, at most, whose elements alternate within a cache line


class MapStep(NamedTuple):
    """One instruction of the kernel's body."""

    formula: Formula
    operands: tuple[int, ...]  # numbers of values: the inputs come first, and then the steps
    refuses_nan: bool = False


class MapOperand(NamedTuple):
    dtype: str
    stride: int | None  # along the vectorized axis: 1, 2, 0 for a broadcast, or None for any


@dataclass(frozen=True)
class MapKernel(Kernel):
    """Operands are the inputs, the per-channel constants, and an output for each of `results`.

    An item is a block of up to `block rows` by `block columns` elements. Columns are vectorized.
    """

    operands: tuple[MapOperand, ...]
    inputs: int
    steps: tuple[MapStep, ...]
    results: tuple[int, ...]
    vectors: int = 1  # the unroll factor, which hides the latency of long dependency chains

    @classmethod
    def fitting(
        cls,
        dtypes: Sequence[str],
        shape: Sequence[int],
        views: Sequence[View],
        transcendental: bool = False,
        **rest: Any,
    ) -> MapKernel:
        """The kernel that is best for this shape. It is right for any other.

        A body with `transcendental` functions is a long dependency chain, and is unrolled.
        """
        axes = loop_nest.coalesced(shape, [view.strides for view in views])
        inner = axes[-1] if axes else loop_nest.Axis(1, (1,) * len(views))
        longest = max(reversed(axes), default=inner, key=_useful_length)
        if inner.length < loop_nest.SHORT and longest.length > loop_nest.SHORT * inner.length:
            inner = longest
        known = (0, 1, 2) if _has_gaps_to_itself(axes, inner, len(rest["results"])) else (0, 1)
        strides = (stride if stride in known else None for stride in inner.strides)
        operands = tuple(map(MapOperand, dtypes, strides))
        wide = inner.length >= _LONG and all(s.stride is not None for s in operands)
        copies_bytes = not rest["steps"] and dtypes[0] == "uint8"  # a vector has few lanes for them
        unrolled = wide and (transcendental or copies_bytes)
        return cls(operands, vectors=_VECTORS if unrolled else 1, **rest)

    def signature(self) -> dict[str, DType | None]:
        found: dict[str, DType | None] = dict.fromkeys(
            ("rows", "columns", "block rows", "block columns")
        )
        for i, operand in enumerate(self.operands):
            found |= {f"x{i}": np.dtype(operand.dtype), f"x{i} start": None, f"x{i} row": None}
            if operand.stride is None:
                found[f"x{i} column"] = None
        return found | loop_nest.signature("blocks") | constant_pool.signature(self.steps)

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        *starts, top, left = loop_nest.offsets(code, args, "blocks", item, len(self.operands) + 2)
        columns = code.minimum(args["block columns"], args["columns"] - left)
        read = len(self.operands) - len(self.results)
        with code.loop(code.minimum(args["block rows"], args["rows"] - top)) as row:
            places = [
                (
                    args[f"x{i}"] + (args[f"x{i} start"] + start + row * args[f"x{i} row"]),
                    args.get(f"x{i} column", stride),
                )
                for i, (start, (_, stride)) in enumerate(zip(starts, self.operands, strict=True))
            ]
            for span in code.wide_spans(columns, self.vectors):
                given = [span.load(*place) for place in places[:read]]
                values = self.evaluate(code, args, given, span.keep)
                for (buffer, stride), value in zip(places[read:], values, strict=True):
                    span.store(buffer, value, stride)

    def evaluate(
        self,
        code: Code,
        args: Mapping[str, Any],
        given: Sequence[Symbolic],
        keep: Callable[[Symbolic, float], Symbolic],
    ) -> list[Symbolic]:
        """The results, from an element of each operand that is read. `keep` is as in `Span`."""
        values = list(given[: self.inputs])
        for step in constant_pool.loaded(code, args, self.steps, given[self.inputs :]):
            operands = [values[i] for i in step.operands]
            if step.refuses_nan:
                live = keep(operands[0], 0.0)
                code.fail(live != live, Failure.NAN)
            values.append(step.formula(code, *operands))
        return [values[result] for result in self.results]

    def call(
        self,
        shape: Sequence[int],
        operands: Sequence[tuple[Tensor | Array, View]],
        constants: Mapping[str, Array],
    ) -> Call:
        axes = loop_nest.coalesced(shape, [view.strides for _, view in operands])
        columns, rows = self._inner(axes), loop_nest.take_last(axes, len(operands))
        widest = loop_nest.ITEM_ELEMENTS
        if self.operands[-1].stride is None:  # its rows may share cache lines, so one item has them
            widest //= clamped(rows.length, 1, _INTERLEAVED)
        wide = clamped(columns.length, 1, widest // _LONG * _LONG)
        tall = clamped(rows.length, 1, loop_nest.ITEM_ELEMENTS // larger(wide, 16))
        blocks = [
            *(loop_nest.Axis(axis.length, (*axis.strides, 0, 0)) for axis in axes),
            _blocks(rows, tall, (tall, 0)),
            _blocks(columns, wide, (0, wide)),
        ]
        args: dict[str, Argument] = {
            "rows": rows.length,
            "columns": columns.length,
            "block rows": tall,
            "block columns": wide,
            **loop_nest.arguments("blocks", blocks),
            **constants,
        }
        for i, (x, view) in enumerate(operands):
            args |= {f"x{i}": x, f"x{i} start": view.offset, f"x{i} row": rows.strides[i]}
            if self.operands[i].stride is None:
                args[f"x{i} column"] = columns.strides[i]
        work = math.prod(shape) * (2 * len(operands) + len(self.steps)) // 4
        return Call(self, args, math.prod(axis.length for axis in blocks), work)

    def _inner(self, axes: list[loop_nest.Axis]) -> loop_nest.Axis:
        """Remove the axis to vectorize: the innermost with the strides that this kernel expects."""
        pairs = any(operand.stride == 2 for operand in self.operands)
        fits = [
            i
            for i, axis in enumerate(axes)
            if all(s.stride in (n, None) for s, n in zip(self.operands, axis.strides, strict=True))
            and (not pairs or _has_gaps_to_itself(axes, axis, len(self.results)))
        ]
        if not fits:
            return loop_nest.take_last([], len(self.operands))
        short = len(fits) > 1 and axes[fits[-1]].length < loop_nest.SHORT
        longest = max(reversed(fits), key=lambda i: _useful_length(axes[i])) if short else fits[-1]
        return axes.pop(longest)


def _useful_length(axis: loop_nest.Axis) -> int:
    """All long axes count as equal, so that the innermost wins: it has the shortest strides."""
    return smaller(axis.length, _LONG)


def _has_gaps_to_itself(
    axes: Sequence[loop_nest.Axis], inner: loop_nest.Axis, outputs: int
) -> bool:
    """Whether no other item writes between the elements that `inner` visits at a stride of 2.

    A vector store at that stride writes back what lies in between, which would be a data race.
    """
    spaced = [i for i in range(-outputs, 0) if inner.strides[i] == 2]
    return all(axis.strides[i] % 2 == 0 for axis in axes for i in spaced)


def _blocks(axis: loop_nest.Axis, size: int, corner: tuple[int, int]) -> loop_nest.Axis:
    return loop_nest.Axis(-(-axis.length // size), (*(size * s for s in axis.strides), *corner))
