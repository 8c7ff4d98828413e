"""Contexts, programs, constants and arrays on a device."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array
import pyopencl.tools

from ....errors import DeviceError
from ....graph import Array
from ....graph.tensor import UINT8
from ...kernels.kernel import Kernel
from ..kernels.dialects import OPENCL
from ..kernels.source import Source, render
from . import devices

DeviceArray = pyopencl.array.Array

_FOREIGN_QUEUES = 8  # of the user's, that are remembered
_STAGING_BYTES, _ALIGNMENT = 2 << 20, 64
_FINDING = threading.Lock()


class BlockTooLargeError(DeviceError):
    """A kernel needs more threads in a work-group than the device gives it."""


class Device:
    """One for each device in a process. Runs on it are serialized by `lock`."""

    def __init__(self, handle: cl.Device) -> None:
        self.handle, self.limits = handle, devices.limits_of(handle)
        self.name, self.lock = devices.describe(handle), threading.RLock()
        self._context = functools.lru_cache(_FOREIGN_QUEUES)(lambda c: Context(c, handle))
        self._foreign = functools.lru_cache(_FOREIGN_QUEUES)(self._adopt)
        with self.using():
            context = Context(cl.Context([handle]), handle)
            self.home = Queue(cl.CommandQueue(context.handle, handle), context)

    @functools.cached_property
    def profiling_queue(self) -> Queue:
        context, timed = self.home.context, cl.command_queue_properties.PROFILING_ENABLE
        return Queue(cl.CommandQueue(context.handle, self.handle, timed), context)

    def queue_of(self, array: DeviceArray) -> Queue:
        """The array's own queue if plans can run on it, so that its data need not move."""
        handle = array.queue
        return self.home if handle is None or handle is self.home.handle else self._foreign(handle)

    def _adopt(self, handle: cl.CommandQueue) -> Queue:
        unordered = handle.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        if unordered or handle.device != self.handle:
            return self.home
        ours = handle.context == self.home.context.handle
        return Queue(handle, self.home.context if ours else self._context(handle.context))

    @contextlib.contextmanager
    def using(self) -> Iterator[None]:
        """Hold the lock, and turn the driver's errors into `DeviceError`."""
        check_process()
        try:
            with self.lock:
                yield
        except cl.Error as error:
            raise devices.explain(error, self.handle) from None

    def build(self, kernels: Iterable[Kernel]) -> None:
        with self.using():
            for kernel in kernels:
                self.home.context.program(kernel)


_device = functools.cache(Device)
_first_process = functools.cache(os.getpid)


def check_process() -> None:
    if os.getpid() != _first_process():
        raise DeviceError("OpenCL does not survive a fork: start workers with the 'spawn' method")


def find(wanted: Any) -> Device:
    check_process()
    with _FINDING:
        return _device(devices.choose(wanted))


class Context:
    """Keeps each program, and each constant for as long as its array lives."""

    def __init__(self, handle: cl.Context, device: cl.Device) -> None:
        self.handle, self.device = handle, device
        self._constants: dict[int, tuple[weakref.ref[Array], cl.Buffer]] = {}
        self.program = functools.lru_cache(1024)(self._build)

    def _build(self, kernel: Kernel) -> tuple[Source, cl.Program]:
        """A kernel's own limit, which is known once it is built, may be below the device's."""
        threads = devices.limits_of(self.device).threads
        while (source := render(kernel, OPENCL, 1 << threads.bit_length() - 1)).threads <= threads:
            program = self._compile(source)
            threads = largest_group(cl.Kernel(program, source.function), self.device)
            if source.threads <= threads:
                return source, program
        raise BlockTooLargeError(
            f"a kernel needs {source.threads} threads, and the device has {threads}"
        )

    def _compile(self, source: Source) -> cl.Program:
        exact = self.device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        option = "-cl-fp32-correctly-rounded-divide-sqrt" if exact else "-DAPPROXIMATE_DIVISION"
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            program = cl.Program(self.handle, source.text)
            program.build([option, "-w"], [self.device])
            return program

    def constant(self, array: Array) -> cl.Buffer | None:
        key, constants = id(array), self._constants
        if array.size and key not in constants:
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
            buffer = cl.Buffer(
                self.handle, flags, hostbuf=np.require(array, requirements=["C", "W"])
            )
            constants[key] = weakref.ref(array, lambda _: constants.pop(key, None)), buffer
        return constants[key][1] if array.size else None


def largest_group(kernel: cl.Kernel, device: cl.Device) -> int:
    if "cl_nv_device_attribute_query" in device.extensions:
        # NVIDIA's driver answers 256 for every kernel, but compiles for the size that it declares.
        return device.max_work_group_size
    return kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)


