"""`run_many` and `run_streams` give the bits of `run`."""

import copy
import pickle
import signal
import threading
import tracemalloc

import numpy as np
import pytest

import cellgate
from cellgate import streaming
from cellgate.graph import Tensor, compose
from cellgate.graph.layers import Conv, Gather, LayerNorm, Reduce
from cellgate.streaming import batching
from harness.lstm_models import assert_same, to_lstm, to_model
from harness.random_layers import random_layer
from harness.shared import shared
from tests.passes.graphs import Sketch, gru, normal
from tests.support import loop_cases

from .test_windows import EXACT, mixed, model_of


def learned(b, x):
    return b.one(gru(), x, b.broadcast_to(Tensor.of(normal(1, 4)), (x.shape[0], 4)))


def seeded():
    """Its first state is computed from an input."""
    b = Sketch()
    x, speaker = b.input("x", (None, None, 3)), b.input("speaker", (None, 2))
    return cellgate.Model(b.done(b.one(gru(), x, b.dense(speaker, normal(4, 2)))))


def flat():
    """A batch fixed at 1, and two layers' state in one flat cache."""
    b = Sketch()
    y, cache, ends = b.input("x", (1, 3)), b.input("cache", (8,)), []
    for start in (0, 4):
        y, end = b.add(gru(y.shape[1]), y, b.reshape(b.take_run(cache, 0, start, 4), (1, 4)))
        ends.append(end)
    return cellgate.Model(b.done(y, b.reshape(compose.concat(b, ends, 1), (8,))))


def integer():
    return cellgate.quantize(model_of(mixed), normal(8, 36, 3), full_integer=True, progress=False)


# A model, its carry, and the shape of each input for one chunk.
CASES = {
    "causal": (lambda: model_of(EXACT["causal"]), None, [(1, 1, 3)]),
    "unpadded": (lambda: model_of(EXACT["unpadded"]), None, [(1, 4, 3)]),
    "stride that does not divide": (lambda: model_of(EXACT["strided"]), None, [(1, 5, 3)]),
    "spectrogram": (lambda: model_of(EXACT["spectrogram"]), None, [(1, 2, 3)]),
    "learned": (lambda: model_of(learned), None, [(1, 2, 3)]),
    "seeded": (seeded, None, [(1, 2, 3), (1, 2)]),
    "flat": (flat, {"y1": "cache"}, [(1, 3)]),
    "integer": (integer, None, [(1, 2, 3)]),
    "loop": (lambda: loop_cases.model_of(loop_cases.slstm), None, [(2, 1, 3)]),
}


@pytest.mark.parametrize("name", CASES)
def test_many_chunks_and_many_streams(name):
    make, carry, shapes = CASES[name]
    session = cellgate.Session(make())
    chunks = [normal(7, *shape, seed=i) for i, shape in enumerate(shapes)]
    one, many = session.stream(carry), session.stream(carry)
    wanted = [one.run(chunk) for chunk in zip(*chunks, strict=True)]
    for part in (slice(0, 4), slice(4, 4), slice(4, 7)):
        for rows, found in zip(
            zip(*many.run_many(tuple(x[part] for x in chunks)), strict=True),
            wanted[part],
            strict=True,
        ):
            assert_same(rows, found, 0)
    assert_same(many.state.values(), one.state.values(), 0)

    together, alone = ([session.stream(carry) for _ in range(4)] for _ in range(2))
    for tick, chosen in enumerate([[0, 1], [2, 1, 0], [3, 0], [0, 1, 2, 3]]):
        given = tuple(x[tick : tick + len(chosen)] for x in chunks)
        found = session.run_streams([together[i] for i in chosen], given)
        for row, i in enumerate(chosen):
            assert_same([y[row] for y in found], alone[i].run(tuple(x[row] for x in given)), 0)
    first = tuple(x[0] for x in chunks)
    for stream, twin in zip(together, alone, strict=True):
        assert_same(stream.run(first), twin.run(first), 0)


