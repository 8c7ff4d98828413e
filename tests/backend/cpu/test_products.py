"""The matrix product's microkernels and ways of storing weights."""

from dataclasses import replace

import numpy as np
import pytest

import cellgate
from cellgate import Quantization, Tensor
from cellgate import layers as ly
from cellgate.backend.cpu.isa import host, x86
from cellgate.backend.cpu.kernels.matmul import gemm_selection, pairing
from cellgate.backend.cpu.kernels.matmul.packing import Packing
from cellgate.graph.tensor import INT8
from cellgate.lowering.matrix import matrix
from harness.lstm_models import assert_same, reference, to_model
from harness.random_layers import random_input, random_layer
from tests.support.guards import run_guarded
from tests.support.layer_models import one_layer

from .amx_emulator import emulated

NATIVE = {isa.name: isa for isa in host.instruction_sets()}
WINDOW = {"strides": (2,), "dilations": (1,), "padding": ((1, 2),)}


@pytest.fixture
def packed(monkeypatch):
    """Collects the `Packing` of every matrix."""
    found, pack = [], Packing.pack
    monkeypatch.setattr(Packing, "pack", lambda *args: found.append(args[0]) or pack(*args))
    return found


@pytest.fixture(params=["paired", "tiles"])
def check(request, monkeypatch, packed):
    """Compares with the reference, and makes sure that the microkernel in question ran."""
    if request.param == "paired" and "avx2" not in NATIVE:
        pytest.skip("only AVX2 pairs its weights")
    isa = NATIVE["avx2"] if request.param == "paired" else NATIVE.get("amx") or emulated()
    monkeypatch.setattr(host, "chosen", lambda: isa)
    monkeypatch.setattr(gemm_selection, "_SHALLOWEST_PAIRED_ROW", 0)

    def check(model, x, tolerance=0):
        found = run_guarded(monkeypatch, model, (x,), "end", threads=1)
        assert_same(found, reference(model, x), tolerance)
        assert packed and all(getattr(each, request.param) for each in packed)

    return check


def long_tailed(rng, shape):
    """Like trained weights, with neighbours at both ends of the range."""
    weights = np.clip(rng.laplace(0, 8, shape).round(), -128, 127).astype(np.int8)
    weights.reshape(len(weights), -1)[0, :4] = 127, 127, -128, -128
    return weights


@pytest.mark.parametrize("source", ["int8", "float32"])
def test_dense_layers(check, source):
    rng = np.random.default_rng(0)
    for depth, outputs in [(131, 61), (256, 190)]:
        weights = Tensor.of(long_tailed(rng, (outputs, depth)), Quantization(0.01))
        output = {"output": Quantization(2, 3)} if source == "int8" else {}
        for rows in (1, 3, 6, 7, 16, 17, 33, 49, 70):
            x = rng.integers(-128, 128, (rows, depth)).astype(source)
            x[0] = 127
            given = Tensor.of(x, Quantization(1, -7) if output else None)
            check(one_layer(ly.Dense(weights=weights, **output), given), x, 0 if output else 1e-6)


def test_convolutions(check):
    rng = np.random.default_rng(0)
    weights = Tensor.of(long_tailed(rng, (64, 3, 36)), Quantization(0.01))
    x = Tensor.of(rng.integers(-128, 128, (2, 41, 36), np.int8), Quantization(1, 5))
    check(one_layer(ly.Conv(weights=weights, output=Quantization(2), **WINDOW), x), x.array)


def test_recurrent_layers(check):
    layer, rng = random_layer("int8", 70, 67, cell_log2=-12), np.random.default_rng(0)
    for name, tensor in layer.tensors.items():
        if tensor.ndim == 2:
            layer.tensors[name] = long_tailed(rng, tensor.shape)
    for steps, batch in [(70, 1), (5, 19)]:
        check(to_model(layer), random_input(layer, steps, batch))


@pytest.mark.parametrize("deviation", [0, 10, 30, 500])
def test_pairs_add_up_to_the_weights_and_cannot_overflow(deviation):
    rng = np.random.default_rng(0)
    weights = np.clip(rng.normal(0, deviation, (3, 37, 64)), -128, 127).astype(np.int8)
    pairs, total = pairing.pair_up(weights), np.zeros(weights.shape, int)
    for panel, count in enumerate(pairs.counts):
        np.add.at(total[panel], pairs.groups[panel, :count], pairs.weights[panel, :count])
    np.testing.assert_array_equal(total, weights)
    for each, quads in zip(pairs.weights.astype(int), pairs.quads, strict=True):
        for groups, part in ((4, each[: 2 * quads]), (2, each[2 * quads :])):
            meeting = part.reshape(-1, groups, 32, 2)
            for sign in (1, -1):
                assert np.maximum(sign * meeting, 0).sum((1, 3)).max(initial=0) * 255 < 2**15
    assert deviation > 10 or pairs.quads.min() >= 8


