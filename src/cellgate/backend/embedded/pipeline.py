"""Runs a chain of layers one step at a time, as a loop of ordinary kernel calls.

The loop has one *tick* for each step of the chain's input, and a few more for trailing padding.
Every sequence in the chain gets its steps at evenly spaced ticks. A convolution or pool keeps the
last steps of its input in a sliding window, and computes a step of its own when that is complete.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...graph import DType, Node, Tensor
from ...graph.layers import Recurrent, Reshape
from ...graph.tensor import INT32
from ..kernels.code import Code, Symbolic
from ..kernels.copies import copy, storage_type
from ..kernels.kernel import Argument, Branch, Call, Kernel, Operation, Part
from ..kernels.loops import TRIP, CounterKernel
from .chains import Chain, Link
from .code import EmbeddedCode


class Timing(NamedTuple):
    """Step j of a sequence arrives at tick `first + j * period`."""

    first: int
    period: int
    steps: int


_TIMED: dict[str, DType | None] = {"ticks": INT32, **dict.fromkeys(Timing._fields)}


def _arrival(code: Code, args: Mapping[str, Any]) -> tuple[Symbolic, Symbolic]:
    """Whether a step arrives at this tick, if the sequence went on for ever, and its number."""
    elapsed = code.index(code.load(args["ticks"], TRIP)) - args["first"]
    number = code.maximum(elapsed, 0) // args["period"]
    return number * args["period"] == elapsed, number


@dataclass(frozen=True)
class StepDueKernel(Kernel):
    """Opens a loop whose body runs once if a step of a sequence is due, and otherwise not."""

    def signature(self) -> dict[str, DType | None]:
        return {"going": INT32, **_TIMED}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        due, number = _arrival(code, args)
        code.store(args["going"], 0, code.cast(due & (number < args["steps"]), INT32))


@dataclass(frozen=True)
class SlideWindowKernel(Kernel):
    """Moves an arriving step into the end of a window. Padding comes before and after the steps."""

    element: str

    def signature(self) -> dict[str, DType | None]:
        buffers = dict.fromkeys(("x", "window", "fill"), np.dtype(self.element))
        return {**buffers, **_TIMED, **dict.fromkeys(("x stride", "size", "kept"))}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, EmbeddedCode)
        (due, number), window, size = _arrival(code, args), args["window"], args["size"]
        fill, end, dtype = code.load(args["fill"]), window + args["kept"], window.dtype
        with code.when(due):
            with code.when(number == 0):
                for span in code.moving_spans(args["kept"], dtype):
                    span.store(window, fill)
            with code.when(number != 0):
                for span in code.moving_spans(args["kept"], dtype):
                    span.store(window, span.load(window + size))
            with code.when(number < args["steps"]):
                for span in code.moving_spans(size, dtype):
                    span.store(end, span.load(args["x"] + number * args["x stride"]))
            with code.when(number >= args["steps"]):
                for span in code.moving_spans(size, dtype):
                    span.store(end, fill)


@dataclass(frozen=True)
class StoreStepKernel(Kernel):
    """Copies the step that is due to its place in the output."""

    element: str

    def signature(self) -> dict[str, DType | None]:
        buffers = dict.fromkeys("xy", np.dtype(self.element))
        return {**buffers, **_TIMED, "y stride": None, "size": None}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, EmbeddedCode)
        y = args["y"] + _arrival(code, args)[1] * args["y stride"]
        for span in code.moving_spans(args["size"], y.dtype):
            span.store(y, span.load(args["x"]))


class PipelineOperation(Operation):
    kernels = ()  # an export learns them from the calls

    def __init__(self, operation: Callable[[Node], Operation]) -> None:
        """`operation` prepares a layer of the chain."""
        self._operation = operation

    def calls(self, node: Node) -> list[Call]:
        assert isinstance(node.layer, Chain)
        pipeline = _Pipeline(node.operands[0], node.layer.steps, self._operation)
        for link in node.layer.links:
            pipeline.add(link)
        return pipeline.finish(node.outputs[0])


class _Pipeline:
    def __init__(self, x: Tensor, steps: int, operation: Callable[[Node], Operation]) -> None:
        self._operation = operation
        self._ticks, self._due = Tensor((2,), INT32), Tensor((2,), INT32)
        self._before: list[Call] = []
        self._body: list[Call] = []
        self._timing, self._tick_count = Timing(0, 1, steps), steps
        self._latest = x  # holds the newest step; at first it is the whole input

    def add(self, link: Link) -> None:
        window = link.window
        same_steps = window.span == window.stride == 1 and link.steps == self._timing.steps
        if not (self._body and same_steps):
            self._slide(link)
        layer, node, x = link.step_layer, link.node, link.step_input
        if isinstance(layer, Reshape):
            return
        inputs = [x if given is link.source else given for given in node.inputs]
        outputs = layer.outputs(*inputs)
        if isinstance(layer, Recurrent):  # whose state lives in its final outputs
            ends = node.outputs[1:]
            for start, end in zip(layer.operands(node.inputs), ends, strict=False):
                zeros = Tensor.of(np.full(end.sizes, end.zero_point, end.dtype))
                self._before.append(copy(start or zeros, end))
            inputs, outputs = [x, *ends], (outputs[0], *ends)
        step = Node(node.name, layer, tuple(inputs), outputs)
        for call in self._operation(step).calls(step):
            args = {name: _moved(value, x, self._latest) for name, value in call.args.items()}
            self._body.append(Call(call.kernel, args, call.items))
        self._latest = outputs[0]

    def _slide(self, link: Link) -> None:
        """Feed the link's window, and begin the calls that run when it is complete."""
        window, x, (first, period, _) = link.window, link.step_input, self._timing
        size, whole = math.prod(x.sizes) // window.span, not self._body
        args = self._timed(x=self._latest, window=x, fill=np.full(1, window.fill, x.dtype))
        args |= {"x stride": size * whole, "size": size, "kept": size * (window.span - 1)}
        self._body += [] if whole else [self._end_of_step()]
        self._body.append(Call(SlideWindowKernel(storage_type(x.dtype)), args, 1))
        delay, spacing = period * (window.span - 1 - window.before), period * window.stride
        self._latest, self._timing = x, Timing(first + delay, spacing, link.steps)
        self._tick_count = max(self._tick_count, first + delay + (link.steps - 1) * spacing + 1)
        opening = Call(StepDueKernel(), self._timed(going=self._due), 1, branch=Branch(True, None))
        self._body.append(opening)

    def finish(self, y: Tensor) -> list[Call]:
        """`y` takes every step, only the last, or if it is empty none."""
        size, total = math.prod(self._latest.sizes), math.prod(y.sizes)
        args = self._timed(x=self._latest, y=y, size=size) | {"y stride": size * (total > size)}
        return [
            *self._before,
            self._tick(opens=True),
            *self._body,
            Call(StoreStepKernel(storage_type(y.dtype)), args, int(total > 0)),
            self._end_of_step(),
            self._tick(opens=False),
        ]

    def _timed(self, **args: Argument) -> dict[str, Argument]:
        return {**args, "ticks": self._ticks, **self._timing._asdict()}

    def _tick(self, opens: bool) -> Call:
        args: dict[str, Argument] = {"going": self._ticks, "trips": self._tick_count}
        return Call(CounterKernel(opens, False), args, 1, branch=Branch(opens, self._tick_count))

    def _end_of_step(self) -> Call:
        """Close what `StepDueKernel` opened. A counter that starts with no trips clears the
        flag."""
        args: dict[str, Argument] = {"going": self._due, "trips": 0}
        return Call(CounterKernel(True, False), args, 1, branch=Branch(False, None))


def _moved(value: Argument, old: Tensor, new: Tensor) -> Argument:
    if isinstance(value, Part) and value.tensor is old:
        return Part(new, value.offset)
    return new if value is old else value
