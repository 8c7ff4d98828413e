"""The integer GRU, simple RNN and LSTM with unusual activations: accuracy, and the same bits."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cellgate
from cellgate import Activation, Quantization, Tensor
from cellgate.formats.tflite.file.decoded import File
from cellgate.quantizer import cells
from tests.exporter import judge
from tests.formats.tflite.files import MODES, litert, micro
from tests.formats.tflite.saving import agree, run, saved

from .nets import cell, chain, dense, draw, snr, types

HARD = Activation("hard_sigmoid", 0.2, 0.5)
CELLS = {
    "gru": ("gru", {}),
    "gru reset before": ("gru reset before", {"reverse": True}),
    "gru hard sigmoid": ("gru reset before", {"gate_activation": HARD}),
    "gru relu": ("gru", {"activation": "relu", "gate_clip": 1.5}),
    "rnn": ("rnn", {}),
    "rnn relu": ("rnn", {"activation": "relu"}),
    "lstm hard sigmoid": ("lstm", {"gate_activation": HARD}),
    "lstm relu": ("lstm", {"activation": "relu", "cell_clip": 1.0}),
    "lstm linear": ("lstm", {"activation": "identity"}),
}
SCHEMES = ["int8", "int16"]
each_cell = pytest.mark.parametrize("name", CELLS)
each_scheme = pytest.mark.parametrize("scheme", SCHEMES)


@functools.cache
def versions(name, scheme, cells=19):
    kind, options = CELLS[name]
    net = cellgate.Builder()
    x = net.input("x", ("batch", "steps", 6))
    model = net.model(*net.add(cell(kind, cells=cells, **options), x))
    return model, cellgate.quantize(model, draw(60), scheme=scheme, full_integer=True)


def any_levels(small, shape=(3, 7, 6), seed=0):
    """The whole range of the input's type, which saturates much in 16x8."""
    info = np.iinfo(small.inputs[0].dtype)
    return np.random.default_rng(seed).integers(info.min, info.max, shape, info.dtype, True)


def check_runtimes(small, arrays):
    expected = run(small, arrays)
    data = saved(small, arrays)
    for mode in MODES:
        agree(litert(data, mode)(*arrays), expected)
    agree(micro(saved(small, arrays, "micro"))(*arrays), expected)
    return data


@each_cell
@each_scheme
def test_accuracy_on_new_and_longer_inputs(name, scheme):
    model, small = versions(name, scheme)
    assert types(small, CELLS[name][0].split()[0]) == [scheme]
    assert snr(model, small, draw(8, (2, 50, 6), seed=1)) > {"int8": 30, "int16": 44}[scheme]


@pytest.mark.parametrize(
    ("name", "scheme"),
    [("gru", "int8"), ("gru hard sigmoid", "int16"), ("rnn", "int16"), ("lstm relu", "int8")],
)
def test_every_backend_has_the_bits_of_the_reference(engine, name, scheme):
    _, small = versions(name, scheme)
    x = any_levels(small, (5, 7, 6))
    agree(engine(small, raw=True).run(x), run(small, [x]))


@each_cell
@each_scheme
def test_litert_in_every_mode_and_micro_have_our_bits(name, scheme):
    _, small = versions(name, scheme)
    file = File(check_runtimes(small, [any_levels(small)]))
    codes = {code.builtin for code in file.model.codes}
    assert not codes & {6, 32}, "neither DEQUANTIZE nor a custom operator"


@each_scheme
def test_one_cell_has_one_scale_for_each_matrix(scheme):
    _, small = versions("gru", scheme, cells=1)
    check_runtimes(small, [any_levels(small, (40, 20, 6))])


@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m55"])
def test_a_board_has_the_bits_of_the_reference(tmp_path, target):
    _, small = versions("gru", "int8")
    judge.check(
        tmp_path, small, target, [(any_levels(small, (1, 1, 6), seed),) for seed in range(4)]
    )


@each_scheme
@pytest.mark.parametrize("hold", [False, True])
def test_a_mask_and_a_given_state(scheme, hold):
    net = cellgate.Builder()
    x, h = net.input("x", ("batch", "steps", 6)), net.input("h", ("batch", 12))
    mask = net.input("mask", ("batch", "steps"), "bool")
    model = net.model(*net.add(cell("gru", hold_output=hold), x, h, mask))
    rng = np.random.default_rng(0)
    samples = [
        (x, rng.uniform(-3, 3, (4, 12)), rng.random((4, 9)) < 0.7) for x in draw(30, (4, 9, 6))
    ]
    small = cellgate.quantize(model, samples[:20], scheme=scheme, full_integer=True)
    assert snr(model, small, samples[20:]) > 35
    state = rng.integers(-16000, 16000, (3, 12), np.int16)
    arrays = [any_levels(small), state, rng.random((3, 7)) < 0.7]
    check_runtimes(small, arrays)
    agree(cellgate.Session(small, raw=True).run(tuple(arrays)), run(small, arrays))


