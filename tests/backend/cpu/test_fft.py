"""Layers whose weights are a windowed DFT run as an FFT."""

import numpy as np
import pytest

import cellgate
from cellgate import Tensor
from cellgate import layers as ly
from cellgate.backend.cpu.isa import host
from cellgate.backend.cpu.kernels.convolution.fft import FftOperation
from cellgate.backend.cpu.kernels.matmul.gemm_selection import Target
from cellgate.backend.cpu.kernels.operations import operation
from harness.lstm_models import assert_same, reference
from tests.support.guards import run_guarded
from tests.support.layer_models import one_layer

LAYOUTS = {
    "halves": lambda z: np.concatenate([z.real, z.imag]),
    "positive sines": lambda z: np.concatenate([z.real, -z.imag]),
    "interleaved": lambda z: np.stack([z.real, z.imag], 1).reshape(-1, z.shape[1]),
    "cosines": np.real,
    "sines": np.imag,
}


def basis(layout, length, samples=None):
    window = np.random.default_rng(1).uniform(-1, 1, samples or length) / length**0.5
    return np.float32(LAYOUTS[layout](np.fft.rfft(np.diag(window), length, 0)))


def is_fft(model):
    return isinstance(operation(model.graph.nodes[0], Target(host.chosen())), FftOperation)


@pytest.mark.parametrize(
    ("layout", "length", "samples"),
    [
        ("halves", 256, 256),
        ("positive sines", 240, 240),
        ("interleaved", 256, 201),
        ("cosines", 240, 240),
        ("sines", 256, 256),
    ],
)
def test_a_transform_agrees_with_the_product(monkeypatch, layout, length, samples):
    rng, weights = np.random.default_rng(0), basis(layout, length, samples)
    bias = rng.normal(size=len(weights)).astype(np.float32)
    window = {"strides": (37,), "dilations": (1,), "padding": ((5, 60),)}
    for layer, shape in [
        (ly.Dense(weights=weights, bias=bias, bounds=(-1, 2)), (11, samples)),
        (ly.Conv(weights=weights[..., None], **window), (3, 400, 1)),
    ]:
        x = rng.normal(size=shape).astype(np.float32)
        model = one_layer(layer, Tensor.of(x))
        assert is_fft(model)
        found = cellgate.Session(model, threads=1).run(x)
        assert_same(found, reference(model, x), 3e-6)
        for side in ("start", "end"):
            assert_same(run_guarded(monkeypatch, model, (x,), side, threads=3), found, 0)


def test_a_frame_has_the_same_bits_anywhere_and_keeps_its_nan():
    b = cellgate.Builder()
    y = b.one(ly.Dense(weights=basis("halves", 256)), b.input("x", (None, 256)))
    session = cellgate.Session(b.model(y))
    x = np.random.default_rng(0).normal(size=(13, 256)).astype(np.float32)
    x[4, 100] = np.nan
    (y,) = session.run(x)
    assert np.isnan(y).sum(1).tolist() == [258 * (i == 4) for i in range(13)]
    np.testing.assert_array_equal(y, [session.run(row[None])[0][0] for row in x])


@pytest.mark.parametrize(("length", "error"), [(256, 1e-6), (56, 0)])
def test_a_trained_basis_or_an_awkward_length_stays_a_product(length, error):
    weights = basis("halves", length)
    weights[17, 20] += error
    assert not is_fft(one_layer(ly.Dense(weights=weights), Tensor.of(weights)))
