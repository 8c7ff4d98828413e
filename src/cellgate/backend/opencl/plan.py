"""Running a bound graph: a list of launches whose arguments are set once."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from ...errors import InputError
from ...graph import Graph
from ..base import Plan
from ..kernels.kernel import Kernel
from ..kernels.memory import Layout, Place, Step, byte_size
from . import devices, tables
from .code import FAILURES
from .nvidia import giving_up
from .runtime import Device, DeviceArray, Queue, check_process, to_host

_LAUNCHES_BETWEEN_WAITS = 256  # so that Ctrl-C gets through, and the driver's queue stays short


@dataclass(frozen=True, slots=True)
class _Launch:
    name: str
    kernel: cl.Kernel
    total: tuple[int]
    lanes: tuple[int]
    fixed: list[tuple[int, Any]]  # arguments that the kernel's previous launch had otherwise
    varying: list[tuple[int, int]]  # arguments that are one of the run's buffers
    reports: bool


class _Binding:
    """A layout's launches on one queue. A run's buffers are its inputs, its outputs and the arena."""

    def __init__(self, graph: Graph, layout: Layout, queue: Queue) -> None:
        self.queue, self.layout = queue, layout
        self.sizes = [*map(byte_size, graph.outputs), layout.arena]
        self._first = {"input": 0, "output": len(graph.inputs)}
        self._first["arena"] = len(graph.inputs) + len(graph.outputs)
        # Making a device array from scratch takes longer than a small layer; copying one does not.
        self.templates = [
            vars(
                DeviceArray(queue.handle, y.sizes, y.dtype, allocator=queue.pool, data=queue.status)
            )
            for y in graph.outputs
        ]
        arguments = [self._arguments(step) for step in layout.steps]
        latest = {
            step.call.kernel: given for step, given in zip(layout.steps, arguments, strict=True)
        }
        handles = {kernel: self._kernel(kernel, given) for kernel, given in latest.items()}
        self.launches = []
        for step, given in zip(layout.steps, arguments, strict=True):
            kernel = step.call.kernel
            source, _ = queue.context.program(kernel)
            pairs = list(enumerate(zip(given, latest[kernel], strict=True)))
            fixed = [(i, a) for i, (a, b) in pairs if type(a) is not int and not _same(a, b)]
            varying = [(i, a) for i, (a, _) in pairs if type(a) is int]
            sizes = (step.call.items * source.lanes,), (source.lanes,)
            self.launches.append(
                _Launch(step.name, handles[kernel], *sizes, fixed, varying, source.reports)
            )
            latest[kernel] = given
        self.reports = any(launch.reports for launch in self.launches)
        self._arguments_in_use = arguments  # a kernel does not keep its buffers alive

    def _arguments(self, step: Step) -> list[Any]:
        """As `set_arg` takes them, but a Python int stands for one of the run's buffers."""
        context, kernel = self.queue.context, step.call.kernel
        looks_up = context.program(kernel)[0].looks_up
        given: list[Any] = [self.queue.status]
        given.append(context.constant(tables.activations()) if looks_up else None)
        for name, dtype in kernel.signature().items():
            value = step.args[name]
            if dtype is None:
                given.append(np.int64(value))  # type: ignore[arg-type]
            elif isinstance(value, Place):
                given += [self._first[value.region] + value.index, np.int64(value.offset)]
            else:
                constant = context.constant(value) if isinstance(value, np.ndarray) else None
                given += [constant, np.int64(0)]
        return given

    def _kernel(self, kernel: Kernel, given: list[Any]) -> cl.Kernel:
        source, program = self.queue.context.program(kernel)
        handle = cl.Kernel(program, source.function)
        for position, value in enumerate(given):
            if type(value) is not int:
                handle.set_arg(position, value)
        return handle

    def launch(self, buffers: list[Any], launches: Sequence[_Launch]) -> None:
        queue = self.queue.handle
        for count, launch in enumerate(launches, 1):
            kernel = launch.kernel
            for position, value in launch.fixed:
                kernel.set_arg(position, value)
            for position, slot in launch.varying:
                kernel.set_arg(position, buffers[slot])
            cl.enqueue_nd_range_kernel(queue, kernel, launch.total, launch.lanes)
            if not count % _LAUNCHES_BETWEEN_WAITS:
                queue.finish()

    def blame(self, buffers: list[Any]) -> InputError:
        """Run again, a launch at a time, to name the first layer that finds fault with its data."""
        for launch in self.launches:
            self.launch(buffers, [launch])
            if 0 < (status := self.queue.finish(launch.reports)) <= len(FAILURES):
                break
        return InputError(f"layer {launch.name!r}: {FAILURES[status - 1].value}")


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) is np.int64 and bool(a == b))


