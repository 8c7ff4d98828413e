"""One product of a recurrent step, with its weights kept on the chip."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ....arithmetic.cell import Width
from ....graph.tensor import UINT8
from ...kernels.code import Buffer, Symbolic, Variable
from ..kernels.code import UINT32
from ..kernels.product import ceil_div
from . import fragments
from .exchange import TILE_WORDS, Exchange
from .fragments import FRAGMENT_WORDS, PADDED_COLUMNS, TILE_COLUMNS, TILE_ROWS, Accumulators
from .ptx import WARP, NvidiaCode
from .schedule import Schedule

_UPPER, _LOWER, _EVEN_BYTES = "0x7632", "0x5410", "0x6420"  # what `permute` takes from two words
_TRAVEL = 150  # cycles; polls that come before the words only delay them


@dataclass(frozen=True)
class ThreadElements:
    """A thread's elements in the stages of one width: one cell, in every `stride`-th row."""

    row: Symbolic  # the first; the thread has no elements if this is `stride` or more
    stride: int
    offset: Symbolic  # of the cell in the block's slice
    index: Symbolic  # of the cell in the layer; it may be past the end


@dataclass(frozen=True)
class BlockContext:
    """What the products of one thread block share."""

    code: NvidiaCode
    schedule: Schedule
    args: Mapping[str, Any]
    block: Symbolic
    kept: Buffer  # this thread's first fragment in shared memory
    turn: Variable  # the steps that the block has taken

    def elements_of(self, width: Width) -> ThreadElements:
        size, thread = self.schedule.slice(width), self.code.thread
        stride = self.schedule.rows_at_once(width)
        return ThreadElements(
            thread // size, stride, thread % size, self.block * size + thread % size
        )


