"""The vector forms of float functions, against NumPy in float64."""

import math

import numpy as np
import pytest

from cellgate import Tensor
from cellgate import layers as ly
from tests.support.layer_models import one_layer

EXACT = {
    "expm1": np.expm1,
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
}
SPECIAL = [0, 1, 2, 88.5, 1e-30, 1e30, np.inf, np.nan]


def numbers():
    magnitudes = np.hstack([np.geomspace(1e-6, 3e4, 20_000), np.repeat(SPECIAL, 64)])
    return np.hstack([magnitudes, -magnitudes]).astype(np.float32)


def computed(engine, function, *arrays):
    model = one_layer(ly.Elementwise(function=function), *map(Tensor.of, arrays))
    return engine(model).run(arrays)[0]


@np.errstate(all="ignore")
def exact(function, *arrays):
    return function(*(x.astype(np.float64) for x in arrays)).astype(np.float32)


@pytest.mark.parametrize("function", EXACT)
def test_within_a_few_steps(engine, function):
    x = numbers()
    expected = exact(EXACT[function], x)
    np.testing.assert_allclose(computed(engine, function, x), expected, rtol=6e-7)


def test_the_logistic_function(engine):
    x = np.hstack([numbers(), np.linspace(-87, 20, 100_001, dtype=np.float32)])
    expected = exact(lambda x: 1 / (1 + np.exp(-x)), x)
    np.testing.assert_allclose(computed(engine, "sigmoid", x), expected, rtol=6e-7, atol=2e-38)


def test_tanh_ends_at_one(engine):
    """On every float that comes near it."""
    x = np.arange(*np.float32([6, 10]).view(np.int32), dtype=np.int32).view(np.float32)
    y = computed(engine, "tanh", x)
    assert y.max() <= 1
    assert y[-1] == 1 or engine.on_gpu  # whose function is the driver's


def test_powers(engine):
    x, y = numbers(), np.float32([0, 0.3, 0.5, -0.5, 1, 2, 3, 4, np.inf, np.nan])[:, None]
    expected = exact(np.power, *np.broadcast_arrays(x, y))  # NumPy takes one 0.5 for a root
    np.testing.assert_allclose(computed(engine, "pow", x, y), expected, rtol=2e-6)
    whole = np.arange(-50, 50, dtype=np.float32)
    np.testing.assert_array_equal(computed(engine, "pow", whole, y[4:8]), whole ** y[4:8])
