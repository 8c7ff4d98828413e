"""The tuned kernels at sizes that only a GPU gets through in a test's time."""

import dataclasses
import itertools

import numpy as np
import pytest

import cellgate
from cellgate import Quantization, Tensor
from cellgate.backend.gpu.kernels import sequence
from cellgate.layers import Dense, Gate, Gru, Rnn
from harness import micro_layers as micro
from harness.lstm_models import (
    VARIANTS,
    assert_same,
    recurrent_model,
    reference,
    to_model,
    variant_id,
)
from harness.random_layers import GATES, random_input, random_layer

from . import layer_cases
from .checks import EVERYTHING, case, check, inputs_for, session

pytestmark = pytest.mark.usefixtures("nvidia")

# Inputs, cells and batch: groups of one and of many, few rows and several rounds, and no full tile.
SIZES = [
    (1, 1, 1), (7, 9, 3), (33, 67, 150), (13, 131, 1), (257, 131, 9), (40, 250, 37), (100, 521, 2),
    (129, 521, 300), (64, 1031, 5), (250, 1031, 70), (36, 2053, 1), (19, 61, 5000), (8, 3001, 3),
]  # fmt: skip
OPTIONS = [
    {},
    {"reverse": True, "valid": "lengths"},
    {"time_major": False, "state": True},
    {"valid": "mask", "hold_output": True, "state": True, "time_major": False, "reverse": True},
]


@pytest.mark.parametrize("kind", ["float", "int8", "uint8"])
@pytest.mark.parametrize("number", range(len(SIZES)))
def test_sizes_that_fill_no_tile(kind, number):
    inputs, cells, batch = SIZES[number]
    check(*case(kind, inputs, cells, 7, batch, **OPTIONS[number % len(OPTIONS)]))


