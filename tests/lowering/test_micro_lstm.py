"""`match="micro"` and the int16 LSTM, judged by the tflite-micro package."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cellgate
from cellgate.lowering.cells import lower
from harness import lstm_models
from harness.micro_layers import interpreter, invoke, micro_layer, random_rows, to_file, to_model
from harness.random_layers import random_layer

pytestmark = pytest.mark.parametrize("backend", ["reference", "cpu"])
both_types = pytest.mark.parametrize("dtype", ["int8", "int16"])


def check(layer, dtype, backend, x, time_major=True):
    """x is [steps, batch, inputs]. It is run twice, so that the state is judged too."""
    steps, batch, _ = x.shape
    x = x if time_major else x.swapaxes(0, 1)
    micro = interpreter(to_file(layer, dtype, batch=batch, steps=steps, time_major=time_major))
    model = to_model(layer, dtype, time_major=time_major)
    match = "micro" if dtype == "int8" else None
    stream = cellgate.Session(model, backend=backend, raw=True, match=match).stream()
    for _ in range(2):
        assert_array_equal(stream.run(x)[0], invoke(micro, x)[0], strict=True)


@both_types
@pytest.mark.parametrize("seed", range(24))
def test_random_layers(backend, dtype, seed):
    rng = np.random.default_rng(seed)
    inputs, cells, steps, batch = rng.integers(1, (70, 70, 30, 4)).tolist()
    layer = micro_layer(dtype, inputs, cells, cell_clip=[0, 0.7, 10][seed % 3], seed=seed)
    x = random_rows(dtype, (steps, batch, inputs), seed)
    check(layer, dtype, backend, x, time_major=seed % 2 == 0)


@both_types
@pytest.mark.parametrize("exponent", [-20, -15, -13, -12, -8, -3])
def test_cell_scales(backend, dtype, exponent):
    layer = micro_layer(dtype, 9, 33, cell_log2=exponent)
    check(layer, dtype, backend, random_rows(dtype, (40, 2, 9)))


@both_types
@pytest.mark.parametrize("name", ["input", "output_state"])
@pytest.mark.parametrize("factor", [0.03, 40])
def test_saturating_scales(backend, dtype, name, factor):
    layer = micro_layer(dtype, 21, 19)
    layer.quant["output"] = layer.quant["output_state"]
    scale, zero_point = layer.quant[name]
    layer.quant[name] = (float(np.float32(scale * factor)), zero_point)
    check(layer, dtype, backend, random_rows(dtype, (40, 2, 21)))


def test_scales_are_multiplied_in_double(backend):
    """In float32, one of this layer's 15-bit multipliers would be rounded the other way."""
    layer = micro_layer("int16", 20, 64, seed=161, cell_clip=1.3)
    check(layer, "int16", backend, random_rows("int16", (20, 4, 20)))


def test_int16_sums_past_32_bits(backend):
    layer, signs = micro_layer("int16", 1100, 5), np.where(np.arange(1100) % 3, 1, -1)
    layer.tensors["input_to_cell_weights"][:] = -127 * signs
    layer.quant["input_to_cell_weights"] = (2.0**-17, 0)
    x = np.linspace(-32767, 32767, 21).astype(np.int16)[:, None, None] * signs.astype(np.int16)
    node = to_model(layer, "int16").layers[0]
    assert lower(node.layer, node.operands[0]).cell.parts == 3
    check(layer, "int16", backend, x)


@pytest.mark.parametrize(
    ("kind", "option", "reason"),
    [
        ("int8", "cifg", "coupled input gate"),
        ("int8", "peephole", "peephole"),
        ("int8", "projection", "projection"),
        ("float", "layer_norm", "layer norm"),
        ("uint8", None, "uint8"),
        ("hybrid", None, "int8 weights"),
    ],
)
def test_what_micro_lacks_is_named(backend, kind, option, reason):
    model = lstm_models.to_model(random_layer(kind, 4, 6, **({option: True} if option else {})))
    assert cellgate.support(model, backend)
    (given,) = cellgate.support(model, backend, match="micro").reasons
    assert "TFLite Micro" in given
    assert reason in given
    with pytest.raises(cellgate.Error, match=reason):
        cellgate.Session(model, backend=backend, match="micro")


def test_int16_needs_zero_points_of_0(backend):
    layer = micro_layer("int16", 3, 4)
    layer.quant["input"] = (0.001, 5)
    (reason,) = cellgate.support(to_model(layer, "int16"), backend).reasons
    assert "zero points of 0" in reason
