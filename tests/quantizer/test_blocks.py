"""Samples run in blocks, and a stream's blocks through `run_many`. Neither changes a result."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cellgate
from cellgate.graph import compose
from cellgate.layers import Conv
from cellgate.quantizer.calibrate import observer
from cellgate.quantizer.calibrate import samples as sampling
from cellgate.quantizer.calibrate.calibration import calibrate
from cellgate.quantizer.progress import silently
from cellgate.session.stream import Stream
from cellgate.session.watching import KernelCache

from .nets import cell, chain, dense, draw, lstm, results
from .test_state import explicit


def conv(stride, padding):
    weights = np.random.default_rng(0).normal(0, 0.3, (6, 3, 6))
    return Conv(weights=weights, strides=(stride,), dilations=(1,), padding=((padding, 0),))


STREAMS = {
    "inner state": lambda: (chain(lstm(), cell("gru", 12), dense(12, 3)), {"stateful": True}),
    "carried state": lambda: (explicit(False)[0], {"carry": explicit(False)[1]}),
    "causal window": lambda: (
        chain(conv(1, 2), lstm(outputs=8, projection=True)),
        {"stateful": True},
    ),
    "strided window": lambda: (chain(conv(2, 0), lstm()), {"stateful": True}),
}
CHUNKS = draw(90, (1, 1, 6)) + draw(30, (1, 3, 6), seed=1)


@pytest.fixture
def both_ways(monkeypatch):
    """Calls a function with one chunk in each block, and then with `run_many` for every block."""

    def call(function):
        with monkeypatch.context() as patch:
            patch.setattr(observer, "_BLOCK_BYTES", 0)
            one_by_one = function()
        counts, run_many = [], Stream.run_many
        monkeypatch.setattr(observer, "_BUILDING_PER_LAYER", 0)
        monkeypatch.setattr(
            Stream, "run_many", lambda self, x: counts.append(len(x[0])) or run_many(self, x)
        )
        in_blocks = function()
        assert max(counts) >= 64
        return one_by_one, in_blocks

    return call


@pytest.mark.parametrize("name", STREAMS)
def test_statistics_do_not_depend_on_the_blocks(name, both_ways):
    model, options = STREAMS[name]()

    def statistics():
        samples = sampling.Samples(model.graph, CHUNKS, options.get("carry"), True)
        return calibrate(model.graph, samples, "cpu", silently)

    for wanted, found in zip(*(vars(each).values() for each in both_ways(statistics)), strict=True):
        assert wanted
        np.testing.assert_equal(plain(found), plain(wanted))


def plain(value):
    """Nested dataclasses as dicts, which NumPy can compare."""
    items = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    return value if items is None else {key: plain(item) for key, item in items.items()}


@pytest.mark.parametrize("name", ["carried state", "strided window"])
def test_models_and_figures_do_not_depend_on_the_blocks(name, both_ways):
    model, options = STREAMS[name]()

    def metric(exact, found):
        return -np.abs(exact[0] - found[0]).sum()

    def quantized():
        small = cellgate.quantize(model, CHUNKS, metric=metric, **options)
        layer = cellgate.compare(model, small, CHUNKS, **options).layers[-2]
        figures = [
            small.report.score,
            *small.report.snr.values(),
            layer.snr,
            *np.ravel(layer.drift),
        ]
        return np.concatenate(results(small, CHUNKS, options.get("carry", {})), 1), figures

    (wanted, wanted_figures), (found, figures) = both_ways(quantized)
    assert_array_equal(found, wanted)
    assert figures == pytest.approx(wanted_figures)


def test_a_large_carried_state_makes_blocks_short(monkeypatch):
    """It is not watched, but `run_many` returns it for every chunk."""
    monkeypatch.setattr(observer, "_BLOCK_BYTES", 1 << 20)
    net = cellgate.Builder()
    y = net.one(dense(6, 6), net.input("x", (1, 1, 6)))
    end = compose.apply(net, "add", net.input("cache", (1, 10_000, 6)), y)
    graph = net.model(y=y, end=end).graph
    samples = sampling.Samples(graph, (), {"end": "cache"}, True)
    watcher = observer.Observer(graph, graph.outputs[:1], samples, KernelCache("cpu"), 0)
    assert max(len(block.samples) for block in watcher.blocks((x,) for x in CHUNKS[:20])) == 4


def test_memory_does_not_grow_along_a_stream(monkeypatch):
    monkeypatch.setattr(sampling, "_KEPT_BYTES", 1 << 16)
    monkeypatch.setattr(observer, "_BLOCK_BYTES", 1 << 20)
    monkeypatch.setattr(observer, "_BUILDING_PER_LAYER", 0)
    graph = chain(lstm()).graph

    def peak(count):
        chunks = (draw(1, (64, 4, 6), i)[0] for i in range(count))
        tracemalloc.start()
        calibrate(graph, sampling.Samples(graph, chunks, None, True), "cpu", silently)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(100) * 1.2 > peak(600)
