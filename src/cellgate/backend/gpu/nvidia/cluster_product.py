"""A resident product whose blocks form a cluster, and write to each other's shared memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ....graph.tensor import INT64
from ...kernels.code import Symbolic
from ..kernels.code import UINT32
from . import fragments
from .fragments import TILE_ROWS
from .resident_product import BlockContext, ResidentProduct


class ClusterProduct(ResidentProduct):
    """Every block has its own copy of the source, already split into operands.

    Turns alternate between two buffers, each with an mbarrier that counts the bytes that have
    arrived. No block can be two turns ahead, since a turn needs the last one's part from all of
    them. A block awaits its own part like the others', so it needs no barrier before it multiplies.
    """

    def __init__(self, context: BlockContext, number: int) -> None:
        super().__init__(context, number)
        code, schedule, share, writer = self.code, self.schedule, self.share, self.writer
        self._turn, self._words = context.turn, 2 * share.operands.planes  # for four elements
        self._pitch = share.source_pitch // 16 * self._words
        self._size = max(schedule.rows, TILE_ROWS) * self._pitch
        source = code.shared(UINT32, 2 * self._size, "source")
        self._arrivals = code.shared(INT64, 2, "arrivals")
        with code.loop(2 * self._size, code.thread, code.width) as i:
            code.write(source, i, 0)
        code.line(f"start_cluster({self._arrivals.text});")
        to = writer.row * self._pitch + writer.index // 4 * self._words
        self._to = code.pin_shared(source + to)
        across = (self.first_tile * 4 + code.thread % 4) * self._words
        half = code.thread % 8 // 4 * 2 if schedule.folded else 0
        self._from = code.pin_shared(source + (self.row * self._pitch + across + half))

    def publish(self, turn: int, value: Symbolic, only: Symbolic, ahead: int) -> None:
        """Whole warps take part. Four threads pool their elements, and share out the sending."""
        code, buffer = self.code, self._turn.get() + ahead & 1
        four = [f"as_float(read_lane(as_uint({value.text}), lane & 28 | {i}))" for i in range(4)]
        halves = fragments.split(code, self.share.operands, [code.raw("float", x) for x in four])
        to = self._to + (buffer * self._size + turn * self.writer.stride * self._pitch)
        places = f"{to.text}, {(self._arrivals + buffer).text}"
        with code.when(only):
            for first in range(0, self.schedule.blocks, 4):
                block = code.thread % 4 + first
                with code.when(block < self.schedule.blocks):
                    code.line(f"send({places}, {block.text}, {', '.join(halves)});")

    def _begin(self, rows: Symbolic) -> None:
        code, row_bytes = self.code, self.schedule.shape.extent(self.source_width) * self._words
        self._buffer = self._turn.get() & 1
        arrivals, expected = self._arrivals + self._buffer, rows * row_bytes
        with code.when(code.thread == code.width - 1):
            code.line(f"expect_bytes({arrivals.text}, {expected.text});")

    def _sources(self, top: Symbolic, rows: Symbolic) -> Iterator[list[list[str]]]:
        code, schedule, operands = self.code, self.schedule, self.share.operands
        first = self._from + (self._buffer * self._size + top * self._pitch)
        parity = self._turn.get() >> 1 & 1
        code.line(f"await_bytes({(self._arrivals + self._buffer).text}, {parity.text});")
        code.line("converge();")
        if schedule.folded:  # a thread takes one half
            operands = dataclasses.replace(operands, planes=1)
        for k in range(self.share.depth_tiles):
            rows_on = range(0, schedule.row_tiles * TILE_ROWS, TILE_ROWS)
            places = [first + (row * self._pitch + k * 4 * self._words) for row in rows_on]
            yield [fragments.load_operands(code, operands, place) for place in places]
