"""A layout as a list of launches, whose arguments lie in one array."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....graph import Graph
from ....graph.tensor import INT32, INT64
from ...kernels import control_flow
from ...kernels.memory import MemoryPlan, Place, Step
from ..kernels import tables
from .device import Device, launch_config
from .driver import api, checked


class Launch(NamedTuple):
    name: str  # of its layer
    config: Any
    function: Any
    arguments: int  # the address of an array of their addresses


class Binding:
    """A run's buffers are its status, its inputs, its outputs and its arena, in this order.

    The driver copies a launch's arguments, so one array serves every run, even a captured one.
    """

    def __init__(self, graph: Graph, layout: MemoryPlan, device: Device) -> None:
        self._device, self._steps, self.arena = device, layout.steps, layout.arena
        inputs = len(graph.inputs)
        first = {"input": 1, "output": 1 + inputs, "arena": 1 + inputs + len(graph.outputs)}
        functions = device.functions(step.call.kernel for step in layout.steps)
        signatures = {kernel: kernel.signature() for kernel in functions}
        values: list[int] = []
        varying: list[tuple[int, int]] = []  # an argument, and the buffer that it is an offset into
        starts = []
        for step in layout.steps:
            starts.append(len(values))
            varying.append((len(values), 0))
            looks_up = functions[step.call.kernel].source.looks_up
            values += [0, device.constant(tables.activations()) if looks_up else 0]
            for value in map(step.args.__getitem__, signatures[step.call.kernel]):
                if isinstance(value, Place):
                    varying.append((len(values), first[value.region] + value.index))
                    values.append(value.offset)
                elif isinstance(value, np.ndarray):
                    values.append(device.constant(value))
                else:
                    values.append(value or 0)
        self._values = np.array(values, INT64)
        self._varying, self._buffers = np.array(varying, np.intp).reshape(-1, 2).T.copy()
        self._offsets = self._values[self._varying]
        self._addresses = self._values.ctypes.data + 8 * np.arange(len(values), dtype=INT64)

        self._launches: list[Launch] = []
        for step, start in zip(layout.steps, starts, strict=True):
            source, handle = functions[step.call.kernel]
            traits = source.traits
            early = start > 0 and device.capability >= (9, 0) and not traits.cooperative
            sizes = step.call.items, source.threads, source.shared_bytes
            config = launch_config(*sizes, traits.cluster, traits.cooperative, early)
            arguments = self._addresses.ctypes.data + 8 * start
            self._launches.append(Launch(step.name, config, handle, arguments))

        loops = [step.call.branch for step in layout.steps if step.call.branch]
        self._loops, self._stream, self._arena_address = bool(loops), 0, 0
        self.host_decides = any(loop.trips is None for loop in loops)  # how often a loop runs
        sources = [function.source for function in functions.values()]
        self.checks = any(source.reports or source.traits.overflows for source in sources)

    def point_at(self, buffers: Sequence[int], stream: int) -> None:
        """Set the addresses and the stream of the launches that follow."""
        self._values[self._varying] = self._offsets + np.array(buffers, INT64)[self._buffers]
        self._arena_address = buffers[-1]
        if stream != self._stream:
            for launch in self._launches:
                launch.config.hStream = stream
            self._stream = stream

    def in_order(self) -> Iterator[Launch]:
        """The launches of one run, each of which must be made before the next is asked for."""
        if not self._loops:
            return iter(self._launches)
        return map(
            self._launches.__getitem__, control_flow.running_order(self._steps, self._is_going)
        )

    def _is_going(self, step: Step) -> bool:
        flag, place, staging = np.empty(1, INT32), step.args["going"], self._device.staging
        assert isinstance(place, Place)
        staging.download(flag, self._arena_address + place.offset, self._stream)
        staging.finish(self._stream)
        return bool(flag[0])


def launch(launches: Iterable[Launch]) -> None:
    for _, config, function, arguments in launches:
        checked(api.cuLaunchKernelEx(config, function, arguments, 0))
