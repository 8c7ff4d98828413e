"""How a recurrent layer is tiled for vectors, caches and threads. No result depends on it.

The choice comes from a cost model, whose constants were fitted to timings on 4 and 8 cores.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from .....graph.dims import select
from .....graph.recording import always, below, clamped, larger, smaller
from ...llvm.instruction_set import InstructionSet
from ...runtime.work_split import FORK_WORK, threads_for
from ..matmul.gemm import Gemm
from ..matmul.packing import Packed, round_up
from .memory import SPLIT_ELEMENTS, SPLIT_SLICES

# Times, in vector instructions.
_STAGE_WORK = 30  # for the equations, on a vector of one gate's sums
_BARRIER_WORK, _BARRIER_WORK_EACH = 2600, 50  # for a barrier, and for each of its threads
_REMOTE_LINE_WORK = 64  # to fetch a cache line of the state from another core
_STAGING_WORK, _QUANTIZING_WORK = 20, 10  # for a vector of a row; the second only if it is dynamic
_FEWEST_SLICED = 2 * _BARRIER_WORK  # a step with less work in its products is never sliced

_LINE = 64  # bytes
# Layers with larger matrices push each other out of the shared cache if they run at the same time.
_MOST_SHARED = 8 << 20
# A wavefront aims for this many chunks, each of at least so many rows of inputs.
_WAVEFRONT_CHUNKS, _SHORTEST_CHUNK = 16, 12


class Schedule(NamedTuple):
    """The sizes of the loops in `kernel.py`."""

    share: int  # rows of a group
    block: int  # rows that go through the time loop together
    chunk: int  # steps whose inputs are multiplied at once
    slices: int  # threads that split the cells of a group
    time: int  # an estimate, in vector instructions


class Scheduler:
    """Chooses the schedules of one layer. Its `work` is the time for one row and step.

    As in `work_split`, conditions on the input's shape are computed as numbers, not with `if`.
    """

    def __init__(
        self,
        products: Sequence[Gemm],
        packed: Sequence[Packed],
        cells: int,
        normed: bool,
        triangular: bool,
    ) -> None:
        """The input's product comes first. The stages of a `normed` cell are never sliced.

        A `triangular` layer reads its recurrent matrix once for two steps, unless it is sliced.
        """
        self.isa, self._cells, self._normed = products[0].isa, cells, normed
        self._triangular = triangular and packed[1].data.size <= _MOST_SHARED
        self._products = list(zip(products, packed, strict=True))
        self._stages = _STAGE_WORK * packed[1].columns // self.isa.lanes
        rows = self.isa.block_rows
        self.work = sum(p.work(rows, each) for p, each in self._products) // rows + self._stages
        self.granule = 0  # cells that a slice has a multiple of; 0 if the layer is never sliced
        self._slicings = [1]  # the numbers of slices that are worth trying

    def allow_slices(self, threads: int, span: int, real: bool, targets: Sequence[int]) -> int:
        """Choose the granule, and return a span that suits it, to use in place of `span`.

        A slice must consist of whole spans, and of whole panels of each product. `targets` says how
        many gates each product is for, and `real` whether the cell works in float.
        """
        isa = self.isa
        if threads == 1 or sum(p.work(1, each) for p, each in self._products) < _FEWEST_SLICED:
            return span
        vectors = (products.isa.tile_vectors for products, _ in self._products)
        panels = isa.lanes * math.lcm(*map(lambda v, t: v // math.gcd(v, t), vectors, targets))
        vector, width = _vector(isa, real), -(-self._cells // threads)
        if self._normed:  # the order of its sums depends on the span
            self.granule = panels
        else:
            spans = range(span, min(span, 2 * isa.lanes) - 1, -vector)
            span = min(spans, key=lambda span: round_up(width, math.lcm(span, panels)))
            self.granule = math.lcm(span, panels)
        units = -(-self._cells // self.granule)
        self._slicings = sorted({-(-units // -(-units // n)) for n in range(1, threads + 1)})
        return span

    def alone(self, steps: int, batch: int) -> Schedule:
        """The schedule for one thread."""
        return self._cut(steps, batch, 1, self.isa.block_rows)

    def schedule(self, steps: int, batch: int, threads: int, wavefront: int) -> Schedule:
        """The fastest split of up to `threads` into groups of rows by slices of cells.

        Groups never wait for each other, but each reads all the weights. Slices meet at every
        step, but each keeps its part of the weights in its own cache.
        """
        rows = self.isa.block_rows
        if wavefront:  # the next layer starts a chunk late, so chunks are short
            least = round_up(_SHORTEST_CHUNK, self._products[0][0].full_rows)
            rows = clamped(steps * batch // (_WAVEFRONT_CHUNKS * least) * least, least, rows)
        best = self._cut(steps, batch, 1, rows)
        most, threads = threads, threads_for(self.alone(steps, batch).time, threads)
        for slices in self._slicings:
            if always(below(most, slices), 1):
                break
            groups = larger(threads // slices, 1)
            other = self._cut(steps, -(-batch // groups), slices, rows)
            other = other._replace(time=other.time + FORK_WORK)
            better = below(slices - 1, threads) * below(other.time, best.time)
            best = Schedule(*(select(better, a, b) for a, b in zip(other, best, strict=True)))
        return best

    def _cut(self, steps: int, share: int, slices: int, rows: int) -> Schedule:
        """The schedule for groups of `share` rows, with about `rows` rows of inputs in a chunk."""
        blocks = -(-share // self.isa.block_rows)
        block = -(-share // blocks)
        chunk = clamped(rows // block, 1, steps)
        part, whole = 1, 1  # the fraction of the cells in the largest slice
        if slices > 1:
            whole = -(-self._cells // self.granule)
            part = -(-whole // slices)
        (products, packed), *recurrent = self._products
        step = products.work(block * chunk, packed, part, whole) // chunk
        span = 2 if self._triangular and slices == 1 else 1
        step += sum(p.work(span * block, each, part, whole) for p, each in recurrent) // span
        step += block * (self._stages if self._normed else self._stages * part // whole)
        step += block * self._staging(products, packed)
        step += sum(self._gathering(p, each, block, slices) for p, each in recurrent)
        return Schedule(share, block, chunk, slices, blocks * steps * step)

    def _staging(self, gemm: Gemm, packed: Packed) -> int:
        """The time to stage one row for a product."""
        each = _STAGING_WORK + _QUANTIZING_WORK * bool(gemm.form.dynamic)
        return each * packed.depth // self.isa.lanes

    def _gathering(self, gemm: Gemm, packed: Packed, rows: int, slices: int) -> int:
        """The time for a slice to get these rows of the state ready; see `memory.py`."""
        if slices == 1:
            return rows * self._staging(gemm, packed)
        barrier = _BARRIER_WORK + slices * _BARRIER_WORK_EACH
        as_bytes = _REMOTE_LINE_WORK * packed.depth * (slices - 1) // (slices * _LINE)
        time = rows * (as_bytes * gemm.form.source.itemsize + self._staging(gemm, packed))
        if gemm.form.dynamic and slices >= SPLIT_SLICES:
            splits = below(slices - 1, rows) * below(SPLIT_ELEMENTS - 1, rows * packed.depth)
            time = select(splits, time // slices + barrier + rows * as_bytes, time)
        return time + barrier * (1 + self._normed)

    def most_rows(self, steps: int, batch: int) -> tuple[int, int]:
        """The most rows that a block and a chunk have in any schedule, which sizes the scratch."""
        return smaller(batch, self.isa.block_rows), smaller(steps * batch, self.isa.block_rows)


def stage_span(isa: InstructionSet, real: bool, cells: int) -> int:
    """How many cells a stage takes in one iteration of its loop.

    Each iteration waits out the equations' latency, which costs as much as one more vector.
    """
    vector = _vector(isa, real)
    most = isa.float_stage_vectors if real else isa.stage_vectors
    spans = (vector * count for count in range(1, most + 1))
    return min(spans, key=lambda span: -(-cells // span) * (span + vector))


def interleaved_rows(isa: InstructionSet, real: bool, cells: int, span: int) -> tuple[int, int]:
    """How many rows a stage takes at once, and the span of each.

    A row with few cells has too little independent work to hide the equations' latency.
    """
    span = isa.lanes if cells <= isa.lanes else span
    room = isa.stage_vectors * _vector(isa, real) // span if isa.stage_vectors > 1 else 1
    return max(count for count in (1, 2, 4) if count <= max(room, 1)), span


def _vector(isa: InstructionSet, real: bool) -> int:
    """The cells in one register. Integer stages work mostly in int16."""
    return isa.lanes if real else 2 * isa.lanes
