"""The cuda backend's kernels and runtime, on a GPU if there is one and else simulated."""

import dataclasses
import subprocess
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import cellgate
from cellgate.backend.gpu.nvidia import dense_conv
from harness.lstm_models import assert_same, reference
from tests.passes.graphs import normal
from tests.support import loop_cases

from . import layer_cases
from .checks import EVERYTHING, case, check, session


@pytest.mark.parametrize("kind", ["int8", "hybrid"])
def test_an_older_chip_gets_the_portable_kernels(cuda, monkeypatch, kind):
    monkeypatch.setattr(cuda, "limits", dataclasses.replace(cuda.limits, tuned_shared_bytes=0))
    model, inputs = case(kind, 5, 19, 4, 3, EVERYTHING if kind == "int8" else {})
    assert_same(session(model).run(inputs), reference(model, inputs))


def test_a_cooperative_launch(cuda, force):
    force(blocks=2, rows=2)
    check(*case("int8", 37, 35, 5, 3, valid="lengths", reverse=True))


@pytest.mark.parametrize(
    ("blocks", "rows", "batch", "float16"), [(3, 2, 5, False), (2, 16, 11, False), (3, 8, 3, True)]
)
def test_a_cluster(cuda, force, blocks, rows, batch, float16):
    if not cuda.limits.clusters:
        pytest.skip("needs a GPU with clusters")
    force(blocks=blocks, rows=rows, clustered=True)
    model, inputs = case("float", 37, 35, 5, batch, state=True, valid="mask")
    check(model, inputs, 5e-3 if float16 else 1e-5, float16=float16)


@pytest.mark.parametrize("name", layer_cases.CASES)
def test_other_layers(cuda, monkeypatch, name):
    monkeypatch.setattr(dense_conv, "_FEW_PRODUCTS", 0)  # so that small layers use tensor cores too
    layer_cases.check_case(name, 1 if "convolution" in name or "long" in name else 2)


@pytest.mark.parametrize("cell", loop_cases.CELLS, ids=lambda cell: cell.__name__)
def test_a_custom_cell(cuda, force, cell):
    force(blocks=2, rows=2)
    check(loop_cases.model_of(cell), normal(4, 2, 3))


def test_two_directions_and_their_concatenations_take_two_launches_and_a_copy(simulated):
    model, inputs = layer_cases.built("both directions", 2)
    session(model).run(inputs)
    assert simulated.calls.count("cuLaunchKernelEx") == 3


def test_blocks_that_cannot_all_run_at_once_fall_back(simulated, force):
    force(blocks=2, rows=2)
    model, inputs = case("int8", 37, 35, 5, 3, valid="lengths", reverse=True)
    simulated.units = 1
    with pytest.warns(RuntimeWarning, match="not all running"):
        assert_same(session(model).run(inputs), reference(model, inputs))


def test_too_little_memory_is_explained_and_harms_no_later_run(simulated, monkeypatch):
    from cellgate.backend.gpu.cuda import device

    monkeypatch.setattr(device.find(None).workspace._memory, "size", 0)
    model, inputs = layer_cases.built("long reduction", 2)
    ours, simulated.free_bytes = session(model), 1000
    with pytest.raises(cellgate.Error, match="too little free memory"):
        ours.run(inputs)
    simulated.free_bytes = 1 << 30
    assert_same(ours.run(inputs), reference(model, inputs))


def test_a_bad_index_names_its_layer_and_harms_no_later_run(cuda):
    model, (words,) = layer_cases.built("embedding and softmax", 2)
    ours = session(model)
    with pytest.raises(cellgate.Error, match=f"{model.layers[0].name}.*index"):
        ours.run(words + 9)
    assert_same(ours.run(words), reference(model, words))


def test_an_unknown_device_lists_the_known_ones(cuda):
    model, _ = layer_cases.built("long reduction", 1)
    for wanted in (0, "cuda:0", "gpu", cuda.name[2:9].upper()):
        session(model, device=wanted)
    with pytest.raises(cellgate.Error, match=f"Choose from 0: {cuda.name}"):
        session(model, device=99)


def test_without_a_driver_a_session_says_what_to_install(nvidia_packages, monkeypatch):
    def missing(flags):
        raise RuntimeError("Failed to dlopen libcuda.so.1")

    monkeypatch.setattr("cuda.bindings.driver.cuInit", missing)
    assert "install NVIDIA's driver" in cellgate.backends()["cuda"].detail


def test_without_the_packages_a_session_says_what_to_install():
    script = "import sys; sys.modules['cuda'] = None; import cellgate; print(cellgate.backends())"
    assert "cellgate[cuda]" in subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.fixture
def cupy(simulated, monkeypatch):
    """As much of CuPy as the backend uses, on the simulated device."""

    class Place(SimpleNamespace):
        __enter__ = __exit__ = lambda *_: None

    class ndarray(np.ndarray):
        device = Place(id=0)
        data = property(lambda self: SimpleNamespace(ptr=self.ctypes.data))

        def __dlpack_device__(self):
            return 2, 0

    module = ModuleType("cupy")
    module.ndarray, module.stream = ndarray, SimpleNamespace(ptr=11)
    module.empty = lambda shape, dtype: np.empty(shape, dtype).view(ndarray)
    module.array = lambda values: np.array(values).view(ndarray)
    module.cuda = SimpleNamespace(
        Device=lambda _: Place(), get_current_stream=lambda _: module.stream
    )
    monkeypatch.setitem(sys.modules, "cupy", module)
    return module


def test_a_run_on_device_arrays_neither_copies_nor_waits(simulated, cupy):
    model, (x,) = layer_cases.built("long reduction", 2)
    ours = session(model)
    ours.run(x)
    for given in (x, np.asfortranarray(x), x.astype(np.float64)):
        simulated.calls.clear()
        (y,) = ours.run(cupy.array(given))
        assert type(y) is cupy.ndarray
        assert_same([y], reference(model, x))
        assert not {"cuMemcpyAsync", "cuStreamSynchronize"} & {*simulated.calls}


def test_a_bad_index_in_a_captured_run_fails_the_next_one(simulated, cupy):
    model, (words,) = layer_cases.built("embedding and softmax", 2)
    ours = session(model)
    with pytest.raises(cellgate.Error, match="index"):
        ours.run(cupy.array(words + 9))
    simulated.capturing = True
    simulated.calls.clear()
    ours.run(cupy.array(words + 9))
    assert "cuStreamSynchronize" not in simulated.calls
    with pytest.raises(cellgate.Error, match=r"earlier run.*index"):
        ours.run(words)
    assert_same(ours.run(words), reference(model, words))


def test_a_stream_keeps_its_state_on_the_device(simulated, cupy, force):
    force(blocks=1, rows=2)
    model, (x,) = case("int8", 37, 35, 8, 2)
    stream, (y, *state) = session(model).stream(), reference(model, x)
    parts = [stream.run(x[:2])[0], stream.run(cupy.array(x[2:4]))[0]]
    simulated.calls.clear()
    parts.append(stream.run(cupy.array(x[4:6]))[0])
    assert "cuStreamSynchronize" not in simulated.calls
    simulated.capturing = True
    with pytest.raises(cellgate.Error, match="cannot advance"):
        stream.run(cupy.array(x[6:]))
    stream.state = stream.state
    parts.append(stream.run(x[6:])[0])
    assert_same([np.concatenate(parts), *stream.state.values()], [y, *state])
