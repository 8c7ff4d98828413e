"""The schedules of the persistent kernel, and the cost model that chooses one.

A *group* of thread blocks, one on each of some multiprocessors, takes a few rows of the batch
through all their steps. Each block keeps the weights of a *slice* of the cells: in registers, then
in shared memory, and what fits in neither is read again at each step. Larger groups hold more and
multiply sooner, but their blocks have to pass the state to each other at every step. They do that
through each other's shared memory if the group is a thread block cluster, and else by polling.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from ....arithmetic.cell import Cell, Phase, Product, Stage, Width
from ..kernels import tables
from ..kernels.limits import Limits
from ..kernels.product import ceil_div
from .fragments import TILE_COLUMNS, TILE_ROWS, OperandFormat, spread_of
from .ptx import WARP

MAX_BURST = 8  # the most loads that a thread polls with at once
_HEIGHTS = ((1, 1), (2, 1), (4, 1), (8, 1), *itertools.product((16, 32, 64), (1, 2)))  # rows, tall
_MOST_FRAGMENTS = 600  # for each thread; the code has a line for each
_TABLE_BYTES = 2 * tables.SHARED_COUNT


@dataclass(frozen=True)
class LayerShape:
    """What a schedule needs to know of a layer."""

    cell: Cell
    cells: int
    outputs: int
    operands: tuple[OperandFormat, ...]  # of each product

    @property
    def integer(self) -> bool:
        return self.operands[0].integer

    def width(self, name: Width) -> int:
        return self.cells if name == "cells" else self.outputs

    def extent(self, name: Width) -> int:
        """A width in whole 16-byte words of the exchange."""
        extent: int = ceil_div(self.width(name), 8) * 8
        return extent

    @property
    def suits_clusters(self) -> bool:
        """Clusters pass on the float state of one product, and no sums."""
        return not self.integer and len(self.products) == 1 and not self.sums

    @cached_property
    def phases(self) -> tuple[Phase, ...]:
        return self.cell.phases

    @cached_property
    def products(self) -> list[Product]:
        return [phase for phase in self.phases if isinstance(phase, Product)]

    @cached_property
    def sums(self) -> list[Stage]:
        return [phase for phase in self.phases if isinstance(phase, Stage) and phase.sums]


@dataclass(frozen=True)
class WarpTile:
    """One warp's tile of one product."""

    operands: OperandFormat
    spread: int  # columns for each cell
    splits: int  # the split-K factor: warps along the depth; the others lie along the columns
    column_tiles: int
    depth_tiles: int
    pitch: int  # from one row's sums to the next in shared memory

    @property
    def fragments(self) -> int:
        return self.column_tiles * self.depth_tiles * self.operands.planes

    @property
    def source_pitch(self) -> int:
        """The bytes from row to row. An odd number of tiles avoids bank conflicts."""
        return (self.splits * self.depth_tiles | 1) * self.operands.tile_bytes


