"""How a group of thread blocks passes values through global memory, without a grid-wide barrier.

Every word that is posted has a tag bit, and readers poll the words they need until the tags are
right. Successive turns use two buffers alternately, and the tag flips each time a buffer is used
again. No block can be two turns ahead, since a turn's values need the last turn's from all blocks.
The kernel that runs before fills the memory with zeros.

This needs all the blocks to run at once, which CUDA's cooperative launch guarantees. OpenCL has no
such launch, so there a wait is bounded. A thread that reaches the bound asks for the fallback and
never waits again, so the kernel ends, with results that the host throws away.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ....arithmetic.cell import Stage
from ....graph.tensor import FLOAT32, INT32, INT64
from ...kernels.code import Buffer, Symbolic, Variable
from ..kernels.code import UINT32
from ..kernels.product import ceil_div
from .fallback import STALLED
from .ptx import NvidiaCode
from .schedule import MAX_BURST, Schedule

TILE_WORDS = 16  # of one row: 32 bytes with a tag byte each, or 16 floats as pairs of halves


def _regions(schedule: Schedule) -> list[int]:
    """The words in one buffer of each product's source, and then of each stage's sums."""
    sources = [s.splits * s.depth_tiles * schedule.rows * TILE_WORDS for s in schedule.warp_tiles]
    sums = [2 * len(stage.sums) * schedule.rows * schedule.blocks for stage in schedule.shape.sums]
    return [ceil_div(words, 32) * 32 for words in (*sources, *sums)]


def group_words(schedule: Schedule) -> int:
    """The size of one group's exchange: two buffers for each region."""
    return 2 * sum(_regions(schedule)) if schedule.polls else 0


class Exchange:
    def __init__(
        self,
        code: NvidiaCode,
        schedule: Schedule,
        memory: Buffer,
        block: Symbolic,
        turn: Variable,
        max_polls: Symbolic | None,
    ) -> None:
        self._code, self._schedule, self._memory, self._block = code, schedule, memory, block
        self._turn, self._max_polls = turn, None if max_polls is None else code.variable(max_polls)

    def region(self, number: int) -> Buffer:
        """The first of a region's two buffers."""
        return self._memory + 2 * sum(_regions(self._schedule)[:number])

    def offset(self, region: int, ahead: int = 0) -> Symbolic:
        """The offset in a region of this turn's buffer, or of the next turn's if `ahead` is 1."""
        offset: Symbolic = (self._turn.get() + ahead & 1) * _regions(self._schedule)[region]
        return offset

    def tag(self, ahead: int = 0) -> Symbolic:
        return self._code.cast(~(self._turn.get() + ahead >> 1) & 1, UINT32)

    @contextlib.contextmanager
    def until(self, missing: str) -> Iterator[None]:
        """Repeat the body for as long as a C expression is not zero."""
        code = self._code
        with code.block(f"for (int polls = 0; {missing}; polls++)"):
            if self._max_polls:
                with code.block(f"if (polls >= {self._max_polls.get().text})"):
                    self._max_polls.set(0)
                    code.line(f"request_fallback({STALLED});")
                    code.line("break;")
            yield

    def total(
        self, stage: Stage, number: Symbolic, value: Symbolic, only: Symbolic, threads: int
    ) -> Symbolic:
        """Post this block's part of a sum. `threads` threads share the adding up of all parts."""
        code, schedule = self._code, self._schedule
        region = len(schedule.warp_tiles) + schedule.shape.sums.index(stage)
        parts = self.region(region) + self.offset(region) + number * (2 * schedule.blocks)
        tag, mine = code.cast(self.tag(), INT64), code.thread % threads
        bits = code.cast(code.bitcast(value, INT32), INT64) if value.dtype == FLOAT32 else value
        word, first_thread = bits << 1 | tag, only & (mine == 0)
        code.line(f"post64({(parts + 2 * self._block).text}, {word.text}, {first_thread.text});")
        code.barrier()
        burst = min(MAX_BURST, ceil_div(schedule.blocks, threads))
        total = code.zero(value.dtype)
        with code.loop(schedule.blocks, 0, burst * threads) as first:
            blocks = [first + mine + i * threads for i in range(burst)]
            wanted = [only & (block < schedule.blocks) for block in blocks]
            words = [code.define(f"{tag.text} ^ {w.text}", INT64, w) for w in wanted]
            wrong = " | ".join(f"({word.text} ^ {tag.text})" for word in words)
            with self.until(f"({wrong}) & 1"):
                for word, block, want in zip(words, blocks, wanted, strict=True):
                    code.line(f"if ({want.text}) {word.text} = peek64({(parts + 2 * block).text});")
            code.line("converge();")
            for word in words:
                part = word >> 1
                if value.dtype == FLOAT32:
                    part = code.bitcast(code.cast(part, INT32), FLOAT32)
                total.set(total.get() + part)
        return total.get()
