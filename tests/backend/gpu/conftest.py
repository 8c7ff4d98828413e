import dataclasses
import functools
import importlib.util
import shutil
from types import SimpleNamespace

import pytest

import cellgate
from cellgate.backend.gpu.nvidia import fallback, product_selection, schedule
from cellgate.backend.gpu.nvidia.tiled_product import BlockShape
from harness.shared import need

from . import checks, emulator, simulator


@functools.cache
def backends():
    return cellgate.backends()


@pytest.fixture
def device():
    found = backends()["opencl"]
    need(found.available, f"an OpenCL device ({found.detail})")
    from cellgate.backend.gpu.opencl import runtime

    return runtime.find(None)


@pytest.fixture
def portable(device, monkeypatch):
    """The device, without its tuned kernels if it has any."""
    monkeypatch.setattr(device, "limits", dataclasses.replace(device.limits, tuned_shared_bytes=0))
    return device


@pytest.fixture(params=["opencl", "cuda"])
def nvidia(request, monkeypatch):
    """A real GPU with tensor cores, through each backend."""
    if "tensor cores" not in backends()[request.param].detail:
        pytest.skip("needs an NVIDIA GPU with tensor cores")
    return request.getfixturevalue("device" if request.param == "opencl" else "cuda")


@pytest.fixture
def nvidia_packages():
    need(importlib.util.find_spec("cuda"), "cuda-core and NVRTC")


@pytest.fixture
def simulated(nvidia_packages, monkeypatch):
    """The stand-in for the CUDA driver. `checks` then uses the cuda backend."""
    need(shutil.which("g++"), "g++")
    from cellgate.backend.gpu.cuda import compiler, device, driver, memory

    stand_in, free = simulator.Driver(driver.api), memory.Pool.free
    stand_in.install(monkeypatch)
    monkeypatch.setattr(compiler, "cubin", simulator.cubin)
    monkeypatch.setattr(device, "_device", functools.cache(device.Device))
    monkeypatch.setattr(checks, "BACKEND", "cuda")
    # What is collected after the test must not reach the real driver.
    monkeypatch.setattr(memory.Pool, "free", lambda *given: stand_in.installed and free(*given))
    yield stand_in
    stand_in.installed = False


@pytest.fixture
def cuda(request, monkeypatch):
    """A CUDA device, simulated if need be. `checks` then uses the cuda backend."""
    if not backends()["cuda"]:
        request.getfixturevalue("simulated")
    from cellgate.backend.gpu.cuda import device

    monkeypatch.setattr(checks, "BACKEND", "cuda")
    return device.find(None)


@pytest.fixture
def force(monkeypatch):
    """`force(blocks=, rows=, ...)` sets the schedule of every recurrent layer."""

    def choose(shape, batch, limits, *, blocks, rows, threads=128, **rest):
        splits = (2,) * len(shape.products)
        forced = schedule.Schedule(
            shape, blocks, rows, threads, splits, limits.tuned_shared_bytes, **rest
        )
        one_group = dataclasses.replace(limits, multiprocessors=blocks, clusters=(1,) * blocks)
        return schedule.BatchSplit.of(forced, batch, one_group)

    return lambda **options: monkeypatch.setattr(
        schedule, "choose", functools.partial(choose, **options)
    )


@pytest.fixture
def tuned(device, force, monkeypatch):
    """The tuned kernels on OpenCL, emulated if need be."""
    if not device.limits.tuned_shared_bytes:
        from cellgate.backend.gpu.opencl import runtime

        if device.handle.local_mem_size < 256 << 10 or device.limits.multiprocessors < 2:
            pytest.skip("needs an NVIDIA GPU, or two cores to emulate one on")
        monkeypatch.setattr(runtime, "render", emulator.render)
        monkeypatch.setattr(product_selection, "STAGED", ((BlockShape(32, 16, (2, 1, 2)), 0),))
        monkeypatch.setattr(fallback, "MAX_POLLS", 2**31 - 1)  # a core may be busy with other work
        limits = dataclasses.replace(device.limits, tuned_shared_bytes=226 << 10)
        monkeypatch.setattr(device, "limits", limits)
    return SimpleNamespace(device=device, force=force)
