"""State that is carried along a stream, inside the model or through its inputs and outputs."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cellgate
from cellgate import Tensor
from cellgate.graph import Variable, compose
from tests.formats.tflite import saving

from .nets import chain, draw, lstm, results, snr, stored, types

CHUNKS, UNSEEN = draw(300, (1, 1, 6)), draw(100, (1, 1, 6), seed=1)


def slow_lstm():
    """Its cells go on growing for many steps."""
    layer = lstm()
    return layer.replace(forget_gate=layer.forget_gate.replace(bias=np.full(12, 3.5)))


def explicit(joined):
    net = cellgate.Builder()
    x = net.input("x", (1, "steps", 6))
    if joined:
        state = net.input("state", (2, 1, 12))
        y, h, c = net.add(slow_lstm(), x, *(compose.take(net, state, 0, i) for i in (0, 1)))
        return net.model(y=y, end=compose.stack(net, [h, c], 0)), {"end": "state"}
    y, h, c = net.add(slow_lstm(), x, net.input("h", (1, 12)), net.input("c", (1, 12)))
    return net.model(y=y, last_h=h, last_c=c), {"last_h": "h", "last_c": "c"}


def test_stateful_calibration_sees_the_cell_grow():
    model = chain(slow_lstm())
    small = cellgate.quantize(model, CHUNKS, stateful=True, full_integer=True)
    assert snr(model, small, UNSEEN, carry={}) > 30
    fresh = cellgate.quantize(model, draw(100, (1, 2, 6)), full_integer=True)
    assert small.layers[0].layer.cell_exponent > fresh.layers[0].layer.cell_exponent


def test_single_steps_from_rest_still_leave_room_for_a_stream():
    model = chain(slow_lstm())
    assert snr(model, cellgate.quantize(model, CHUNKS), UNSEEN, carry={}) > 25


@pytest.mark.parametrize("joined", [False, True])
def test_state_that_is_fed_back_loses_nothing(joined):
    model, carry = explicit(joined)
    small = cellgate.quantize(model, CHUNKS, carry=carry, full_integer=True)
    assert [str(x.dtype) for x in small.inputs[1:]] == (
        ["float32"] if joined else ["int8", "int16"]
    )
    assert [(x.dtype, x.scale) for x in small.inputs[1:]] == [
        (y.dtype, y.scale) for y in small.outputs[1:]
    ]
    assert snr(model, small, UNSEEN, carry) > 30
    (whole,) = results(small, [np.concatenate(UNSEEN, 1)], carry)
    assert_array_equal(np.concatenate(results(small, UNSEEN, carry), 1), whole)
    states = [np.full(x.shape, 0.25, np.float32) for x in small.inputs[1:]]
    saving.check(small, stored(small, (UNSEEN[0], *states)))


def test_one_array_is_cut_into_the_chunks_of_a_stream():
    model = chain(slow_lstm())
    listed, stacked = (
        cellgate.quantize(model, given, stateful=True) for given in (CHUNKS, np.concatenate(CHUNKS))
    )
    assert stacked.report == listed.report


@pytest.mark.parametrize("how", ["argument", "stateful", "variable_tensors"])
def test_a_uint8_lstm_keeps_its_state_between_calls(how, tmp_path):
    """The uint8 layer is built anew, and has to take over how its source keeps state."""
    layer = lstm(layer={} if how == "argument" else {how: True})
    model = chain(layer, shape=(1, 1, 6))
    small = cellgate.quantize(model, CHUNKS, scheme="uint8", stateful=how != "stateful" or None)
    (made,) = (node.layer for node in small.layers if node.kind == "lstm")
    assert types(small, "lstm") == ["uint8"]
    assert (made.stateful, made.variable_tensors) == (layer.stateful, layer.variable_tensors)
    assert snr(model, small, UNSEEN, carry={}) > 30
    small.save(tmp_path / "small.tflite")
    saved = cellgate.load(tmp_path / "small.tflite")
    assert_array_equal(results(saved, UNSEEN, carry={}), results(small, UNSEEN, carry={}))


def test_a_stream_whose_cells_outgrow_the_uint8_lstm_gets_int8():
    layer = slow_lstm()
    model = chain(layer.replace(cell_gate=layer.cell_gate.replace(bias=np.full(12, 3.0))))
    calls, stream = (
        cellgate.quantize(model, CHUNKS, scheme="uint8", stateful=stateful, min_snr=-np.inf)
        for stateful in (False, True)
    )
    assert (types(calls, "lstm"), types(stream, "lstm")) == (["uint8"], ["int8"])
    assert "its cell reaches" in stream.report.notes["lstm"]


def test_a_model_with_variables_is_stateful():
    net, before = cellgate.Builder(), Tensor((1, 1, 6), "float32")
    x = net.input("x", (1, 1, 6))
    graph = net.model(net.one(lstm(12), compose.concat(net, [before, x], 2))).graph
    delay = Variable("delay", before, x, np.full((1, 1, 6), 0.5, np.float32))
    model = cellgate.Model(dataclasses.replace(graph, variables=(delay,)))
    small = cellgate.quantize(model, CHUNKS, full_integer=True)
    assert small.graph.variables[0].read.dtype == np.int8
    assert types(small, "lstm") == ["int8"]
    assert snr(model, small, UNSEEN, carry={}) > 30
