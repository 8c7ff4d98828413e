"""Every kind of layer and scheme: close to float on new data, and right in its runtime."""

import numpy as np
import pytest

import cellgate
from cellgate import Tensor
from cellgate import layers as kinds
from cellgate.graph import compose, dims
from cellgate.layers import RELU, Elementwise
from cellgate.lowering.lstm_faults import litert_faults
from harness.lstm_models import VARIANTS, variant_id
from tests.formats.tflite import saving

from .nets import cell, chain, dense, draw, lstm, snr, stored, types

SAMPLES, UNSEEN = draw(30), draw(20, seed=1)


def check_full_integer(model, least, samples=SAMPLES, unseen=UNSEEN, steps=1):
    small = cellgate.quantize(model, samples, full_integer=True)
    assert not [node for node in small.layers if node.dtype.kind == "f"]
    assert snr(model, small, unseen) > least
    saving.check(small, stored(small, unseen[0]), steps=steps)
    return small


@pytest.mark.parametrize("variant", VARIANTS, ids=variant_id)
def test_every_variant(variant):
    outputs = 7 if variant["projection"] else 12
    layer = lstm(6, 12, outputs, **variant, cell_clip=3.0, projection_clip=0.8)
    small = check_full_integer(chain(layer, dense(outputs, 3)), 26)
    assert types(small, "lstm") == ["int8"]
    # The writer pads the projection to mend this one.
    assert all("peephole" in fault for fault in litert_faults(small.layers[0].layer))


@pytest.mark.parametrize("gain", [1e-3, 1e3])
def test_a_tiny_or_huge_cell_keeps_a_scale_that_litert_has(gain):
    layer = lstm()
    gates = {
        "cell_gate": layer.cell_gate.map_parameters(lambda w: Tensor.of(w.array * gain)),
        "forget_gate": layer.forget_gate.replace(bias=np.full(12, np.log10(gain) * 3)),
    }
    small = cellgate.quantize(
        chain(layer.replace(**gates)), draw(3, (1, 200, 6)), full_integer=True
    )
    assert not list(litert_faults(small.layers[0].layer))


def test_stacked_and_bidirectional():
    net = cellgate.Builder()
    x = net.input("x", (1, 10, 6))
    for depth, width in enumerate((6, 24)):
        layers = [
            lstm(width, seed=2 * depth + back, layer={"reverse": back}) for back in (False, True)
        ]
        x = compose.concat(net, [net.one(layer, x) for layer in layers], 2)
    assert (
        types(check_full_integer(net.model(net.one(dense(24, 3), x)), 28), "lstm") == ["int8"] * 4
    )


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("valid", ["lengths", "mask"])
def test_padding_has_no_say_in_the_cells_range(valid, time_major):
    net, lengths = cellgate.Builder(), np.array([3, 2], np.int32)
    lead = (40, 2) if time_major else (2, 40)
    mask = np.arange(40) < lengths[:, None]
    given = lengths if valid == "lengths" else mask.T if time_major else mask
    layer = lstm(layer={"time_major": time_major, "reverse": time_major})
    layer = layer.replace(forget_gate=layer.forget_gate.replace(bias=np.full(12, 9.0)))
    operands = net.input("x", (*lead, 6)), None, None, net.input(valid, given.shape, given.dtype)
    model = net.model(net.one(layer, *operands))
    samples, unseen = ([(x, given) for x in draw(40, (*lead, 6), seed)] for seed in (0, 1))
    small = cellgate.quantize(model, samples, full_integer=True)
    assert small.layers[0].layer.cell_exponent <= -12
    assert snr(model, small, unseen) > 30


def test_convolutions_and_pooling():
    rng, window = np.random.default_rng(0), {"strides": (1,), "dilations": (2,)}
    model = chain(
        kinds.Conv(weights=rng.normal(0, 0.3, (8, 3, 6)), padding=((2, 2),), bounds=RELU, **window),
        kinds.Conv(weights=rng.normal(0, 0.5, (8, 3, 1)), groups=8, padding=((1, 0),), **window),
        kinds.Pool(function="max", window=(2,), strides=(2,), dilations=(1,), padding=((0, 0),)),
        lstm(8),
        dense(12, 4),
        kinds.Softmax(),
    )
    check_full_integer(model, 33, steps=2)


