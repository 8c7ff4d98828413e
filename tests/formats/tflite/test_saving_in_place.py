"""Saved files are right although LiteRT's reshapes and arithmetic share buffers."""

from importlib.metadata import version

import numpy as np
import pytest
from packaging.version import Version

import cellgate
from cellgate import layers
from cellgate.formats.tflite.read.litert_faults import litert_operator_faults
from cellgate.graph import compose

from .files import Net, litert
from .saving import check

SHAPES = [(2, 12), (2, 3, 4), (1, 24), (6, 4)]


def random_model(rng):
    """Reshapes and in-place operators, each of which reads any of the last few tensors."""
    net = cellgate.Builder()
    made = [net.input("x", SHAPES[0])]
    for _ in range(12):
        x, other = (made[-1 - rng.integers(min(len(made), 3))] for _ in range(2))
        x = compose.reshape(net, x, SHAPES[rng.integers(len(SHAPES))])
        function = rng.choice(["add", "subtract", "multiply", "tanh", "softmax", "scale"])
        if function == "softmax":
            made.append(net.one(layers.Softmax(), x))
        elif function == "tanh":
            made.append(compose.apply(net, "tanh", x))
        elif function == "scale":
            made.append(compose.apply(net, "divide", x, 1.5))
        else:
            made.append(compose.apply(net, function, x, compose.reshape(net, other, x.shape)))
    return net.model(*made[-2:])


@pytest.mark.parametrize("seed", range(40))
def test_random_chains_of_views_and_arithmetic(seed):
    rng = np.random.default_rng(seed)
    data = check(random_model(rng), [rng.uniform(-1, 1, SHAPES[0]).astype(np.float32)])
    assert not list(litert_operator_faults(data))


def test_a_file_that_litert_overwrites_is_read_rightly_and_reported():
    net, x = Net(), np.float32([1, 2, 3, 4])
    y = net.op("ADD", [net.op("NEG", [net.input((4,))]), np.float32(5)])
    product = net.op("MUL", [net.op("RESHAPE", [y, [1, 4]]), np.float32(3)])
    data = net.gives(net.op("SUB", [product, y])).file()
    (found,) = cellgate.Session(cellgate.load(data), backend="reference").run(x)
    np.testing.assert_array_equal(found, [2 * (5 - x)])
    fixed = Version(version("ai-edge-litert")) >= Version("2.5")
    assert np.array_equal(litert(data)(x)[0], found) == fixed
    assert [name for name, _ in litert_operator_faults(data)] == ["operator 2 (RESHAPE)"]
