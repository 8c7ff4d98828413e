"""A bound graph as a table of kernel calls, which one native call runs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NoReturn

import numpy as np

from ....errors import InputError
from ....graph import Array, Graph
from ....graph.recording import Tape, smaller
from ...base import Plan, Recipe, Shortcut
from ...kernels import control_flow
from ...kernels.code import Failure
from ...kernels.memory import MemoryPlan, Step
from ..llvm import frame
from ..llvm.instruction_set import InstructionSet
from . import entry, thread_pool
from .arguments import Arguments
from .replay import Replay
from .work_split import Assignment, assign_threads, on_one_thread


class CpuPlan(Plan):
    def __init__(
        self, graph: Graph, layout: MemoryPlan, isa: InstructionSet, threads: int, spare: Array
    ) -> None:
        """`spare` is the session's `entry.new_spare()`."""
        self._inputs, self._outputs = graph.inputs, graph.outputs
        self._arguments = Arguments(isa, len(graph.inputs))
        assignments, used = assign_threads(layout.steps, threads)
        self._steps = _steps(layout.steps, assignments, self._arguments)
        on_failure = functools.partial(_raise, [step.name for step in layout.steps])
        self._header = entry.python_words() | {
            "step_count": len(layout.steps),
            "arena": layout.arena + entry.ALIGNMENT,
            "spare": id(spare),
            "pool": thread_pool.mailboxes().ctypes.data * smaller(used - 1, 1),
            "threads": used,
            "on_failure": id(on_failure),
        }
        dtypes = [x.dtype for x in (*graph.inputs, *graph.outputs)]
        self._pointed_at = dtypes, self._arguments.constants, spare, on_failure

    @functools.cached_property
    def _run(self) -> Shortcut:
        return self.shortcut(0, 0, {})

    def run(self, arrays: Sequence[Array], kept: int) -> list[Array]:
        outputs = self._run(tuple(arrays), [])
        assert outputs is not None
        return outputs

    def shortcut(self, state: int, kept: int, controls: Mapping[int, int]) -> Shortcut:
        words = np.array(self._words(state, kept, controls), np.int64)
        return entry.bound_to(words, self._pointed_at)

    def recipe(self, tape: Tape, state: int, kept: int, controls: Mapping[int, int]) -> Recipe:
        replay = Replay(tape, self._words(state, kept, controls), self._arguments.halves)
        pointed_at = self._pointed_at

        def recipe(numbers: Sequence[int]) -> Shortcut | None:
            table = replay(numbers)
            return None if table is None else entry.bound_to(table, pointed_at)

        return recipe

    def _words(self, state: int, kept: int, controls: Mapping[int, int]) -> list[int]:
        counts = {"given": len(self._inputs) - state, "state": state}
        counts |= {"returned": len(self._outputs) - kept, "kept": kept}
        arrays = enumerate((*self._inputs, *self._outputs))
        records = [word for i, x in arrays for word in entry.record(x, controls.get(i))]
        return entry.table(self._header | counts, records, self._steps, self._arguments.words)


def _steps(
    steps: Sequence[Step], assignments: Sequence[Assignment], arguments: Arguments
) -> list[int]:
    """Encode the steps twice: for a run without the thread pool, and then for one that holds it."""
    words: tuple[list[int], list[int]] = [], []
    partners = control_flow.matching_branches(steps)
    for i, (step, threaded) in enumerate(zip(steps, assignments, strict=True)):
        kernel, start = arguments.add(step.call.kernel, step.args)
        for table, each in zip(words, (on_one_thread(step), threaded), strict=True):
            if each.args:
                kernel, start = arguments.add(step.call.kernel, {**step.args, **each.args})
            table += kernel, start, each.items, each.static_items, each.first_thread, each.threads
            table += each.jobs, step.call.work, partners.get(i, i) - i
    return words[0] + words[1]


def _raise(names: list[str], number: int) -> NoReturn:
    step, failure = divmod(number, frame.INTERRUPTED)
    raise InputError(f"layer {names[step]!r}: {list(Failure)[failure - 1].value}")
