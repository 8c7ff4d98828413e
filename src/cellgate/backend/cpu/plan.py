"""A bound graph as a table of kernel calls, which one native call runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from ...errors import InputError
from ...graph import Array, Graph
from ..base import Plan
from ..kernels.code import Failure
from ..kernels.kernel import Kernel
from ..kernels.memory import Layout, Place
from . import choice, compiler, entry, frame, pool
from .frame import POLL_WORK
from .isa import InstructionSet
from .product import THREAD_WORK


class CpuPlan(Plan):
    def __init__(
        self, graph: Graph, layout: Layout, isa: InstructionSet, threads: int, spare: list[Any]
    ) -> None:
        """`spare` holds the session's arena, or None, between calls."""
        self._inputs, self._outputs = graph.inputs, graph.outputs
        self._spare, self._arena = spare, layout.arena + 64
        self._constants: list[Array] = []
        regions = {"arena": 1, "input": 2, "output": 2 + len(graph.inputs)}
        words: list[int] = []
        steps: list[list[int]] = []
        unpolled, alone, self._threads = 0, False, 1
        for step in layout.steps:
            call = step.call
            ways = max(1, min(threads, call.items, call.work // THREAD_WORK))
            unpolled += call.work
            kernel, names = _entry(isa, call.kernel)
            single = ways == 1 and not call.helpers and call.work >= THREAD_WORK // 2
            if step.paired and single and alone:
                steps[-1][3], self._threads = entry.BESIDE_NEXT, max(self._threads, 2)
            alone = single
            steps.append([kernel, 8 * len(words), call.items, ways, unpolled > POLL_WORK])
            unpolled *= unpolled <= POLL_WORK
            self._threads = max(self._threads, ways, call.helpers + 1)
            for name in names:
                value = step.args[name]
                if type(value) is int:
                    words += value, 0
                elif isinstance(value, Place):
                    words += value.offset, regions[value.region] + value.index
                elif isinstance(value, np.ndarray):
                    self._constants.append(np.ascontiguousarray(value))
                    words += self._constants[-1].ctypes.data, 0
                else:
                    words += value or 0, 0
        self._args = np.array(words, np.int64)
        self._steps = np.array(steps, np.int64).reshape(-1, entry.STEP_WORDS)
        self._steps[:, 1] += self._args.ctypes.data
        self._on_failure = functools.partial(_raise, [step.name for step in layout.steps])

    @functools.cached_property
    def _run(self) -> Callable[[Any, list[Any]], Any]:
        return self.shortcut(0, 0, {})

    def run(self, arrays: Sequence[Array], kept: int) -> list[Array]:
        outputs: list[Array] = self._run(tuple(arrays), [])
        return outputs

    def shortcut(
        self, state: int, kept: int, controls: Mapping[int, int]
    ) -> Callable[[Any, list[Any]], Any]:
        inputs, outputs = self._inputs, self._outputs
        values = {i: np.array(value, inputs[i].dtype) for i, value in controls.items()}
        records = np.array(
            [
                entry.record(x.dtype, x.sizes, values.get(i))
                for i, x in enumerate((*inputs, *outputs))
            ],
            np.int64,
        )
        if self._threads > 1:
            pool.start_workers(self._threads)
        timing = np.zeros(choice.WORDS, np.int64)
        header = entry.python_words() | {
            "given": len(inputs) - state,
            "state": state,
            "returned": len(outputs) - kept,
            "kept": kept,
            "inputs": records.ctypes.data,
            "outputs": records.ctypes.data + 8 * entry.RECORD_WORDS * len(inputs),
            "steps": self._steps.ctypes.data,
            "step_count": len(self._steps),
            "arena": self._arena,
            "spare": id(self._spare),
            "pool": pool.mailboxes().ctypes.data if self._threads > 1 else 0,
            "timing": timing.ctypes.data,
            "on_failure": id(self._on_failure),
        }
        table = np.array([header[name] for name in entry.HEADER], np.int64)
        memory = (
            inputs,
            outputs,
            self._constants,
            self._args,
            self._steps,
            self._spare,
            self._on_failure,
        )
        return entry.bound_to(table, records, values, timing, *memory)


@functools.cache
def _entry(isa: InstructionSet, kernel: Kernel) -> tuple[int, tuple[str, ...]]:
    return compiler.kernel_address(isa, kernel), tuple(kernel.signature())


def _raise(names: list[str], number: int) -> NoReturn:
    step, failure = divmod(number, frame.INTERRUPTED)
    raise InputError(f"layer {names[step]!r}: {list(Failure)[failure - 1].value}")
