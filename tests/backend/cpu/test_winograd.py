"""Float convolutions with fewer multiplies than the plain sum."""

import numpy as np
import pytest

import cellgate
from cellgate import Tensor
from cellgate import layers as ly
from cellgate.backend.cpu.kernels import operations
from cellgate.backend.cpu.kernels.convolution import winograd_selection
from cellgate.backend.cpu.kernels.convolution.toom_cook import MOST_TERMS, Algorithm
from cellgate.backend.cpu.kernels.convolution.winograd_selection import SMALLEST
from harness.lstm_models import assert_same, reference
from tests.support.guards import run_guarded
from tests.support.layer_models import one_layer

# An input's shape, and the layer's outputs, extents, strides and dilations.
SHAPES = {
    "3 by 3": ((2, 13, 22, 35), 41, (3, 3), (1, 1), (1, 1)),
    "dilated": ((2, 21, 34, 24), 32, (3, 3), (1, 1), (2, 3)),
    "groups on both axes": ((2, 23, 61, 12), 24, (11, 21), (1, 2), (1, 1)),
    "strides on both axes": ((1, 61, 70, 19), 32, (5, 6), (2, 2), (1, 1)),
    "the outer axis alone": ((3, 40, 15, 64), 64, (7, 1), (1, 1), (1, 1)),
    "5 taps": ((3, 203, 70), 90, (5,), (1,), (1,)),
    "dilated groups": ((2, 150, 20), 33, (15,), (1,), (3,)),
    "a bank of filters": ((2, 9001, 1), 80, (251,), (10,), (1,)),
    "many weights, few tiles": ((1, 23, 25, 180), 190, (3, 3), (1, 1), (1, 1)),
    "many weights and tiles": ((2, 47, 45, 128), 128, (3, 3), (1, 1), (1, 1)),
    "many weights in groups": ((3, 245, 150), 260, (12,), (1,), (1,)),
}