@pytest.mark.parametrize(
    ("name", "shape", "carry", "extra"),
    [
        ("silero_vad.onnx", (1, 576), {"stateN": "state"}, (16000,)),
        (
            "gtcrn_stream.onnx",
            (1, 257, 1, 2),
            {f"{n}_cache_out": f"{n}_cache" for n in ("conv", "tra", "inter")},
            (),
        ),
    ],
)
def test_published_models(name, shape, carry, extra):
    session, x = cellgate.Session(cellgate.load(shared("models", name))), normal(40, *shape) / 4
    stream = session.stream(carry)
    wanted = [np.stack(y) for y in zip(*(stream.run((chunk, *extra)) for chunk in x), strict=True)]
    assert_same(session.stream(carry).run_many((x, *extra)), wanted, 0)
    streams = [session.stream(carry) for _ in range(20)]
    for tick in range(2):
        y, state, *_ = session.run_streams(streams, (x[tick : tick + 20, 0], *extra))
        assert_same([y[:1], state[:, :1]], [wanted[0][tick], wanted[1][tick]], 0)


def test_on_every_backend_with_the_batch_on_the_second_axis(engine):
    session, x = engine(to_model(random_layer("float", 3, 5))), normal(6, 4, 3)
    wanted, tolerance = session.run(x), 1e-5 * engine.on_gpu
    assert_same(session.run_streams([session.stream() for _ in range(4)], x), wanted, tolerance)
    y, h, c = session.stream().run_many(x.reshape(3, 2, 4, 3))
    assert_same([y.reshape(6, 4, 5), h[-1], c[-1]], wanted, tolerance)


@pytest.fixture(scope="module")
def tagger():
    b = Sketch()
    tokens = b.one(Gather(), Tensor.of(normal(9, 3)), b.input("tokens", (None, None), "int32"))
    return cellgate.Session(cellgate.Model(b.done(b.one(gru(), tokens))))


def test_a_bad_row_is_named_and_changes_no_state(tagger):
    streams, good = [tagger.stream() for _ in range(3)], np.int32([[1], [2], [3]])
    tagger.run_streams(streams[:2], good[:2])
    before = [copy.copy(stream).state for stream in streams]
    foreign, wide = cellgate.Session(tagger.model).stream(), tagger.stream()
    wide.run(good)
    for given, rows, message in [
        (streams, np.int32([[1], [2], [77]]), "stream 2: layer 'gather'"),
        (streams, [good[0], good[:, 0], good[0]], "stream 1: input 'tokens' has shape"),
        (streams, good[:2], "3 streams, but 2 rows"),
        ([*streams[:2], streams[0]], good, "stream 2 is stream 0 again"),
        ([*streams[:2], foreign], good, "stream 2 is not one of this session's"),
        ([streams[0], wide, streams[1]], good, "stream 1: "),
    ]:
        with pytest.raises(cellgate.InputError, match=message):
            tagger.run_streams(given, rows)
    for stream, state in zip(streams, before, strict=True):
        assert_same(pickle.loads(pickle.dumps(stream)).state.values(), state.values(), 0)


def test_a_bad_chunk_is_named_and_changes_no_state(tagger):
    stream, chunks = tagger.stream(), np.ones((3000, 1, 1), np.int32)
    stream.run(chunks[0])
    before, chunks[2500] = stream.state, 77
    with pytest.raises(cellgate.InputError, match="chunk 2500: layer 'gather'"):
        stream.run_many(chunks)
    with pytest.raises(cellgate.InputError, match="first axis"):
        stream.run_many(chunks[0])
    assert_same(stream.state.values(), before.values(), 0)


def test_a_nan_stays_in_its_row():
    session, x = cellgate.Session(model_of(EXACT["causal"])), normal(3, 2, 3)
    streams, x[1] = [session.stream() for _ in range(3)], np.nan
    for given in (x, normal(3, 2, 3)):
        assert np.isnan(session.run_streams(streams, given)[0]).any((1, 2)).tolist() == [0, 1, 0]


def test_large_chunks_give_the_bits_of_run_and_a_bad_one_changes_nothing():
    b = Sketch()
    words = b.input("words", (None, None), "int32")
    model = cellgate.Model(
        b.done(b.one(gru(), b.one(Gather(axis=0), Tensor.of(normal(9, 3)), words)))
    )
    session = cellgate.Session(model)
    chunks = np.random.default_rng(0).integers(0, 9, (3, 8, 300), np.int32)
    one, many = session.stream(), session.stream()
    assert_same(many.run_many(chunks), [np.stack([one.run(x)[0] for x in chunks])], 0)
    chunks[2, 0, 0] = 9
    with pytest.raises(cellgate.InputError, match="chunk 2: "):
        many.run_many(chunks)
    assert_same(many.run(chunks[0]), one.run(chunks[0]), 0)


