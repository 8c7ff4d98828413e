"""The product of one row with a packed matrix.

Weights are packed in *panels* of four columns. A panel holds, for each group of the depth, the
group's weights of each column in turn. Most rows are first *staged*: converted to the element type
that the microkernel reads, in a buffer that is padded to whole groups. The padding meets zero
weights.

The row's zero point is folded into the bias. The bias, the weights' zero points and the scales of a
dynamic product are applied when a sum is read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...arithmetic import dynamic
from ...arithmetic.primitives import Value
from ...graph import Array, DType
from ...graph.tensor import FLOAT32, INT8, INT16, INT32
from ...lowering.matrix import Form, Matrix
from ..kernels.accumulators import Accumulator
from ..kernels.code import Buffer, Symbolic
from ..kernels.conv import row_scale
from .code import PANEL, EmbeddedCode


class Run(NamedTuple):
    """Adjacent elements of a row that is to be staged."""

    source: Buffer
    start: Value  # position in the row
    length: Value


class StagedRow(NamedTuple):
    elements: Buffer
    scale: Symbolic | None  # of a dynamic product
    total: Symbolic | None  # of the elements, if the weights have zero points


@dataclass(frozen=True)
class RowProduct:
    form: Form
    depth: int
    operand: DType
    group: tuple[int, ...]
    biased: bool
    in_place: bool  # the row is read where it lies, at any alignment, and is not staged

    @staticmethod
    def of(matrix: Matrix, core: type[EmbeddedCode], avoid_copy: bool = False) -> RowProduct:
        """Staging can make the microkernel faster. `avoid_copy` gives that up to save RAM."""
        form, depth = matrix.form, matrix.weights.shape[-1]
        operand, biased = core.operand(form), bool(matrix.bias.any() or matrix.source_zero)
        in_place = operand == form.source and len(core.group(operand)) == 1
        if avoid_copy and form.source in (INT8, INT16) and depth >= len(core.group(form.source)):
            operand, in_place = form.source, True
        return RowProduct(form, depth, operand, core.group(operand), biased, in_place)

    @property
    def padded_depth(self) -> int:
        return self.depth + -self.depth % len(self.group)

    @property
    def row_bytes(self) -> int:
        return self.padded_depth * self.operand.itemsize

    @property
    def sum_type(self) -> DType:
        return INT32 if self.form.integer else FLOAT32

    def signature(self) -> dict[str, DType | None]:
        """The arrays that `pack` returns. All but the weights have an element for each column."""
        form = self.form
        found: dict[str, DType | None] = {"weights": INT8 if form.integer else FLOAT32}
        found |= {"bias": form.result} if self.biased else {}
        found |= {"zeros": INT32} if form.offset_weights else {}
        return found | ({"scales": FLOAT32} if form.dynamic else {})

    def pack(self, matrix: Matrix, columns: Array) -> dict[str, Array]:
        """`columns` lists whole panels, by position in [targets * width]. -1 is a zero column."""

        def chosen(array: Array) -> Array:
            flat = array.reshape(-1, *array.shape[2:])
            return np.concatenate([flat, np.zeros_like(flat[:1])])[columns]

        weights, zeros, bias = map(chosen, (matrix.weights, matrix.weight_zero, matrix.bias))
        if self.form.source != FLOAT32:
            sums = weights.sum(-1, dtype=np.int32) - self.depth * zeros
            bias = bias - np.int32(matrix.source_zero) * sums
        # In place, the last group ends with the row, and so overlaps the one before it.
        gap = self.depth - self.depth % len(self.group) if self.in_place else self.depth
        weights = np.insert(weights, [gap] * (self.padded_depth - self.depth), 0, axis=1)
        grouped = weights.reshape(len(columns) // PANEL, PANEL, -1, len(self.group))
        panels = grouped[..., list(self.group)].swapaxes(1, 2).ravel()
        arrays = {"weights": panels, "bias": bias, "zeros": zeros, "scales": chosen(matrix.scales)}
        return {name: arrays[name] for name in self.signature()}

    def stage(
        self, code: EmbeddedCode, runs: Callable[[], Iterator[Run]], row: Buffer
    ) -> StagedRow:
        """Copy the runs into `row`. `runs` may write loops, and may be called twice."""
        scale = None
        if self.form.dynamic:
            values = (
                span.keep(span.load(run.source), 0.0)
                for run in runs()
                for span in code.spans(run.length)
            )
            scale = row_scale(code, self.form, values)
        for run in runs():
            for span in code.moving_spans(run.length, FLOAT32 if scale else self.operand):
                x = span.load(run.source)
                if scale:
                    x = code.cast(dynamic.quantize(code, x, scale), INT32)
                    x = x - code.cast(scale.zero_point, INT32)
                span.store(row + run.start, code.cast(x, self.operand))
        return StagedRow(row, scale.scale if scale else None, self._total(code, row))

    def stage_vector(self, code: EmbeddedCode, source: Buffer, row: Buffer | None) -> StagedRow:
        """Stage adjacent elements. Without a `row` they stay in place."""
        if row is None:
            return StagedRow(source, None, self._total(code, source))
        return self.stage(code, lambda: iter([Run(source, 0, self.depth)]), row)

    def _total(self, code: EmbeddedCode, row: Buffer) -> Symbolic | None:
        if not self.form.offset_weights:
            return None
        total = Accumulator(code, "sum", INT32)
        for span in code.spans(self.depth):
            total.add(code.cast(span.load(row), INT32), span)
        return total.whole

    def multiply(
        self, code: EmbeddedCode, row: StagedRow, weights: Buffer, panels: Value, sums: Buffer
    ) -> None:
        """Write the raw sums of one or more panels, through a function that layers share."""
        name = f"multiply_{self.operand}_{self.depth}{'_in_place' * self.in_place}"
        if name not in code.subroutines:
            code.subroutines.add(name)
            signature = {"row": self.operand, "weights": weights.dtype, "panels": None}
            with code.function(name, {**signature, "sums": self.sum_type}) as args:
                with code.loop(args["panels"]) as panel:
                    first = args["weights"] + panel * (PANEL * self.padded_depth)
                    for i, total in enumerate(self._microkernel(code, args["row"], first)):
                        code.store(args["sums"], panel * PANEL + i, total)
        code.invoke(name, [row.elements, weights, panels, sums])

    def _microkernel(self, code: EmbeddedCode, row: Buffer, panel: Buffer) -> list[Symbolic]:
        size, unroll = len(self.group), code.unroll
        groups, rest = divmod(self.depth if self.in_place else self.padded_depth, size)
        turns = groups // unroll if groups >= 2 * unroll else 0

        def add(sums: list[Symbolic], start: Value, count: int) -> list[Symbolic]:
            elements, weights = row + start, panel + start * PANEL
            for k in range(0, count * size, size):
                sums = code.multiply_add(sums, elements + k, weights + k * PANEL, not self.in_place)
            return sums

        sums = [code.literal(0, self.sum_type)] * PANEL
        if turns:
            totals = [code.variable(first) for first in sums]
            with code.loop(turns) as turn:
                sums = add([total.get() for total in totals], turn * (unroll * size), unroll)
                for total, value in zip(totals, sums, strict=True):
                    total.set(value)
            sums = [total.get() for total in totals]
        sums = add(sums, turns * unroll * size, groups - turns * unroll)
        if not rest:
            return sums
        last = panel + groups * size * PANEL
        return code.multiply_add(sums, row + (self.depth - size), last, False)

    def result(
        self, code: EmbeddedCode, row: StagedRow, sums: Symbolic, read: Callable[[str], Symbolic]
    ) -> Symbolic:
        """The product's result from raw sums. `read` loads their columns of a packed array."""
        if row.total is not None:
            sums = sums - read("zeros") * row.total
        if row.scale is not None:
            sums = code.cast(sums, FLOAT32) * (row.scale * read("scales"))
        return sums + read("bias") if self.biased else sums


def tiled_columns(targets: list[int], width: int, tile: int) -> Array:
    """The column order for `pack`: tile after tile, each with `tile` columns of every target."""
    positions = np.arange(width + -width % tile).reshape(-1, 1, tile)
    starts = np.array(targets)[:, None] * width
    return np.where(positions < width, starts + positions, -1).ravel()
