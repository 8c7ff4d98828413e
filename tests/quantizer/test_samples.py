"""Samples as users have them, and bad ones."""

import importlib.util
import io
import pickle
import tracemalloc

import numpy as np
import pytest

import cellgate
from cellgate.formats.tflite.write import writer
from cellgate.quantizer.calibrate import observer
from cellgate.quantizer.calibrate import samples as sampling
from harness.shared import need
from tests.formats.tflite.files import litert

from .nets import chain, dense, draw, lstm, snr, stored

MODEL, SAMPLES = chain(lstm(), dense(12, 3)), draw(12)


def file_of(samples):
    return writer.write(cellgate.quantize(MODEL, samples).graph, "litert", None)


def refilled():
    buffer = np.empty_like(SAMPLES[0])
    for sample in SAMPLES:
        buffer[...] = sample
        yield buffer


@pytest.mark.parametrize(
    "make",
    [
        refilled,
        lambda: ({"x": x} for x in SAMPLES),
        lambda: [(x.astype(">f8"),) for x in SAMPLES],
        lambda: [[x] for x in SAMPLES],
        lambda: [x.tolist() for x in SAMPLES],
        lambda: np.stack(SAMPLES),
        lambda: {"x": np.concatenate(SAMPLES)},
        lambda: [np.zeros((0, 10, 6)), *SAMPLES],
        lambda: np.fromiter(SAMPLES, object),
        lambda: SAMPLES * 3,
        lambda: refilled,
        lambda: [x[0] for x in SAMPLES],
        lambda: [(x, np.array([1])) for x in SAMPLES],
        lambda: [[x, x] for x in SAMPLES],
        lambda: [(x[0], 1) for x in SAMPLES],
        lambda: [({"x": x, "id": "a"}, 1) for x in SAMPLES],
        lambda: {"x": np.concatenate(SAMPLES), "y": np.arange(12)},
    ],
)
def test_every_form_gives_the_same_file(make):
    assert file_of(make()) == file_of(SAMPLES)


def test_a_data_loader_serves_a_model_of_batch_one():
    need(importlib.util.find_spec("torch"), "torch")
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    model = chain(lstm(), dense(12, 3), shape=(1, 10, 6))
    rows = TensorDataset(torch.tensor(np.concatenate(SAMPLES)).double(), torch.arange(12))
    wanted = cellgate.quantize(model, SAMPLES).report
    assert cellgate.quantize(model, rows).report == wanted
    assert cellgate.quantize(model, DataLoader(rows, batch_size=5)).report == wanted


def test_several_inputs_may_each_be_one_array():
    net = cellgate.Builder()
    x, lengths = net.input("x", ("batch", 10, 6)), net.input("lengths", ("batch",), "int32")
    model, counts = net.model(net.one(lstm(), x, None, None, lengths)), np.arange(12) % 7 + 2
    pairs = list(zip(SAMPLES, counts[:, None], strict=True))
    wanted = cellgate.quantize(model, pairs).report
    for given in ((np.concatenate(SAMPLES), counts), [(pair, "label") for pair in pairs]):
        assert cellgate.quantize(model, given).report == wanted


def test_a_missing_batch_axis_goes_where_the_model_has_it():
    model = chain(lstm(layer={"time_major": True}), shape=("steps", "batch", 6))
    bare, whole = [x[0] for x in SAMPLES], [x.swapaxes(0, 1) for x in SAMPLES]
    assert cellgate.quantize(model, bare).report == cellgate.quantize(model, whole).report


def test_scales_that_fail_on_samples_held_out_are_reported(caplog):
    """One sample is far louder than the rest, so the next may well be louder still."""
    model, samples = chain(dense(6, 3)), [*SAMPLES[1:], 4 * SAMPLES[0]]
    for given in (samples, [np.concatenate(samples)]):
        report = cellgate.quantize(model, given, min_snr=25).report
        assert report.snr["y"] > 25 > 20 > report.held_out["y"].snr
        assert not report.reached
    assert "give more samples" in caplog.text
    assert cellgate.quantize(model, SAMPLES).report.reached


def test_an_snr_from_few_results_is_called_doubtful(caplog):
    net = cellgate.Builder()
    model = net.model(net.add(lstm(), net.input("x", (1, 10, 6)))[1])
    cellgate.quantize(model, draw(120))
    assert not caplog.text
    cellgate.quantize(model, SAMPLES)
    assert "can overstate" in caplog.text