def with_state_outputs(kind, cells, time_major):
    """An LSTM that returns its final h and c, so that `run_many` needs them after each chunk."""
    b, layer = cellgate.Builder(), to_lstm(random_layer(kind, 5, cells), time_major=time_major)
    return b.model(*b.add(layer, b.input("x", ("a", "b", 5))))


@pytest.mark.parametrize(
    ("kind", "cells", "time_major", "shape"),
    [
        ("float", 200, True, (3, 2, 5)),
        ("float", 200, False, (1, 2, 5)),
        ("float", 200, False, (2, 2, 5)),
        ("hybrid", 19, True, (1, 1, 5)),
    ],
)
def test_the_state_after_each_chunk_in_any_number_of_blocks(kind, cells, time_major, shape):
    session = cellgate.Session(with_state_outputs(kind, cells, time_major), threads=2)
    one, many = session.stream(), session.stream()
    for count in (1, 2, 5, 5, 700, 1100):
        x = normal(count, *shape, seed=count)
        wanted = [np.stack(y) for y in zip(*map(one.run, x), strict=True)]
        assert_same(many.run_many(x), wanted, 0)


def test_a_recording_is_converted_a_few_chunks_at_a_time():
    session = cellgate.Session(model_of(learned))
    windows = np.lib.stride_tricks.sliding_window_view(normal(30_000, 3).astype(float), (40, 3))
    (wanted,) = session.stream().run_many(np.float32(windows[:2500]))
    session.stream().run_many(windows[:2500])
    tracemalloc.start()
    (found,) = session.stream().run_many(windows)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_same([found[:2500]], [wanted], 0)
    assert peak < found.nbytes + windows.size  # a quarter of the windows as float32


@pytest.mark.parametrize("count", [3, 150, 2100])
def test_threads_share_the_streams(count):
    session = cellgate.Session(with_state_outputs("float", 200, False), threads=2)
    streams, x = [session.stream() for _ in range(count)], normal(count, 2, 5)
    session.run_streams(streams, x[:, :1])
    y, *state = session.run(x)
    assert_same(session.run_streams(streams, x[:, 1:]), [y[:, 1:], *state], 0)


def test_a_signal_stops_a_recording_and_changes_no_state():
    b = Sketch()
    y = b.one(gru(), b.input("x", (1, None, 3)))
    for size in (512, 512, 512, 1):
        y = b.dense(y, normal(size, y.shape[-1]))
    stream = cellgate.Session(cellgate.Model(b.done(y))).stream()
    chunks = np.ones((2_000_000, 1, 1, 3), np.float32)  # some tens of seconds
    stream.run_many(chunks[:1000])
    before, timer = stream.state, threading.Timer(0.5, signal.raise_signal, [signal.SIGINT])
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        stream.run_many(chunks)
    assert_same(stream.state.values(), before.values(), 0)


def own_cell(b, x, h):
    """A loop of this step could run as a cell, whose norm adds in another order."""
    total = b.apply("add", b.dense(x, normal(12, 40)), b.dense(h, normal(12, 12)))
    return b.apply("tanh", b.one(LayerNorm(weights=normal(12), bias=normal(12)), total))


def summed(*axes):
    def step(b, x, h):
        y = b.one(Reduce(function="sum", axes=axes), x)
        return b.apply("add", b.reshape(b.one(Reduce(function="max", axes=(1, 2)), y), (1, 1)), h)

    return step


