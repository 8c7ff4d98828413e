"""Busy waiting that notices when other threads want the core."""

from __future__ import annotations

from typing import Any

from ...kernels.code import Buffer, Symbolic
from ..llvm.code import LlvmCode
from . import system

_SPINS_PER_CLOCK = 256  # between two readings of the clock
# In microseconds. A yield that takes longer than `_LONG_YIELD` gave the core to another thread. The
# interval is the longer of the two, so that two spinning threads on one core notice each other.
_YIELD_INTERVAL, _LONG_YIELD = 200, 100
_WINDOW = 8  # a core is contended if two long yields come within this many yields of each other
_SPINS, _LAST_YIELD, _CONTENTION, _YIELDS = _WORDS = range(4)


class SpinWait:
    """The state of one thread's busy waiting, which yields the core at intervals."""

    def __init__(self, code: LlvmCode, words: Buffer | None = None) -> None:
        """Start a new one on the stack, or continue the one whose state is in `words`."""
        self._code, self.words = code, words or code.stack(code.index_type, len(_WORDS))
        for word in () if words else _WORDS:
            code.store(self.words, word, 0)

    def spin(self) -> None:
        """Write the body of a waiting loop."""
        code, words = self._code, self.words
        system.pause(code)
        with code.when(self._add(_SPINS, 1) % _SPINS_PER_CLOCK == 0):
            before = system.microseconds(code)
            with code.when(code.load(words, _LAST_YIELD) == 0):
                code.store(words, _LAST_YIELD, before)
            with code.when(before - code.load(words, _LAST_YIELD) > _YIELD_INTERVAL):
                system.yield_core(code)
                after = system.microseconds(code)
                code.store(words, _LAST_YIELD, after)
                change = code.where(after - before > _LONG_YIELD, code.index(_WINDOW), -1)
                level = code.load(words, _CONTENTION) + change
                code.store(words, _CONTENTION, code.clamp(level, 0, _WINDOW + 2))
                self._add(_YIELDS, 1)

    @property
    def contended(self) -> Any:
        """Whether another thread keeps taking the core."""
        return self._code.load(self.words, _CONTENTION) > _WINDOW

    @property
    def quiet(self) -> Any:
        """Whether all the recent yields were short."""
        return self._code.load(self.words, _CONTENTION) == 0

    @property
    def yields(self) -> Symbolic:
        """How many there have been, which measures the time spent waiting."""
        return self._code.load(self.words, _YIELDS)

    def retry(self) -> None:
        """Count the core as free again, until the next long yield."""
        self._code.store(self.words, _CONTENTION, _WINDOW)

    def _add(self, word: int, amount: int) -> Symbolic:
        total = self._code.load(self.words, word) + amount
        self._code.store(self.words, word, total)
        return total
