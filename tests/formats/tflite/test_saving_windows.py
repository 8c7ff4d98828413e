"""The calls of a stateful file follow each other as a stream's do, windows over time included."""

import numpy as np
import pytest

import cellgate
from harness.lstm_models import to_lstm
from harness.random_layers import random_layer
from tests.streaming.test_windows import centred, conv, model_of, normal, pad, pool, valid

from .saving import agree, operators, saved
from .test_saving_recurrent import interpreters


def lstm(b, x):
    return b.one(to_lstm(random_layer("float", 3, 5), time_major=False), x)


def image(b, x):
    options = {"strides": (1, 1), "dilations": (1, 1), "padding": ((1, 0), (0, 1))}
    layer = cellgate.layers.Conv(weights=normal(1, 2, 2, 1), **options)
    return b.squeeze(b.one(layer, b.unsqueeze(x, 3)), 3)


# What comes before an LSTM, the steps of a call, and the steps of output that are a warm-up.
FRONTS = {
    "causal": (lambda b, x: pool(b, conv(b, x, 3, dilation=2), "max", 2, stride=2), 4, 0),
    "image": (image, 4, 0),
    "unpadded": (lambda b, x: conv(b, valid(b, x, 3), 2), 1, 2),
    "unpadded, strided": (lambda b, x: conv(b, valid(b, x, 9, 2), 3), 6, 4),
}


@pytest.mark.parametrize("name", FRONTS)
@pytest.mark.parametrize("integer", [False, True])
@pytest.mark.parametrize("target", ["litert", "micro"])
def test_a_stateful_file_equals_one_long_call_after_its_warm_up(name, integer, target):
    front, steps, warm_up = FRONTS[name]
    model, x = model_of(lambda b, x: lstm(b, front(b, x))), normal(2, 1, 24, 3)
    if integer:
        model = cellgate.quantize(model, list(x), full_integer=True, progress=False)
        x = (x * 60).astype("int8")
    session = cellgate.Session(model, backend="reference", raw=True, match=target)
    data = saved(model, [x[0, :, :steps]], target, stateful=True)
    if integer and target == "micro":  # on a CMSIS-NN build, that operator forgets its state
        assert "UNIDIRECTIONAL_SEQUENCE_LSTM" not in operators(data)
    for invoke in interpreters(data, target)[:: 3 if integer else 1]:
        for sequence in x:
            found = [invoke(chunk)[0] for chunk in np.split(sequence, 24 // steps, 1)]
            agree([np.concatenate(found, 1)[:, warm_up:]], session.run(sequence))
            invoke.reset()


@pytest.mark.parametrize("integer", [False, True])
@pytest.mark.parametrize("target", ["litert", "micro"])
def test_a_file_of_several_steps_needs_no_reset(integer, target):
    model, x = model_of(lambda b, x: lstm(b, conv(b, x, 3))), normal(1, 6, 3)
    if integer:
        model = cellgate.quantize(model, [x], full_integer=True, progress=False)
        x = (x * 60).astype("int8")
    wanted = cellgate.Session(model, backend="reference", raw=True, match=target).run(x)
    for invoke in interpreters(saved(model, [x], target), target)[:: 3 if integer else 1]:
        agree([*invoke(x), *invoke(x)], wanted * 2)


@pytest.mark.parametrize("option", [{"stateful": 1}, {"axis": "time"}])
def test_a_bad_option_writes_nothing(option, tmp_path):
    with pytest.raises(cellgate.InputError, match="needs to be"):
        model_of(lstm).save(tmp_path / "m.tflite", **option)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("front", "steps", "stateful", "message"),
    [
        (centred, 4, True, "'window' looks at steps"),
        (centred, 1, None, "stateful=False"),
        (lambda b, x: valid(b, x, 2, 2), 3, True, "'window' has a stride that does not divide"),
        (lambda b, x: pad(b, x, 2), 4, True, "'lstm' sees padding at the start"),
        (lambda b, x: valid(b, b.sigmoid(pad(b, x, 2)), 3), 4, True, "'sigmoid' sees padding"),
    ],
)
def test_calls_that_cannot_be_a_stream_are_refused(front, steps, stateful, message):
    model = model_of(lambda b, x: lstm(b, front(b, x)))
    with pytest.raises(cellgate.UnsupportedError, match=message):
        saved(model, [normal(1, steps, 3)], stateful=stateful)
    assert saved(model, [normal(1, steps, 3)], stateful=False)


def test_one_step_of_a_stream_without_recurrent_layers_is_not_saved_without_its_state():
    model = model_of(lambda b, x: pool(b, x, "max", 2, before=1, stride=2))
    with pytest.raises(cellgate.UnsupportedError, match=r"has a stride.*stateful=False"):
        saved(model, [normal(1, 1, 3)])
    assert saved(model, [normal(1, 1, 3)], stateful=False)