class ResidentProduct(ABC):
    """The source is published element by element. Each warp reads its part of the depth, and leaves
    its sums in shared memory for the threads of the next stage to add up."""

    def __init__(self, context: BlockContext, number: int) -> None:
        code, schedule, shape = context.code, context.schedule, context.schedule.shape
        self.code, self.schedule, self.number = code, schedule, number
        self.share = share = schedule.warp_tiles[number]
        self.phase = shape.products[number]
        self.source_width = shape.cell.vectors[self.phase.source].width
        self.writer, self._reader = (
            context.elements_of(self.source_width),
            context.elements_of(self.phase.width),
        )
        warp = code.thread // WARP
        split, left = warp % share.splits, warp // share.splits * share.column_tiles * TILE_COLUMNS
        self.first_tile = split * share.depth_tiles
        self.row = code.thread % WARP // (8 if schedule.folded else 4)

        size = schedule.rows * share.pitch
        parts = code.shared(share.operands.result, share.splits * size, "parts")
        row, column = fragments.first_sum(code, schedule.folded)
        self._sums_row = code.pin(row)
        self._sums = code.pin_shared(parts + (split * size + row * share.pitch + left + column))
        results = self._reader.row * share.pitch + self._reader.offset * share.spread
        self._results = code.pin_shared(parts + results)

        width = shape.width(self.phase.width) * share.spread
        columns = ceil_div(width, PADDED_COLUMNS) * PADDED_COLUMNS
        column = code.minimum(self._reader.index * share.spread, columns - share.spread)
        bias, scales = context.args[f"{number} bias"] + column, context.args[f"{number} scales"]
        self._gatherer = fragments.SplitSumReader(code, bias, scales, share.spread)
        left += context.block * schedule.slice(self.phase.width) * share.spread
        places = self._places(context.args[f"{number} weights"], left, columns)
        before = sum(other.fragments for other in schedule.warp_tiles[:number])
        fragment_slots = schedule.fragment_slots[before : before + share.fragments]
        self._fragments = [
            self._keep(context.kept, *pair) for pair in zip(places, fragment_slots, strict=True)
        ]

    def _places(self, weights: Buffer, left: Symbolic, columns: int) -> Iterator[Buffer]:
        """The addresses of this thread's fragments, in the order of depth, columns and planes.

        Past the matrix's edges any weights will do: they meet zeros, or their sums are not read.
        """
        code, share, planes = self.code, self.share, self.share.operands.planes
        tiles = ceil_div(self.schedule.shape.width(self.source_width), share.operands.depth)
        first, plane_words = left * 8 + code.thread % WARP * FRAGMENT_WORDS, columns * 8
        offsets = [
            code.minimum(first + m * WARP * FRAGMENT_WORDS, plane_words - FRAGMENT_WORDS)
            for m in range(share.column_tiles)
        ]
        for k in range(share.depth_tiles):
            tile, further = self.first_tile, k
            if (share.splits - 1) * share.depth_tiles + k >= tiles:
                tile, further = code.minimum(tile + k, tiles - 1), 0
            for offset in offsets:
                place = weights + (tile * planes * plane_words + offset)
                yield from (place + (further * planes + p) * plane_words for p in range(planes))

    def _keep(self, kept: Buffer, place: Buffer, rank: int) -> Callable[[], str]:
        """Load a fragment into its slot, and return a function that reads it."""
        code, schedule, load = self.code, self.schedule, f"*(global uint4 *){place.text}"
        if rank < schedule.in_registers:
            name = code.raw("uint4", load)
            return lambda: name
        if rank < schedule.in_registers + schedule.in_shared:
            slot = kept + (rank - schedule.in_registers) * FRAGMENT_WORDS * code.width
            code.line(f"copy16({slot.text}, {place.text}, 1);")
            load = f"*(local uint4 *){slot.text}"
        return lambda: code.raw("uint4", load)

    def multiply(self, rows: Symbolic, meanwhile: Callable[[], None]) -> None:
        """Multiply the first `rows` published rows. `meanwhile` writes work that overlaps the
        wait."""
        code, schedule, share = self.code, self.schedule, self.share
        planes, tiles = range(share.operands.planes), range(share.column_tiles)
        chains = min(share.depth_tiles, ceil_div(4, share.column_tiles * schedule.row_tiles))
        self._begin(rows)
        meanwhile()
        with code.unrolled(
            1, rows if schedule.passes > 1 else 1, 0, schedule.row_tiles * TILE_ROWS
        ) as top:
            sums = [
                Accumulators(code, share.operands, len(tiles), chains)
                for _ in range(schedule.row_tiles)
            ]
            get = iter(self._fragments)
            for sources in self._sources(top, rows):
                weights = [[next(get)() for _ in planes] for _ in tiles]
                for eight, source in zip(sums, sources, strict=True):
                    eight.add(weights, source)
            wanted = self._sums_row < schedule.rows if schedule.rows < TILE_ROWS else None
            for n, eight in enumerate(sums):
                place = self._sums + top * share.pitch + n * TILE_ROWS * share.pitch
                eight.store(place, share.pitch, wanted, schedule.rows == 1, schedule.folded)
        code.barrier()

    def results(self, turn: int) -> dict[str, Symbolic]:
        """The sum for each target, at one of this thread's elements."""
        share, first = self.share, turn * self._reader.stride
        rows = range(first, share.splits * self.schedule.rows, self.schedule.rows)
        parts = [self._results + row * share.pitch for row in rows]
        return dict(zip(self.phase.targets, self._gatherer.results(parts), strict=False))

    def _operands(self, words: str, *selectors: str) -> list[str]:
        """Operands that each take one half of four words."""
        if not selectors:
            either = f"lane & 4 ? {_LOWER} : {_UPPER}"
            halves = (_UPPER, _LOWER)[: self.share.operands.planes]
            selectors = (either,) if self.schedule.folded else halves
        pairs = (
            f"permute({words}.x, {words}.y, {s}), permute({words}.z, {words}.w, {s})"
            for s in selectors
        )
        return [self.code.raw("uint2", f"make_uint2({pair})") for pair in pairs]

    @abstractmethod
    def publish(self, turn: int, value: Symbolic, only: Symbolic, ahead: int) -> None:
        """Send one element of the source to the group, for this step or, if `ahead`, the next."""

    @abstractmethod
    def _begin(self, rows: Symbolic) -> None:
        """Once this and `_sources` return, no thread is still reading the last step's sums."""

    @abstractmethod
    def _sources(self, top: Symbolic, rows: Symbolic) -> Iterator[list[list[str]]]:
        """For each tile of depth, the operands of each eight rows in the pass from `top` on."""


