"""One product of a recurrent step, with its weights kept on the chip."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ....graph.tensor import UINT8
from ...kernels.code import Buffer, Symbolic
from ..code import UINT32
from ..product import pieces
from .exchange import TILE_WORDS, Exchange, any_differ
from .fragments import (
    FRAGMENT_WORDS,
    PADDED_COLUMNS,
    TILE_COLUMNS,
    TILE_ROWS,
    Sums,
    gather,
    vector_type,
)
from .ptx import WARP, NvidiaCode
from .schedule import BURST, Schedule

_UPPER, _LOWER, _EVEN_BYTES = "0x7632", "0x5410", "0x6420"  # what `permute` takes from two words


class ResidentProduct(ABC):
    """The source is published element by element. Each warp reads its part of the depth, and leaves
    its sums in local memory for the lanes of the next stage to add up."""

    def __init__(
        self,
        code: NvidiaCode,
        schedule: Schedule,
        number: int,
        args: Mapping[str, Any],
        member: Symbolic,
    ) -> None:
        shape, share = schedule.shape, schedule.shares[number]
        self.code, self.schedule, self.share, self.number = code, schedule, share, number
        self.phase = shape.products[number]
        self.source_width = shape.cell.vectors[self.phase.source].width
        warp, size = code.lane // WARP, schedule.slice(self.phase.width)
        split, left = warp % share.splits, warp // share.splits * share.column_tiles * TILE_COLUMNS
        self.first_tile = split * share.depth_tiles
        self.row = code.lane % WARP // 4 % (4 if schedule.folded else TILE_ROWS)
        self._parts = code.local(
            share.operands.result, share.splits * schedule.rows * share.pitch, "parts"
        )
        self._mine = self._parts + (split * schedule.rows * share.pitch + left)

        columns = (
            pieces(shape.width(self.phase.width) * share.spread, PADDED_COLUMNS) * PADDED_COLUMNS
        )
        start = member * size * share.spread
        kind = vector_type("uint", share.spread)
        column = code.minimum(start + code.lane % size * share.spread, columns - share.spread)
        self._bias = code.raw(kind, f"*(global {kind} *){(args[f'{number} bias'] + column).text}")
        self._fragments = list(
            self._place_weights(args[f"{number} weights"], start + left, columns)
        )

    def _place_weights(
        self, weights: Buffer, left: Symbolic, columns: int
    ) -> Iterator[Callable[[], str]]:
        """How to get each fragment, in the order of depth, columns and planes.

        Past the matrix's edges any weights will do: they meet zeros, or their sums are not read.
        """
        code, schedule, share = self.code, self.schedule, self.share
        planes = share.operands.planes
        last = pieces(schedule.shape.width(self.source_width), share.operands.depth) - 1
        even = last + 1 == share.splits * share.depth_tiles
        offsets = [
            code.minimum(left * 8 + (m * WARP + code.lane % WARP) * FRAGMENT_WORDS, columns * 8 - 4)
            for m in range(share.column_tiles)
        ]
        before = sum(other.fragments for other in schedule.shares[: self.number])
        for i in range(share.fragments):
            k, m, plane = i // planes // len(offsets), i // planes % len(offsets), i % planes
            if even:
                place = weights + (self.first_tile * planes * columns * 8 + offsets[m])
                place += (k * planes + plane) * columns * 8
            else:
                tile = code.minimum(self.first_tile + k, last)
                place = weights + ((tile * planes + plane) * columns * 8 + offsets[m])
            yield self._keep(place, before + i)

    def _keep(self, place: Buffer, rank: int) -> Callable[[], str]:
        code, schedule, load = self.code, self.schedule, f"*(global uint4 *){place.text}"
        if rank < schedule.in_registers:
            name = code.raw("uint4", load)
            return lambda: name
        if rank < schedule.in_registers + schedule.in_local:
            slot = code.local(UINT32, FRAGMENT_WORDS * code.width, "weights") + "4 * lane"
            code.line(f"copy16({slot.text}, {place.text}, 1);")
            load = f"*(local uint4 *){slot.text}"
        return lambda: code.raw("uint4", load)

    def multiply(self, rows: Symbolic) -> None:
        """For the first `rows` rows, once they have been published."""
        code, schedule, share = self.code, self.schedule, self.share
        planes, several = share.operands.planes, schedule.rows > TILE_ROWS
        code.barrier()
        self._begin(rows)
        code.line("#pragma unroll 1")
        with code.loop(rows if several else 1, 0, TILE_ROWS) as top:
            chains = min(share.depth_tiles, pieces(2 if several else 4, share.column_tiles))
            sums, fragments = (
                Sums(code, share.operands, share.column_tiles, chains),
                iter(self._fragments),
            )
            for source in self._sources(top, rows):
                tiles = [
                    [next(fragments)() for _ in range(planes)] for _ in range(share.column_tiles)
                ]
                sums.add(tiles, source)
            height = min(schedule.rows, TILE_ROWS)
            sums.store(self._mine + top * share.pitch, share.pitch, height, schedule.folded)
        code.barrier()

    def results(self, row: Symbolic, cell: Symbolic) -> dict[str, Symbolic]:
        """By target, for a cell of this member's slice."""
        share = self.share
        first = self._parts + (row * share.pitch + cell * share.spread)
        parts = [first + k * self.schedule.rows * share.pitch for k in range(share.splits)]
        return dict(
            zip(
                self.phase.targets, gather(self.code, parts, share.spread, self._bias), strict=False
            )
        )

    def _operands(self, words: str, *selectors: str) -> list[str]:
        """Operands that each take one half of four words."""
        if not selectors:
            lower = f"lane % {WARP} >= {WARP // 2} ? {_LOWER} : {_UPPER}"
            selectors = (lower,) if self.schedule.folded else (_UPPER, _LOWER)
        pairs = (
            f"permute({words}.x, {words}.y, {s}), permute({words}.z, {words}.w, {s})"
            for s in selectors
        )
        return [self.code.raw("uint2", f"(uint2)({pair})") for pair in pairs]

    @abstractmethod
    def publish(
        self, row: Symbolic, index: Symbolic, value: Symbolic, only: Symbolic, ahead: int
    ) -> None:
        """One element of the source, for this step or the one that is 1 `ahead`."""

    @abstractmethod
    def _begin(self, rows: Symbolic) -> None: ...

    @abstractmethod
    def _sources(self, top: Symbolic, rows: Symbolic) -> Iterator[list[str]]:
        """Eight rows from `top` on, a tile of depth at a time."""