@pytest.mark.parametrize("kind", ["float", "int8"])
@pytest.mark.parametrize("variant", VARIANTS, ids=variant_id)
def test_every_option_in_a_group(kind, variant):
    number = VARIANTS.index(variant)
    cells, batch = [(301, 1), (523, 6), (397, 83)][number % 3]
    features = {**variant, "cell_clip": 2.0 * (number % 2)}
    check(*case(kind, 23, cells, 6, batch, features, **OPTIONS[number // 3 % len(OPTIONS)]))


@pytest.mark.parametrize("kind", ["float", "int8", "uint8"])
@pytest.mark.parametrize(("cells", "batch"), [(67, 2), (523, 3), (300, 40)])
def test_two_thousand_steps_give_the_same_bits_every_time(kind, cells, batch):
    model, inputs = case(kind, 21, cells, 2000, batch)
    ours = session(model)
    first = ours.run(inputs)
    assert_same(first, reference(model, inputs))
    for _ in range(20):
        assert all(map(np.array_equal, ours.run(inputs), first))


@pytest.mark.parametrize("form", ["reset before", "reset after", "simple"])
@pytest.mark.parametrize(("cells", "batch"), [(37, 5), (411, 1), (411, 50)])
def test_gru_and_simple_rnn(form, cells, batch):
    rng = np.random.default_rng(0)

    def draw(*shape):
        return Tensor.of(rng.normal(0, shape[-1] ** -0.5, shape))

    gates = {
        f"{name}_gate": Gate(input=draw(cells, 11), recurrent=draw(cells, cells), bias=draw(cells))
        for name in ("update", "reset", "candidate")
    }
    gru = Gru(**gates, candidate_bias=draw(cells) if form == "reset after" else None)
    layer = Rnn(candidate_gate=gru.candidate_gate) if form == "simple" else gru
    model = recurrent_model(layer, state=True, valid="lengths")
    check(model, inputs_for(model, rng.uniform(-1, 1, (9, batch, 11)).astype(np.float32)))


@pytest.mark.parametrize(("inputs", "cells", "batch"), [(9, 67, 3), (130, 523, 1), (128, 523, 200)])
def test_float16(inputs, cells, batch):
    check(*case("float", inputs, cells, 20, batch, {"projection": True}), 5e-3, float16=True)


@pytest.mark.parametrize("kind", ["float", "int8"])
@pytest.mark.parametrize(("cells", "batch"), [(67, 300), (523, 2), (523, 150)])
def test_a_smaller_gpu(nvidia, monkeypatch, kind, cells, batch):
    small = dataclasses.replace(
        nvidia.limits,
        multiprocessors=20,
        tuned_shared_bytes=47 << 10,
        warpgroups=False,
        clusters=(),
    )
    monkeypatch.setattr(nvidia, "limits", small)
    check(*case(kind, 130, cells, 7, batch))


@pytest.mark.parametrize("options", OPTIONS[1:])
def test_chunks(monkeypatch, options):
    monkeypatch.setattr(sequence, "CHUNK_BYTES", 100_000)
    check(*case("int8", 23, 301, 31, 9, EVERYTHING, **options))


@pytest.mark.parametrize(("cells", "batch"), [(35, 3), (411, 20)])
def test_the_int8_cell_of_tflite_micro(cells, batch):
    model = micro.to_model(micro.micro_layer("int8", 21, cells), "int8")
    check(model, micro.random_rows("int8", (9, batch, 21)), match="micro")


@pytest.mark.parametrize("size", [1e-7, 1e-3, 1e3, 1e7])
@pytest.mark.parametrize("batch", [2, 200])
def test_the_inputs_unit_does_not_matter(size, batch):
    layer = random_layer("float", 40, 300)
    for gate in GATES:
        layer.tensors[f"input_to_{gate}_weights"] /= size
    check(to_model(layer), random_input(layer, 9, batch) * size)


def test_values_that_are_not_finite_stay_in_their_rows():
    for cells, batch in itertools.product((30, 300), (4, 200)):
        model, (x,) = case("float", 12, cells, 5, batch)
        x[2, 1, 3], x[1, 2, 5] = np.nan, -np.inf
        with np.errstate(all="ignore"):
            expected = reference(model, x)
        assert np.isnan(expected[0]).any(axis=(0, 2)).sum() == 1
        assert_same(session(model).run(x), expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(
    ("rows", "depth", "outputs"), [(1, 7, 3), (333, 130, 1001), (4000, 64, 515)]
)
def test_dense(dtype, rows, depth, outputs):
    rng, net, zero = np.random.default_rng(0), cellgate.Builder(), 121 * (dtype == "uint8")
    x, w = (rng.integers(0, 256, (n, depth)).astype(dtype) for n in (rows, outputs))
    bias = Tensor.of(rng.integers(-999, 999, outputs, np.int32))
    layer = Dense(
        weights=Tensor.of(w, Quantization(0.01, zero)), bias=bias, output=Quantization(9.0, 5)
    )
    check(
        net.model(*net.add(layer, net.input("x", ("rows", depth), dtype, Quantization(0.5, 3)))), x
    )


def test_a_group_that_cannot_all_run_falls_back(nvidia, force):
    # Each block needs more than half of a multiprocessor's memory.
    blocks = 2 * nvidia.limits.multiprocessors
    force(blocks=blocks, rows=64, threads=256)
    model, inputs = case("int8", 8, 8 * blocks, 3, 2, {"cell_log2": -15})
    with pytest.warns(RuntimeWarning, match="not all running"):
        assert_same(session(model).run(inputs), reference(model, inputs))


@pytest.mark.parametrize("name", layer_cases.CASES)
@pytest.mark.parametrize("batch", [1, 40, 700])
def test_other_layers(name, batch):
    layer_cases.check_case(name, batch)


@pytest.mark.parametrize("name", ["padded convolution", "dense and tanh", "both directions"])
@pytest.mark.parametrize("batch", [2, 600])
def test_other_layers_in_float16(name, batch):
    layer_cases.check_case(name, batch, 1e-2, float16=True)
