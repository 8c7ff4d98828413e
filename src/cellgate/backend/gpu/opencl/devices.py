"""Finding a device, and what the schedules need to know of it."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import pyopencl as cl

from ....errors import DeviceError
from ..kernels.limits import Limits, nvidia_limits

_NO_DEVICE = (
    "there is no OpenCL device: install your GPU's OpenCL driver, or PoCL to run on the CPU "
    "(on Debian and Ubuntu, `apt install pocl-opencl-icd`)"
)
_KINDS = {"gpu": cl.device_type.GPU, "cpu": cl.device_type.CPU}
_OUT_OF_MEMORY = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
)


def devices() -> list[cl.Device]:
    """All of them, GPUs first and the largest first."""
    found: list[cl.Device] = []
    with contextlib.suppress(cl.Error):  # how the loader says that there is no platform
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                found += [device for device in platform.get_devices() if device.available]
    return sorted(
        found,
        key=lambda d: (
            not d.type & cl.device_type.GPU,
            d.host_unified_memory,
            -d.max_compute_units,
        ),
    )


def choose(wanted: Any) -> cl.Device:
    """Find a device by position in `devices()`, by kind, or by part of its or its platform's
    name."""
    if isinstance(wanted, cl.Device):
        return wanted
    found = devices()
    if not found:
        raise DeviceError(_NO_DEVICE)
    word = str(0 if wanted is None else wanted).lower()
    for position, device in enumerate(found):
        if word in _KINDS:
            matches = bool(device.type & _KINDS[word])
        elif word.isdecimal() and len(word) < 3:  # a longer number is a model, such as 4090
            matches = int(word) == position
        else:
            matches = word in describe(device).lower()
        if matches:
            return device
    listing = "; ".join(f"{i}: {describe(device)}" for i, device in enumerate(found))
    raise DeviceError(f"no OpenCL device matches {wanted!r}. Choose from {listing}")


def describe(device: cl.Device) -> str:
    return f"{device.name.strip()} ({device.platform.name.strip()})"


def limits_of(device: cl.Device) -> Limits:
    limits = Limits(device.max_compute_units, 1)
    if "cl_nv_device_attribute_query" in device.extensions:
        capability = (device.compute_capability_major_nv, device.compute_capability_minor_nv)
        limits = nvidia_limits(capability, limits.multiprocessors)
    threads = min(device.max_work_group_size, device.max_work_item_sizes[0])
    return dataclasses.replace(limits, threads=threads, largest_buffer=device.max_mem_alloc_size)


def explain(error: cl.Error, device: cl.Device) -> DeviceError:
    if error.code in _OUT_OF_MEMORY:
        return DeviceError(
            f"{describe(device)} has too little free memory: run a smaller batch, feed the "
            f"sequence to a stream in chunks, or use backend='cpu' ({error})"
        )
    return DeviceError(
        f"{describe(device)} failed: update its driver, or choose another `device` or "
        f"backend='cpu' ({error})"
    )