@each_scheme
@pytest.mark.parametrize("name", ["gru", "rnn relu", "lstm hard sigmoid"])
def test_a_stream_and_a_file_of_one_step_equal_one_long_call(name, scheme):
    _, small = versions(name, scheme)
    x = any_levels(small, (1, 9, 6))
    whole, *_ = run(small, [x])
    stream = cellgate.Session(small, raw=True).stream()
    step = [x[:, :1]]
    for call in (stream.run, litert(saved(small, step)), micro(saved(small, step, "micro"))):
        assert_array_equal(np.hstack([call(x[:, t, None])[0] for t in range(9)]), whole)


def test_carried_state_loses_nothing():
    net = cellgate.Builder()
    x, h = net.input("x", (1, "steps", 6)), net.input("h", (1, 12))
    y, last = net.add(cell("gru"), x, h)
    chunks, carry = draw(200, (1, 1, 6)), {"last": "h"}
    small = cellgate.quantize(net.model(y=y, last=last), chunks, carry=carry, full_integer=True)
    session = cellgate.Session(small)
    stream = session.stream(carry)
    whole, _ = session.run((np.hstack(chunks), np.zeros((1, 12), np.float32)))
    assert_array_equal(np.hstack([stream.run(chunk)[0] for chunk in chunks]), whole)


def test_a_slow_unit_moves_by_less_than_an_int8_step():
    layer = cell("gru")
    slow = layer.replace(update_gate=layer.update_gate.replace(bias=np.full(12, 6.0)))
    model, samples = chain(slow, dense(12, 3)), [x + 1 for x in draw(12, (1, 800, 6))]
    small = cellgate.quantize(model, samples[:8], full_integer=True)
    assert types(small, "gru") == ["int8"]
    assert snr(model, small, samples[8:]) > 30


def test_input_and_recurrent_terms_that_cancel_far_beyond_the_table():
    """The first unit is always 1, and takes 30 off the second, which has a bias of 30."""
    weights = {"input": np.outer([0, 1], np.ones(6)), "recurrent": np.array([[0, 0], [-30.0, 0]])}
    gate = cellgate.layers.Gate(**weights, bias=np.array([10.0, 30.0]))
    model = chain(cellgate.layers.Rnn(candidate_gate=gate))
    small = cellgate.quantize(model, draw(50), scheme="int16", full_integer=True)
    assert snr(model, small, draw(20, seed=1)) > 45


@pytest.mark.parametrize("size", [1e-6, 1e6])
@each_scheme
def test_inputs_of_any_size_give_a_valid_layer(size, scheme):
    samples = [x * size for x in draw(30)]
    small = cellgate.quantize(chain(cell("gru")), samples, scheme=scheme, full_integer=True)
    check_runtimes(small, [any_levels(small)])


def test_a_deep_16x8_product_stays_inside_int32():
    gate = cellgate.layers.Gate(
        input=np.full((2, 600), 1e-3), recurrent=np.zeros((2, 2)), bias=np.zeros(2)
    )
    model = chain(cellgate.layers.Rnn(candidate_gate=gate), shape=(1, 2, 600))
    small = cellgate.quantize(model, draw(30, (1, 2, 600)), scheme="int16", full_integer=True)
    check_runtimes(small, [np.full((1, 2, 600), 32767, np.int16)])


def test_an_activation_without_an_integer_form_is_named():
    model = chain(cell("gru", activation="softplus"))
    assert "softplus" in cellgate.quantize(model, draw(30)).report.float_layers["gru"]
    with pytest.raises(cellgate.UnsupportedError, match="no integer softplus as its activation"):
        cellgate.quantize(model, draw(30), full_integer=True)


def test_invalid_integer_layers_are_refused():
    (node,) = versions("gru", "int8")[1].layers
    layer, gate = node.layer, node.layer.reset_gate
    coarse = Tensor.of(gate.input.array, Quantization(100.0))
    for wrong, message in [
        (layer.replace(state=None), "scale for its int16 state"),
        (layer.replace(reset_gate=gate.replace(scale=None)), "reset gate: its sum needs a scale"),
        (layer.replace(reset_gate=gate.replace(input=coarse)), "reset.input a multiplier outside"),
    ]:
        net = cellgate.Builder()
        x = net.input("x", (1, 2, 6), "int8", node.inputs[0].quantization)
        with pytest.raises(cellgate.Error, match=message):
            cellgate.Session(net.model(net.one(wrong, x)))


def test_only_the_recipes_know_the_kinds_of_cell():
    root = Path(cells.__file__).parents[1]
    kinds = re.compile(r"\b(Lstm|Gru|Rnn|SingleState)|[\"'.](lstm|gru|rnn)\b")
    others = [path for path in root.rglob("*.py") if path.parent.name != "cells"]
    assert others
    assert not [path.name for path in others if kinds.search(path.read_text(encoding="utf-8"))]