def test_normalisation_attention_and_layer_norm():
    net, rng = cellgate.Builder(), np.random.default_rng(0)
    x = net.input("x", (1, 10, 6))
    x = compose.apply(net, "divide", compose.apply(net, "subtract", x, 0.1), 0.8)
    y = net.one(lstm(), x)
    scores = net.one(kinds.MatMul(), y, compose.transpose(net, y, (0, 2, 1)))
    y = net.one(kinds.MatMul(), net.one(kinds.Softmax(), scores), y)
    norm = kinds.LayerNorm(weights=rng.uniform(0.5, 1, 12), bias=rng.normal(0, 0.1, 12))
    model = net.model(net.one(norm, y))
    check_full_integer(model, 24, steps=4)
    assert list(cellgate.quantize(model, SAMPLES, min_snr=0).report.float_layers) == ["layer_norm"]


@pytest.mark.parametrize("fill", [-np.inf, -1e9])
def test_masked_attention(fill):
    net = cellgate.Builder()
    y, mask = net.one(lstm(), net.input("x", (1, 10, 6))), net.input("mask", (1, 10, 12), "bool")
    model = net.model(net.one(kinds.Softmax(), compose.apply(net, "where", mask, y, fill)))
    given = np.arange(12) < np.arange(2, 12)[None, :, None]
    samples, unseen = ([(x, given) for x in xs] for xs in (SAMPLES, UNSEEN))
    small = check_full_integer(model, 35, samples, unseen)
    assert min(row.snr for row in cellgate.compare(model, small, unseen).outputs) > 35


def test_a_mean_over_the_valid_steps():
    net = cellgate.Builder()
    x, lengths = net.input("x", (1, 10, 6)), net.input("lengths", (1,), "int32")
    total = net.one(
        kinds.Reduce(function="sum", axes=(1,)), net.one(lstm(), x, None, None, lengths)
    )
    count = net.one(kinds.Convert(dtype=np.dtype("float32")), lengths)
    model = net.model(compose.apply(net, "divide", total, count))
    samples, unseen = (
        [(x, np.int32([3 + i % 8])) for i, x in enumerate(xs)] for xs in (SAMPLES, UNSEEN)
    )
    check_full_integer(model, 27, samples, unseen, steps=4)


def test_an_embedding_keeps_the_rows_that_no_sample_looks_up():
    net, table = cellgate.Builder(), np.random.default_rng(0).uniform(-0.3, 0.3, (20, 6))
    table[10:] *= 3
    rows = net.one(kinds.Gather(), Tensor.of(table), net.input("ids", (1, 10), "int32"))
    model, ids = net.model(net.one(lstm(), rows)), np.arange(10, dtype=np.int32)[None]
    small = cellgate.quantize(model, [ids], full_integer=True)
    assert small.layers[0].outputs[0].scale * 127 > 0.95 * np.abs(table).max()


def test_the_channels_of_an_embedding_are_not_scaled_by_the_rows_that_were_seen():
    net, table = cellgate.Builder(), np.random.default_rng(0).uniform(-1, 1, (20, 6))
    table[:10, :3] /= 100
    rows = net.one(kinds.Gather(), Tensor.of(table), net.input("ids", (1, 10), "int32"))
    model, ids = net.model(net.one(lstm(), rows)), np.arange(10, dtype=np.int32)[None]
    small = cellgate.quantize(model, [ids], scheme="int16", full_integer=True)
    assert snr(model, small, [ids + 10]) > 28


def test_a_class_index_is_judged_by_its_scores():
    small = cellgate.quantize(chain(lstm(), dense(12, 4), kinds.ArgMax(axis=2)), SAMPLES)
    assert 30 < small.report.snr["y"] < 50


@pytest.mark.parametrize(
    "layer",
    [cell("gru", gate_activation="tanh"), lstm(activation="relu", peephole=True)],
    ids=["gru", "relu"],
)
def test_a_layer_without_an_integer_form_is_named(layer):
    model = chain(layer, dense(12, 3))
    small = cellgate.quantize(model, SAMPLES)
    assert list(small.report.float_layers) == [layer.kind]
    assert types(small, "dense") == ["int8"]
    with pytest.raises(cellgate.UnsupportedError, match=f"layer '{layer.kind}'"):
        cellgate.quantize(model, SAMPLES, full_integer=True)