def test_lengths_may_vary_and_the_commonest_is_saved():
    samples = [draw(1, (1 + n % 2, n, 6), n)[0] for n in range(3, 20)] + SAMPLES
    small = cellgate.quantize(MODEL, samples)
    assert snr(MODEL, small, draw(5, (3, 25, 6))) > 30
    (y,) = litert(writer.write(small.graph, "litert", None), "AUTO")(*stored(small, SAMPLES[0]))
    assert y.shape == (1, 10, 3)


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (None, {}, "needs samples"),
        ([], {}, "empty"),
        (np.zeros((0, 10, 6)), {}, "empty"),
        ([np.zeros((1, 0, 6))], {}, "empty"),
        (3, {}, "iterable"),
        ("x.npy", {}, "iterable"),
        (
            [SAMPLES[0], SAMPLES[1] * np.nan],
            {},
            "sample 1: input 'x' has values that are not finite",
        ),
        ([np.full((1, 2, 6), 1e300)], {}, "not finite"),
        ([np.zeros((1, 10, 5))], {}, r"sample 0: input 'x' has shape \[1, 10, 5\]"),
        ([{"z": SAMPLES[0]}], {}, r"the inputs are \['x'\]"),
        (SAMPLES, {"scheme": "int4"}, "scheme is 'int4'"),
        (SAMPLES, {"scheme": "dynamic", "full_integer": True}, "cannot be full integer"),
        (SAMPLES, {"min_snr": float("nan")}, "min_snr"),
        (None, {"scheme": "dynamic", "min_snr": 40}, "min_snr needs samples"),
        (SAMPLES, {"carry": {"y": "h"}}, "cannot carry"),
        (SAMPLES, {"carry": "y"}, "carry is 'y'"),
    ],
)
def test_bad_input_is_explained(samples, options, message):
    with pytest.raises(cellgate.InputError, match=message):
        cellgate.quantize(MODEL, samples, **options)


@pytest.mark.parametrize(
    ("samples", "reason"),
    [
        ([np.zeros((1, 10, 6))] * 20, "constant"),
        ([np.full((1, 10, 6), 0.3)], "constant"),
        (SAMPLES[:2], "too few"),
        (SAMPLES[:1] * 50, "too few"),
    ],
)
def test_samples_that_say_too_little_spoil_nothing_in_silence(samples, reason, caplog):
    net = cellgate.Builder()
    _, h, _ = net.add(lstm(), net.input("x", (1, 10, 6)))
    model = net.model(y=net.one(dense(12, 1), h))
    small = cellgate.quantize(model, samples)
    assert reason in small.report.float_layers["dense"]
    with np.errstate(divide="ignore"):  # a model that is left all in float has no noise
        assert snr(model, small, draw(30, seed=1)) > 25
    caplog.clear()
    cellgate.quantize(model, samples, full_integer=True)
    assert reason in caplog.text


def test_an_input_too_large_for_any_multiplier_keeps_the_lstm_in_float():
    small = cellgate.quantize(MODEL, [x * 1e12 for x in SAMPLES])
    assert "too large" in small.report.float_layers["lstm"]


@pytest.mark.filterwarnings("error")
def test_saturated_cells_have_no_negative_variance():
    samples = [x + np.float32([0, 0, 1000, 0, 0, 0]) for x in draw(30)]
    assert snr(MODEL, cellgate.quantize(MODEL, samples), samples) > 30


def test_a_float_model_that_overflows_is_explained():
    model = chain(cellgate.layers.Elementwise(function="exp"))
    with pytest.raises(cellgate.InputError, match="output 'y' is not finite"):
        cellgate.quantize(model, [np.full((1, 2, 6), 100.0)])


def test_memory_does_not_grow_with_the_samples(monkeypatch):
    monkeypatch.setattr(sampling, "_KEPT_BYTES", 1 << 18)
    monkeypatch.setattr(observer, "_BLOCK_BYTES", 1 << 18)

    def peak(count):
        tracemalloc.start()
        small = cellgate.quantize(MODEL, (draw(1, (64, 10, 6), i)[0] for i in range(count)))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert small.report.samples == count
        return most

    assert peak(60) * 1.2 > peak(600)


def test_progress_shows_on_a_terminal_only(monkeypatch, capsys):
    cellgate.quantize(MODEL, SAMPLES)
    assert capsys.readouterr() == ("", "")

    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    cellgate.quantize(MODEL, SAMPLES)
    assert "Calibrating" in terminal.getvalue()


def test_quantizing_again_says_that_nothing_changed():
    again = cellgate.quantize(cellgate.quantize(MODEL, SAMPLES), SAMPLES, scheme="int16")
    assert again.report.notes == {"lstm": "int8 already, and left as it was"}


def test_the_result_pickles_with_its_report():
    small = cellgate.quantize(MODEL, SAMPLES)
    assert pickle.loads(pickle.dumps(small)).report == small.report
