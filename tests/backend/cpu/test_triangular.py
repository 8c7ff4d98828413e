"""Float layers whose steps read one triangle of the recurrent matrix each."""

from dataclasses import replace

import numpy as np
import pytest

import cellgate
from cellgate.backend.cpu.isa import host
from cellgate.backend.cpu.kernels.recurrent import operation
from cellgate.layers import Gru
from harness.lstm_models import assert_same, random_state, recurrent_model, reference, to_model
from harness.random_layers import random_input, random_layer
from tests.support.guards import run_guarded

from .test_threads import assignments, check, gru_gates  # noqa: F401


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    """So that small layers are split, which the test then makes sure of."""
    isa, pack, calls = replace(host.chosen(), cache_bytes=16 << 10), operation.pack_triangles, []
    monkeypatch.setattr(host, "chosen", lambda: isa)
    monkeypatch.setattr(operation, "pack_triangles", lambda *args: calls.append(1) or pack(*args))
    yield
    assert calls


@pytest.mark.parametrize("cells", [128, 181])
def test_lstm_with_lengths_matches_the_reference(monkeypatch, assignments, cells):  # noqa: F811
    layer = random_layer("float", 7, cells, peephole=True)
    model = to_model(layer, state=True, valid="lengths", reverse=True)
    for steps, batch in [(1, 1), (2, 3), (53, 1), (31, 5)]:
        lengths = np.int32([steps, steps // 2, 0, steps - 1, 3][:batch])
        inputs = (random_input(layer, steps, batch), *random_state(layer, batch), lengths)
        found = check(model, inputs, threads=3)
        assert_same(found, reference(model, inputs))
        assert (steps, batch) != (53, 1) or assignments[0].args["slices"] > 1
    for side in ("start", "end"):
        assert_same(run_guarded(monkeypatch, model, inputs, side, threads=1), found, 0)


@pytest.mark.parametrize("float16", [False, True])
def test_gru_gives_the_same_bits_in_any_chunks_and_batch(float16):
    rng = np.random.default_rng(0)
    model = recurrent_model(Gru(**gru_gates(rng), candidate_bias=rng.normal(0, 0.1, 150)))
    session = cellgate.Session(model, threads=1, float16=float16)
    x = rng.normal(size=(7, 60, 11)).astype(np.float32)
    whole, _ = session.run(x)
    np.testing.assert_allclose(whole, reference(model, x)[0], atol=5e-3 if float16 else 1e-5)
    stream = session.stream()
    parts = [stream.run(chunk)[0] for chunk in np.split(x[2:3], [1, 4, 6], axis=1)]
    np.testing.assert_array_equal(np.concatenate(parts, axis=1), whole[2:3])


def test_float16_that_is_widened_in_slabs_gives_the_same_bits(monkeypatch):
    """Looking ahead doubles a full block's rows, and the outer bands have an empty triangle."""
    layer, found = random_layer("float", 7, 128), []
    for slow in (False, True):
        isa = replace(host.chosen(), slow_halves=slow, block_rows=48)
        monkeypatch.setattr(host, "chosen", lambda isa=isa: isa)
        session = cellgate.Session(to_model(layer), threads=1, float16=True)
        found.append([session.run(random_input(layer, 5, batch))[0] for batch in (48, 24, 13)])
    assert_same(*found, 0)