class SingleBlockProduct(ResidentProduct):
    """In a group of one block, the source goes through shared memory."""

    def __init__(self, context: BlockContext, number: int) -> None:
        super().__init__(context, number)
        code, depth = self.code, self.share.operands.depth
        dtype = UINT8 if self.share.operands.integer else UINT32
        self._pitch = self.share.source_pitch // dtype.itemsize
        count = max(self.schedule.rows, TILE_ROWS) * self._pitch
        source = code.shared(dtype, count, "source")
        with code.loop(count, code.thread, code.width) as i:
            code.write(source, i, 0)
        self._to = code.pin_shared(source + (self.writer.row * self._pitch + self.writer.index))
        across = self.first_tile * depth + code.thread % 4 * (depth // 4)
        self._from = code.pin_shared(source + (self.row * self._pitch + across))

    def publish(self, turn: int, value: Symbolic, only: Symbolic, ahead: int) -> None:
        operands = self.share.operands
        word = value if operands.integer else fragments.halves(self.code, value)
        self.code.write(self._to, turn * self.writer.stride * self._pitch, word, only)

    def _begin(self, rows: Symbolic) -> None:
        self.code.barrier()

    def _sources(self, top: Symbolic, rows: Symbolic) -> Iterator[list[list[str]]]:
        operands, first = self.share.operands, self._from + top * self._pitch
        kind = "uint2" if operands.integer else "uint4"
        for k in range(self.share.depth_tiles):
            rows_on = range(0, self.schedule.row_tiles * TILE_ROWS, TILE_ROWS)
            places = [first + (row * self._pitch + k * operands.depth) for row in rows_on]
            loaded = [self.code.raw(kind, f"*(local {kind} *){place.text}") for place in places]
            yield [[words] if operands.integer else self._operands(words) for words in loaded]


class PollingProduct(ResidentProduct):
    """In any other group, each thread polls for just the words that it multiplies. The exchange
    holds them as [depth tile, row]. The next burst is loaded before the last one is multiplied.

    With few rows, the idle threads load the next tiles, and shuffle them over when they are due.
    """

    def __init__(self, context: BlockContext, number: int, exchange: Exchange) -> None:
        super().__init__(context, number)
        code, schedule, share, depth = (
            self.code,
            self.schedule,
            self.share,
            self.share.operands.depth,
        )
        self._exchange, self._tag_bits = exchange, 0x01000100 if share.operands.integer else 1
        tiles, span, rows = share.depth_tiles, schedule.span, min(schedule.rows, TILE_ROWS)
        loads = ceil_div(tiles, span)
        size = ceil_div(loads, ceil_div(loads, schedule.burst // schedule.row_tiles)) * span
        self._bursts = [range(k, min(k + size, tiles), span) for k in range(0, tiles, size)]

        ahead, row = self.row // rows, self.row % rows
        tile, memory = self.first_tile + ahead, exchange.region(number)
        self._from = code.pin_global(
            memory + ((tile * schedule.rows + row) * TILE_WORDS + code.thread % 4 * 4)
        )
        # How many of the tiles that this thread might ask for are posted, and are its warp's.
        room = schedule.shape.extent(self.source_width) - code.thread % 4 * (depth // 4)
        self._posted = code.pin(code.minimum(ceil_div(room, depth) - tile, tiles - ahead))
        self._row = code.pin(row)
        index = self.writer.index
        to = memory + (index // depth * schedule.rows + self.writer.row) * TILE_WORDS
        self._to = code.pin_global(to, index % depth * (4 * TILE_WORDS // depth))

    def publish(self, turn: int, value: Symbolic, only: Symbolic, ahead: int) -> None:
        code, operands, exchange = self.code, self.share.operands, self._exchange
        to = self._to + exchange.offset(self.number, ahead) + turn * self.writer.stride * TILE_WORDS
        if operands.integer:
            post, word = "post16", code.cast(value, UINT32) & 0xFF | exchange.tag(ahead) << 8
        else:  # the tag takes the last bit of the lower half
            post, word = "post32", fragments.halves(code, value) & 0xFFFFFFFE | exchange.tag(ahead)
        code.line(f"{post}({to.text}, {word.text}, {only.text});")

    def _begin(self, rows: Symbolic) -> None:
        self.code.barrier()
        self._tag = self._exchange.tag() * self._tag_bits
        self._now = self._from + self._exchange.offset(self.number)
        self._pending = [
            [self.code.raw("uint4", self._tag.text) for _ in self._bursts[0]]
            for _ in range(self.schedule.row_tiles)
        ]
        self.code.line(f"pause({_TRAVEL});")
        self._ask(self._bursts[0], self.code.index(0), rows)

    def _ask(self, burst: range, top: Symbolic, rows: Symbolic) -> None:
        """A word that nobody posts reads as zero with the right tag."""
        code, share, schedule = self.code, self.share, self.schedule
        whole = schedule.shape.extent(self.source_width) // share.operands.depth
        # These tiles are inside the source for every warp.
        sure = min(share.depth_tiles, whole - (share.splits - 1) * share.depth_tiles)
        for n, pending in enumerate(self._pending):
            first = self._now + top * TILE_WORDS + n * TILE_ROWS * TILE_WORDS
            with code.when(top + self._row + n * TILE_ROWS < rows):
                for words, k in zip(pending, burst, strict=False):
                    load = f"peek128({(first + k * schedule.rows * TILE_WORDS).text})"
                    if k + schedule.span > sure:
                        load = f"{k} < {self._posted.text} ? {load} : make_uint4({self._tag.text})"
                    code.line(f"{words} = {load};")

    def _await(self, burst: range, top: Symbolic, rows: Symbolic) -> list[list[list[str]]]:
        """The operands of a burst that has been loaded, by load and by eight rows."""
        loads, tag = list(zip(*self._pending, strict=True))[: len(burst)], self._tag.text
        names = [name for load in loads for name in load]
        wrong = [f"unequal({w}.{a}, {w}.{b}, {tag})" for w in names for a, b in ("xy", "zw")]
        while len(wrong) > 1:  # as a tree: the compiler would make a chain
            wrong = [*wrong[3:], f"any_of({', '.join([*wrong, '0'][:3])})"]
        with self._exchange.until(f"{wrong[0]} & {self._tag_bits}"):
            self._ask(burst, top, rows)
        selectors = [_EVEN_BYTES] * self.share.operands.integer
        return [[self._operands(name, *selectors) for name in load] for load in loads]

    def _sources(self, top: Symbolic, rows: Symbolic) -> Iterator[list[list[str]]]:
        for number, burst in enumerate(self._bursts, 1):
            loads = self._await(burst, top, rows)
            if number < len(self._bursts):
                self._ask(self._bursts[number], top, rows)
            elif self.schedule.passes > 1:
                self._ask(self._bursts[0], top + self.schedule.row_tiles * TILE_ROWS, rows)
            self.code.line("converge();")  # which also keeps the loads ahead of the arithmetic
            yield from [
                [[self._passed_on(operand, k - first) for operand in eight] for eight in load]
                for first, load in zip(burst, loads, strict=True)
                for k in range(first, min(first + burst.step, burst.stop))
            ]

    def _passed_on(self, operand: str, tiles_ahead: int) -> str:
        if not tiles_ahead:
            return operand
        threads = tiles_ahead * WARP // self.schedule.span
        both = ", ".join(f"lane_ahead({operand}.{half}, {threads})" for half in "xy")
        return self.code.raw("uint2", f"make_uint2({both})")
