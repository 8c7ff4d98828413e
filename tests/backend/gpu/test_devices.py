"""Choosing a device, and what users are told when there is none to be had."""

import dataclasses
import os
import subprocess
import sys

import pytest

import cellgate
from harness.lstm_models import assert_same, reference

from .checks import case, session


def test_a_device_is_chosen_by_number_kind_name_or_handle(device):
    import pyopencl as cl

    from cellgate.backend.gpu.opencl import runtime

    kind = "gpu" if device.handle.type & cl.device_type.GPU else "cpu"
    for wanted in (0, "0", kind, device.name[2:12].upper(), device.handle):
        assert runtime.find(wanted) is device


@pytest.mark.parametrize("wanted", ["abacus", 99, -1])
def test_an_unknown_device_lists_the_known_ones(device, wanted):
    with pytest.raises(cellgate.Error, match="Choose from 0: ") as caught:
        session(case("int8", 5, 7, 1, 1)[0], device=wanted)
    assert device.name in str(caught.value)


def test_without_pyopencl_support_is_answered_and_a_session_says_what_to_install():
    script = (
        "import sys; sys.modules['pyopencl'] = None; import cellgate\n"
        "from tests.backend.gpu.checks import case, session\n"
        "model, _ = case('int8', 5, 7, 1, 1)\n"
        "assert cellgate.support(model, 'opencl')\n"
        "try: session(model)\n"
        "except cellgate.Error as error: print(error)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "pip install pyopencl" in done.stdout


def test_without_a_device_a_session_says_what_to_install(device, monkeypatch):
    monkeypatch.setattr("pyopencl.get_platforms", list)
    with pytest.raises(cellgate.Error, match="pocl-opencl-icd"):
        session(case("int8", 5, 7, 1, 1)[0])


def break_programs(monkeypatch, which):
    from cellgate.backend.gpu.opencl import runtime

    def render(*arguments, whole=runtime.render):
        source = whole(*arguments)
        return dataclasses.replace(source, text="not C") if which in source.function else source

    monkeypatch.setattr(runtime, "render", render)


def test_a_failed_build_is_explained(portable, monkeypatch):
    break_programs(monkeypatch, "RecurrentKernel")
    model, _ = case("int8", 5, 7, 1, 1, {"cell_log2": -9, "cifg": True}, valid="mask")
    portable.home.context.program.cache_clear()
    with pytest.raises(cellgate.Error, match="update its driver"):
        session(model)


def test_a_failed_build_of_a_tuned_kernel_falls_back(tuned, monkeypatch):
    break_programs(monkeypatch, "StagedProduct")
    tuned.device.home.context.program.cache_clear()
    model, inputs = case("int8", 5, 19, 4, 3)
    with pytest.warns(RuntimeWarning, match="cannot build"):
        assert_same(session(model).run(inputs), reference(model, inputs))


def test_too_little_memory_is_explained_and_harms_no_later_run(device, monkeypatch):
    model, inputs = case("int8", 5, 19, 4, 3)
    ours, allocate = session(model), device.home.allocate
    with monkeypatch.context() as patch:
        patch.setattr(device.home, "allocate", lambda size: allocate(size << 40))
        with pytest.raises(cellgate.Error, match="too little free memory"):
            ours.run(inputs)
    assert_same(ours.run(inputs), reference(model, inputs))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_process_is_told_to_spawn(device):
    model, inputs = case("int8", 5, 19, 4, 3)
    ours = session(model)
    ours.run(inputs)
    if not (child := os.fork()):
        try:
            ours.run(inputs)
        except cellgate.Error as error:
            os._exit(0 if "spawn" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


SMALL_DEVICE = """
import numpy as np, cellgate
from harness.lstm_models import assert_same, reference
from tests.backend.gpu.checks import case, session

model, inputs = case("int8", 5, 67, 4, 3, {"layer_norm": True})
assert_same(session(model).run(inputs), reference(model, inputs))
model, _ = case("float", 1, 16, 1, 1)
try:
    session(model).run(np.zeros((20_000, 256, 1), np.float32))
except cellgate.Error as error:
    print(error)
"""


def test_a_device_with_little_memory_and_small_groups(device):
    if "portable" not in device.name.lower():
        pytest.skip("needs PoCL")
    limits = {"POCL_MEMORY_LIMIT": "1", "POCL_MAX_WORK_GROUP_SIZE": "32"}
    command = [sys.executable, "-c", SMALL_DEVICE]
    assert "largest buffer" in subprocess.check_output(command, env=os.environ | limits, text=True)


def test_a_kernel_that_allows_fewer_lanes_than_its_device(portable, monkeypatch):
    from cellgate.backend.gpu.opencl import runtime

    monkeypatch.setattr(runtime, "largest_group", lambda kernel, device: 24)
    monkeypatch.setattr(
        portable.home, "context", runtime.Context(portable.home.context.handle, portable.handle)
    )
    model, inputs = case("float", 5, 19, 4, 3)
    ours = session(model)
    assert_same(ours.run(inputs), reference(model, inputs))
    threads = []
    monkeypatch.setattr("pyopencl.enqueue_nd_range_kernel", lambda *given: threads.append(given[3]))
    ours.run(inputs)
    assert set(threads) == {(16,)}


def test_an_arena_larger_than_the_largest_buffer_is_split(portable, monkeypatch):
    from cellgate.backend.gpu.opencl import arenas

    model, inputs = case("float", 5, 19, 40, 3, state=True, reverse=True)
    counts, split = [], arenas.split

    def split_small(layout, _):
        steps, sizes = split(layout, 8192)
        assert max(sizes) <= 8192 < layout.arena
        counts.append(len(sizes))
        return steps, sizes

    monkeypatch.setattr(arenas, "split", split_small)
    monkeypatch.setattr(
        portable, "limits", dataclasses.replace(portable.limits, largest_buffer=16384)
    )
    assert_same(session(model).run(inputs), reference(model, inputs))
    assert counts[0] > 1
