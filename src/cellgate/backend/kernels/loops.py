"""A loop as ordinary kernel calls, so that every backend that runs kernels runs loops.

The body's calls are listed once. They work on fixed buffers: each trip copies its step of every
sequence in, and its results out, at a position that the kernels read from a counter in memory.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...graph import DType, Node, Tensor, dims
from ...graph.layers import Choose, Require, Reshape
from ...graph.scan import Scan
from ...graph.tensor import BOOL, INT32, UINT8
from . import memory
from .code import Code, Failure, Symbolic
from .copies import COPY, copy, storage_type
from .kernel import Argument, Branch, Call, Kernel, Operation, Part
from .loop_nest import ITEM_ELEMENTS
from .memory import Place, Step

FLAG, TRIP = range(2)  # the int32 words of a loop's counter: whether to go on, and the trip number
_CALL_WORK = 50  # vector instructions that take as long as calling a kernel


@dataclass(frozen=True)
class CounterKernel(Kernel):
    """Starts or advances the trip number, and notes whether the body is to run."""

    starts: bool
    conditional: bool

    def signature(self) -> dict[str, DType | None]:
        return {"going": INT32, "trips": None} | ({"condition": BOOL} if self.conditional else {})

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        trip = code.literal(0, INT32) if self.starts else code.load(args["going"], TRIP) + 1
        again = code.index(trip) < args["trips"]
        if self.conditional:
            again &= code.load(args["condition"])
        code.store(args["going"], TRIP, trip)
        code.store(args["going"], FLAG, code.cast(again, INT32))


@dataclass(frozen=True)
class TripLimitKernel(Kernel):
    """Fails if a loop has stopped although its condition still holds."""

    def signature(self) -> dict[str, DType | None]:
        return {"condition": BOOL}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        code.fail(code.load(args["condition"]), Failure.TRIPS)


@dataclass(frozen=True)
class TripCopyKernel(Kernel):
    """Copies `count` elements. Each side moves on by its stride with every trip."""

    element: str

    def signature(self) -> dict[str, DType | None]:
        buffers = {"x": np.dtype(self.element), "y": np.dtype(self.element), "counter": INT32}
        return {**buffers, **dict.fromkeys(("count", "x stride", "y stride"))}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        trip, first = code.index(code.load(args["counter"], TRIP)), item * ITEM_ELEMENTS
        x, y = (args[name] + (trip * args[f"{name} stride"] + first) for name in "xy")
        count = code.minimum(args["count"] - first, ITEM_ELEMENTS)
        for span in code.wide_spans(count, max(4 // x.dtype.itemsize, 1)):
            span.store(y, span.load(x))


class LoopOperation(Operation):
    def __init__(self, node: Node, operation: Callable[[Node], Operation], alignment: int) -> None:
        """`operation` prepares the body's nodes, whose tensors are aligned as the arena's are."""
        scan = node.layer
        assert isinstance(scan, Scan)
        self._alignment = alignment
        self._operations = {
            inner.name: operation(inner)
            for inner in scan.body.nodes
            if not isinstance(inner.layer, Reshape | Choose | Require)
        }
        self.kernels = (
            *(kernel for inner in self._operations.values() for kernel in inner.kernels),
            *dict.fromkeys(
                TripCopyKernel(storage_type(x.dtype)) for x in (*node.operands, *node.outputs)
            ),
            *(CounterKernel(starts, scan.conditional) for starts in (True, False)),
            *[TripLimitKernel()] * scan.conditional,
            *COPY,
        )

    def calls(self, node: Node) -> list[Call]:
        scan = node.layer
        assert isinstance(scan, Scan)
        body, counter = scan.body, Tensor((2,), INT32)
        starts, sequences, wholes = scan.groups(node.operands)
        states, stacks = node.outputs[: scan.carried], node.outputs[scan.carried :]
        layout = memory.lay_out(body, self._operations, copy, self._alignment)

        # The state lives in the loop's own outputs. A body that has done with the old value before
        # it writes the new one updates it in place.
        items = [x.like(x.shape[1:]) for x in sequences]
        in_place = _updated_in_place(layout.steps, scan.carried)
        ends = [x if i in in_place else x.like(x.shape) for i, x in enumerate(states)]
        results = [y.like(y.shape[1:]) for y in stacks]
        regions = {
            "arena": [Tensor((layout.arena,), UINT8)],
            "input": [*states, *items, *wholes],
            "output": [*ends, *results],
        }

        def relocated(step: Step) -> Call:
            def argument(value: Any) -> Any:
                if not isinstance(value, Place):
                    return value
                whole = regions[value.region][value.index]
                return Part(whole, value.offset // whole.dtype.itemsize)

            args = {name: argument(value) for name, value in step.args.items()}
            return dataclasses.replace(step.call, args=args)

        def moved(x: Tensor, y: Tensor) -> Call:
            count = math.prod(min(x, y, key=lambda side: side.rank).sizes)
            args: dict[str, Argument] = {"x": x, "y": y, "counter": counter, "count": count}
            args |= {"x stride": count * (x.rank > y.rank), "y stride": count * (y.rank > x.rank)}
            return Call(
                TripCopyKernel(storage_type(x.dtype)), args, -(-count // ITEM_ELEMENTS), count // 8
            )

        def counted(first: bool) -> Call:
            trips = dims.known(scan.steps)
            args: dict[str, Argument] = {"going": counter, "trips": trips}
            if scan.conditional:
                args["condition"] = states[0]
            # The opening call stands for all the trips, by which a plan decides to wake threads.
            work = _CALL_WORK * (len(layout.steps) + 1)
            if first and not scan.conditional:
                work = trips * sum(step.call.work for step in layout.steps)
            branch = Branch(first, None if scan.conditional else trips)
            return Call(CounterKernel(first, scan.conditional), args, 1, work, branch=branch)

        return [
            *map(copy, starts, states),
            counted(first=True),
            *map(moved, sequences, items),
            *map(relocated, layout.steps),
            *map(moved, results, stacks),
            *(moved(end, x) for end, x in zip(ends, states, strict=True) if end is not x),
            counted(first=False),
            *(Call(TripLimitKernel(), {"condition": x}, 1) for x in states[: scan.conditional]),
        ]


def _updated_in_place(steps: Sequence[Step], carried: int) -> set[int]:
    """The carried values whose input is last read by an earlier node than writes their output."""
    last_read: dict[int, int] = {}
    first_written: dict[int, int] = {}
    for position, (_, group) in enumerate(itertools.groupby(steps, lambda step: step.name)):
        for place in (x for step in group for x in step.args.values() if isinstance(x, Place)):
            if place.region == "input":
                last_read[place.index] = position
            elif place.region == "output":
                first_written.setdefault(place.index, position)
    return {i for i in range(carried) if last_read.get(i, -1) < first_written.get(i, -1)}