class Queue:
    """An in-order queue, with the memory that runs on it take and give back."""

    def __init__(self, handle: cl.CommandQueue, context: Context) -> None:
        self.handle, self.context = handle, context
        self.pool = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(handle))
        self.status = cl.Buffer(context.handle, cl.mem_flags.READ_WRITE, 8)
        # The driver's own page-locked memory can be copied to and from without waiting.
        self._pinned = cl.Buffer(context.handle, cl.mem_flags.ALLOC_HOST_PTR, _STAGING_BYTES)
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        mapped: Any = cl.enqueue_map_buffer(
            handle, self._pinned, access, 0, (_STAGING_BYTES,), UINT8
        )
        self._staging: Array = mapped[0]
        self._report, self._staged = self._staging[:8].view(np.int32), _ALIGNMENT
        self._transfers: list[cl.Event] = []  # dropping one would wait for it
        self._arriving: list[tuple[Array, Array]] = []
        self._clear_status()

    def _clear_status(self) -> None:
        cl.enqueue_copy(self.handle, self.status, np.zeros(2, np.int32))

    def _start(self, target: Any, source: Any) -> None:
        self._transfers.append(cl.enqueue_copy(self.handle, target, source, is_blocking=False))

    def _stage(self, array: Array) -> Array | None:
        """Room for a small array, until the next `finish`."""
        start, end = self._staged, self._staged + array.nbytes
        if end > _STAGING_BYTES:
            return None
        self._staged = end + -end % _ALIGNMENT
        return np.ndarray(array.shape, array.dtype, self._staging, start)

    def download(self, array: Array, buffer: Any) -> None:
        """The array is filled once `finish` has returned."""
        staged = self._stage(array)
        if staged is None:
            cl.enqueue_copy(self.handle, array, buffer)
        elif array.size:
            self._start(staged, buffer)
            self._arriving.append((array, staged))

    def finish(self, reports: bool) -> int:
        """Wait for all work, and return what its kernels reported."""
        if reports:
            self._start(self._report, self.status)
        self.handle.finish()
        if self._transfers:
            for array, staged in self._arriving:
                array[...] = staged
            self._transfers, self._arriving, self._staged = [], [], _ALIGNMENT
        # What goes wrong after a kernel has given up is no fault of the data.
        status: int = (self._report.item(1) or self._report.item(0)) if reports else 0
        if status:
            self._clear_status()
        return status

    def allocate(self, size: int) -> Any:
        return self.pool.allocate(size) if size else None

    def buffer_of(self, array: Any) -> Any:
        """A buffer of this context that starts with the array's elements, in row-major order."""
        if not array.size:
            return None
        if type(array) is not np.ndarray:
            data: Any = array.base_data
            here = array.queue is self.handle or self._can_use(array)
            if here and array.flags.c_contiguous and not isinstance(data, cl.SVMPointer):
                if array.events:
                    array.finish()
                return self._shifted(data, array.offset, array.nbytes) if array.offset else data
            array = to_host(array)
        buffer, staged = self.allocate(array.nbytes), self._stage(array)
        if staged is None:
            cl.enqueue_copy(self.handle, buffer, array)
        else:
            staged[...] = array
            self._start(buffer, staged)
        return buffer

    def _shifted(self, data: cl.Buffer, offset: int, size: int) -> cl.Buffer:
        buffer: cl.Buffer = self.allocate(size)
        cl.enqueue_copy(self.handle, buffer, data, src_offset=offset, byte_count=size)
        return buffer

    def _can_use(self, array: DeviceArray) -> bool:
        """Whether an array of another queue is in this context. That queue is waited for."""
        if array.queue is not None:
            array.queue.finish()
        return bool(array.context == self.context.handle)


def to_host(array: DeviceArray) -> Array:
    """A row-major copy of a device array with any strides."""
    if not array.size:
        return np.empty(array.shape, array.dtype)
    queue = _some_queue(array)
    queue.finish()
    array.finish()
    reaches = [stride * (n - 1) for n, stride in zip(array.shape, array.strides, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    size = sum(map(abs, reaches)) + array.dtype.itemsize
    span = DeviceArray(queue, size, np.uint8, data=array.base_data, offset=array.offset - before)
    return np.array(
        np.ndarray(array.shape, array.dtype, span.get(), before, array.strides), order="C"
    )


def beside(array: DeviceArray, origin: DeviceArray) -> DeviceArray:
    """An array in the context, and with the queue, of another."""
    if array.context != origin.context:
        array = pyopencl.array.to_device(_some_queue(origin), to_host(array))
    moved: DeviceArray = array.with_queue(origin.queue)
    return moved


def _some_queue(array: DeviceArray) -> cl.CommandQueue:
    assert array.context
    return array.queue or cl.CommandQueue(array.context)