def convolved(feeds_back, groups=1):
    def step(b, x, h):
        weights = normal(32, 3, 3, 32 // groups) / 9
        window = {"strides": (1, 1), "dilations": (1, 1), "padding": ((1, 1),) * 2}
        if feeds_back:
            x = b.apply("add", x, b.one(Reduce(function="max", axes=(1,)), h))
        y = b.one(Conv(weights=weights, groups=groups, **window), x)
        y = b.reshape(b.one(Reduce(function="max", axes=(1, 2)), y), (1, 32))
        return b.apply("tanh", b.dense(y, normal(12, 32) / 9))

    return step


# A step from x and h to the next h, the shape that x is declared with, and the one that it has.
SHAPE_DEPENDENT = {
    "own cell": (own_cell, (1, 40), (1, 40)),
    "short free axis": (summed(2), (1, 6, None), (1, 6, 7)),
    "one frame": (summed(1), (1, 20, None), (1, 20, 1)),
    "every axis": (summed(0, 1, 2), (1, 1, 7), (1, 1, 7)),
    "winograd": (convolved(False), (1, None, None, 32), (1, 3, 3, 32)),
    "winograd in a cycle": (convolved(True), (1, None, None, 32), (1, 3, 3, 32)),
    "merged groups": (convolved(False, 8), (1, 5, 5, 32), (1, 5, 5, 32)),
}


@pytest.mark.parametrize("name", SHAPE_DEPENDENT)
def test_layers_whose_kernels_depend_on_shapes_keep_their_bits_even_beside_a_nan(name):
    (step, declared, shape), b = SHAPE_DEPENDENT[name], Sketch()
    h = step(b, b.input("x", declared), b.input("h", (1, 12)))
    session, x = cellgate.Session(cellgate.Model(b.done(h))), normal(20, *shape)
    one, many, *streams = (session.stream({"y0": "h"}) for _ in range(2 + len(x)))
    assert_same(many.run_many(x), [np.stack([one.run(chunk)[0] for chunk in x])], 0)
    x[7].flat[3] = np.nan
    wanted = [copy.copy(stream).run(chunk)[0] for stream, chunk in zip(streams, x, strict=True)]
    np.testing.assert_array_equal(session.run_streams(streams, x)[0], wanted)


def test_a_repeated_call_still_checks_its_streams(tagger):
    streams, rows = [tagger.stream() for _ in range(3)], np.int32([[1], [2], [3]])
    alone = tagger.stream()
    for _ in range(3):
        assert_same([tagger.run_streams(streams, rows)[0][:1]], alone.run(rows[:1]), 0)
    for given, values, message in [
        ([*streams[:2], streams[0]], rows, "stream 2 is stream 0 again"),
        ([*streams[:2], None], rows, "stream 2 is not one of"),
        (streams, rows * 4, "stream 2: layer 'gather'"),
    ]:
        with pytest.raises(cellgate.InputError, match=message):
            tagger.run_streams(given, values)
    with pytest.raises(cellgate.InputError, match="stream 0 is not one of"):
        cellgate.Session(tagger.model).run_streams(streams, rows)
    streams[1].reset()
    other = cellgate.Session(tagger.model).stream()
    with pytest.raises(cellgate.InputError, match="stream 2 is not one of"):
        tagger.run_streams([*streams[:2], other], rows)
    (y,) = tagger.run_streams(streams, rows)
    assert_same([y[:1], y[1:2]], [*alone.run(rows[:1]), *tagger.run(rows[1:2])], 0)


def cached_convolutions():
    """Channels-first dilated convolutions with one packed cache, and a frame that is delayed."""
    b = Sketch()
    x, cache, late = (b.input(n, (1, 10, t)) for n, t in (("x", 1), ("cache", 10), ("late", 1)))
    y, start, shifted = b.apply("add", x, late), 0, []
    for dilation, groups in ((2, 1), (3, 10)):
        joined = compose.concat(b, [b.take_run(cache, 2, start, 2 * dilation), y], 2)
        start += 2 * dilation
        shifted.append(b.take_run(joined, 2, 1, 2 * dilation))
        window = {"strides": (1,), "dilations": (dilation,), "padding": ((0, 0),)}
        conv = Conv(weights=normal(10, 3, 10 // groups), groups=groups, **window)
        y = b.transpose(b.one(conv, b.transpose(joined, (0, 2, 1))), (0, 2, 1))
    return cellgate.Model(b.done(y, compose.concat(b, shifted, 2), b.apply("tanh", x)))


def test_caches_of_convolutions_become_windows_on_the_whole_recording(engine):
    model, carry, x = cached_convolutions(), {"y1": "cache", "y2": "late"}, normal(30, 1, 10, 1)
    step = streaming.with_explicit_state(streaming.plan(model.graph, carry, None)).later
    kinds = {node.kind for node in batching.over_chunks(step, [True], 2).nodes}
    assert not kinds & {"scan", "gather"}
    session, tolerance = engine(model), 1e-5 * engine.on_gpu
    one, many = session.stream(carry), session.stream(carry)
    for part in (x[:3], x[3:]):
        wanted = [np.stack(y) for y in zip(*map(one.run, part), strict=True)]
        assert_same(many.run_many(part), wanted, tolerance)
    wanted = [np.stack(y) for y in zip(*(copy.copy(one).run(row) for row in x[:2]), strict=True)]
    assert_same(session.run_streams([one, many], x[:2]), wanted, tolerance)
