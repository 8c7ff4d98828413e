"""How a recurrent layer is spread over the chip, and the choice between the ways.

A *team* of work-groups, one on each of some multiprocessors, takes a few rows of the batch through
all their steps. Each member keeps the weights of a *slice* of the cells: in registers, then in local
memory, and what fits in neither is read again at each step. Larger teams hold more and multiply
sooner, but their members have to pass the state to each other through the shared cache.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ....arithmetic.cell import Cell, Phase, Product, Stage, Width
from ..limits import Limits
from ..product import pieces
from .fragments import TILE_COLUMNS, TILE_ROWS, Operands
from .ptx import WARP

BURST = 8  # tiles of the state that a lane asks for at once
_MOST_FRAGMENTS = 600  # for each lane; the code has a line for each
_TABLE_BYTES = 110 << 10  # of the logistic function and the candidate's tanh


@dataclass(frozen=True)
class Shape:
    """What a schedule needs to know of a layer."""

    cell: Cell
    cells: int
    outputs: int
    operands: tuple[Operands, ...]  # of each product

    def width(self, name: Width) -> int:
        return self.cells if name == "cells" else self.outputs

    def extent(self, name: Width) -> int:
        """A width in whole 16-byte words of the exchange."""
        extent: int = pieces(self.width(name), 8) * 8
        return extent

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
class Share:
    """One warp's part of one product."""

    operands: Operands
    spread: int  # columns for each cell
    splits: int  # warps along the depth; the others lie along the columns
    column_tiles: int
    depth_tiles: int
    pitch: int  # from one row's sums to the next in local memory

    @property
    def fragments(self) -> int:
        return self.column_tiles * self.depth_tiles * self.operands.planes

    @property
    def source_pitch(self) -> int:
        """In bytes. An odd number of tiles puts neighbouring rows in different banks."""
        return (self.splits * self.depth_tiles | 1) * self.operands.tile_bytes


