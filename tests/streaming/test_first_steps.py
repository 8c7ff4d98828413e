"""Replicate padding and tables of positions count from the stream's first step."""

import numpy as np
import pytest

import cellgate
from cellgate.graph import Tensor, dims
from cellgate.ops.movement import pad_from_itself
from harness.lstm_models import assert_same
from tests.exporter import judge
from tests.formats.tflite.files import litert
from tests.formats.tflite.saving import saved

from .test_windows import conv, model_of, normal, rnn, streamed, valid


def replicated(b, x, width, axis=1):
    widths = [(width * (a == axis), 0) for a in range(3)]
    return pad_from_itself(b, x, widths, "edge")


def channels_first(b, x):
    padded = replicated(b, b.transpose(x, (0, 2, 1)), 2, axis=2)
    return valid(b, b.transpose(padded, (0, 2, 1)), 3)


def positions(b, x):
    rows = b.take_run(Tensor.of(normal(36, 3)), 0, 0, dims.minimum(x.shape[1], 36))
    return rnn(b, b.plus(x, rows))


BODIES = {
    "one step": lambda b, x: rnn(b, valid(b, replicated(b, x, 1), 2)),
    "stacked": lambda b, x: channels_first(b, b.tanh(channels_first(b, x))),
    "strided": lambda b, x: rnn(b, valid(b, replicated(b, x, 3), 4, stride=2)),
    "short": lambda b, x: rnn(b, valid(b, replicated(b, x, 1), 4)),
    "positions": positions,
}


@pytest.mark.parametrize("name", BODIES)
def test_chunks_and_a_stateful_file_equal_one_call(name):
    model, x = model_of(BODIES[name]), normal(2, 36, 3)
    session, chunks = cellgate.Session(model), np.split(x, 9, 1)
    (wanted,) = session.run(x)
    for cuts in ([1, 2, 3, 7, 20], [35]):
        assert_same([streamed(session.stream(), x, cuts)], [wanted], 0)
    assert_same([np.concatenate(session.stream().run_many(np.stack(chunks))[0], 1)], [wanted], 0)
    invoke = litert(saved(model, chunks[:1], stateful=True))
    found = np.concatenate([invoke(chunk)[0] for chunk in chunks], 1)
    assert_same([found[:, -wanted.shape[1] :]], [wanted], 1e-5)


def test_an_empty_chunk_has_no_first_step_to_repeat():
    session, x = cellgate.Session(model_of(channels_first)), normal(2, 5, 3)
    stream = session.stream()
    with pytest.raises(cellgate.InputError):
        stream.run(x[:, :0])
    assert_same(stream.run(x), session.run(x), 0)


def test_a_stream_ends_with_its_table_of_positions():
    stream = cellgate.Session(model_of(positions)).stream()
    stream.run(normal(1, 36, 3))
    with pytest.raises(cellgate.InputError, match=r"slice\.rows"):
        stream.run(normal(1, 1, 3))


@pytest.mark.parametrize(
    "body",
    [
        lambda b, x: rnn(b, replicated(b, x, 2)),
        lambda b, x: conv(b, replicated(b, x, 1), 3),
        lambda b, x: valid(b, b.concat([b.take_run(b.tanh(x), 1, 0, 2), x], 1), 3),
    ],
)
def test_other_joins_with_a_first_step_are_refused(body):
    with pytest.raises(cellgate.UnsupportedError, match=r"layer '(concat|slice)"):
        cellgate.Session(model_of(body), backend="reference").stream()


@pytest.mark.parametrize("name", ["strided", "positions"])
def test_an_integer_model_streams_and_exports(name, tmp_path):
    x = normal(8, 36, 3)
    small = cellgate.quantize(model_of(BODIES[name]), x, full_integer=True, progress=False)
    session = cellgate.Session(small, backend="reference")
    assert_same([streamed(session.stream(), x, [1, 2, 7])], session.run(x), 0)
    levels = (x[:1] * 40).astype(np.int8)
    judge.check(tmp_path, small, "c", [(chunk,) for chunk in np.split(levels, 3, 1)])


def test_any_one_step_may_come_first():
    model = model_of(lambda b, x: valid(b, b.concat([b.take_run(b.tanh(x), 1, 0, 1), x], 1), 2))
    session, x = cellgate.Session(model), normal(2, 12, 3)
    assert_same([streamed(session.stream(), x, [1, 2, 7])], session.run(x), 0)
