"""Sums over all the cells of a row, which layer norm needs."""

from __future__ import annotations

from ....arithmetic.cell import Stage
from ...kernels.code import Symbolic
from .exchange import Exchange
from .ptx import WARP, NvidiaCode
from .schedule import Schedule


class RowSums:
    """The sums of one stage. A few neighbouring threads reduce each, in a fixed order."""

    def __init__(
        self, code: NvidiaCode, schedule: Schedule, stage: Stage, exchange: Exchange | None
    ) -> None:
        self._code, self._schedule, self._stage, self._exchange = code, schedule, stage, exchange
        self.names = [name for name, _ in stage.sums]
        self._count, self._size = len(self.names) * schedule.rows, schedule.slice(stage.width)
        self._addends = code.shared(stage.sums[0][1], self._count * self._size, "addends")
        self._totals = code.shared(self._addends.dtype, self._count, "totals")

    def _number(self, name: str, row: Symbolic) -> Symbolic:
        number: Symbolic = row + self.names.index(name) * self._schedule.rows
        return number

    def add(
        self, name: str, row: Symbolic, offset: Symbolic, value: Symbolic, only: Symbolic
    ) -> None:
        """Store the addend of the cell at `offset` in this block's slice."""
        self._code.write(self._addends, self._number(name, row) * self._size + offset, value, only)

    def total(self, name: str, row: Symbolic) -> Symbolic:
        return self._code.read(self._totals, self._number(name, row))

    def add_up(self, rows: Symbolic) -> None:
        """Reduce the first `rows` rows. The whole thread block takes part."""
        code, count, size = self._code, self._count, self._size
        threads = min(WARP, 1 << max(0, (code.width // count).bit_length() - 1))

        def combined(value: Symbolic) -> Symbolic:
            for bit in range(threads.bit_length() - 1):
                value = value + code.swap_lanes(value, 1 << bit)
            return value

        code.barrier()
        with code.loop(count, 0, code.width // threads) as start:
            number = start + code.thread // threads
            wanted = (number < count) & (number % self._schedule.rows < rows)
            part = code.zero(self._addends.dtype)
            with code.loop(size, code.thread % threads, threads) as i:
                part.set(part.get() + code.read(self._addends, number * size + i, wanted))
            total = combined(part.get())
            if self._exchange:
                total = combined(self._exchange.total(self._stage, number, total, wanted, threads))
            code.write(self._totals, number, total, wanted & (code.thread % threads == 0))
        code.barrier()
