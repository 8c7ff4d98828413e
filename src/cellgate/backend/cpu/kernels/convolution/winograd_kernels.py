"""The kernels of `winograd.py`, which transform tiles before and after its products.

A *line* is the tiles that follow each other along the inner axis. Where the filter has several
groups along it, a tile's next group has the same terms as the next tile's first. So each line has a
*halo* of further input tiles, and a row of a product runs on through those of its neighbours.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from .....arithmetic.primitives import Value
from .....graph import DType
from .....graph.tensor import FLOAT32, INT32, INT64
from ....kernels import loop_nest
from ....kernels.code import Buffer, Code, Span, Symbolic
from ....kernels.conv import output_clamp
from ....kernels.kernel import Kernel
from ...llvm.code import LlvmCode
from ..matmul.gemm_kernel import GemmKernel
from .toom_cook import Algorithm, amplification

# An output pixel is computed again if its squares add up to this many times less than the terms'
# squares would suggest. Its rounding errors could then be some 64 times the usual share of it.
_LARGEST_DROP = 2.0**13
_PLAIN = "plain "  # before the names of the plain kernel's arguments


def plain_arguments(args: Mapping[str, Any]) -> dict[str, Any]:
    return {_PLAIN + name: value for name, value in args.items()}


def _along_both_axes(
    changes: Iterable[Callable[[Sequence[Value]], list[Value]]], grid: Iterable[Sequence[Value]]
) -> list[Value]:
    """Transform the rows of a grid and then its columns. The result is in row-major order."""
    outer, inner = changes
    columns = map(outer, zip(*map(inner, grid), strict=True))
    return [value for row in zip(*columns, strict=True) for value in row]


@dataclass(frozen=True)
class InputTransform(Kernel):
    """A work item is an input tile, counted with the halos from the `first tile` on.

    Each of its terms has `pieces` runs of channels, one for each group of the outer axis.
    """

    algorithms: tuple[Algorithm, Algorithm]

    def signature(self) -> dict[str, DType | None]:
        sizes = ("first tile", "step", "block step", "pieces", "run", "line gap", "pixel gap")
        buffers = {"input": FLOAT32, "rows": FLOAT32, "piece starts": INT32}
        return {**buffers, **dict.fromkeys(sizes), **loop_nest.signature("input tiles")}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        (corner,) = loop_nest.offsets(code, args, "input tiles", args["first tile"] + item, 1)
        height, width = (range(each.terms) for each in self.algorithms)
        changes = [partial(each.input_terms, code.fma) for each in self.algorithms]
        with code.loop(args["pieces"]) as piece:
            start = args["input"] + (corner + code.index(code.load(args["piece starts"], piece)))
            lines = [start + i * args["line gap"] for i in height]
            terms = args["rows"] + (item * args["step"] + piece * args["run"])
            for span in code.spans(args["run"]):
                grid = ([span.load(line + j * args["pixel gap"]) for j in width] for line in lines)
                for i, value in enumerate(_along_both_axes(changes, grid)):
                    span.store(terms + i * args["block step"], value)


@dataclass(frozen=True)
class OutputTransform(Kernel):
    """A work item is a tile, from the `first tile` on. Its pixels lie `down` and `across` apart.

    The `plain` kernel computes a pixel again if it has a NaN, which an infinite input may have
    caused where the plain sum has none. If tiles `leak` rounding errors from outside a pixel's
    window, so it does for a pixel that is far smaller than the terms.
    """

    algorithms: tuple[Algorithm, Algorithm]
    plain: Kernel
    leak: bool

    def signature(self) -> dict[str, DType | None]:
        sizes = ("first tile", "y row", "outputs", "height", "width", "down", "across", "parts")
        buffers = {"y": FLOAT32, **plain_arguments(self.plain.signature())}
        return {**buffers, **dict.fromkeys(sizes), **loop_nest.signature("tiles")}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, LlvmCode)
        plain = {name: args[_PLAIN + name] for name in self.plain.signature()}
        batch, top, left = loop_nest.offsets(code, args, "tiles", args["first tile"] + item, 3)
        terms, (outer, inner) = args["y"] + item * args["y row"], self.algorithms

        def pixel(i: Value, j: Value) -> tuple[Symbolic, Symbolic]:
            """Its row-major number, and whether it is in the image."""
            row, column = top + i * args["down"], left + j * args["across"]
            inside = (row < args["height"]) & (column < args["width"])
            return (batch * args["height"] + row) * args["width"] + column, inside

        def target(number: Symbolic, inside: Symbolic) -> Buffer:
            """A pixel outside the image goes over terms that have been read."""
            address = code.address(plain["y"] + number * plain["outputs"])
            return code.pointer(code.where(inside, address, code.address(terms)), FLOAT32)

        places = itertools.product(range(outer.outputs), range(inner.outputs))
        targets = [target(*pixel(i, j)) for i, j in places]
        doubts = self._store(code, plain, terms, args["outputs"], targets)
        flags: Value = sum(code.cast(doubt, INT64) << i for i, doubt in enumerate(doubts))
        with code.when(flags != 0), code.loop(len(doubts)) as i:
            number, inside = pixel(i // inner.outputs, i % inner.outputs)
            with (
                code.when(inside & ((flags >> i) & 1 != 0)),
                code.loop((number + 1) * args["parts"], number * args["parts"]) as part,
            ):
                self.plain.emit(code, plain, part)

    def _store(
        self,
        code: LlvmCode,
        plain: Mapping[str, Any],
        terms: Buffer,
        size: Symbolic,
        targets: Sequence[Buffer],
    ) -> list[Symbolic]:
        """Store each pixel from `size` sums in all. Returns whether each is in doubt."""
        height, width = (each.terms for each in self.algorithms)
        changes = [partial(each.from_terms, code.fma) for each in self.algorithms]
        clamp, gap = output_clamp(code, plain), size // (height * width)
        zeros = code.spread(code.literal(0, FLOAT32), code.width)
        term_squares, *pixel_squares = (code.variable(zeros) for _ in range(1 + len(targets)))

        def row(span: Span, i: int) -> list[Symbolic]:
            values = [span.load(terms + (i * width + j) * gap) for j in range(width)]
            if self.leak:
                total = values[0] * values[0]
                for value in values[1:]:
                    total = code.fma(value, value, total)
                term_squares.set(term_squares.get() + total)
            return values

        for span in code.spans(plain["outputs"]):
            sums = _along_both_axes(changes, (row(span, i) for i in range(height)))
            bias = span.load(plain["bias"])
            for place, total, squares in zip(targets, sums, pixel_squares, strict=True):
                y = total + bias
                squares.set(code.fma(y, y, squares.get()))
                span.store(place, clamp(y))
        gain = math.prod(map(amplification, self.algorithms))
        least = code.across("sum", term_squares.get()) / (_LARGEST_DROP * gain**2)
        least = least + least * 0.0  # NaN if it overflowed
        return [~(code.across("sum", squares.get()) >= least) for squares in pixel_squares]


@dataclass(frozen=True)
class Winograd(Kernel):
    """A work item is `part` tiles, which pass through its own scratch memory a *turn* at a time."""

    before: InputTransform
    gemm_kernel: GemmKernel
    after: OutputTransform

    def signature(self) -> dict[str, DType | None]:
        parts = self.before.signature() | self.gemm_kernel.signature() | self.after.signature()
        return parts | dict.fromkeys(("total", "part", "halo", "item rows"))

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        turn, start = args["count"], item * args["part"]
        stop = code.minimum(start + args["part"], args["total"])
        own = {
            **args,
            "rows": args["rows"] + item * args["item rows"],
            "y": args["y"] + item * turn * args["y row"],
        }
        with code.loop(stop, start, turn) as first:
            count = code.minimum(stop - first, turn)
            skipped, first_input, inputs = input_tiles(first, count, args["line"], args["halo"])
            with code.loop(inputs) as i:
                self.before.emit(code, {**own, "first tile": first_input}, i)
            blocks = (count + args["block rows"] - 1) // args["block rows"] * args["blocks"]
            with code.loop(blocks) as block:
                self.gemm_kernel.emit(code, {**own, "count": count, "skipped": skipped}, block)
            with code.loop(count) as i:
                self.after.emit(code, {**own, "first tile": first}, i)


def input_tiles(first: Value, count: Value, line: Value, halo: Value) -> tuple[Value, Value, Value]:
    """For some tiles: how many of their first line come before them, and the first input tile and
    the number of those that they need."""
    skipped = first % line
    lines = (skipped + count - 1) // line + 1
    return skipped, first + first // line * halo, count + lines * halo
