"""Concatenations that are fused with the concatenations and slices before them."""

import numpy as np
import pytest

import cellgate
from cellgate.backend.kernels.concat_fusion import fuse_concats
from cellgate.graph import compose
from harness.lstm_models import assert_same, reference
from tests.passes.graphs import Sketch, normal
from tests.support.guards import run_guarded


def caches(b, x):
    """Shifted caches, flattened into one."""
    shifted = compose.concat(b, [b.take_run(x, 2, 1, 5), b.take_run(x, 2, 0, 1)], 2)
    flipped = compose.flip(b, b.transpose(x, (0, 2, 1, 3)), 3)
    return compose.concat(b, [b.reshape(y, (x.shape[0], 960)) for y in (shifted, flipped)], 1)


def interleaved(b, x):
    """Pairs on the last axis, which are read and written at a stride of 2."""
    pairs = b.reshape(x, (x.shape[0], 4, 120, 2))
    halves = [b.take_run(pairs, 3, i, 1) for i in (1, 0)]
    return compose.concat(b, [compose.concat(b, [y, y], 1) for y in halves], 3)


@pytest.mark.parametrize("make", [caches, interleaved])
def test_one_layer_copies_everything(monkeypatch, make):
    b = Sketch()
    model = cellgate.Model(b.done(make(b, b.input("x", (None, 4, 6, 40)))))
    assert [n.kind for n in fuse_concats(model.graph).nodes if n.kind != "reshape"] == ["concat"]
    session = cellgate.Session(model)
    for rows in (3, 1, 0, 70):
        x = normal(rows, 4, 6, 40)
        assert_same(session.run(x), wanted := reference(model, x), 0)
    for side in ("start", "end"):
        assert_same(run_guarded(monkeypatch, model, (x,), side, threads=3), wanted, 0)


def test_threads_that_write_neighbouring_elements_do_not_undo_each_other():
    b = Sketch()
    session = cellgate.Session(
        cellgate.Model(b.done(b.apply("add", b.input("x", (300_000, 1)), b.input("y", (2,))))),
        threads=2,
    )
    x, y = normal(300_000, 1), normal(2)
    for _ in range(5):
        np.testing.assert_array_equal(session.run((x, y))[0], x + y)
