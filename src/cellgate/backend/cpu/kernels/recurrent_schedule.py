"""How a recurrent layer is cut up for vectors, caches and threads. No result depends on it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ....graph.dims import select
from ....graph.recording import always, below, clamped, larger, smaller
from ..llvm.instruction_set import InstructionSet
from ..runtime.work_split import FORK_WORK, threads_for
from .gemm import Gemm
from .packing import Packed, round_up

# In vector instructions.
_STAGE_WORK = 30  # on a vector of one gate's sums
_BARRIER_WORK, _BARRIER_WORK_EACH = 2600, 50  # in all, and for each thread that meets there
_REMOTE_LINE_WORK = 56  # to fetch a cache line of the state from another core
_STAGING_WORK, _QUANTIZING_WORK = 20, 10  # for a vector of a row; the second only if it is dynamic
_FEWEST_SLICED = 2 * _BARRIER_WORK  # in the products of one step, for slices ever to pay

_LINE = 64  # bytes
_SHORTEST_CHUNK, _WAVEFRONT_CHUNKS = 12, 16  # rows, and how many chunks a wavefront aims for


class Schedule(NamedTuple):
    """See `recurrent_kernel`."""

    share: int  # rows of a group
    block: int
    chunk: int
    slices: int
    time: int  # an estimate, in vector instructions


class Scheduler:
    """For one layer: its input product, then its others. Work is for one row and step.

    Conditions are numbers, not branches, so that one recording serves all shapes.
    """

    def __init__(
        self, products: Sequence[Gemm], packed: Sequence[Packed], cells: int, normed: bool
    ) -> None:
        """The stages of a `normed` cell need whole rows, so slices share only its products."""
        self.isa, self._cells, self._normed = products[0].isa, cells, normed
        self._products = list(zip(products, packed, strict=True))
        self._stages = _STAGE_WORK * packed[1].columns // self.isa.lanes
        rows = self.isa.block_rows
        self.work = sum(p.work(rows, each) for p, each in self._products) // rows + self._stages
        self.granule = 0  # cells that a slice has a multiple of; 0 if the layer is never sliced
        self._slicings = [1]

    @property
    def _staging(self) -> int:
        """The work of staging a row for all the products, which every slice repeats."""
        return sum(
            (_STAGING_WORK + _QUANTIZING_WORK * bool(p.form.dynamic)) * each.depth // self.isa.lanes
            for p, each in self._products
        )

    def allow_slices(self, threads: int, span: int, real: bool, targets: Sequence[int]) -> int:
        """Choose the granule, and give the span that suits it in place of this one.

        A slice is whole spans, and whole panels of each product, which has so many targets.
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
        """For one thread."""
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
        """For groups of `share` rows, whose inputs are multiplied about `rows` at a time."""
        blocks = -(-share // self.isa.block_rows)
        block = -(-share // blocks)
        chunk = clamped(rows // block, 1, steps)
        part, whole = 1, 1
        if slices > 1:
            whole = -(-self._cells // self.granule)
            part = -(-whole // slices)
        (products, packed), *recurrent = self._products
        step = products.work(block * chunk, packed, part, whole) // chunk
        step += sum(p.work(block, each, part, whole) for p, each in recurrent)
        step += block * (self._stages if self._normed else self._stages * part // whole)
        step += block * self._staging
        if slices > 1:
            barrier = (_BARRIER_WORK + slices * _BARRIER_WORK_EACH) * (1 + self._normed)
            for products, each in recurrent:
                remote = each.depth * products.form.source.itemsize * (slices - 1) // slices
                step += barrier + block * (_REMOTE_LINE_WORK * remote // _LINE)
        return Schedule(share, block, chunk, slices, blocks * steps * step)

    def most_rows(self, steps: int, batch: int) -> tuple[int, int]:
        """Of a block and of a chunk, in any schedule."""
        return smaller(batch, self.isa.block_rows), smaller(steps * batch, self.isa.block_rows)


def stage_span(isa: InstructionSet, real: bool, cells: int) -> int:
    """How many cells a stage takes at once. Each turn of its loop waits out the equations' latency,
    which costs about as much as one more vector of cells."""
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
