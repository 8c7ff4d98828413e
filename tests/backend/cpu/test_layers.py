"""Shapes for which the CPU has a kernel of its own."""

import numpy as np
import pytest

import cellgate
from cellgate import Tensor
from cellgate import layers as ly
from harness.lstm_models import assert_same, reference
from tests.support.guards import run_guarded
from tests.support.layer_models import one_layer


def check(monkeypatch, layer, *arrays):
    model = one_layer(layer, *map(Tensor.of, arrays))
    one = cellgate.Session(model, threads=1).run(arrays)
    assert_same(one, reference(model, arrays))
    for side in ("start", "end"):
        assert_same(run_guarded(monkeypatch, model, arrays, side, threads=5), one, 0)


@pytest.mark.parametrize("shape", [(37, 3), (2, 15), (1, 70_001), (2, 50_000), (7, 16_384)])
def test_short_and_long_rows(monkeypatch, shape):
    rng = np.random.default_rng(0)
    x, weights, bias = (rng.normal(2, 3, s).astype(np.float32) for s in (shape, *[shape[1]] * 2))
    for layer in (ly.Softmax(), ly.Softmax(log=True), ly.LayerNorm(weights=weights, bias=bias)):
        check(monkeypatch, layer, x)


@pytest.mark.parametrize("length", [3, 41])
def test_gathers_along_the_last_axis(monkeypatch, length):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(11, length)).astype(np.float32)
    for indices in (np.arange(3 * length) // 3, rng.integers(-length, length, 29)):
        check(monkeypatch, ly.Gather(axis=1), x, indices)
