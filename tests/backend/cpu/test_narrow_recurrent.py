"""A layer with few cells gives a row the same bits in a batch, where lanes are rows, as alone."""

import numpy as np
import pytest

import cellgate
from cellgate import Tensor
from harness.lstm_models import assert_same, to_lstm
from harness.random_layers import random_layer
from tests.passes.graphs import gru, normal
from tests.support.guards import run_guarded
from tests.support.layer_models import one_layer

LAYERS = {
    "gru": lambda: gru(5),
    "reset before": lambda: gru(5).replace(candidate_bias=None, reverse=True),
    "lstm": lambda: to_lstm(
        random_layer("float", 5, 13, 6, peephole=True, projection=True), time_major=False
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_rows_alone_and_together(monkeypatch, name):
    layer, x = LAYERS[name](), normal(19, 7, 5)
    arrays = (x, *(normal(*h.shape) for h in layer.states(Tensor.of(x))))
    alone = cellgate.Session(one_layer(layer, *(Tensor.of(a[:1]) for a in arrays)))
    rows = [alone.run(tuple(a[i : i + 1] for a in arrays)) for i in range(len(x))]
    wanted = list(map(np.concatenate, zip(*rows, strict=True)))
    model = one_layer(layer, *map(Tensor.of, arrays))
    for side in ("start", "end"):
        assert_same(run_guarded(monkeypatch, model, arrays, side, threads=3), wanted, 0)


def test_stacked_layers_on_several_threads():
    b = cellgate.Builder()
    y = b.input("x", (None, None, 5))
    for layer in (gru(5), to_lstm(random_layer("float", 4, 40), time_major=False), gru(40)):
        y = b.add(layer, y)[0]
    model, x = b.model(y), normal(40, 300, 5)
    wanted = cellgate.Session(model, threads=1).run(x)
    assert_same(cellgate.Session(model, threads=4).run(x), wanted, 0)
