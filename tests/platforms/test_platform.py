"""What can differ between systems, processors and versions. The scripts in .ci/ run this on each.

It needs only pytest and cellgate's own dependencies, and it starts no other program.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cellgate
from cellgate import cache
from cellgate.api import loading
from cellgate.backend.cpu.isa import amx, host, x86
from cellgate.backend.cpu.llvm import compiler
from cellgate.backend.cpu.llvm.instruction_set import PORTABLE
from cellgate.backend.cpu.runtime import numpy_abi, thread_pool
from cellgate.cli import main
from cellgate.formats.onnx import protos
from harness.lstm_models import assert_same, reference, to_model
from harness.random_layers import random_input, random_layer
from tests.support.layer_cases import cases
from tests.support.layer_models import assert_agree, by_reference, one_layer


@pytest.fixture
def digits(pytestconfig):
    return (
        pytestconfig.rootpath / "examples" / name for name in ("digits_int8.tflite", "digits.npy")
    )


def test_the_first_command(digits, tmp_path, monkeypatch):
    words = "cellgate", "run", *digits, "-o", tmp_path / "y.npy"
    monkeypatch.setattr(sys, "argv", list(map(str, words)))
    with pytest.raises(SystemExit) as stopped:
        main()
    assert not stopped.value.code
    assert np.load(tmp_path / "y.npy").argmax(1).tolist() == list(range(10))


@pytest.mark.parametrize("kind", ["float", "int8", "hybrid"])
@pytest.mark.parametrize("isa", [isa.name for isa in host.instruction_sets()])
def test_a_layer_on_each_instruction_set(isa, kind, monkeypatch):
    monkeypatch.setenv(host.VARIABLE, isa)
    layer = random_layer(kind, 21, 35, cell_log2=-12)
    model, x = to_model(layer), random_input(layer, 5, 3)
    session = cellgate.Session(model, raw=True)
    for steps in (5, 4, 2):  # planned, recorded and replayed
        assert_same(session.run(x[:steps]), reference(model, x[:steps]))


@pytest.mark.skipif(PORTABLE.architecture != "x86_64", reason="this is not an x86 processor")
@pytest.mark.parametrize("kind", ["float", "int8", "hybrid"])
@pytest.mark.parametrize("isa", [amx.AMX, *x86.SETS], ids=lambda isa: isa.name)
def test_this_llvm_compiles_for_every_x86_processor(isa, kind, monkeypatch):
    """Intrinsics change between versions of LLVM. A session compiles its kernels but runs none."""
    addresses, address_of = [], compiler.kernel_address
    monkeypatch.setattr(host, "chosen", lambda: isa)
    monkeypatch.setattr(compiler, "kernel_address", lambda *a: addresses.append(address_of(*a)))
    cellgate.Session(to_model(random_layer(kind, 64, 64, cell_log2=-12)), threads=1)
    assert min(addresses) > 0


def test_float_functions_find_the_c_library():
    for layer, operands in cases("functions-f"):
        found = cellgate.Session(one_layer(layer, *operands)).run(tuple(x.array for x in operands))
        assert_agree(found, by_reference(layer, *operands), layer.function)


def test_workers_start_sleep_and_wake():
    layer = random_layer("int8", 90, 200, cell_log2=-12)
    model, x = to_model(layer), random_input(layer, 20, 16)
    wanted, session = cellgate.Session(model, threads=1).run(x), cellgate.Session(model, threads=2)
    for _ in range(3):
        assert_same(session.run(x), wanted)
        deadline = time.monotonic() + 60
        while not thread_pool.mailboxes()[1, thread_pool._ASLEEP]:  # only the worker sets this
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_one_session_from_many_threads(digits):
    """Without the GIL, short calls overlap wherever they can."""
    model, images = digits
    session, rows = cellgate.Session(cellgate.load(model), threads=1), np.load(images)[:4, None]
    wanted = [session.run(x)[0].tobytes() for x in rows]
    calls = 1000 if getattr(sys, "_is_gil_enabled", lambda: True)() else 100_000
    with ThreadPoolExecutor(4) as threads:
        found = threads.map(lambda x: {session.run(x)[0].tobytes() for _ in range(calls)}, rows)
        assert list(found) == [{y} for y in wanted]


def onnx_file(weights):
    model, (rows, columns) = protos.ModelProto(ir_version=9), weights.shape
    model.opset_import.add(version=17)
    model.graph.node.add(op_type="MatMul", input=["x", "w"], output=["y"])
    model.graph.initializer.add(
        name="w", data_type=1, dims=(rows, columns), raw_data=weights.tobytes()
    )
    model.graph.output.add(name="y")
    kind = model.graph.input.add(name="x").type.tensor_type
    kind.elem_type = 1
    kind.shape.dim.add(dim_param="n")
    kind.shape.dim.add(dim_value=rows)
    return model.SerializeToString()


def test_an_onnx_file_is_cached_quantized_saved_and_exported(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr(loading, "LARGEST_CACHED", 1 << 20)
    rng, path = np.random.default_rng(0), tmp_path / "é.onnx"
    weights, x = rng.random((8, 5), np.float32), rng.random((20, 8), np.float32)
    path.write_bytes(onnx_file(weights))
    for _ in range(2):
        assert_same(cellgate.InferenceSession(path).run(None, {"x": x}), [x @ weights])
        assert len(list((tmp_path / "cache" / "models").iterdir())) == 1
    quantized = cellgate.quantize(cellgate.load(path), x)
    for _ in range(2):  # the second time, it replaces a file
        quantized.save(tmp_path / "int8.tflite")
    assert_same(
        cellgate.Session(cellgate.load(tmp_path / "int8.tflite")).run(x), [x @ weights], 0.02
    )
    assert (
        "model_run" in cellgate.export(quantized, tmp_path, target="cortex-m4").header.read_text()
    )


@pytest.mark.parametrize(
    ("name", "change"), [("DTYPE", -1), ("FLAGS", -1), ("_ABI_MAJOR", 1), ("_ARRAY_TYPE", 1)]
)
def test_another_layout_of_numpy_is_a_clear_error(name, change, digits, monkeypatch):
    monkeypatch.setattr(numpy_abi, "checked", numpy_abi.checked.__wrapped__)
    monkeypatch.setattr(numpy_abi, name, getattr(numpy_abi, name) + change)
    with pytest.raises(cellgate.DeviceError, match=r"does not know the .* NumPy"):
        cellgate.Session(cellgate.load(next(digits)))