def test_a_branch_that_no_sample_takes_stays_exact():
    net = cellgate.Builder()
    x, _ = net.input("x", (1, 10, 6)), net.input("mode", (), "int64")
    first, second = (net.one(lstm(seed=seed), x, name=f"branch {seed}") for seed in (1, 2))
    model = net.model(
        net.one(kinds.Choose(condition=dims.less(dims.control("mode"), 1)), first, second)
    )
    small = cellgate.quantize(model, [(x, 0) for x in SAMPLES])
    assert list(small.report.float_layers) == ["branch 2"]
    assert snr(model, small, [(x, 0) for x in UNSEEN]) > 30
    before, after = (cellgate.Session(m).run((UNSEEN[0], 1))[0] for m in (model, small))
    np.testing.assert_array_equal(before, after)
    both = cellgate.quantize(model, [(x, i % 2) for i, x in enumerate(SAMPLES)])
    assert types(both, "lstm") == ["int8", "int8"]


def test_a_layer_with_infinite_values_stays_in_float():
    net = cellgate.Builder()
    y = net.one(lstm(), net.input("x", (1, 10, 6)))
    banned = Tensor.of(np.where(np.arange(12) < 3, -np.inf, 0))
    model = net.model(net.one(kinds.Softmax(), net.one(Elementwise(function="add"), y, banned)))
    small = cellgate.quantize(model, SAMPLES)
    assert list(small.report.float_layers) == ["elementwise", "softmax"]
    assert snr(model, small, UNSEEN) > 40


def test_dead_weights_and_constant_samples():
    layer = dense(6, 6)
    model = chain(
        layer.replace(weights=layer.weights.array * [[0], [1e-12], [1], [1], [1], [1]]), lstm()
    )
    check_full_integer(model, 30)
    assert cellgate.quantize(model, [np.zeros((1, 10, 6))], full_integer=True).report.snr["y"] > 25


@pytest.mark.parametrize("scheme", ["int8", "dynamic"])
def test_a_quantized_model_can_be_quantized_again(scheme):
    model = chain(lstm(), dense(12, 3))
    twice = cellgate.quantize(cellgate.quantize(model, SAMPLES, scheme=scheme), SAMPLES)
    assert types(twice, "lstm") == ["int8"]
    assert snr(model, twice, UNSEEN) > 30


@pytest.mark.parametrize("cifg", [False, True])
def test_uint8_where_its_ranges_fit(cifg):
    model = chain(lstm(cifg=cifg), dense(12, 3), shape=(1, 10, 6))
    small = cellgate.quantize(model, SAMPLES, scheme="uint8")
    assert (types(small, "lstm"), small.inputs[0].dtype) == (["uint8"], np.uint8)
    assert snr(model, small, UNSEEN) > 30
    saving.check(small, stored(small, UNSEEN[0]))
    wide = cellgate.quantize(model, [3 * x for x in SAMPLES], scheme="uint8")
    assert types(wide, "lstm") == ["int8"]
    assert "its input spans -3 to 3" in wide.report.notes["lstm"]


@pytest.mark.parametrize("cifg", [False, True])
def test_int16_is_closer_than_int8_and_runs_in_micro(cifg):
    model = chain(lstm(cifg=cifg), dense(12, 3), Elementwise(function="sigmoid"))
    narrow, wide = (cellgate.quantize(model, SAMPLES, scheme=s) for s in ("int8", "int16"))
    assert {str(node.dtype) for node in wide.layers} == {"int16"}
    assert snr(model, wide, UNSEEN) > snr(model, narrow, UNSEEN) + 4
    saving.check(wide, stored(wide, UNSEEN[0]), "micro")


@pytest.mark.parametrize(
    "layer",
    [cell("gru"), lstm(), lstm(**dict.fromkeys(VARIANTS[0], True))],
    ids=["gru", "plain", "all"],
)
def test_dynamic_needs_no_samples(layer):
    model = chain(layer, dense(12, 3))
    small = cellgate.quantize(model, scheme="dynamic")
    matrices = [p for node in small.layers for _, p in node.layer.parameters() if p.rank == 2]
    assert {str(matrix.dtype) for matrix in matrices} == {"int8"}
    assert snr(model, small, UNSEEN) > 30
    saving.check(small, [UNSEEN[0]])