class OpenclPlan(Plan):
    """`lay_out(portable)` gives the tuned layout, or the one that never waits between groups."""

    def __init__(self, graph: Graph, device: Device, lay_out: Callable[[bool], Layout]) -> None:
        self._graph, self._device, self._lay_out = graph, device, lay_out
        self._portable = not device.limits.tensor_local
        self._layout = lay_out(self._portable)
        self._binding: _Binding | None = None

    def run(self, arrays: Sequence[Any], kept: int) -> list[Any]:
        """Results are on the device if one of the user's inputs is: a stream's state does not count."""
        device = self._device
        check_process()
        leader = next(
            (a for a in arrays if type(a) is not np.ndarray and type(a) is not _State), None
        )
        with device.lock:
            try:
                queue = device.home if leader is None else device.queue_of(leader)
                outputs = self._run(arrays, queue, kept, leader is not None)
                if leader is not None and leader.queue is not queue.handle:
                    shown = len(outputs) - kept
                    outputs[:shown] = [_beside(y, leader) for y in outputs[:shown]]
                return outputs
            except cl.Error as error:
                raise devices.explain(error, device.handle) from None

    def _run(self, arrays: Sequence[Any], queue: Queue, kept: int, on_device: bool) -> list[Any]:
        binding, self._binding = self._binding, None  # one that was interrupted is not used again
        if binding is None or binding.queue is not queue:
            binding = self._bind(queue)
        buffers = [*map(queue.buffer_of, arrays), *map(queue.allocate, binding.sizes)]
        start = time.perf_counter()
        try:
            binding.launch(buffers, binding.launches)
            outputs = self._outputs(binding, buffers[len(arrays) :], kept, on_device)
            status = queue.finish(binding.reports)
            if not (binding.reports or self._portable) and giving_up.could_have(
                time.perf_counter() - start
            ):
                status = queue.finish(reports=True)
        except BaseException:
            queue.finish(reports=True)
            raise
        if status in giving_up.REASONS:
            self._fall_back(giving_up.REASONS[status])
            return self._run(arrays, queue, kept, on_device)
        fault = binding.blame(buffers) if status else None
        self._binding = binding
        if fault:
            raise fault
        return outputs

    def _outputs(
        self, binding: _Binding, buffers: list[Any], kept: int, on_device: bool
    ) -> list[Any]:
        outputs: list[Any] = []
        shown = len(binding.templates) - kept
        for position, (template, buffer) in enumerate(
            zip(binding.templates, buffers, strict=False)
        ):
            if on_device or position >= shown:
                array: Any = object.__new__(DeviceArray if position < shown else _State)
                vars(array).update(template, base_data=buffer, events=[])
            else:
                array = np.empty(template["shape"], template["dtype"])
                binding.queue.download(array, buffer)
            outputs.append(array)
        return outputs

    def _bind(self, queue: Queue) -> _Binding:
        queue.pool.free_held()  # or ever new shapes would each leave their buffers behind
        try:
            return _Binding(self._graph, self._layout, queue)
        except cl.RuntimeError as error:
            if self._portable or error.code != cl.status_code.BUILD_PROGRAM_FAILURE:
                raise
            self._fall_back(f"this driver cannot build it: {error}")
            return self._bind(queue)

    def _fall_back(self, reason: str) -> None:
        message = f"using the slower, portable OpenCL schedule in place of the tuned one: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._portable, self._layout = True, self._lay_out(True)

    def shortcut(
        self, state: int, kept: int, controls: Mapping[int, int]
    ) -> Callable[[Any, list[Any]], list[Any] | None] | None:
        wanted = [(x.sizes, x.dtype) for x in self._graph.inputs]

        def run(given: Any, carried: list[Any]) -> list[Any] | None:
            arrays = [*given, *carried] if type(given) is tuple else [given, *carried]
            if len(carried) != state or [_kind(array) for array in arrays] != wanted:
                return None
            outputs = self.run(arrays, kept)
            if kept:
                carried[:] = outputs[-kept:]
                del outputs[-kept:]
            return outputs

        return None if controls else run


class _State(DeviceArray):
    """A stream's state, which stays on the device whatever the user's arrays are."""


def _kind(array: Any) -> tuple[tuple[int, ...], Any] | None:
    ready = isinstance(array, DeviceArray) or (
        type(array) is np.ndarray and array.flags.c_contiguous
    )
    return (array.shape, array.dtype) if ready else None


def _beside(array: DeviceArray, leader: DeviceArray) -> DeviceArray:
    """A result in the context, and with the queue, of an input."""
    if array.context == leader.context:
        return array.with_queue(leader.queue)
    moved = cl.array.to_device(leader.queue or cl.CommandQueue(leader.context), to_host(array))
    return moved.with_queue(leader.queue)
