"""However a recurrent layer is shared out between threads, it gives the bits of one thread."""

import numpy as np
import pytest

import cellgate
from cellgate.backend.cpu.kernels.recurrent import memory, schedule
from cellgate.backend.cpu.runtime import plan, work_split
from cellgate.layers import Concat, Gate, Gru
from harness.lstm_models import (
    assert_same,
    random_state,
    recurrent_model,
    reference,
    to_lstm,
    to_model,
)
from harness.random_layers import random_input, random_layer
from tests.support.guards import run_guarded


@pytest.fixture
def assignments(monkeypatch):
    """Makes threads look free, so that small layers use them; collects each step's threads."""
    found = []

    def assign_threads(steps, threads):
        each, used = work_split.assign_threads(steps, threads)
        found[:] = each
        return each, used

    monkeypatch.setattr(plan, "assign_threads", assign_threads)
    for name in (
        "_BARRIER_WORK_EACH",
        "_REMOTE_LINE_WORK",
        "_STAGING_WORK",
        "_QUANTIZING_WORK",
        "_FEWEST_SLICED",
    ):
        monkeypatch.setattr(schedule, name, 0)
    monkeypatch.setattr(schedule, "_BARRIER_WORK", 10)
    for module in (schedule, work_split):
        monkeypatch.setattr(module, "FORK_WORK", 0)
    monkeypatch.setattr(work_split, "_PLAN_WORK", 0)
    monkeypatch.setattr(work_split, "_THREAD_WORK", 1)
    return found


def check(model, inputs, threads):
    wanted = cellgate.Session(model, raw=True, threads=1).run(inputs)
    session = cellgate.Session(model, raw=True, threads=threads)
    for _ in range(3):
        assert_same(session.run(inputs), wanted, 0)
    return wanted


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("hybrid", {"cifg": True}),
        ("int8", {"peephole": True, "projection": True}),
        ("float", {"peephole": True, "projection": True, "layer_norm": True}),
    ],
)
def test_slices_of_cells(assignments, monkeypatch, kind, options):
    outputs = 45 if "projection" in options else None
    layer = random_layer(kind, 37, 181, outputs, cell_log2=-12, **options)
    model = to_model(layer, state=True, valid="lengths", reverse=True)
    for steps, batch in [(70, 1), (0, 1), (9, 2)]:
        lengths = np.int32([steps, steps // 2][:batch])
        inputs = (random_input(layer, steps, batch), *random_state(layer, batch), lengths)
        wanted = check(model, inputs, threads=5)
        assert not steps or assignments[0].args["slices"] > 1
    for side in ("start", "end"):
        assert_same(run_guarded(monkeypatch, model, inputs, side, threads=5), wanted, 0)


def test_slices_quantize_some_rows_each(assignments, monkeypatch):
    def work(self, rows, packed, part=1, whole=1):
        """As if reading the weights were all the work, so that a batch is sliced."""
        return 10**6 * part // whole

    monkeypatch.setattr(schedule.Gemm, "work", work)
    layer = random_layer("hybrid", 37, 311, cifg=True)
    model = to_model(layer, state=True, valid="lengths", reverse=True)
    lengths = np.int32([9, *np.arange(22) * 5 % 7, *[2] * 6])
    check(model, (random_input(layer, 9, 29), *random_state(layer, 29), lengths), threads=5)
    args = assignments[0].args
    assert args["slices"] >= memory.SPLIT_SLICES
    assert args["block"] * 311 >= memory.SPLIT_ELEMENTS


def gru_gates(rng):
    """Of 150 cells and 11 inputs."""
    shapes = {"input": (150, 11), "recurrent": (150, 150), "bias": 150}
    return {
        f"{name}_gate": Gate(**{part: rng.normal(0, 0.1, size) for part, size in shapes.items()})
        for name in ("update", "reset", "candidate")
    }


def test_a_step_of_two_products(assignments):
    rng = np.random.default_rng(0)
    check(recurrent_model(Gru(**gru_gates(rng))), rng.normal(size=(1, 60, 11)), threads=3)
    assert assignments[0].args["slices"] == 3


def stack(directions):
    layers, net = [random_layer("float", 16, 16, seed=i) for i in range(3)], cellgate.Builder()
    x = net.input("x", (None, None, 16))
    for layer, reverse in zip(layers, directions, strict=True):
        x = net.one(to_lstm(layer, reverse=reverse), x)
    return net.model(x), layers[0]


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("reverse", [False, True])
def test_stacked_layers_run_as_a_wavefront(assignments, reverse, batch):
    model, layer = stack([reverse] * 3)
    check(model, random_input(layer, 500, batch), threads=3)
    assert [each.first_thread for each in assignments] == [0, 1, 2]
    assert [each.args.get("upstream threads") for each in assignments] == [None, 1, 1]


def test_a_layer_waits_for_all_of_one_that_runs_the_other_way(assignments):
    model, layer = stack([False, True, False])
    check(model, random_input(layer, 500, 1), threads=3)
    assert [each.jobs for each in assignments] == [1, 1, 1]


def test_two_directions_run_side_by_side_in_slices(assignments):
    layers, net = [random_layer("float", 8, 128, seed=i) for i in range(2)], cellgate.Builder()
    x = net.input("x", (None, 1, 8))
    ends = [net.one(to_lstm(layer, reverse=i == 1), x) for i, layer in enumerate(layers)]
    model, x = net.model(net.one(Concat(axis=2), *ends)), random_input(layers[0], 100, 1)
    wanted = reference(model, x)
    assert_same(check(model, x, threads=8), wanted)
    # They write straight into the concatenation, which so has no step.
    assert [(each.first_thread, each.threads) for each in assignments] == [(0, 4), (4, 4)]
