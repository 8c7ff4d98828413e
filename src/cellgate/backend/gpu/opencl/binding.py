"""A layout as a list of launches on one queue, whose arguments are set once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from ....errors import InputError
from ....graph import Graph
from ...kernels import control_flow
from ...kernels.kernel import Kernel
from ...kernels.memory import MemoryPlan, Place, Step, byte_size
from ..kernels import tables
from ..kernels.code import FAILURES
from . import arenas
from .runtime import DeviceArray, Queue

_LAUNCHES_BETWEEN_WAITS = 256  # so that Ctrl-C gets through, and the driver's queue stays short


class StateArray(DeviceArray):
    """A stream's state, which stays on the device whatever the user's arrays are."""


@dataclass(frozen=True, slots=True)
class _Launch:
    name: str  # of its layer
    kernel: cl.Kernel
    total: tuple[int]
    threads: tuple[int]
    fixed: list[tuple[int, Any]]  # arguments that differ between the launches of this kernel
    varying: list[tuple[int, int]]  # arguments that are one of the run's buffers
    reports: bool


class Binding:
    """A run's buffers are its inputs, and then one of each of `sizes`: outputs and arenas."""

    def __init__(self, graph: Graph, layout: MemoryPlan, queue: Queue) -> None:
        steps, arena_sizes = arenas.split(layout, queue.context.device.max_mem_alloc_size)
        self.queue, self.sizes = queue, [*map(byte_size, graph.outputs), *arena_sizes]
        arenas.check([*map(byte_size, graph.inputs), *self.sizes], queue.context.device)
        inputs = len(graph.inputs)
        self._first = {"input": 0, "output": inputs, "arena": inputs + len(graph.outputs)}
        # Making a device array from scratch takes longer than a small layer; copying one does not.
        stand_in: dict[str, Any] = {"allocator": queue.pool, "data": queue.status}
        empty = (DeviceArray(queue.handle, y.sizes, y.dtype, **stand_in) for y in graph.outputs)
        self._templates = [vars(array) for array in empty]

        # These are kept, since a kernel does not keep its buffers alive.
        self._arguments = [(step, self._arguments_of(step)) for step in steps]
        latest = {step.call.kernel: given for step, given in self._arguments}
        handles = {kernel: self._handle(kernel, given) for kernel, given in latest.items()}
        differing: defaultdict[Kernel, set[int]] = defaultdict(set)
        for step, given in self._arguments:
            pairs = enumerate(zip(given, latest[step.call.kernel], strict=True))
            differing[step.call.kernel].update(i for i, (a, b) in pairs if not _same(a, b))
        self._steps, self.launches = steps, []
        for step, given in self._arguments:
            kernel = step.call.kernel
            source, _ = queue.context.program(kernel)
            fixed = [(i, given[i]) for i in differing[kernel] if type(given[i]) is not int]
            varying = [(i, a) for i, a in enumerate(given) if type(a) is int]
            sizes = (step.call.items * source.threads,), (source.threads,)
            launch = _Launch(step.name, handles[kernel], *sizes, fixed, varying, source.reports)
            self.launches.append(launch)
        self._loops = any(step.call.branch for step in steps)
        self.reports = any(launch.reports for launch in self.launches)

    def _arguments_of(self, step: Step) -> list[Any]:
        """As `set_arg` takes them, but a Python int stands for one of the run's buffers."""
        context, kernel = self.queue.context, step.call.kernel
        looks_up = context.program(kernel)[0].looks_up
        given: list[Any] = [self.queue.status]
        given.append(context.constant(tables.activations()) if looks_up else None)
        for name, dtype in kernel.signature().items():
            value: Any = step.args[name]
            if dtype is None:
                given.append(np.int64(value))
            elif isinstance(value, Place):
                given += [self._first[value.region] + value.index, np.int64(value.offset)]
            else:
                given += [None if value is None else context.constant(value), np.int64(0)]
        return given

    def _handle(self, kernel: Kernel, given: list[Any]) -> cl.Kernel:
        source, program = self.queue.context.program(kernel)
        handle = cl.Kernel(program, source.function)
        for position, value in enumerate(given):
            if type(value) is not int:
                _set(handle, position, value)
        return handle

    def in_order(self, buffers: list[Any]) -> Iterator[_Launch]:
        """The launches of one run, each of which must be made before the next is asked for."""

        def is_going(step: Step) -> bool:
            flag, place = np.empty(1, np.int32), step.args["going"]
            assert isinstance(place, Place)
            arena = buffers[self._first["arena"] + place.index]
            cl.enqueue_copy(self.queue.handle, flag, arena, src_offset=place.offset)
            return bool(flag[0])

        if not self._loops:
            return iter(self.launches)
        return map(self.launches.__getitem__, control_flow.running_order(self._steps, is_going))

    def launch(self, buffers: list[Any], launches: Iterable[_Launch]) -> Any:
        """Returns the last one's event."""
        queue, event = self.queue.handle, None
        for count, launch in enumerate(launches, 1):
            kernel = launch.kernel
            for position, value in launch.fixed:
                _set(kernel, position, value)
            for position, slot in launch.varying:
                _set(kernel, position, buffers[slot])
            event = cl.enqueue_nd_range_kernel(queue, kernel, launch.total, launch.threads)
            if not count % _LAUNCHES_BETWEEN_WAITS:
                queue.finish()
        return event

    def timed(self, buffers: list[Any]) -> dict[str, float]:
        """Seconds on the device by layer, on a queue that has profiling."""
        events = [(each.name, self.launch(buffers, [each])) for each in self.in_order(buffers)]
        self.queue.handle.finish()
        times = defaultdict[str, float](float)
        for name, event in events:
            times[name] += 1e-9 * (event.profile.end - event.profile.start)
        return dict(times)

    def outputs(self, buffers: list[Any], kept: int, on_device: bool) -> list[Any]:
        """Arrays that hold the results once the queue has finished."""
        outputs: list[Any] = []
        shown, first = len(self._templates) - kept, self._first["output"]
        for position, template in enumerate(self._templates):
            buffer = buffers[first + position]
            if on_device or position >= shown:
                array: Any = object.__new__(DeviceArray if position < shown else StateArray)
                array.__dict__ = {**template, "base_data": buffer, "events": []}
            else:
                array = np.empty(template["shape"], template["dtype"])
                self.queue.download(array, buffer)
            outputs.append(array)
        return outputs

    def blame(self, buffers: list[Any], status: int) -> InputError:
        """Run again, a launch at a time, to name the first layer that rejects its data."""
        for launch in self.in_order(buffers):
            self.launch(buffers, [launch])
            if 0 < (found := self.queue.finish(launch.reports)) <= len(FAILURES):
                return InputError(f"layer {launch.name!r}: {FAILURES[found - 1].value}")
        return InputError(FAILURES[status - 1].value)


def _set(kernel: Any, position: int, value: Any) -> None:
    if value is None:  # which `set_arg` takes only from PyOpenCL 2026.1.3 on
        kernel._set_arg_null(position)
    else:
        kernel.set_arg(position, value)


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) is np.int64 and bool(a == b))
