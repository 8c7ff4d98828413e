"""The persistent kernel and its schedules, on each backend. These need no GPU."""

import numpy as np
import pytest

from cellgate.arithmetic.lstm import Int8Lstm
from cellgate.backend.gpu.kernels.limits import Limits
from cellgate.backend.gpu.nvidia import fallback, recurrent, schedule
from cellgate.backend.gpu.nvidia.fragments import OperandFormat
from cellgate.backend.kernels.kernel import Call
from cellgate.layers import Gate, Rnn
from harness.lstm_models import assert_same, recurrent_model, reference
from tests.passes.graphs import normal

from .checks import case, check, session


def test_a_single_block_in_several_rounds(cuda, force):
    force(blocks=1, rows=4)
    check(*case("int8", 37, 35, 5, 7, valid="lengths", reverse=True))


def test_a_group_exchanges_halves_of_floats(tuned):
    tuned.force(blocks=2, rows=2)
    check(*case("float", 37, 35, 6, 3, state=True, time_major=False))


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_cell_of_one_gate(cuda, force, blocks):
    force(blocks=blocks, rows=2)
    gate = Gate(input=normal(35, 9) / 4, recurrent=normal(35, 35) / 6, bias=normal(35))
    check(recurrent_model(Rnn(candidate_gate=gate)), (normal(3, 4, 9),))


def test_a_group_adds_up_layer_norm(cuda, force):
    force(blocks=2, rows=1)
    check(*case("int8", 37, 13, 3, 1, {"layer_norm": True, "cifg": True}))


def test_a_wait_that_runs_out_falls_back(tuned, monkeypatch):
    tuned.force(blocks=2, rows=2)
    monkeypatch.setattr(fallback, "MAX_POLLS", 1000)
    # The second block never starts.
    monkeypatch.setattr(recurrent, "Call", lambda kernel, args, items: Call(kernel, args, 1))
    model, inputs = case("float", 37, 35, 6, 1, state=True, time_major=False)
    ours = session(model)
    with pytest.warns(RuntimeWarning, match="portable"):
        results = ours.run(inputs)
    assert_same(results, reference(model, inputs))
    assert_same(ours.run(inputs), results, 0)


def test_inputs_of_any_size_keep_their_precision(cuda, force):
    force(blocks=2, rows=2)
    model, (x, *state) = case("float", 37, 35, 6, 3, state=True, time_major=False)
    x[0, 1, 3], x[1, 2, 20], x[2, 4, 36] = 1e7, -np.inf, np.nan
    with np.errstate(all="ignore"):
        check(model, (x, *state))


def test_a_state_past_float16_falls_back(cuda, force):
    force(blocks=1, rows=2)
    model, (x, h, c) = case("float", 37, 9, 3, 2, state=True)
    h[1, 4] = 1e6
    with pytest.warns(RuntimeWarning, match="65,504"):
        assert_same(session(model).run((x, h, c)), reference(model, (x, h, c)))


@pytest.mark.parametrize("limits", [Limits(132, 1024, 226 << 10), Limits(20, 1024, 47 << 10)])
def test_every_batch_gets_a_launch_that_fits(limits):
    rng = np.random.default_rng(0)
    for cells, batch in (2 ** rng.uniform(0, 11, (25, 2))).astype(int).tolist():
        shape = schedule.LayerShape(
            Int8Lstm(cell_exponent=-12), cells, cells, (OperandFormat("s8"),)
        )
        launch = schedule.choose(shape, batch, limits)
        chosen = launch.schedule
        assert launch.groups * chosen.blocks <= limits.multiprocessors
        assert launch.groups * launch.rows * launch.rounds >= batch
        assert launch.rows <= chosen.rows
        assert chosen.spare_bytes >= 0
        # Turns stay in step only if every block has something to post.
        size = chosen.slice("cells")
        assert (chosen.blocks - 1) * size < shape.extent("cells") <= chosen.blocks * size
