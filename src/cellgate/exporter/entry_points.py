"""The reset and run functions of an exported model, for any code generator.

The caller's memory holds the state, then the next state, then the arena. A run that fails must
leave the state as it was. So a part of the state is updated in place only if the run can no longer
fail by then; any other part is written beside the old one, and copied over at the end.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np

from ..backend.cpu.llvm.code import LlvmCode
from ..backend.embedded.code import EmbeddedCode
from ..backend.embedded.recurrent import RecurrentKernel
from ..backend.kernels.code import Buffer, Symbolic
from ..backend.kernels.control_flow import emit_steps
from ..backend.kernels.kernel import Kernel
from ..backend.kernels.memory import MemoryPlan, Place, Step
from ..graph import Array, DType
from ..graph.tensor import INT32
from .stateful import Stateful

_Variant: TypeAlias = tuple[Kernel, frozenset[str]]  # with the arguments that are left out


class EntryPoints(ABC):
    """Making one defines a function for each kernel. A subclass then writes the public ones."""

    def __init__(
        self, code: LlvmCode | EmbeddedCode, model: Stateful, layout: MemoryPlan, alignment: int
    ) -> None:
        self._code, self._model, self._steps = code, model, layout.steps
        self._functions: dict[_Variant, tuple[str, list[str]]] = {}  # with their parameters
        self._fallible: set[Kernel] = set()
        uses = defaultdict(list)
        for step in layout.steps:
            uses[_variant(step)].append(_arguments(step))
        for variant, calls in uses.items():
            self._define_kernel(variant, calls)

        sizes = [part.nbytes + -part.nbytes % alignment for part in model.initial]
        spare = [0 if self._updates_in_place(i) else size for i, size in enumerate(sizes)]
        *starts, self._arena = itertools.accumulate(sizes + spare, initial=0)
        self._starts, self._copied = starts[: len(sizes)], spare
        self._next_starts = [starts[i + len(sizes) * bool(n)] for i, n in enumerate(spare)]
        self.memory_bytes = self._arena + layout.arena + alignment - 1

    @abstractmethod
    def constant(self, array: Array, dtype: DType) -> Buffer:
        """A read-only array, seen as elements of this type."""

    @abstractmethod
    def null(self, dtype: DType) -> Buffer: ...

    @abstractmethod
    def leave(self, status: Symbolic) -> None:
        """Return an int32 from the run function."""

    def _define_kernel(self, variant: _Variant, calls: list[dict[str, Any]]) -> None:
        """The arguments on which all calls agree are compiled in."""
        kernel, _ = variant
        code, signature = self._code, {**kernel.signature(), "(items)": None}
        name = f"{type(kernel).__name__}{len(self._functions)}"
        fixed = {key for key in signature if all(_same(call[key], calls[0][key]) for call in calls)}
        parameters = {key: dtype for key, dtype in signature.items() if key not in fixed}
        checks = code.failure_checks if isinstance(code, EmbeddedCode) else None
        with code.function(name, parameters) as args:
            args |= {
                key: self._value(calls[0][key], signature[key]) for key in signature if key in fixed
            }
            with code.loop(args["(items)"]) as item:
                kernel.emit(code, {key: args[key] for key in kernel.signature()}, item)
        self._functions[variant] = name, list(parameters)
        if not isinstance(code, EmbeddedCode) or code.failure_checks != checks:
            self._fallible.add(kernel)

    def _value(self, value: Array | int | None, dtype: DType | None) -> Buffer | Symbolic:
        if dtype is None:
            return self._code.index(int(value or 0))
        return self.constant(value, dtype) if isinstance(value, np.ndarray) else self.null(dtype)

    def _updates_in_place(self, part: int) -> bool:
        """Whether nothing reads this part of the state, or fails, once its update has begun."""
        old = "input", len(self._model.inputs) + part
        new = "output", len(self._model.outputs) + part
        updating = False
        for _, group in itertools.groupby(self._steps, lambda step: step.name):
            steps = list(group)
            reads, writes = _users(steps, *old), _users(steps, *new)
            # A recurrent kernel works on a copy of its state, which it writes back at the end.
            if (
                not updating
                and len(steps) == 1
                and isinstance(steps[0].call.kernel, RecurrentKernel)
            ):
                reads -= {f"{name.removesuffix(' out')} in" for name in writes}
            updating |= bool(writes)
            if updating and (reads or any(step.call.kernel in self._fallible for step in steps)):
                return False
        return True

    def emit_reset(self, state: Buffer) -> None:
        code = self._code
        for start, part in zip(self._starts, self._model.initial, strict=True):
            bits = np.ravel(part).view(f"u{part.itemsize}")
            uniform = len(np.unique(bits)) == 1
            with code.loop(len(bits)) as i:
                value = int(bits[0]) if uniform else code.load(self.constant(bits, bits.dtype), i)
                code.store(code.view(state + start, bits.dtype), i, value)

    def emit_run(self, state: Buffer, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        """All buffers are bytes. The code's failure word must be 0."""
        code = self._code
        regions = {
            "input": [*inputs, *(state + start for start in self._starts)],
            "output": [*outputs, *(state + start for start in self._next_starts)],
            "arena": [state + self._arena],
        }

        def argument(value: Place | Array | int | None, dtype: DType | None) -> Buffer | Symbolic:
            if isinstance(value, Place):
                return regions[value.region][value.index] + value.offset
            return self._value(value, dtype)

        def call(step: Step) -> None:
            kernel, args = step.call.kernel, _arguments(step)
            (name, parameters), types = self._functions[_variant(step)], kernel.signature()
            code.invoke(name, [argument(args[key], types.get(key)) for key in parameters])
            if kernel in self._fallible:
                failure = code.cast(code.load(code.frame), INT32)
                with code.when(failure != 0):
                    self.leave(failure)

        def while_going(step: Step) -> AbstractContextManager[None]:
            flag = argument(step.args["going"], INT32)
            assert isinstance(flag, Buffer)
            return code.repeat(lambda: code.load(code.view(flag, INT32)) != 0)

        emit_steps(self._steps, call, while_going)
        for start, source, size in zip(self._starts, self._next_starts, self._copied, strict=True):
            with code.loop(size // 4) as i:
                word = code.load(code.view(state + source, INT32), i)
                code.store(code.view(state + start, INT32), i, word)


def _variant(step: Step) -> _Variant:
    return step.call.kernel, frozenset(name for name, x in step.args.items() if x is None)


def _arguments(step: Step) -> dict[str, Any]:
    return {**step.args, "(items)": step.call.items}


def _same(a: Place | Array | int | None, b: Place | Array | int | None) -> bool:
    """Whether both are the same constant."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a is b or (a.dtype == b.dtype and a.tobytes() == b.tobytes())
    return not any(isinstance(x, Place | np.ndarray) for x in (a, b)) and a == b


def _users(steps: Sequence[Step], region: str, index: int) -> set[str]:
    """The names of the arguments that point into an input or output."""
    return {
        name
        for step in steps
        for name, x in step.args.items()
        if isinstance(x, Place) and (x.region, x.index) == (region, index)
    }
