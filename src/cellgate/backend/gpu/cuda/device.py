"""A CUDA device: its limits, its compiled kernels and its copies of constants."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from ....errors import DeviceError
from ....graph import Array
from ....graph.tensor import INT32
from ...kernels.kernel import Kernel
from ..kernels.limits import LARGEST_CLUSTER, Limits, nvidia_limits
from ..kernels.source import Source
from . import compiler, driver, memory
from .driver import api, checked

_FINDING = threading.Lock()
_EMPTY_KERNEL = 'extern "C" __global__ void empty() {}'


class Function(NamedTuple):
    source: Source
    handle: Any


class Device:
    """One for each device in a process. It uses the primary context, as PyTorch, CuPy and JAX do.

    Host threads are serialized: `with device` holds its lock, and makes its context the current
    one.
    """

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self._handle = ordinal, checked(api.cuDeviceGet(ordinal))
        self.name, self._lock = _name_of(ordinal), threading.RLock()
        self.capability = (
            self._attribute("COMPUTE_CAPABILITY_MAJOR"),
            self._attribute("COMPUTE_CAPABILITY_MINOR"),
        )
        self._functions: dict[Kernel, Function] = {}
        self._constants: dict[int, tuple[weakref.ref[Array], memory.Allocation]] = {}
        compiler.version()
        self._context = checked(api.cuDevicePrimaryCtxRetain(self._handle))
        with self, driver.outside_capture():
            flags = api.CUstream_flags.CU_STREAM_NON_BLOCKING
            self.stream = int(checked(api.cuStreamCreate(flags)))
            kept_bytes = checked(api.cuDeviceTotalMem(self._handle)) // 16
            self.pool = memory.Pool(ordinal, self._context, self.stream, kept_bytes)
            self.staging, self.workspace = memory.Staging(), memory.Workspace(self.pool)
            # Kernels report to `status` in a run that is waited for, and else to `late_status`.
            words = memory.pinned(20).view(INT32)
            words[:] = 0
            self.status, self.late_status = words[:2], words[2:4]
            self.gate = words[4:]  # a word that the stream can be made to wait for
            self.limits = self._limits()

    def __enter__(self) -> None:
        checked(api.cuCtxPushCurrent(self._context))
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        api.cuCtxPopCurrent()

    def _attribute(self, name: str) -> int:
        attribute = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(api.cuDeviceGetAttribute(attribute, self._handle)))

    def _limits(self) -> Limits:
        multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        shared_bytes = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        clusters = self._clusters(shared_bytes) if self.capability >= (9, 0) else ()
        return nvidia_limits(self.capability, multiprocessors, shared_bytes, clusters)

    def _clusters(self, shared_bytes: int) -> tuple[int, ...]:
        """How many clusters of 2, 3, ... blocks run at once, if each has a multiprocessor."""
        handle = self._load(compiler.cubin(_EMPTY_KERNEL, self.capability), "empty", shared_bytes)
        counts = []
        for size in range(2, LARGEST_CLUSTER + 1):
            config = launch_config(size, 256, shared_bytes, cluster=size)
            failed, count = api.cuOccupancyMaxActiveClusters(handle, config)
            counts.append(0 if failed else count)
        return tuple(counts)

    def _load(self, cubin: bytes, name: str, shared_bytes: int) -> Any:
        module = checked(api.cuModuleLoadData(cubin))
        handle = checked(api.cuModuleGetFunction(module, name.encode()))
        wanted = {"MAX_DYNAMIC_SHARED_SIZE_BYTES": shared_bytes}
        if self.capability >= (9, 0):
            wanted["NON_PORTABLE_CLUSTER_SIZE_ALLOWED"] = 1
        for key, value in wanted.items():
            attribute = getattr(api.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{key}")
            checked(api.cuFuncSetAttribute(handle, attribute, value))
        return handle

    def functions(self, kernels: Iterable[Kernel]) -> dict[Kernel, Function]:
        """Load kernels. New ones are compiled in parallel, and stay for the life of the process."""
        wanted = dict.fromkeys(kernels)
        sources = {k: compiler.source_of(k) for k in wanted if k not in self._functions}
        with ThreadPoolExecutor() as pool:
            cubins = pool.map(lambda s: compiler.cubin(s.text, self.capability), sources.values())
            for (kernel, source), cubin in zip(sources.items(), cubins, strict=True):
                handle = self._load(cubin, source.function, source.shared_bytes)
                self._functions[kernel] = Function(source, handle)
        return {kernel: self._functions[kernel] for kernel in wanted}

    def constant(self, array: Array) -> int:
        """The address of a copy that lives as long as the array. `staging` has to finish first."""
        key, constants = id(array), self._constants
        if key not in constants:
            allocation = self.pool.allocate(array.nbytes, shared=True)
            self.staging.upload(allocation.pointer, array, self.stream)
            constants[key] = weakref.ref(array, lambda _: constants.pop(key, None)), allocation
        return constants[key][1].pointer


def launch_config(
    blocks: int,
    threads: int,
    shared_bytes: int,
    cluster: int = 1,
    cooperative: bool = False,
    early: bool = False,
) -> Any:
    """An `early` kernel may start before the previous one ends (programmatic dependent launch)."""
    config, attributes = api.CUlaunchConfig(), []
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes

    def added(name: str) -> Any:
        attributes.append(attribute := api.CUlaunchAttribute())
        attribute.id = getattr(api.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        return attribute.value

    if cluster > 1:
        size = added("CLUSTER_DIMENSION").clusterDim
        size.x, size.y, size.z = cluster, 1, 1
    if cooperative:
        added("COOPERATIVE").cooperative = 1
    if early:
        added("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _name_of(ordinal: int) -> str:
    name: bytes = checked(api.cuDeviceGetName(256, checked(api.cuDeviceGet(ordinal))))
    return name.partition(b"\0")[0].decode().strip()


_device = functools.cache(Device)


def find(wanted: object) -> Device:
    """Find a device by its ordinal, alone or as in "cuda:1", or by a part of its name."""
    names = [_name_of(ordinal) for ordinal in range(checked(api.cuDeviceGetCount()))]
    word = str(0 if wanted is None else wanted).lower().removeprefix("cuda:")
    is_ordinal = word.isdecimal() and len(word) < 3  # a longer number is a model, such as 4090
    for ordinal, name in enumerate(names):
        if int(word) == ordinal if is_ordinal else word in ("gpu", "cuda") or word in name.lower():
            with _FINDING:
                return _device(ordinal)
    listing = "; ".join(f"{ordinal}: {name}" for ordinal, name in enumerate(names))
    raise DeviceError(f"no CUDA device matches {wanted!r}. Choose from {listing}")
