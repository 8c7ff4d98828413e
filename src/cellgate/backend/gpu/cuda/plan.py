"""Running a bound graph on a stream.

A run on the user's stream is only queued. The host waits for it if it has to copy NumPy arrays,
or if a kernel checks the data, since `run` must then raise. Nothing waits during a graph capture.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ....errors import DeviceError, InputError, UnsupportedError
from ....graph import Array, DType, Graph
from ....graph.tensor import UINT8
from ...base import Shortcut
from ..backend import GpuPlan
from ..kernels.code import FAILURES
from ..nvidia import fallback
from ..operations import Operations
from . import arrays as device_arrays
from .arrays import DeviceArray, Library
from .binding import Binding, launch
from .compiler import CompileError
from .device import Device
from .driver import CudaError, api, checked, outside_capture

_TIMED_AT_ONCE = 128  # launches; the driver's queue must hold them while the stream is blocked


class CudaPlan(GpuPlan):
    def __init__(
        self,
        graph: Graph,
        prepared: Mapping[str, Any],
        operations: Operations,
        device: Device,
        captured: list[object],
    ) -> None:
        """What a CUDA graph refers to goes to `captured`, which lives as long as the session."""
        super().__init__(graph, prepared, operations)
        self._device, self._captured = device, captured
        self._host = device_arrays.host_library(device)
        self._outputs = [(y.sizes, y.dtype) for y in graph.outputs]
        self._binding: Binding | None = None

    def shortcut(self, state: int, kept: int, controls: Mapping[int, int]) -> Shortcut | None:
        ready = functools.partial(device_arrays.ready, device=self._device)
        return None if controls else self._shortcut(state, kept, ready)

    def run(self, arrays: Sequence[Any], kept: int) -> list[Any]:
        libraries = (x.library for x in arrays if type(x) is DeviceArray and x.library)
        with self._device:
            if self._device.late_status[0] or self._device.late_status[1]:
                raise _late_error(self._device.late_status)
            return self._run(arrays, kept, next(libraries, self._host))

    def _run(self, arrays: Sequence[Any], kept: int, library: Library) -> list[Any]:
        device, binding, stream = self._device, self._binding or self._bind(), library.stream()
        at_hand = all(type(x) is DeviceArray and x.stream == stream for x in arrays)
        capturing = not library.waits and checked(api.cuStreamIsCapturing(stream))
        if capturing:
            _check_capture(at_hand, kept, binding)
        waits = not capturing and (library.waits or binding.checks or not at_hand)
        try:
            status = device.status if waits else device.late_status
            *_, arena = buffers = self._point_at(arrays, kept, library, stream, status)
            launch(binding.in_order())
            outputs = buffers[len(arrays) : -1]
            shown = len(outputs) - kept
            results = [*map(library.result, outputs[:shown]), *outputs[shown:]]
        except CudaError as error:
            if error.code != "COOPERATIVE_LAUNCH_TOO_LARGE":
                raise
            self._fall_back(fallback.REASONS[fallback.STALLED])
            return self._run(arrays, kept, library)
        finally:
            if waits:
                device.staging.finish(stream)
                failure, reason = _taken(device.status)
        if capturing:
            self._captured += [binding] if library.captures_memory else [binding, arena]
        elif not waits:
            device.pool.note_run(stream)
        elif reason:  # what goes wrong after an overflow is no fault of the data
            self._fall_back(fallback.REASONS[reason])
            return self._run(arrays, kept, library)
        elif failure:
            raise self._blame(binding, stream, failure)
        return results

    def _point_at(
        self, arrays: Sequence[Any], kept: int, library: Library, stream: int, status: Array
    ) -> list[DeviceArray]:
        """Get the binding ready for one run. Returns its inputs, its outputs and its arena."""
        assert self._binding

        def new(allocate: Callable[..., Any], shape: tuple[int, ...], dtype: DType) -> DeviceArray:
            owner, pointer = allocate(shape, dtype)
            return DeviceArray(pointer, shape, dtype, owner, stream, None)

        self._device.workspace.clear()
        buffers, shown = list(arrays), len(self._outputs) - kept
        for position, x in enumerate(arrays):
            if type(x) is not DeviceArray:
                buffers[position] = copy = new(library.temporary, x.shape, x.dtype)
                self._device.staging.upload(copy.pointer, x, stream)
            elif x.stream != stream:
                checked(api.cuStreamSynchronize(x.stream))
        for position, (shape, dtype) in enumerate(self._outputs):
            buffers.append(new(library.output if position < shown else library.empty, shape, dtype))
        buffers.append(new(library.temporary, (self._binding.arena,), UINT8))
        self._binding.point_at([status.ctypes.data, *(x.pointer for x in buffers)], stream)
        return buffers

    def _bind(self) -> Binding:
        with outside_capture():
            try:
                self._binding = Binding(self._graph, self._layout, self._device)
            except CompileError as error:
                if self._portable:
                    raise
                self._fall_back(str(error))
            finally:
                self._device.staging.finish(self._device.stream)
        return self._binding or self._bind()

    def _fall_back(self, reason: str) -> None:
        super()._fall_back(reason)
        self._binding = None

    def _blame(self, binding: Binding, stream: int, failure: int) -> InputError:
        """Run again, a launch at a time, to name the first layer that rejects its data."""
        for each in binding.in_order():
            launch([each])
            self._device.staging.finish(stream)
            if found := _taken(self._device.status)[0]:
                return InputError(f"layer {each.name!r}: {FAILURES[found - 1].value}")
        return InputError(FAILURES[failure - 1].value)

    def layer_times(self, arrays: Sequence[Any]) -> dict[str, float]:
        """The stream is blocked while launches are queued, so that none waits for the host."""
        device, times = self._device, defaultdict[str, float](float)
        with device:
            binding, stream, gate = self._binding or self._bind(), device.stream, device.gate
            buffers = self._point_at(arrays, 0, self._host, stream, device.status)
            count = 1 if binding.host_decides else _TIMED_AT_ONCE
            events = [checked(api.cuEventCreate(0)) for _ in range(count + 1)]
            launches = binding.in_order()
            try:
                while batch := list(itertools.islice(launches, count)):
                    gate[0] = 0
                    checked(api.cuStreamWaitValue32(stream, gate.ctypes.data, 1, 0))
                    checked(api.cuEventRecord(events[0], stream))
                    for each, event in zip(batch, events[1:], strict=False):
                        launch([each])
                        checked(api.cuEventRecord(event, stream))
                    gate[0] = 1
                    device.staging.finish(stream)
                    for each, pair in zip(batch, itertools.pairwise(events), strict=False):
                        times[each.name] += 1e-3 * checked(api.cuEventElapsedTime(*pair))
            finally:
                gate[0] = 1
                device.staging.finish(stream)
                _taken(device.status)
                for event in events:
                    api.cuEventDestroy(event)
                del buffers
        return dict(times)


def _taken(status: Array) -> list[int]:
    """What kernels have reported, which is cleared."""
    words: list[int] = status.tolist()
    status[:] = 0
    return words


def _late_error(status: Array) -> DeviceError:
    failure, reason = _taken(status)
    problem = fallback.REASONS[reason] if reason else FAILURES[failure - 1].value
    return DeviceError(
        f"the results of an earlier run that was not waited for are invalid: {problem}. "
        "Repeat that run with NumPy arrays, for which cellgate waits"
    )


def _check_capture(at_hand: bool, kept: int, binding: Binding) -> None:
    if kept:
        raise UnsupportedError(
            "a CUDA graph cannot advance a stream's state: capture `session.run` of a model whose "
            "state is among its inputs and outputs"
        )
    if not at_hand:
        raise InputError("to capture a CUDA graph, give every input as a PyTorch or CuPy array")
    if binding.host_decides:
        raise UnsupportedError("a CUDA graph cannot hold a loop that data ends: run it uncaptured")
