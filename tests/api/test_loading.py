import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import cellgate
from cellgate import cache
from cellgate.api import loading
from cellgate.cli import main
from cellgate.formats.tflite.file import schema
from cellgate.passes import pipeline
from harness.shared import shared
from tests.formats.onnx.files import run, write

from .files import counter, dense, save_with_external_data

EYE = np.eye(3, dtype=np.float32)
W = np.arange(6, dtype=np.float32).reshape(3, 2)


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Turns on a cache of this test's own, and gives a list that grows with each real reading."""
    readings, simplify = [], pipeline.simplify
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr(loading, "LARGEST_CACHED", 1 << 24)
    monkeypatch.setattr(pipeline, "simplify", lambda graph: readings.append(1) or simplify(graph))
    return readings


def test_a_file_is_known_by_its_content(cached, tmp_path):
    path = tmp_path / "m.onnx"
    for weights, readings in ((W, 1), (W, 1), (-W, 2), (W, 2)):
        path.write_bytes(dense(w=weights))
        assert_array_equal(run(path, EYE)[0], weights)
        assert len(cached) == readings


def test_options_are_part_of_the_key(cached):
    data = write("(float[2] x, float[2] k) => (float[2] y) { y = Mul(x, k) }")
    for k in ([2, 3], [2, 4], [2, 3]):
        assert_array_equal(run(data, np.ones(2), fixed={"k": np.float32(k)})[0], k)
    assert (len(cached), len(cellgate.load(data).inputs)) == (2, 2)
    with pytest.raises(cellgate.InputError, match="free is"):
        cellgate.load(data, free="nothing")
    for key, expected in (("add", [4, 5]), ("scale", [3, 6])) * 2:
        assert_array_equal(run(counter().file(), np.full(2, 3), signature=key)[0], expected)


def test_external_data_is_checked_on_every_load(cached, tmp_path):
    path = tmp_path / "model" / "m.onnx"
    for weights, readings in ((W, 1), (W, 1), (-W, 2)):
        save_with_external_data(dense(w=weights), path)
        assert_array_equal(run(path, EYE)[0], weights)
        assert len(cached) == readings
    with pytest.raises(cellgate.FileError, match="by its path"):
        cellgate.load(path.read_bytes())
    path.with_name("w.bin").rename(tmp_path / "w.bin")
    path.with_name("w.bin").symlink_to(tmp_path / "w.bin")
    with pytest.raises(cellgate.FileError, match="outside the model's folder"):
        cellgate.load(path)


def test_a_large_model_is_not_stored(cached, tmp_path, monkeypatch):
    path = tmp_path / "model" / "m.onnx"
    save_with_external_data(dense(), path)
    monkeypatch.setattr(loading, "LARGEST_CACHED", path.stat().st_size + 23)
    cellgate.load(path)
    assert not (tmp_path / "cache" / "models").exists()


def test_a_damaged_entry_costs_only_a_reading(cached, tmp_path):
    cellgate.load(dense(w=W))
    (entry,) = (tmp_path / "cache" / "models").iterdir()
    entry.write_bytes(entry.read_bytes().replace(W[2, 1].tobytes(), bytes(4)))
    assert_array_equal(run(dense(w=W), EYE)[0], W)
    assert len(cached) == 2


@pytest.mark.parametrize("name", ["silero_vad.onnx", "dtln_mask_int8.tflite"])
def test_a_cached_model_is_the_same_model(cached, tmp_path, name):
    for i in "01":
        model = cellgate.load(shared("models", name))
        model.save(tmp_path / f"{i}.tflite", target="cellgate")
    assert len(list((tmp_path / "cache" / "models").iterdir())) == 1
    assert (tmp_path / "0.tflite").read_bytes() == (tmp_path / "1.tflite").read_bytes()
    arrays = [p.array for node in model.layers for _, p in node.layer.parameters()]
    assert all(a.flags.aligned and not a.flags.writeable for a in arrays)


START = """
import sys, numpy, cellgate
cellgate.InferenceSession(sys.argv[1]).run(None, {"x": numpy.eye(3)})
print(*sys.modules)
"""


def test_a_start_imports_only_what_it_needs(tmp_path):
    path = tmp_path / "m.onnx"
    path.write_bytes(dense(w=np.random.default_rng().normal(size=(3, 2))))  # not cached yet
    first, second = (
        set(subprocess.check_output([sys.executable, "-c", START, path], text=True).split())
        for _ in range(2)
    )
    assert not first & {"onnx", "onnxruntime", "ml_dtypes"}
    assert {"google.protobuf", "cellgate.formats.onnx", "cellgate.passes"} <= first - second
    assert "cellgate.streaming" not in second


