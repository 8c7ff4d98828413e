"""A barrier with work stealing, for threads that run one kernel together.

A *turn* is the work between two barriers, and is cut into slices, one for each thread. A thread
claims its slice, does it, marks it done, and waits for the others. A plain barrier would stall
whenever a thread was asleep or had given up its core, so a waiting thread also steals the slices of
the threads that are not present. All that a slice keeps from turn to turn must therefore be in
memory, and any one thread can finish the kernel alone.

Each slice has three words in its thread's mailbox: `CLAIMED` and `DONE` count turns, and `PRESENT`
is 1 while that thread takes part.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ....graph.tensor import BOOL
from ...kernels.code import Symbolic
from ..llvm import frame
from ..llvm.code import LlvmCode
from . import atomics
from .spin_wait import SpinWait
from .thread_pool import CLAIMED, DONE, PRESENT, STEPS, mailbox

# What `claim` gives in place of a slice when the turn is over, or the thread should leave.
_FINISHED, _LEAVE = -1, -2
# Spins before the first turn's slices are stolen: about 10 microseconds, in which the other threads
# mostly arrive. A thief finds none of a slice's weights in its cache.
_PATIENCE = 300


class Lockstep:
    """For the thread whose slice is `own`, of `slices` threads that are numbered from `first`."""

    def __init__(self, code: LlvmCode, first: Symbolic, slices: Symbolic, own: Symbolic) -> None:
        self._code, self._first, self._slices, self._own = code, first, slices, own
        self._turn, self._wait = code.variable(code.index(0)), SpinWait(code)
        self._claimed = code.stack(code.index_type, 1)
        if code.hosted:
            _define_claim(code)
            with code.when(slices > 1):
                atomics.write(code, mailbox(code, first + own) + PRESENT, 1)

    @contextmanager
    def turn(self) -> Iterator[Symbolic]:
        """Run the body for each slice that falls to this thread, and then wait for the rest."""
        code, turn = self._code, self._turn.get()
        if not code.hosted:  # it has no threads, and so one slice
            yield code.index(0)
            return
        current = code.variable(code.index(0))

        def claim() -> None:
            args = self._first, self._slices, self._own, turn, self._wait.words, self._claimed
            code.invoke("claim", args)
            current.set(code.load(self._claimed))

        with code.when(self._slices > 1):
            claim()
        with code.repeat(lambda: current.get() >= 0):
            number = current.get()
            yield number
            current.set(_FINISHED)
            with code.when(self._slices > 1):
                atomics.write(code, mailbox(code, self._first + number) + DONE, turn + 1)
                claim()
        with code.when(current.get() == _LEAVE):
            code.leave()
        self._turn.set(turn + 1)


def _define_claim(code: LlvmCode) -> None:
    """Define `claim`, which returns once it has claimed a slice of the turn, or all are done."""
    words = dict.fromkeys(("wait", "result"), code.index_type)
    with code.function("claim", dict.fromkeys(("first", "slices", "own", "turn")) | words) as args:
        own, slices, turn = args["own"], args["slices"], args["turn"]
        wait = SpinWait(code, args["wait"])

        def give(result: Symbolic | int) -> None:
            code.store(args["result"], 0, result)
            code.leave()

        patience = code.variable(code.where(turn == 0, code.index(_PATIENCE), 0))
        with code.repeat(lambda: frame.running(code)):
            waiting = code.variable(code.literal(False, BOOL))
            with code.loop(own + slices, own) as i:
                number = code.where(i < slices, i, i - slices)
                box = mailbox(code, args["first"] + number)
                with code.when(atomics.read(code, box + DONE) <= turn):
                    waiting.set(True)
                    absent = (patience.get() <= 0) & (atomics.read(code, box + PRESENT) == 0)
                    with (
                        code.when((i == own) | absent),
                        code.when(atomics.swap_if(code, box + CLAIMED, turn, turn + 1)),
                    ):
                        give(number)
            with code.when(~waiting.get()):
                give(_FINISHED)
            wait.spin()
            patience.set(patience.get() - 1)
            with code.when(wait.contended & (own > 0)):  # the first thread stays to the end
                atomics.write(code, mailbox(code, args["first"] + own) + PRESENT, 0)
                give(_LEAVE)
        code.store(args["result"], 0, _LEAVE)


def report_steps(code: LlvmCode, thread: Symbolic, steps: Symbolic) -> None:
    """Tell the next layer of a wavefront that this thread's outputs are ready up to a step."""
    with code.when(code.load(code.frame, frame.POOL) != 0):
        atomics.write(code, mailbox(code, thread) + STEPS, steps)


def await_steps(code: LlvmCode, first: Symbolic, threads: Symbolic, steps: Symbolic) -> None:
    """Wait until each of these threads has reported that many steps."""
    with code.loop(first + threads, first) as thread:
        word, wait = mailbox(code, thread) + STEPS, SpinWait(code)
        with code.repeat(lambda: (atomics.read(code, word) < steps) & frame.running(code)):
            wait.spin()
