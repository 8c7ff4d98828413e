"""Running a bound graph on a device, and falling back if a tuned kernel asks for that."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from ....graph import Graph
from ...base import Shortcut
from ..backend import GpuPlan
from ..nvidia import fallback
from ..operations import Operations
from . import devices
from .binding import Binding, StateArray
from .runtime import BlockTooLargeError, Device, DeviceArray, Queue, beside, check_process


class OpenclPlan(GpuPlan):
    def __init__(
        self, graph: Graph, prepared: Mapping[str, Any], operations: Operations, device: Device
    ) -> None:
        super().__init__(graph, prepared, operations)
        self._device = device
        self._binding: Binding | None = None

    def run(self, arrays: Sequence[Any], kept: int) -> list[Any]:
        """Uses the queue of the first input that is on the device, and leaves results there."""
        device, origin = self._device, None
        check_process()
        for array in arrays:
            if type(array) is not np.ndarray and type(array) is not StateArray:
                origin = array
                break
        with device.lock:
            try:
                queue = device.home if origin is None else device.queue_of(origin)
                outputs = self._run(arrays, queue, kept, origin is not None)
                if origin is not None and origin.queue is not queue.handle:
                    shown = len(outputs) - kept
                    outputs[:shown] = [beside(y, origin) for y in outputs[:shown]]
                return outputs
            except cl.Error as error:
                raise devices.explain(error, device.handle) from None

    def _run(self, arrays: Sequence[Any], queue: Queue, kept: int, on_device: bool) -> list[Any]:
        binding, self._binding = self._binding, None  # one that was interrupted is not used again
        if binding is None or binding.queue is not queue:
            binding = self._bind(queue)
        start = time.perf_counter()
        try:
            buffers = [*map(queue.buffer_of, arrays), *map(queue.allocate, binding.sizes)]
            binding.launch(buffers, binding.in_order(buffers))
            outputs = binding.outputs(buffers, kept, on_device)
            status = queue.finish(binding.reports)
            slow = fallback.may_have_requested(time.perf_counter() - start)
            if slow and not binding.reports and not self._portable:
                status = queue.finish(reports=True)
        except BaseException:
            queue.finish(reports=True)  # leave nothing running, and nothing reported
            raise
        if status in fallback.REASONS:
            self._fall_back(fallback.REASONS[status])
            return self._run(arrays, queue, kept, on_device)
        if status:
            raise binding.blame(buffers, status)
        self._binding = binding
        return outputs

    def _bind(self, queue: Queue) -> Binding:
        queue.pool.free_held()  # or ever new shapes would each leave their buffers behind
        try:
            return Binding(self._graph, self._layout, queue)
        except (cl.RuntimeError, BlockTooLargeError) as error:
            unbuilt = cl.status_code.BUILD_PROGRAM_FAILURE
            if self._portable or getattr(error, "code", unbuilt) != unbuilt:
                raise
            self._fall_back(f"this driver cannot build them: {error}")
            return self._bind(queue)

    def shortcut(self, state: int, kept: int, controls: Mapping[int, int]) -> Shortcut | None:
        return None if controls else self._shortcut(state, kept, _ready)

    def layer_times(self, arrays: Sequence[Any]) -> dict[str, float]:
        with self._device.using():
            queue = self._device.profiling_queue
            binding = self._bind(queue)
            buffers = [*map(queue.buffer_of, arrays), *map(queue.allocate, binding.sizes)]
            try:
                return binding.timed(buffers)
            finally:
                queue.finish(reports=True)


def _ready(array: Any) -> Any:
    """The array, if a plan can take it as it is."""
    plain = type(array) is np.ndarray and array.flags.c_contiguous
    return array if plain or isinstance(array, DeviceArray) else None
