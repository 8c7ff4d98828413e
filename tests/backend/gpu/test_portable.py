"""What the common sweep does not reach: a launch for each step, chunks and float16."""

import numpy as np
import pytest

from cellgate import Tensor
from cellgate.backend.gpu.kernels import recurrent, sequence
from cellgate.backend.gpu.kernels.code import GpuCode
from cellgate.layers import Elementwise
from harness import micro_layers as micro
from harness.lstm_models import assert_same, reference
from tests.support.layer_models import one_layer

from .checks import EVERYTHING, case, check, session
from .fences import run_fenced

pytestmark = pytest.mark.usefixtures("portable")


@pytest.mark.parametrize(
    ("kind", "features", "options"),
    [
        ("float", {}, {"state": True, "time_major": False}),
        ("int8", EVERYTHING, {"valid": "lengths", "reverse": True}),
    ],
)
def test_large_weights_take_a_launch_for_each_step(monkeypatch, kind, features, options):
    monkeypatch.setattr(recurrent, "STEPWISE_BYTES", 0)
    check(*case(kind, 5, 67, 7, 11, features, **options))


@pytest.mark.parametrize("projection", [False, True])
def test_both_schedules_quantize_rows_alike(monkeypatch, projection):
    model, inputs = case("hybrid", 5, 67, 7, 11, {"projection": projection})
    whole = session(model).run(inputs)
    assert_same(run_fenced(model, inputs), whole, 0)
    monkeypatch.setattr(recurrent, "STEPWISE_BYTES", 0)
    assert_same(run_fenced(model, inputs), whole, 0)


@pytest.mark.parametrize(("dtype", "match"), [("int8", "micro"), ("int16", None)])
def test_the_cells_of_tflite_micro(dtype, match):
    model = micro.to_model(micro.micro_layer(dtype, 21, 35), dtype)
    check(model, micro.random_rows(dtype, (9, 3, 21)), match=match)


@pytest.mark.parametrize("stepwise", [False, True])
@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_long_sequences_go_in_chunks(monkeypatch, stepwise, time_major, reverse):
    monkeypatch.setattr(sequence, "CHUNK_BYTES", 4 * 4 * 19 * 3 * 4)  # four steps
    monkeypatch.setattr(recurrent, "STEPWISE_BYTES", 0 if stepwise else 1 << 19)
    check(*case("float", 5, 19, 11, 3, time_major=time_major, reverse=reverse, state=True))


def test_float16_rounds_the_weights_and_nothing_else():
    model, inputs = case("float", 21, 35, 9, 3)
    check(model, inputs, 3e-3, float16=True)
    error = session(model, float16=True).run(inputs)[0] - reference(model, inputs)[0]
    assert np.abs(error).max() > 1e-5


def test_a_new_length_or_batch_builds_and_uploads_nothing(portable):
    model, (x,) = case("int8", 5, 19, 9, 4)
    ours, context = session(model), portable.home.context
    ours.run(x)
    before = context.program.cache_info().misses, set(context._constants)
    ours.run(x[:3, :1])
    ours.run(np.tile(x, (3, 5, 1)))
    assert context.program.cache_info().misses == before[0]
    assert set(context._constants) <= before[1]


def test_whole_powers_are_exact_where_the_drivers_pow_is_not(monkeypatch):
    define = GpuCode.define

    def inexact(code, expression, *rest):
        return define(code, expression + " * 0.9999999f" * expression.startswith("pow("), *rest)

    monkeypatch.setattr(GpuCode, "define", inexact)
    x, y = np.arange(-50, 50, 0.5, np.float32), np.arange(-3, 140, dtype=np.float32)[:, None]
    model = one_layer(Elementwise(function="pow"), Tensor.of(x), Tensor.of(y))
    (found,) = session(model).run([x, y])
    with np.errstate(all="ignore"):
        wanted = x.astype(np.float64) ** y
        np.testing.assert_allclose(found, wanted.astype(np.float32), rtol=6e-7, atol=2e-38)
    whole = (x % 1 == 0) & (y >= 0) & (np.abs(wanted) < 2**24)
    np.testing.assert_array_equal(found[whole], wanted[whole])
    assert (found[1, 1:] != wanted[1, 1:].astype(np.float32)).any()  # the stand-in took effect