def test_hugging_face_s_links_are_followed_and_no_others(tmp_path):
    path, blobs = tmp_path / "snapshots" / "abc" / "m.onnx", tmp_path / "blobs"
    save_with_external_data(dense(w=W), path)
    blobs.mkdir()
    data = path.with_name("w.bin")
    for blob, link in (("0", path), ("1", data)):
        link.rename(blobs / blob)
        link.symlink_to(f"../../blobs/{blob}")
    assert_array_equal(run(path, EYE)[0], W)
    (blobs / "1").rename(tmp_path / "secret")
    (blobs / "1").symlink_to(tmp_path / "secret")
    with pytest.raises(cellgate.FileError, match="outside the model's folder"):
        cellgate.load(path)


def test_several_signatures_need_a_choice_or_a_default():
    data = counter().file()
    for signature in (None, "other"):
        with pytest.raises(cellgate.InputError, match=r"\['add', 'scale'\]"):
            cellgate.load(data, signature=signature)
    assert_array_equal(run(counter(("add", "serving_default")).file(), np.full(2, 3))[0], [3, 6])
    with pytest.raises(cellgate.InputError, match=r"only \.tflite files"):
        cellgate.load(dense(), signature="add")


def test_metadata_is_the_file_s_own_text():
    proto, net = onnx.ModelProto.FromString(dense()), counter()
    onnx.helper.set_model_props(proto, {"character": "a\né"})
    model = cellgate.load(proto.SerializeToString())
    assert model.metadata == pickle.loads(pickle.dumps(model)).metadata == {"character": "a\né"}
    net.model.metadata = []
    for name, value in (("version", b"2.5\0\0"), ("table", b"\x0c\0\0\0\x08"), ("bytes", b"\xff")):
        net.model.metadata.append(schema.Named(name, len(net.model.buffers)))
        net.model.buffers.append(schema.Buffer(value))
    assert cellgate.load(net.file(), signature="add").metadata == {"version": "2.5"}


def test_loading_and_packing_make_no_third_copy_of_the_weights():
    text = "(float[t, 1, 512] x) => (float[t, 1, 1, 512] y) { y = LSTM<hidden_size=512>(x, w, r) }"
    data = write(text, w=(1, 2048, 512), r=(1, 2048, 512))
    cellgate.Session(cellgate.load(data))  # imports and compiles
    tracemalloc.start()  # it sees neither protobuf's copy nor the packed one
    try:
        cellgate.Session(cellgate.load(data))
        assert tracemalloc.get_traced_memory()[1] < 1.3 * len(data)
    finally:
        tracemalloc.stop()


def test_metadata_lasts_through_quantizing_and_saving(tmp_path):
    proto = onnx.ModelProto.FromString(dense())
    onnx.helper.set_model_props(proto, {"character": "a\né", "reduced_precision_support": "fp16"})
    model = cellgate.quantize(cellgate.load(proto.SerializeToString()), scheme="dynamic")
    model.save(tmp_path / "m.tflite")
    assert cellgate.load(tmp_path / "m.tflite").metadata == {"character": "a\né"}


def test_the_command_line_takes_a_signature(tmp_path, monkeypatch, capsys):
    (tmp_path / "m.tflite").write_bytes(counter().file())
    np.save(tmp_path / "x.npy", np.float32([3, 3]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["cellgate", "run", "m.tflite", "x.npy", "--signature=scale"])
    with pytest.raises(SystemExit):
        main()
    assert "[3. 6.]" in capsys.readouterr().out


def test_quantize_and_compare_take_a_signature(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.tflite").write_bytes(counter().file())
    np.save("x.npy", np.linspace(-1, 1, 80, dtype=np.float32).reshape(40, 2))
    for command in (
        "quantize m.tflite x.npy -o q.tflite --signature=add",
        "compare m.tflite m.tflite x.npy --signature=add --other-signature=add --json",
    ):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["cellgate", *command.split()])
        with pytest.raises(SystemExit, match="0"):
            main()
    assert "outputs" in capsys.readouterr().out
    assert cellgate.load("q.tflite").inputs[0].shape[-1] == 2
