"""Convolutions of many short rows skip the taps that fall in the padding."""

import numpy as np
import pytest

import cellgate
from cellgate import Tensor
from cellgate import layers as ly
from harness.lstm_models import assert_same
from tests.passes.graphs import normal
from tests.support.guards import run_guarded
from tests.support.layer_models import one_layer


@pytest.mark.parametrize(
    ("length", "stride", "dilation", "padding"),
    [(4, 1, 1, (1, 1)), (1, 1, 1, (1, 1)), (5, 2, 2, (4, 3)), (2, 1, 1, (4, 0))],
)
def test_a_row_has_the_bits_that_it_has_alone(monkeypatch, length, stride, dilation, padding):
    window = {"strides": (stride,), "dilations": (dilation,), "padding": (padding,)}
    layer, x = ly.Conv(weights=normal(21, 3, 7), bias=normal(21), **window), normal(53, length, 7)
    alone = cellgate.Session(one_layer(layer, Tensor.of(x[:1])))
    wanted = [np.concatenate([alone.run(row[None])[0] for row in x])]
    for side in ("start", "end"):
        found = run_guarded(monkeypatch, one_layer(layer, Tensor.of(x)), (x,), side, threads=3)
        assert_same(found, wanted, 0)