def test_wide_panels_for_a_free_batch_serve_any_number_of_rows(monkeypatch, packed):
    if "avx2" not in NATIVE:
        pytest.skip("only AVX2 pairs its weights")
    monkeypatch.setenv(host.VARIABLE, "avx2")
    rng, net = np.random.default_rng(0), cellgate.Builder()
    weights = Tensor.of(long_tailed(rng, (190, 259)), Quantization(0.01))
    x = net.input("x", ("batch", 259), "int8", Quantization(1, -7))
    model = net.model(net.one(ly.Dense(weights=weights, output=Quantization(2, 3)), x))
    for rows in (1, 2, 7):
        x = rng.integers(-128, 128, (rows, 259), np.int8)
        x[0] = 127
        assert_same(run_guarded(monkeypatch, model, (x,), "end", threads=1), reference(model, x), 0)
    assert packed and all(each.paired and each.panel_columns == 32 for each in packed)


def test_uniform_weights_are_not_paired():
    weights = np.random.default_rng(0).integers(-127, 128, (64, 256), np.int8)
    uniform = matrix(INT8, [Tensor.of(weights, Quantization(1))])
    assert not gemm_selection.select_gemm(x86.SETS[-1], uniform).paired


@pytest.mark.parametrize("isa", [host.instruction_sets()[0].name, "portable"])
def test_float16_gives_the_results_of_rounded_weights(monkeypatch, packed, isa):
    monkeypatch.setenv(host.VARIABLE, isa)
    layer, twin = (random_layer("float", 70, 67) for _ in range(2))
    for name, tensor in twin.tensors.items():
        if tensor.ndim == 2:
            twin.tensors[name] = tensor.astype(np.float16).astype(np.float32)
    x = random_input(layer, 9, 7)
    found = cellgate.Session(to_model(layer), float16=True).run(x)
    assert_same(found, reference(to_model(twin), x))
    # Weights that lose nothing as float16 are stored so unasked.
    assert_same(found, cellgate.Session(to_model(twin)).run(x), 0)
    assert [each.half for each in packed] == [NATIVE[isa].converts_halves] * 4
    assert not np.array_equal(found[0], cellgate.Session(to_model(layer)).run(x)[0])


def test_converting_float16_in_slabs_gives_the_same_bits(monkeypatch):
    rng, found = np.random.default_rng(0), []
    x = Tensor.of(rng.normal(size=(67, 601)).astype(np.float32))
    weights, bias = (rng.normal(size=size).astype(np.float32) for size in ((70, 601), 70))
    model = one_layer(ly.Dense(weights=weights, bias=bias), x)
    for slow in (False, True):
        isa = replace(host.instruction_sets()[0], slow_halves=slow)
        monkeypatch.setattr(host, "chosen", lambda isa=isa: isa)
        found.append(run_guarded(monkeypatch, model, (x.array,), "end", float16=True))
    assert_same(*found, 0)


@pytest.mark.parametrize("rows", [1, 2])
def test_converting_float16_by_half_vectors_gives_the_same_bits(monkeypatch, rows):
    rng, found = np.random.default_rng(0), []
    x = Tensor.of(rng.normal(size=(rows, 61)).astype(np.float32))
    weights, bias = (rng.normal(size=size).astype(np.float32) for size in ((203, 61), 203))
    model = one_layer(ly.Dense(weights=weights, bias=bias), x)
    for split in (False, True):
        isa = replace(host.instruction_sets()[0], split_halves=split)
        monkeypatch.setattr(host, "chosen", lambda isa=isa: isa)
        found.append(run_guarded(monkeypatch, model, (x.array,), "end", float16=True))
    assert_same(*found, 0)


def test_float16_leaves_a_matrix_that_would_overflow():
    weights = np.random.default_rng(0).normal(0, 1e5, (40, 50)).astype(np.float32)
    x = Tensor.of(np.ones((2, 50), np.float32))
    model = one_layer(ly.Dense(weights=weights), x)
    found = cellgate.Session(model, float16=True).run(x.array)
    assert_same(found, cellgate.Session(model).run(x.array), 0)
