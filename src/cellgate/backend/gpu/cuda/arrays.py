"""The user's arrays on a GPU, and the libraries that they belong to.

A run takes its stream from the library of its first input that is on the device, and gives arrays
of that library. PyTorch and CuPy also allocate its memory, so that their rules for streams and
graphs hold for the results. Arrays of any other library come and go through DLPack.
"""

from __future__ import annotations

import functools
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.core import Buffer
from cuda.core.utils import StridedMemoryView

from ....errors import InputError
from ....graph import Array, DType
from ....graph.layers.movement import row_major
from ....graph.tensor import FLOAT32, UINT8
from . import driver
from .device import Device

_ALIGNMENT = 16  # bytes; kernels load that many at once
_DLPACK_CUDA, _DLPACK_MANAGED = 2, 13


@dataclass(slots=True, eq=False)
class DeviceArray:
    """Row-major elements on the device, which are ready for work that is put on `stream`."""

    pointer: int
    shape: tuple[int, ...]
    dtype: DType
    owner: Any  # keeps the memory alive
    stream: int
    library: Library | None  # None for a stream's state, which has no say in the kind of results

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Library(ABC):
    """One library's arrays on one device."""

    waits = False  # whether results must be ready when a run returns
    captures_memory = False  # whether memory that it allocates during a capture stays the graph's

    def __init__(self, device: Device, module: Any) -> None:
        self._device, self._module = device, module

    @abstractmethod
    def stream(self) -> int:
        """The one that the user is working on."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        """A new array and its address."""

    def temporary(self, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        """As `empty`, for memory that is needed only during one run."""
        return self.empty(shape, dtype)

    def output(self, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        """As `empty`, for memory that will be given to `result`."""
        return self.empty(shape, dtype)

    def result(self, array: DeviceArray) -> Any:
        """What the user gets of an array that `output` made."""
        return array.owner

    def view(self, x: Any) -> DeviceArray | None:
        """The array, if kernels can read it as it is."""
        return None

    def adopt(self, x: Any, accepted: Callable[[DType], DType]) -> DeviceArray:
        """The array, or a copy that kernels can read. `accepted` gives the type they need."""
        raise NotImplementedError

    def _check_device(self, ordinal: int) -> None:
        if ordinal != self._device.ordinal:
            raise InputError(
                f"an input is on CUDA device {ordinal}, but the session is on "
                f"{self._device.ordinal}: move the input, or make a session with device={ordinal}"
            )


def _converted(dtype: DType, accepted: Callable[[DType], DType]) -> DType:
    """The type to convert to. One that could lose integers is left for the session to refuse."""
    wanted = accepted(dtype)
    return wanted if wanted.kind == "f" or np.can_cast(dtype, wanted) else dtype


class Numpy(Library):
    """Runs use the backend's own stream and memory, and results are copied to the host."""

    waits = True

    def stream(self) -> int:
        return self._device.stream

    def empty(self, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        allocation = self._device.pool.allocate(math.prod(shape) * dtype.itemsize)
        return allocation, allocation.pointer

    def temporary(self, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        return self._device.workspace.take(math.prod(shape) * dtype.itemsize)

    def output(self, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        return self.temporary(shape, dtype)

    def result(self, array: DeviceArray) -> Any:
        found = np.empty(array.shape, array.dtype)
        self._device.staging.download(found, array.pointer, array.stream)
        return found


class Dlpack(Numpy):
    """The arrays of JAX, and of any other library that has no current stream to ask for."""

    def output(self, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        return self.empty(shape, dtype)

    def result(self, array: DeviceArray) -> Any:
        memory = Buffer.from_handle(array.pointer, array.owner.size, owner=array.owner)
        view = StridedMemoryView.from_buffer(
            memory, array.shape, row_major(array.shape), dtype=array.dtype
        )
        return self._module.from_dlpack(view) if self._module else view

    def adopt(self, x: Any, accepted: Callable[[DType], DType]) -> DeviceArray:
        self._check_device(x.__dlpack_device__()[1])
        view = StridedMemoryView.from_dlpack(x, self.stream())
        array = DeviceArray(view.ptr, view.shape, np.dtype(view.dtype), view, self.stream(), self)
        dense = row_major(array.shape)
        strides, dtype = view.strides or dense, _converted(array.dtype, accepted)
        packed = all(a == b or n == 1 for a, b, n in zip(strides, dense, array.shape, strict=True))
        if packed and dtype == array.dtype and not array.pointer % _ALIGNMENT:
            return array
        with self._device:
            values = to_host(array, self._device, strides).astype(dtype, order="C")
            owner, pointer = self.empty(array.shape, dtype)
            self._device.staging.upload(pointer, values, self.stream())
            self._device.staging.finish(self.stream())
        return DeviceArray(pointer, array.shape, dtype, owner, self.stream(), self)


class Torch(Library):
    captures_memory = True

    def __init__(self, device: Device, module: Any) -> None:
        super().__init__(device, module)
        names = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64"
        self._theirs = {np.dtype(name): getattr(module, name) for name in names.split()}
        self._ours = {theirs: ours for ours, theirs in self._theirs.items()}
        self._place = module.device("cuda", device.ordinal)

    def stream(self) -> int:
        return int(self._module._C._cuda_getCurrentRawStream(self._device.ordinal))

    def empty(self, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        try:
            x = self._module.empty(shape, dtype=self._theirs[dtype], device=self._place)
        except self._module.OutOfMemoryError as error:
            raise driver.failure("OUT_OF_MEMORY", error) from None
        return x, x.data_ptr()

    def view(self, x: Any) -> DeviceArray | None:
        dtype = self._ours.get(x.dtype)
        if dtype is None or x.device != self._place or not x.is_contiguous() or x.is_neg():
            return None
        array = DeviceArray(x.data_ptr(), tuple(x.shape), dtype, x, self.stream(), self)
        return None if array.pointer % _ALIGNMENT else array

    def adopt(self, x: Any, accepted: Callable[[DType], DType]) -> DeviceArray:
        self._check_device(x.device.index)
        own = self._ours.get(x.dtype, FLOAT32 if x.is_floating_point() else np.dtype(complex))
        x = x.detach().resolve_neg().to(self._theirs[_converted(own, accepted)])
        array = self.view(x) or self.view(x.clone(memory_format=self._module.contiguous_format))
        assert array
        return array


class Cupy(Library):
    def stream(self) -> int:
        return int(self._module.cuda.get_current_stream(self._device.ordinal).ptr)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        try:
            with self._module.cuda.Device(self._device.ordinal):
                x = self._module.empty(shape, dtype)
        except MemoryError as error:
            raise driver.failure("OUT_OF_MEMORY", error) from None
        return x, x.data.ptr

    def view(self, x: Any) -> DeviceArray | None:
        misplaced = x.device.id != self._device.ordinal or x.data.ptr % _ALIGNMENT
        if misplaced or not x.flags.c_contiguous:
            return None
        return DeviceArray(x.data.ptr, x.shape, x.dtype, x, self.stream(), self)

    def adopt(self, x: Any, accepted: Callable[[DType], DType]) -> DeviceArray:
        self._check_device(x.device.id)
        with x.device:
            x = x.astype(_converted(x.dtype, accepted), order="C", copy=False)
            array = self.view(x) or self.view(x.copy())
        assert array
        return array


@functools.cache
def _library(kind: type[Library], device: Device, module: Any) -> Library:
    return kind(device, module)


def host_library(device: Device) -> Library:
    return _library(Numpy, device, np)


def _library_of(x: Any, device: Device) -> Library:
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        return _library(Torch, device, torch)
    if (cupy := sys.modules.get("cupy")) and isinstance(x, cupy.ndarray):
        return _library(Cupy, device, cupy)
    namespace = x.__array_namespace__() if hasattr(x, "__array_namespace__") else None
    return _library(Dlpack, device, namespace)


def is_on_gpu(x: Any) -> bool:
    if type(x) is DeviceArray:
        return True
    asks = hasattr(x, "__dlpack_device__")
    return asks and x.__dlpack_device__()[0] in (_DLPACK_CUDA, _DLPACK_MANAGED)


def ready(x: Any, device: Device) -> DeviceArray | Array | None:
    """An input as a plan takes it, if that needs no copy and no conversion."""
    if type(x) is np.ndarray or type(x) is DeviceArray:
        return x
    return _library_of(x, device).view(x) if hasattr(x, "__dlpack__") else None


def adopt(x: Any, device: Device, accepted: Callable[[DType], DType]) -> DeviceArray:
    return x if type(x) is DeviceArray else _library_of(x, device).adopt(x, accepted)


def to_host(array: DeviceArray, device: Device, strides: tuple[int, ...] | None = None) -> Array:
    """The elements, which lie `strides` apart if those are given. The device must be held."""
    if not array.size:
        return np.empty(array.shape, array.dtype)
    size = array.dtype.itemsize
    steps = [size * stride for stride in strides or row_major(array.shape)]
    reaches = [step * (n - 1) for step, n in zip(steps, array.shape, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    span = np.empty(sum(map(abs, reaches)) + size, UINT8)
    device.staging.download(span, array.pointer - before, array.stream)
    device.staging.finish(array.stream)
    return np.ndarray(array.shape, array.dtype, span, before, steps)