@dataclass(frozen=True)
class Schedule:
    shape: Shape
    members: int  # of a team
    rows: int  # that a team can take at a time
    lanes: int  # in a work-group
    splits: tuple[int, ...]  # see `Share`
    local_bytes: int  # that a work-group may use

    def slice(self, width: Width) -> int:
        size: int = pieces(self.shape.extent(width), 2 * self.members) * 2
        return size

    def rows_at_once(self, width: Width) -> int:
        """In a stage, a lane has one cell in every so many rows."""
        return min(self.rows, 1 << (self.lanes // self.slice(width)).bit_length() - 1)

    def turns(self, width: Width) -> int:
        """How many rows that makes for a lane."""
        turns: int = pieces(self.rows, self.rows_at_once(width))
        return turns

    @property
    def folded(self) -> bool:
        return self.rows <= TILE_ROWS // 2 and not self.shape.operands[0].integer

    @property
    def span(self) -> int:
        """Tiles of depth that a warp gets with one load from the exchange."""
        return max(1, TILE_ROWS // (self.rows << self.folded))

    @cached_property
    def shares(self) -> list[Share]:
        shape, shares = self.shape, []
        for phase, operands, splits in zip(
            shape.products, shape.operands, self.splits, strict=True
        ):
            spread, across = (
                1 << (len(phase.targets) - 1).bit_length(),
                self.lanes // WARP // splits,
            )
            columns = pieces(self.slice(phase.width) * spread, TILE_COLUMNS * across)
            depth = pieces(
                shape.width(shape.cell.vectors[phase.source].width), operands.depth * splits
            )
            shares.append(
                Share(operands, spread, splits, columns, depth, across * columns * TILE_COLUMNS + 4)
            )
        return shares

    @cached_property
    def fragments(self) -> int:
        return sum(share.fragments for share in self.shares)

    @cached_property
    def in_registers(self) -> int:
        """Fragments that a lane keeps there, after what its other work needs."""
        integer = self.shape.operands[0].integer
        burst = min(BURST, max(pieces(share.depth_tiles, self.span) for share in self.shares)) * (
            self.members > 1
        )
        sums = 4 * max(4, *(share.column_tiles for share in self.shares))
        row = len(self.shape.cell.vectors) + (5 if integer else 7)
        others = 52 + sums + burst * (6 if integer else 8) + self.turns("cells") * row
        return min(self.fragments, (min(255, 65536 // self.lanes) - others) // 4)

    @cached_property
    def working_bytes(self) -> int:
        """Of local memory, for all but weights and tables."""
        total = sum(4 * share.splits * self.rows * share.pitch for share in self.shares)
        if self.members == 1:
            total += sum(max(self.rows, TILE_ROWS) * share.source_pitch for share in self.shares)
        for stage in self.shape.sums:
            size = len(stage.sums) * stage.sums[0][1].itemsize
            total += size * self.rows * (self.slice(stage.width) + 2)
        return total + 256

    @cached_property
    def in_local(self) -> int:
        room = (self.local_bytes - self.working_bytes) // (16 * self.lanes)
        return min(self.fragments - self.in_registers, room)

    @cached_property
    def ranks(self) -> list[int]:
        """For each fragment in the order of use, its place in the queue for registers and local
        memory. The three homes are mixed evenly, so that reading overlaps multiplying."""
        ends = (0, self.in_registers, self.in_registers + self.in_local, self.fragments)
        homes = [range(*pair) for pair in itertools.pairwise(ends)]
        mixed = sorted((i / len(home), rank) for home in homes for i, rank in enumerate(home))
        return [rank for _, rank in mixed]

    @property
    def spare_bytes(self) -> int:
        return self.local_bytes - self.working_bytes - 16 * self.lanes * self.in_local

    def step_cycles(self, rows: int) -> float:
        """An estimate for one step of a team, from measurements on Hopper."""
        shape, warps, tiles = self.shape, self.lanes // WARP, pieces(rows, TILE_ROWS)
        integer, shared = shape.operands[0].integer, self.members > 1
        meeting = 900 + 3 * self.members if shared else 150
        tensor = local = cache = 0.0
        for share in self.shares:
            count = (
                share.column_tiles * share.depth_tiles * share.operands.instructions(self.folded)
            )
            tensor += 1.5 * warps * count * tiles
            local += share.splits * share.pitch * rows / 16
            if shared:
                cache += warps * share.depth_tiles * 64 * rows / 28
            else:
                local += warps * share.depth_tiles * share.operands.tile_bytes * tiles / 16
        local += self.in_local * self.lanes * tiles / 8
        cache += (self.fragments - self.in_registers - self.in_local) * self.lanes * tiles * 16 / 28
        busy = pieces(min(rows, self.rows_at_once("cells")) * self.slice("cells"), 4 * WARP)
        element = (170 if self.spare_bytes >= _TABLE_BYTES else 400) if integer else 90
        stage = self.turns("cells") * busy * (element + 8 * self.shares[0].splits)
        parts = (tensor, local, cache)
        meetings = (len(self.shares) + len(shape.sums)) * meeting
        return float(meetings + max(parts) + 0.4 * (sum(parts) - max(parts)) + stage + 150)


@dataclass(frozen=True)
class Launch:
    schedule: Schedule
    teams: int
    rows: int  # that a team takes at a time
    cycles: float  # for one step of the whole batch


def launches(shape: Shape, batch: int, limits: Limits) -> Iterator[Launch]:
    """Every way that fits the device."""
    extent = shape.extent("cells")
    slices = {
        pieces(extent, 4 * n) * 4
        for n in (1, 2, 3, 4, 6, 8, 16, 32, 44, 64, 128, limits.units // 2, limits.units)
    }
    for members, lanes in itertools.product(
        sorted({pieces(extent, n) for n in slices}), (256, 512)
    ):
        if members > limits.units or lanes > limits.lanes:
            continue
        each = pieces(batch, limits.units // members)
        for capacity in (1, 2, 4, 8, 16, 32, 64):
            rounds = pieces(each, capacity)
            rows = pieces(each, rounds)
            for splits in itertools.product((1, 2, 4, 8, 16), repeat=len(shape.products)):
                schedule = Schedule(shape, members, capacity, lanes, splits, limits.tensor_local)
                if _fits(schedule):
                    cycles = rounds * schedule.step_cycles(rows)
                    yield Launch(schedule, pieces(batch, rows * rounds), rows, cycles)
            if rounds == 1:
                break


def _fits(schedule: Schedule) -> bool:
    return (
        WARP * max(schedule.splits) <= schedule.lanes
        and max(schedule.slice("cells"), schedule.slice("outputs")) <= schedule.lanes
        and schedule.fragments <= _MOST_FRAGMENTS
        and schedule.working_bytes <= schedule.local_bytes
        and schedule.in_registers > 0
    )


def choose(shape: Shape, batch: int, limits: Limits) -> Launch | None:
    """The same schedule serves every batch up to the next power of two. None if there is none."""
    best = min(
        launches(shape, 1 << (batch - 1).bit_length(), limits), key=lambda x: x.cycles, default=None
    )
    if best is None:
        return None
    each = pieces(batch, limits.units // best.schedule.members)
    rounds = pieces(each, best.schedule.rows)
    rows = pieces(each, rounds)
    return dataclasses.replace(best, teams=pieces(batch, rows * rounds), rows=rows)