class LoneProduct(ResidentProduct):
    """In a team of one, the source goes through local memory."""

    def __init__(self, code: NvidiaCode, schedule: Schedule, *rest: Any) -> None:
        super().__init__(code, schedule, *rest)
        dtype = UINT8 if self.share.operands.integer else UINT32
        self._pitch = self.share.source_pitch // dtype.itemsize
        count = max(schedule.rows, TILE_ROWS) * self._pitch
        self._source = code.local(dtype, count, "source")
        with code.loop(count, code.lane, code.width) as i:
            code.write(self._source, i, 0)

    def publish(
        self, row: Symbolic, index: Symbolic, value: Symbolic, only: Symbolic, ahead: int
    ) -> None:
        operands = self.share.operands
        word = value if operands.integer else operands.halves(self.code, value)
        self.code.write(self._source, row * self._pitch + index, word, only)

    def _begin(self, rows: Symbolic) -> None:
        pass

    def _sources(self, top: Symbolic, rows: Symbolic) -> Iterator[list[str]]:
        code, operands = self.code, self.share.operands
        across = self.first_tile * operands.depth + code.lane % 4 * (operands.depth // 4)
        first = self._source + ((top + self.row) * self._pitch + across)
        kind = "uint2" if operands.integer else "uint4"
        for k in range(self.share.depth_tiles):
            words = code.raw(kind, f"*(local {kind} *){(first + k * operands.depth).text}")
            yield [words] if operands.integer else self._operands(words)


class TeamProduct(ResidentProduct):
    """In a larger team, each lane polls for just the words that it multiplies. The exchange holds
    them as [depth tile, row]. The next burst is asked for before the last one is multiplied."""

    def __init__(self, exchange: Exchange, *rest: Any) -> None:
        super().__init__(*rest)
        self._exchange = exchange
        self._tag_bits = 0x01000100 if self.share.operands.integer else 1
        tiles = self.share.depth_tiles
        size = pieces(tiles, pieces(tiles, BURST))
        self._bursts = [range(k, min(k + size, tiles)) for k in range(0, tiles, size)]

    def publish(
        self, row: Symbolic, index: Symbolic, value: Symbolic, only: Symbolic, ahead: int
    ) -> None:
        code, operands, turn = self.code, self.share.operands, self._exchange.turn.get() + ahead
        tile = (index // operands.depth * self.schedule.rows + row) * TILE_WORDS
        place, tag = self._exchange.buffer(self.number, turn) + tile, self._exchange.tag(turn)
        if operands.integer:
            word = code.cast(value, UINT32) & 0xFF | tag << 8
            post = f"post16((global ushort *){place.text} + {(index % operands.depth).text}, {word.text})"
        else:  # the tag takes the last bit of the lower half
            word = operands.halves(code, value) & 0xFFFFFFFE | tag
            post = f"post32({(place + index % operands.depth).text}, {word.text})"
        code.line(f"if ({only.text}) {post};")

    def _begin(self, rows: Symbolic) -> None:
        code, turn = self.code, self._exchange.turn.get()
        self._tag = self._exchange.tag(turn) * self._tag_bits
        first = (self.first_tile * self.schedule.rows + self.row) * TILE_WORDS + code.lane % 4 * 4
        self._first = self._exchange.buffer(self.number, turn) + first
        self._pending = [code.raw("uint4", self._tag.text) for _ in self._bursts[0]]
        self._ask(self._bursts[0], code.index(0), rows)

    def _ask(self, burst: range, top: Symbolic, rows: Symbolic) -> None:
        """A word that nobody posts reads as zero with the right tag."""
        code, share = self.code, self.share
        depth, extent = share.operands.depth, self.schedule.shape.extent(self.source_width)
        first = self._first + top * TILE_WORDS
        with code.when(top + self.row < rows):
            for words, k in zip(self._pending, burst, strict=False):
                load = f"peek128({(first + k * self.schedule.rows * TILE_WORDS).text})"
                if ((share.splits - 1) * share.depth_tiles + k + 1) * depth > extent:
                    inside = (self.first_tile + k) * depth + code.lane % 4 * (depth // 4) < extent
                    load = f"{inside.text} ? {load} : (uint4)({self._tag.text})"
                code.line(f"{words} = {load};")

    def _sources(self, top: Symbolic, rows: Symbolic) -> Iterator[list[str]]:
        integer = self.share.operands.integer
        for number, burst in enumerate(self._bursts, 1):
            pending = self._pending[: len(burst)]
            words = [f"{name}.{part}" for name in pending for part in "xyzw"]
            with self._exchange.until(any_differ(words, self._tag.text, str(self._tag_bits))):
                self._ask(burst, top, rows)
            sources = [self._operands(name, *[_EVEN_BYTES] * integer) for name in pending]
            if number < len(self._bursts):
                self._ask(self._bursts[number], top, rows)
            elif self.schedule.rows > TILE_ROWS:
                self._ask(self._bursts[0], top + TILE_ROWS, rows)
            yield from sources