@dataclass(frozen=True)
class Schedule:
    """A way to run a layer on a group of thread blocks."""

    shape: LayerShape
    blocks: int  # of a group
    rows: int  # that a group can take at a time
    threads: int  # in a thread block
    splits: tuple[int, ...]  # see `WarpTile`
    shared_bytes: int  # that a thread block may use
    row_tiles: int = 1  # tiles of rows in one pass over the weights
    clustered: bool = False  # whether the group is a thread block cluster

    @property
    def polls(self) -> bool:
        return self.blocks > 1 and not self.clustered

    def groups_at_once(self, limits: Limits) -> int:
        return (
            limits.clusters[self.blocks - 2]
            if self.clustered
            else limits.multiprocessors // self.blocks
        )

    @property
    def passes(self) -> int:
        passes: int = ceil_div(self.rows, self.row_tiles * TILE_ROWS)
        return passes

    @property
    def burst(self) -> int:
        """Polling loads in flight. With several passes fewer suffice, which saves registers."""
        return MAX_BURST // 2 if self.passes > 1 else MAX_BURST

    def slice(self, width: Width) -> int:
        """The cells or outputs of one block."""
        unit = 4 if self.clustered else 2
        size: int = ceil_div(self.shape.extent(width), unit * self.blocks) * unit
        return size

    def rows_at_once(self, width: Width) -> int:
        """The rows that a block's threads cover at once in an elementwise stage."""
        return min(self.rows, 1 << (self.threads // self.slice(width)).bit_length() - 1)

    def rows_per_thread(self, width: Width) -> int:
        rows: int = ceil_div(self.rows, self.rows_at_once(width))
        return rows

    @property
    def folded(self) -> bool:
        """Whether both halves of a few float rows share one tile, which saves an instruction."""
        return self.rows <= TILE_ROWS // 2 and self.shape.operands[0].planes == 2

    @property
    def span(self) -> int:
        """Tiles of depth that a warp gets with one load from the exchange."""
        return max(1, TILE_ROWS // (self.rows << self.folded))

    @cached_property
    def warp_tiles(self) -> list[WarpTile]:
        shape, warp_tiles = self.shape, []
        for phase, operands, splits in zip(
            shape.products, shape.operands, self.splits, strict=True
        ):
            spread, across = (
                spread_of(len(phase.targets)),
                self.threads // WARP // splits,
            )
            columns = ceil_div(self.slice(phase.width) * spread, TILE_COLUMNS * across)
            depth = ceil_div(
                shape.width(shape.cell.vectors[phase.source].width), operands.depth * splits
            )
            warp_tiles.append(
                WarpTile(
                    operands, spread, splits, columns, depth, across * columns * TILE_COLUMNS + 4
                )
            )
        return warp_tiles

    @cached_property
    def fragments(self) -> int:
        return sum(share.fragments for share in self.warp_tiles)

    @cached_property
    def in_registers(self) -> int:
        """The fragments that a thread keeps in registers, after what its other work needs."""
        integer = self.shape.integer
        burst = (
            min(
                self.burst,
                self.row_tiles
                * max(ceil_div(share.depth_tiles, self.span) for share in self.warp_tiles),
            )
            * self.polls
        )
        sums = 4 * max(4, *(self.row_tiles * share.column_tiles for share in self.warp_tiles))
        row = len(self.shape.cell.vectors) + (5 if integer else 7)
        others = 52 + sums + burst * (6 if integer else 8) + self.rows_per_thread("cells") * row
        return min(self.fragments, (min(255, 65536 // self.threads) - others) // 4)

    @cached_property
    def working_bytes(self) -> int:
        """The shared memory for everything but weights and tables."""
        total = sum(4 * share.splits * self.rows * share.pitch for share in self.warp_tiles)
        if not self.polls:
            rows = max(self.rows, TILE_ROWS) * (1 + self.clustered)
            total += sum(rows * share.source_pitch for share in self.warp_tiles)
        for stage in self.shape.sums:
            size = len(stage.sums) * stage.sums[0][1].itemsize
            total += size * self.rows * (self.slice(stage.width) + 2)
        return total + 256

    @cached_property
    def in_shared(self) -> int:
        room = self.shared_bytes - self.working_bytes
        if self.shape.integer and room >= _TABLE_BYTES:
            room -= _TABLE_BYTES
        room //= 16 * self.threads
        return min(self.fragments - self.in_registers, room)

    @cached_property
    def fragment_slots(self) -> list[int]:
        """For each fragment in the order of use, its slot: the first slots are registers, the next
        shared memory, and the rest global memory. They are interleaved so that loads overlap
        MMAs."""
        ends = (0, self.in_registers, self.in_registers + self.in_shared, self.fragments)
        homes = [range(*pair) for pair in itertools.pairwise(ends)]
        mixed = sorted((i / len(home), rank) for home in homes for i, rank in enumerate(home))
        return [rank for _, rank in mixed]

    @property
    def spare_bytes(self) -> int:
        return self.shared_bytes - self.working_bytes - 16 * self.threads * self.in_shared

    def step_time(self, rows: int) -> float:
        """Nanoseconds for one step of a group. The factors are fitted to timings on an H200."""
        warps, passes = self.threads // WARP, ceil_div(rows, self.row_tiles * TILE_ROWS)
        tiles, shared = passes * self.row_tiles, self.polls
        synchronizing = 410 + 1.5 * self.blocks if shared else 110 + 4 * warps
        if self.blocks == 1 and not self.shape.integer:
            synchronizing += 40
        total = synchronizing * (len(self.warp_tiles) + len(self.shape.sums))
        for share in self.warp_tiles:
            instructions = share.operands.instructions(self.folded) * share.column_tiles
            total += 0.6 * warps * instructions * share.depth_tiles * tiles
            total += 0.033 * share.splits * share.pitch * rows  # the warps' sums
            if self.clustered:
                planes = share.operands.planes
                total += 85 + self.blocks * (2 + 0.009 * rows * self.shape.cells * planes)
                total += 3.9 * share.depth_tiles * tiles * (planes - self.folded)
            elif shared:
                bursts = ceil_div(
                    ceil_div(share.depth_tiles, self.span) * self.row_tiles, self.burst
                )
                total += 60 * bursts * passes + share.depth_tiles * (
                    12 * tiles + 0.6 * warps * rows
                )
                total += 1.1 * (warps // share.splits - 1) * self.blocks  # polls of one word
        streamed = self.fragments - self.in_registers - self.in_shared
        total += (self.in_shared + 5.5 * streamed) * warps * passes
        element = (130 if self.spare_bytes >= _TABLE_BYTES else 550) if self.shape.integer else 87
        busy = ceil_div(min(rows, self.rows_at_once("cells")) * self.slice("cells"), 4 * WARP)
        return float(total + (element * busy + 32) * self.rows_per_thread("cells"))

    @property
    def fits(self) -> bool:
        return (
            max(self.slice("cells"), self.slice("outputs")) <= self.threads
            and self.fragments <= _MOST_FRAGMENTS
            and self.working_bytes <= self.shared_bytes
            and self.in_registers > 0
        )


@dataclass(frozen=True)
class BatchSplit:
    """A batch shared out between as many groups as can all run at once."""

    schedule: Schedule
    groups: int
    rows: int  # that a group takes at a time
    rounds: int  # how often it does so

    @staticmethod
    def of(schedule: Schedule, batch: int, limits: Limits) -> BatchSplit:
        each = ceil_div(batch, schedule.groups_at_once(limits))
        rounds = ceil_div(each, schedule.rows)
        rows = ceil_div(each, rounds)
        return BatchSplit(schedule, ceil_div(batch, rows * rounds), rows, rounds)

    @property
    def step_time(self) -> float:
        return self.rounds * self.schedule.step_time(self.rows)


def schedules(shape: LayerShape, batch: int, limits: Limits) -> Iterator[Schedule]:
    """The candidate schedules that fit the device."""
    extent, multiprocessors = shape.extent("cells"), limits.multiprocessors
    wanted = (
        1,
        2,
        4,
        8,
        16,
        32,
        64,
        max(1, multiprocessors // 3),
        max(1, multiprocessors // 2),
        multiprocessors,
    )

    def sizes(wanted: Iterable[int]) -> list[int]:
        """Slices are whole tiles of columns, which may leave a group with fewer blocks."""
        return sorted({ceil_div(extent, ceil_div(extent, 4 * n) * 4) for n in wanted})

    clusters = [n for n, count in enumerate(limits.clusters, 2) if count and shape.suits_clusters]
    forms = [
        (1, 512, False),
        *((n, 256, False) for n in sizes(n for n in wanted if n <= multiprocessors)),
    ]
    forms += [(n, 256, True) for n in sizes(clusters) if n in clusters]
    for blocks, threads, clustered in forms:
        all_splits = itertools.product((1, 2, 4, 8), repeat=len(shape.products))
        for (rows, row_tiles), splits in itertools.product(_HEIGHTS, all_splits):
            local = limits.tuned_shared_bytes
            schedule = Schedule(shape, blocks, rows, threads, splits, local, row_tiles, clustered)
            if rows < 2 * ceil_div(batch, schedule.groups_at_once(limits)) and schedule.fits:
                yield schedule


@functools.lru_cache(256)
def _best(shape: LayerShape, batch: int, limits: Limits) -> Schedule | None:
    def time(schedule: Schedule) -> float:
        return BatchSplit.of(schedule, batch, limits).step_time

    return min(schedules(shape, batch, limits), key=time, default=None)


def choose(shape: LayerShape, batch: int, limits: Limits) -> BatchSplit | None:
    """One schedule serves every batch up to the next power of two. None if none fits."""
    best = _best(shape, 1 << (batch - 1).bit_length(), limits)
    return None if best is None else BatchSplit.of(best, batch, limits)
