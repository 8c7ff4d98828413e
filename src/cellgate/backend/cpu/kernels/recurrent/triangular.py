"""A float recurrence that reads only half of its matrix at each step.

With few rows, a step is bound by reading the recurrent matrix, each weight of which is used once.
Cut the cells into *bands*, and so the matrix into blocks: those on the diagonal, a lower triangle
and an upper triangle. Each gate's sum is computed as

    (lower @ h + upper @ h) + diagonal @ h

A step that updates the bands in ascending order has, on reaching a band, both the old and the new
h of all the bands before it. That is all that the band's part of the lower triangle multiplies, so
one pass over those weights gives their sums for this step and for the next. The next step goes in
descending order, and does the same with the upper triangle. Sparse solvers know this as the
forward-backward matrix power kernel. An ascending step also multiplies a band's new h by its block
of the diagonal, which is then still in the cache, so the next step need not read that either.

A step that gets no sums from the one before computes both triangles. The three sums are the same
either way, so the bits do not depend on chunks, rows or threads.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .....arithmetic.cell import Stage, Summary, Width
from .....graph import Array, DType
from .....graph.tensor import FLOAT32, INT64
from .....lowering.matrix import Matrix
from .....lowering.recurrence import Recurrence
from ....kernels.code import Buffer, Code, Symbolic
from ...llvm.code import LlvmCode
from ...llvm.instruction_set import InstructionSet
from ..matmul.gemm import Gemm
from ..matmul.packing import Packed, aligned_bytes, round_up
from .kernel import RecurrentKernel, TimeLoop
from .slices import WIDTHS, has_summary

_LOWER, _UPPER, _DIAGONAL = _PARTS = range(3)
_BANDS = 8  # at least; more would read less of the diagonal, but in shorter loops


def band_width(isa: InstructionSet, recurrence: Recurrence) -> int:
    """The cells of a band, or 0 if the layer keeps its matrix whole.

    Rounding depends on this, so it follows from the layer alone, whatever its input's shape.
    """
    cell, cells = recurrence.cell, recurrence.widths["cells"]
    first, *others = recurrence.matrices
    if others or first.form.integer or has_summary(cell):
        return 0
    # Where the second-level cache holds the matrix, bands save about a fifth on one long sequence,
    # but their shorter loops slow down batches and single steps.
    if 4 * len(first.parts) * cells**2 <= isa.cache_bytes * 3 // 4:
        return 0
    if recurrence.widths["outputs"] != cells or isinstance(cell.phases[0], Stage):
        return 0
    unit = isa.lanes * math.lcm(4, isa.tile_vectors)  # whole panels, and whole spans of a stage
    return unit * max(1, cells // (_BANDS * unit))


def pack_triangles(gemm: Gemm, matrix: Matrix, band: int) -> tuple[Packed, Array]:
    """Each part of each band as a matrix of its own, and the byte offsets as [bands, parts]."""
    targets, cells, lanes = len(matrix.parts), len(matrix.parts[0]), gemm.isa.lanes
    starts = range(0, cells, band)

    def block(number: int, part: int) -> Matrix:
        own = slice(starts[number], starts[number] + band)
        depth = (slice(own.start), slice(own.stop, None), own)[part]
        bias = matrix.bias[:, own]
        return dataclasses.replace(
            matrix,
            parts=[weights[own, depth] for weights in matrix.parts],
            bias=bias if part == _DIAGONAL else np.zeros_like(bias),
        )

    def panels(width: int) -> int:
        count: int = -(-targets * round_up(width, lanes) // gemm.panel_columns)
        return count

    # In the order in which they are read, for the prefetchers.
    numbers = range(len(starts))
    order = [(n, part) for n in numbers for part in (_LOWER, _DIAGONAL)]
    order += [(n, _UPPER) for n in reversed(numbers)]
    shapes = (block(*key).parts[0].shape for key in order)
    ends = np.cumsum([0, *(panels(width) * gemm.panel_bytes(depth) for width, depth in shapes)])
    data, offsets = aligned_bytes(ends[-1]), np.zeros((len(starts), len(_PARTS)), np.int64)
    for key, start, end in zip(order, ends, ends[1:], strict=False):
        offsets[key] = start
        if block(*key).parts[0].size:
            data[start:end] = gemm.pack(block(*key), lanes).data
    return Packed(data, cells, panels(cells), panels(cells) * gemm.panel_columns), offsets


@dataclass(frozen=True)
class TriangularKernel(RecurrentKernel):
    """A record has two halves of one layout, which a product takes as two rows.

    The first half has the new h and the sums for the next step, and the second has the old h and
    the sums for this step. `lower` and `upper` say where those sums are.
    """

    def signature(self) -> dict[str, DType | None]:
        return {
            **super().signature(),
            "offsets": INT64,
            **dict.fromkeys(("band", "lower", "upper")),
        }

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, LlvmCode)
        _TriangularLoop(self, code, args, item).emit()


class _TriangularLoop(TimeLoop):
    def multiply(self, product: int, live_rows: Symbolic, /, **arguments: Any) -> None:
        """`run_stages` does the recurrent product, between the stages of the bands."""
        if product == 0:
            super().multiply(product, live_rows, **arguments)

    def run_stages(
        self, stages: Sequence[Stage | Summary], step: Symbolic, rows: Symbolic, skipped: Symbolic
    ) -> None:
        code, args, band = self.code, self.args, self.args["band"]
        source, half = self.phases[1].source, args["record_bytes"] >> 1
        with code.loop(rows) as row:
            new = self.vector(row, source)
            self.copy(new, new + half // new.dtype.itemsize, 0, args["cells"])

        # A slice lacks the other slices' new h, so it computes both triangles at every step.
        alone = self.slices == 1
        inherits = alone & (step > self.chunk_start)
        looks_ahead = alone & (step + 1 < self.chunk_stop)
        descends = step & 1 != 0
        # Slices read every weight at each step, so they start with those that are still cached.
        self.backward = descends & ~alone
        near = code.where(descends, code.index(_UPPER), _LOWER)  # the bands that are updated first
        far = _LOWER + _UPPER - near
        self.near_sums = code.where(descends, args["upper"], args["lower"])
        self.far_sums = code.where(descends, args["lower"], args["upper"])
        old = self.operand(1) + half

        start, stop = self.cut("cells")
        first, last = start // band, (stop + band - 1) // band
        with code.loop(code.where(start < stop, last, first), first) as i:
            number = code.where(descends, first + last - 1 - i, i)
            self.band = code.maximum(number * band, start), code.minimum((number + 1) * band, stop)
            with code.when(~inherits):
                self.multiply_block(number, far, old, self.far_sums, rows, 2 * half)
            # To look ahead, take both halves of each record as rows; otherwise only the second.
            skip = code.where(looks_ahead, 0, half)
            count = code.where(looks_ahead, 2 * rows, rows)
            self.multiply_block(
                number, near, self.operand(1) + skip, self.near_sums + skip, count, half + skip
            )
            diagonal = number, code.index(_DIAGONAL)
            with code.when(~(inherits & descends)):
                self.multiply_block(*diagonal, old, args["sums 1"], rows, 2 * half)
            super().run_stages(stages, step, rows, skipped)
            with code.when(looks_ahead & ~descends):
                self.multiply_block(*diagonal, self.operand(1), args["sums 1"], rows, 2 * half)

    def multiply_block(
        self,
        number: Symbolic,
        part: Symbolic,
        rows: Buffer,
        sums: Symbolic,
        count: Symbolic,
        stride: Symbolic,
    ) -> None:
        """Multiply `count` rows by one part of a band, and store the sums at that place of each."""
        code, args, gemm = self.code, self.args, self.products[1]
        targets, across = len(self.phases[1].targets), gemm.panel_columns
        start = number * args["band"]
        stop = code.minimum(start + args["band"], args["cells"])
        low = code.where(part == _LOWER, 0, code.where(part == _UPPER, stop, start))
        high = code.where(part == _LOWER, start, code.where(part == _UPPER, args["cells"], stop))
        first, last = (round_up(n - start, code.isa.lanes) * targets for n in self.band)
        gemm.store_sums(
            code,
            rows=code.view(rows, FLOAT32) + low,
            row_stride=stride,
            count=count,
            weights=args["weights 1"] + code.load(args["offsets"], len(_PARTS) * number + part),
            depth=high - low,
            first=first // across,
            last=(last + (across - 1)) // across,
            sums=code.view(self.scratch + sums, FLOAT32) + start * targets,
            sum_stride=stride >> 2,
            backward=self.backward,
        )

    def stage_ranges(self) -> dict[Width, tuple[Symbolic, Symbolic]]:
        return dict.fromkeys(WIDTHS, self.band)

    def product_sums(self, row: Symbolic, product: int) -> list[Buffer]:
        record = self.scratch + row * self.args["record_bytes"]
        places = self.near_sums + (self.args["record_bytes"] >> 1), self.far_sums
        triangles = [self.code.view(record + place, FLOAT32) for place in places]
        return [*triangles, *super().product_sums(row, product)]
