"""A stream carries what windows over time have seen, or says why it cannot."""

import copy
import pickle

import numpy as np
import pytest

import cellgate
from cellgate.graph import Tensor, Variable, compose
from cellgate.graph.layers import (
    Conv,
    CumulativeSum,
    Lengths,
    MatMul,
    Pad,
    Pool,
    Range,
    Reduce,
    Softmax,
)
from cellgate.ops.conv_transpose import conv_transpose
from cellgate.passes import prepare
from harness.lstm_models import assert_same, to_lstm
from harness.random_layers import random_layer
from tests.passes.graphs import Sketch, gru, normal


def conv(b, x, extent, padding=None, stride=1, dilation=1, groups=1, name="window"):
    """Causal by default."""
    channels = x.shape[-1]
    layer = Conv(
        weights=normal(channels, extent, channels // groups, seed=len(b.nodes)),
        bias=normal(channels),
        groups=groups,
        strides=(stride,),
        dilations=(dilation,),
        padding=(padding or ((extent - 1) * dilation, 0),),
    )
    return b.one(layer, x, name=name)


def valid(b, x, extent, stride=1):
    return conv(b, x, extent, (0, 0), stride)


def pool(b, x, function, extent, before=0, stride=1):
    options = {"strides": (stride,), "dilations": (1,), "padding": ((before, 0),)}
    return b.one(Pool(function=function, window=(extent,), **options), x)


def pad(b, x, before, after=0, fill=0.0):
    return b.one(Pad(widths=((0, 0), (before, after), (0, 0))), x, Tensor.of(fill), name="window")


def rnn(b, x, *state):
    return b.one(gru(x.shape[-1]), x, *state)


def chomped(b, x, dilation):
    """As temporal convolutional networks are written in PyTorch."""
    y = b.tanh(conv(b, x, 3, (2 * dilation,) * 2, dilation=dilation))
    return b.plus(x, b.take_range(y, 1, 0, -2 * dilation))


def spectrogram(b, x, dilation=1):
    image = b.broadcast_to(b.unsqueeze(x, 3), (*x.shape, 16))
    weights, padding = normal(16, 3, 3, 16) / 4, ((2 * dilation, 0), (1, 1))
    y = b.one(
        Conv(weights=weights, strides=(1, 1), dilations=(dilation, 1), padding=padding), image
    )
    return rnn(b, b.reshape(y, (*y.shape[:2], -1)))


def by_rows(b, x):
    y = valid(b, x, 3)
    return rnn(b, b.reshape(b.dense(b.reshape(y, (-1, 3)), normal(3, 3)), y.shape))


def stacked(b, x):
    y = rnn(b, x)
    return rnn(b, b.reshape(y, (y.shape[0], -1, 12)))


def repeated(b, x):
    y = b.unsqueeze(rnn(b, pool(b, x, "max", 2, stride=2)), 2)
    y = b.broadcast_to(y, (*y.shape[:2], 2, 4))
    return conv(b, b.reshape(y, (y.shape[0], -1, 4)), 3)


def across(b, x):
    """As in a dual-path network."""
    y = rnn(b, b.reshape(rnn(b, x), (-1, 2, 2)))
    return b.reshape(y, (*x.shape[:2], 8))


def upsampled(b, x):
    options = {"strides": (2,), "dilations": (1,), "padding": ((0, 0),)}
    return conv_transpose(b, x, Conv(weights=normal(3, 4, 4), **options))


def grouped(b, x):
    """Rows and steps share an axis that is not the first."""
    groups = b.transpose(b.reshape(rnn(b, x), (*x.shape[:2], 2, 2)), (2, 0, 1, 3))
    y = b.one(MatMul(), b.reshape(groups, (2, -1, 2)), Tensor.of(normal(2, 2, 2)))
    y = b.transpose(b.reshape(y, groups.shape), (1, 2, 0, 3))
    return conv(b, b.reshape(y, (*x.shape[:2], 4)), 2)


def zeros_first(b, x):
    return b.concat([b.broadcast_to(Tensor.of(0.0), (x.shape[0], 2, 3)), x], 1)


def token_first(b, x):
    return b.concat([b.broadcast_to(Tensor.of(normal(3)), (x.shape[0], 1, 3)), x], 1)


# What a model does with x [batch, steps, 3].
EXACT = {
    "causal": lambda b, x: conv(b, rnn(b, conv(b, x, 3)), 2, dilation=4, groups=4),
    "unpadded": lambda b, x: valid(b, rnn(b, pool(b, valid(b, x, 3), "max", 2, stride=2)), 2),
    "strided": lambda b, x: rnn(b, conv(b, conv(b, x, 5, stride=2), 2, (1, 0), stride=3)),
    "pools": lambda b, x: pool(b, rnn(b, pool(b, x, "max", 3, 2)), "mean", 4, 3),
    "strided mean": lambda b, x: rnn(b, pool(b, pool(b, x, "mean", 5, 3, 2), "mean", 2, 1, 3)),
    "padded apart": lambda b, x: rnn(b, conv(b, pad(b, x, 2, fill=1.5), 4, (1, 0))),
    "joined with zeros": lambda b, x: rnn(b, valid(b, zeros_first(b, x), 3)),
    "start token": lambda b, x: rnn(b, token_first(b, x)),
    "shifted right": lambda b, x: rnn(b, token_first(b, b.take_range(x, 1, 0, -1))),
    "chomped": lambda b, x: rnn(b, chomped(b, chomped(b, x, 1), 2)),
    "delayed": lambda b, x: rnn(b, b.subtract(x, pad(b, b.take_range(x, 1, 0, -3), 3))),
    "cropped": lambda b, x: rnn(b, b.plus(b.take_range(x, 1, 2), valid(b, x, 3))),
    "every third": lambda b, x: b.take_range(rnn(b, x), 1, 1, None, 3),
    "no recurrence": lambda b, x: conv(b, b.tanh(conv(b, x, 3)), 3, dilation=2),
    "spectrogram": spectrogram,
    "dilated spectrogram": lambda b, x: spectrogram(b, x, 3),
    "by rows": by_rows,
    "stacked": stacked,
    "repeated": repeated,
    "across": across,
    "transposed": lambda b, x: b.take_range(upsampled(b, rnn(b, x)), 1, 0, -2),
    "grouped": grouped,
    "positions": lambda b, x: b.plus(
        x, b.unsqueeze(b.one(Range(count=x.shape[1], dtype=x.dtype)), 1)
    ),
    "sum so far": lambda b, x: b.one(CumulativeSum(axis=1), rnn(b, valid(b, x, 2))),
}

REFUSED = {
    "centred": (lambda b, x: rnn(b, conv(b, x, 3, (1, 1))), "'window' looks at steps"),
    "centred after": (lambda b, x: b.tanh(conv(b, rnn(b, x), 3, (1, 1))), "'window' looks at"),
    "same": (
        lambda b, x: rnn(b, conv(b, x, 3, compose.same_padding(x.shape[1], 3, 2), 2)),
        "'window' looks at",
    ),
    "looking ahead": (lambda b, x: valid(b, pad(b, rnn(b, x), 0, 2), 3), "'window' looks at"),
    "norm": (lambda b, x: rnn(b, b.subtract(x, b.mean(x, 1))), "uses the end or all of the"),
    "attention": (
        lambda b, x: b.one(MatMul(), y := rnn(b, x), b.transpose(y, (0, 2, 1))),
        "'matmul' needs the whole",
    ),
    "softmax": (lambda b, x: b.one(Softmax(), b.transpose(rnn(b, x), (0, 2, 1))), "'softmax'"),
    "flipped": (lambda b, x: b.flip(rnn(b, x), 1), "'slice' needs the whole"),
    "length": (
        lambda b, x: b.plus(x, b.one(Lengths(values=(x.shape[1],), dtype=x.dtype))),
        "'lengths' computes with the number of steps",
    ),
    "scrambled": (
        lambda b, x: rnn(b, b.reshape(b.transpose(x, (0, 2, 1)), x.shape)),
        "'reshape' needs the whole",
    ),
    "decoder": (lambda b, x: rnn(b, x, b.add(gru(), x)[1]), "'gru_2' uses the end"),
}

CUTS = ([0, 1, 2, 3, 3, 4, 5, 6, 7, 19, 20], [35], range(5, 36, 5))


def model_of(body, shape=(None, None, 3)):
    b = Sketch()
    return cellgate.Model(b.done(body(b, b.input("x", shape))))


def streamed(stream, x, cuts):
    stream.reset()
    return np.concatenate([stream.run(chunk)[0] for chunk in np.split(x, cuts, 1)], 1)


def check(session, tolerance=0):
    stream, x = session.stream(), normal(2, 36, 3)
    for cuts in CUTS:
        assert_same([streamed(stream, x, cuts)], session.run(x), tolerance)


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_chunks_give_the_bits_of_one_call(name, backend):
    check(cellgate.Session(model_of(EXACT[name]), backend=backend))


def mixed(b, x):
    y = pool(b, conv(b, x, 3), "max", 2, stride=2)
    y = b.one(to_lstm(random_layer("float", 3, 5), time_major=False), y)
    return conv(b, pool(b, y, "mean", 3, 2), 2, dilation=2, groups=5)


@pytest.fixture(scope="module")
def integer():
    return cellgate.quantize(model_of(mixed), normal(8, 36, 3), full_integer=True, progress=False)


def test_every_backend_in_float_and_int8(engine, integer):
    check(engine(model_of(mixed)), 1e-5 if engine.on_gpu else 0)
    check(engine(integer))


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_equal_one_call_is_refused_by_name(name):
    body, message = REFUSED[name]
    with pytest.raises(cellgate.UnsupportedError, match=message):
        cellgate.Session(model_of(body), backend="reference").stream()


@pytest.mark.parametrize("steps", [1, 4])
def test_chunks_of_a_fixed_length_go_on_from_each_other(steps):
    fixed, free = (model_of(EXACT["causal"], (2, n, 3)) for n in (steps, None))
    x = normal(2, 12, 3)
    found = streamed(cellgate.Session(fixed).stream(), x, range(steps, 12, steps))
    assert_same([found], cellgate.Session(free).run(x), 0)


def test_same_padding_that_a_fixed_length_does_not_need_is_no_look_ahead():
    def body(b, x):
        options = {"strides": (2,), "dilations": (1,), "padding": ((0, 0),), "padding_rule": "same"}
        return rnn(b, b.one(Pool(function="max", window=(2,), **options), x))

    fixed, long = (cellgate.Session(model_of(body, (2, n, 3)), backend="reference") for n in (4, 8))
    x = normal(2, 8, 3)
    assert_same([streamed(fixed.stream(), x, [4])], long.run(x), 0)


def test_contexts_are_state_like_any_other():
    stream, x = cellgate.Session(model_of(mixed)).stream(), normal(2, 5, 3)
    stream.run(x)
    state, twins = stream.state, [pickle.loads(pickle.dumps(stream)), copy.copy(stream)]
    assert_same([state["window.context"]], [x[:, -2:]], 0)
    assert state["pool.context"].shape == (2, 1, 3)
    for wrong in (x[:1], x[..., :2]):
        with pytest.raises(cellgate.InputError):
            stream.run(wrong)
    with pytest.raises(cellgate.InputError, match=r"window\.context"):
        stream.state = state | {"window.context": x}
    wanted = stream.run(x)
    stream.state = state
    for each in (stream, *twins):
        assert_same(each.run(x), wanted, 0)
    stream.reset()
    assert stream.run(x[:1])[0].shape == (1, 2, 5)


def test_two_inputs_share_their_steps_and_a_third_only_starts_the_state():
    b = Sketch()
    x, side = (b.input(name, (None, None, 3)) for name in ("x", "side"))
    start = b.dense(b.input("speaker", (None, 2)), normal(4, 2))
    y = rnn(b, b.plus(x, conv(b, side, 3)), start)
    session = cellgate.Session(cellgate.Model(b.done(y)), backend="reference")
    stream, x, side, speaker = (
        session.stream(),
        normal(2, 6, 3),
        normal(2, 6, 3, seed=1),
        normal(2, 2),
    )
    parts = [stream.run((x[:, t : t + 2], side[:, t : t + 2], speaker))[0] for t in (0, 2, 4)]
    assert_same([np.concatenate(parts, 1)], session.run((x, side, speaker)), 0)


def test_the_first_step_is_that_of_the_first_chunk():
    def body(b, x):
        return b.subtract(x, b.take_run(x, 1, 0, 1))

    session, x = cellgate.Session(model_of(body), backend="reference"), normal(2, 9, 3)
    assert_same([streamed(session.stream(), x, [2, 3])], session.run(x), 0)


@pytest.mark.parametrize("steps", [1, 3])
def test_pre_emphasis_keeps_its_first_step(steps, tmp_path):
    def emphasised(b, x):
        rest = b.subtract(b.take_range(x, 1, 1), b.multiply(b.take_range(x, 1, 0, -1), 0.97))
        return rnn(b, b.concat([b.take_range(x, 1, 0, 1), rest], 1))

    model, x = model_of(emphasised), normal(2, 12, 3)
    model.save(tmp_path / "m.tflite", shapes=(2, steps, 3), stateful=True)
    for each in (model, cellgate.load(tmp_path / "m.tflite")):
        found = streamed(cellgate.Session(each).stream(), x, range(steps, 12, steps))
        assert_same([found], cellgate.Session(model).run(x))


def test_a_last_step_is_that_of_one_long_call():
    model = model_of(lambda b, x: b.take(b.tanh(rnn(b, conv(b, conv(b, x, 3), 2))), 1, -1))
    session, x = cellgate.Session(model, backend="reference"), normal(2, 9, 3)
    stream = session.stream()
    for start, stop in ((0, 4), (4, 5), (5, 9)):
        assert_same(stream.run(x[:, start:stop]), session.run(x[:, :stop]), 0)


def by_chunks(front, chunks):
    """A recurrent layer's results, if what comes before it takes each chunk alone."""
    before, after = (cellgate.Session(model_of(f), backend="reference") for f in (front, rnn))
    return after.run(np.concatenate([before.run(chunk)[0] for chunk in chunks], 1))[0]


def centred(b, x):
    return conv(b, x, 3, (1, 1))


ENDS = {
    "last": lambda b, y: b.take(b.tanh(y), 1, -1),
    "mean": lambda b, y: b.mean(y, 1),
    "max": lambda b, y: b.one(Reduce(function="max", axes=(1, 2)), y),
}


@pytest.mark.parametrize("end", ENDS)
def test_a_classifier_gives_the_result_of_all_chunks_so_far(end):
    model = model_of(lambda b, x: ENDS[end](b, rnn(b, pool(b, valid(b, x, 3), "max", 2, 0, 2))))
    session, x = cellgate.Session(model, backend="reference"), normal(2, 14, 3)
    stream = session.stream()
    stream.run(x[:, :1])
    for start, stop in ((1, 4), (4, 5), (5, 6), (6, 14)):
        assert_same(stream.run(x[:, start:stop]), session.run(x[:, :stop]), 1e-6)
    with pytest.raises(cellgate.UnsupportedError, match="'window' looks at"):
        cellgate.Session(model_of(lambda b, x: ENDS[end](b, centred(b, x)))).stream()


@pytest.mark.parametrize("front", [centred, lambda b, x: conv(b, x, 3)])
@pytest.mark.parametrize("state", ["input", "variable"])
def test_a_model_built_for_chunks_takes_each_alone(front, state, tmp_path):
    b, carry = Sketch(), {"y1": "h"} if state == "input" else None
    x = b.input("x", (1, 4, 3))
    h = b.input("h", (1, 4)) if carry else Tensor((1, 4), "float32")
    y, end = b.add(gru(), front(b, x), h)
    b.variables += [] if carry else [Variable("h", h, end, np.zeros((1, 4), "f"))]
    model, chunks = (
        cellgate.Model(prepare(b.done(y, end), frozenset({"steps"}))),
        normal(3, 1, 4, 3),
    )
    assert model.inputs[0].shape == (None, None, 3)
    small = cellgate.quantize(model, list(chunks), carry=carry, stateful=True, progress=False)
    small.save(tmp_path / "small.tflite", target="cellgate")
    for each, tolerance in ((model, 1e-6), (cellgate.load(tmp_path / "small.tflite"), 0.03)):
        stream = cellgate.Session(each, backend="reference").stream(carry)
        found = np.concatenate([stream.run(chunk)[0] for chunk in chunks], 1)
        assert_same([found], [by_chunks(front, chunks)], tolerance)


@pytest.mark.parametrize("pooled", [False, True])
def test_quantizing_by_single_steps_is_as_good_as_by_one_long_call(pooled):
    model = model_of(lambda b, x: ENDS["mean"](b, conv(b, x, 3)) if pooled else mixed(b, x))
    x = normal(1, 200, 3)
    chunks = np.split(x, 200, 1)
    small = cellgate.quantize(model, chunks, stateful=True, full_integer=not pooled, progress=False)
    (snr,) = small.report.snr.values()
    assert snr > 25
    assert cellgate.compare(model, small, chunks, stateful=True, progress=False).samples == 200