def drawn(shape, outputs, extents, strides, dilations, causal=False, **options):
    """A layer and an input. It has no stream, unless its first axis is causal."""
    rng, size = np.random.default_rng(0), (outputs, *extents, shape[-1])
    weights = rng.normal(0, np.prod(size[1:]) ** -0.5, size).astype(np.float32)
    reaches = [(n - 1) * gap for n, gap in zip(extents, dilations, strict=True)]
    padding = [(n // 2, n - n // 2) for n in reaches]
    padding[0] = (reaches[0], 0) if causal else padding[0]
    window = {"strides": strides, "dilations": dilations, "padding": tuple(padding)}
    layer = ly.Conv(weights=weights, bias=weights.flat[:outputs].copy(), **window, **options)
    return layer, rng.standard_normal(shape, np.float32)


@pytest.fixture
def algorithms(monkeypatch):
    """Those that the sessions of a test choose."""
    found, usual = set(), operations.WinogradConv

    def recorded(node, matrix, tilings, target):
        found.update(each.algorithm for each in tilings)
        return usual(node, matrix, tilings, target)

    monkeypatch.setattr(operations, "WinogradConv", recorded)
    return found


@pytest.mark.parametrize("terms", [1, *range(3, MOST_TERMS + 1)])
def test_algorithms_are_correlations(terms):
    rng = np.random.default_rng(0)
    for taps in range(1, terms + 1):
        algorithm, x, weights = Algorithm(terms - taps + 1, taps), *rng.normal(size=(2, terms))
        inputs = algorithm.input_terms(lambda a, b, c: a * b + c, x)
        products = algorithm.weight_matrix() @ weights[:taps] * inputs
        outputs = algorithm.from_terms(lambda a, b, c: a * b + c, products)
        np.testing.assert_allclose(outputs, np.correlate(x, weights[:taps]), atol=1e-13)


@pytest.mark.parametrize("name", SHAPES)
def test_on_any_number_of_threads(monkeypatch, algorithms, name):
    layer, x = drawn(*SHAPES[name], bounds=(-1.0, 2.0))
    model = one_layer(layer, Tensor.of(x))
    one = cellgate.Session(model, threads=1).run(x)
    assert any(each.terms > SMALLEST.terms for each in algorithms)
    np.testing.assert_allclose(one[0], reference(model, x)[0], atol=2e-5)
    for side in ("start", "end"):
        assert_same(run_guarded(monkeypatch, model, (x,), side, threads=5), one, 0)


@pytest.mark.parametrize("name", ["3 by 3", "groups on both axes", "dilated groups"])
def test_free_lengths_and_rows_that_keep_their_bits(engine, name):
    layer, x = drawn(*SHAPES[name])
    model = one_layer(layer, Tensor.of(x), free=2)
    session = engine(model)
    for length in (x.shape[1], 1, 2, 5, 17, 16):
        (y,) = session.run(x[:, :length])
        np.testing.assert_allclose(y, reference(model, x[:, :length])[0], atol=2e-5)
        if not engine.on_gpu:
            np.testing.assert_array_equal(session.run(x[1:, :length])[0], y[1:])


@pytest.mark.parametrize("name", ["3 by 3", "strides on both axes", "5 taps", "dilated groups"])
@pytest.mark.parametrize("outlier", [1e4, -1e9, 1e30, np.inf, np.nan])
@np.errstate(invalid="ignore")
def test_an_outlier_stays_out_of_other_windows(name, outlier):
    layer, x = drawn(*SHAPES[name])
    x[0, -7:] = x[-1, 9] = x.flat[x.size // 3] = outlier
    model = one_layer(layer, Tensor.of(x))
    (y,), (wanted,) = cellgate.Session(model).run(x), reference(model, x)
    size, finite = np.abs(wanted).max(-1, keepdims=True), np.isfinite(wanted)
    np.testing.assert_array_equal(y[~finite], wanted[~finite])
    assert np.all((np.abs(y - wanted) <= 1e-4 * size)[finite])


@pytest.mark.parametrize("name", ["3 by 3", "groups on both axes", "5 taps"])
def test_a_model_that_streams_rounds_the_same_in_any_chunks(algorithms, name):
    layer, x = drawn(*SHAPES[name], causal=True)
    session = cellgate.Session(one_layer(layer, Tensor.of(x), free=2))
    stream = session.stream(axis=1)
    chunks = [stream.run(part)[0] for part in np.split(x, [1, 4, 11], 1)]
    np.testing.assert_array_equal(np.concatenate(chunks, 1), session.run(x)[0])
    assert any(each.terms > SMALLEST.terms for each in algorithms) == ("both axes" in name)


@pytest.mark.parametrize("shape", [(1, 2, 70, 32), (1, 1, 70, 32), (1, 2, 5, 32)])
@pytest.mark.parametrize("extents", [(3, 3), (2, 5)])
def test_a_fixed_length_streams_with_the_bits_of_its_own_call(shape, extents):
    layer, x = drawn(shape, 32, extents, (1, 1), (1, 1), causal=True)
    session = cellgate.Session(one_layer(layer, Tensor.of(x)))
    np.testing.assert_array_equal(session.stream(axis=1).run(x)[0], session.run(x)[0])


@pytest.mark.parametrize(("name", "shape"), [("5 taps", (1, None, 70)), ("3 by 3", (1, 1, 33, 35))])
def test_a_model_with_state_to_carry_keeps_the_plain_sum_for_short_chunks(algorithms, name, shape):
    layer, _ = drawn(*SHAPES[name])
    net = cellgate.Builder()
    y = net.one(layer, net.input("x", shape))
    state = net.one(ly.Elementwise(function="tanh"), net.input("state", (1, 8)))
    cellgate.Session(net.model(y, state))
    assert not algorithms


@pytest.mark.parametrize("height", [23, 35], ids=["in phases", "in one call"])
def test_the_smallest_form_with_many_weights(monkeypatch, algorithms, height):
    layer, x = drawn((1, height, 25, 180), 190, (3, 3), (1, 1), (1, 1), causal=True)
    model = one_layer(layer, Tensor.of(x), free=2)
    one = cellgate.Session(model, threads=1).run(x)
    assert algorithms == {SMALLEST}
    assert_same(one, reference(model, x))
    assert_same(run_guarded(monkeypatch, model, (x,), "end", threads=5), one, 0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_any_tiling_of_any_window(monkeypatch, algorithms, seed):
    """The choice here is random, where a session takes the fastest."""
    rng = np.random.default_rng(seed)
    extents, steps, dilated = rng.integers((3, 1, 0), (12, 4, 2), (2, 3)).T.tolist()
    strides = [1 if flag else n for n, flag in zip(steps, dilated, strict=True)]
    dilations = [n // stride for n, stride in zip(steps, strides, strict=True)]
    shape = rng.integers((1, 30, 30, 1), (4, 50, 70, 20)).tolist()
    layer, x = drawn(shape, rng.integers(16, 40), extents, strides, dilations)

    def work(image, tilings):
        return rng.random() if any(each.algorithm.terms > 1 for each in tilings) else np.inf

    monkeypatch.setattr(winograd_selection._Image, "work", work)
    monkeypatch.setattr(winograd_selection, "_LEAST_GAIN", 1)
    model = one_layer(layer, Tensor.of(x))
    for side in ("start", "end"):
        (y,) = run_guarded(monkeypatch, model, (x,), side, threads=3)
        np.testing.assert_allclose(y, reference(model, x)[0], atol=2e-5)
    assert algorithms
