"""What simplification removes, and what it has to leave."""

import tracemalloc

import numpy as np
import pytest

import cellgate
from cellgate.graph import Quantization, Tensor
from cellgate.graph.layers import Conv, Convert, Dense, Gather, MatMul, Pad, Pool
from cellgate.passes import prepare
from tests.passes.graphs import Sketch, gru, kinds, normal, only, prepared, run


def conv(b, x, outputs=4, extent=3):
    """Over [batch, channels, height, width], as a reader writes it."""
    weights = normal(outputs, extent, extent, x.shape[1])
    layer = Conv(weights=weights, strides=(1, 1), dilations=(1, 1), padding=((0, 0), (0, 0)))
    return b.transpose(b.one(layer, b.transpose(x, (0, 2, 3, 1))), (0, 3, 1, 2))


@pytest.mark.parametrize("batch", [1, None])
def test_a_channels_first_network_runs_channels_last(batch):
    b = Sketch()
    x = b.input("x", (batch, 3, 6, 7))
    x = b.one(Pad(widths=((0, 0), (0, 0), (1, 1), (0, 2))), x, Tensor.of(0.0))
    x = b.plus(b.multiply(conv(b, x), normal(4, 1, 1)), normal(4, 1, 1, seed=1))
    x = b.divide(b.multiply(x, b.clamp(b.plus(x, 3.0), 0, 6)), 6.0)
    x = b.multiply(x, b.sigmoid(conv(b, b.mean(x, 2, 3), extent=1)))
    graph = prepared(b.done(b.maximum(conv(b, b.concat([x, b.tanh(x)], 1)), 0.0)))
    assert kinds(graph) == {"transpose": 2, "conv": 3, "elementwise": 4, "reduce": 1, "concat": 1}
    assert [graph.nodes[i].kind for i in (0, -1)] == ["transpose"] * 2


def test_upsampling_between_convolutions_stays_channels_last():
    b = Sketch()
    x = b.one(Gather(axis=3), conv(b, b.input("x", (1, 3, 6, 7))), Tensor.of(np.arange(10) // 2))
    assert kinds(prepared(b.done(conv(b, x)))) == {"transpose": 2, "conv": 2, "gather": 1}


@pytest.mark.parametrize(
    ("slope", "padding", "last"), [(0.1, 0, "elementwise"), (-0.1, 0, "pool"), (0.1, 2, "pool")]
)
def test_an_increasing_function_follows_its_max_pool(slope, padding, last):
    b = Sketch()
    y = b.prelu(b.tanh(b.input("x", (2, 9, 3))), np.float32([slope, 1, 2]))
    options = {"strides": (2,), "dilations": (1,), "padding": ((0, padding),)}
    graph = prepared(b.done(b.one(Pool(function="max", window=(3,), **options), y)))
    assert graph.nodes[-1].kind == last


def test_one_query_does_not_transpose_its_keys():
    b = Sketch()
    query, keys = b.input("query", (2, 1, 5)), b.input("keys", (2, 7, 5))
    scores = b.one(MatMul(), query, b.transpose(keys, (0, 2, 1)))
    assert kinds(prepared(b.done(scores))) == {"matmul": 1}


def test_a_product_takes_its_bias_scale_and_clamp_and_keeps_its_name():
    b = Sketch()
    y = b.one(MatMul(), b.input("x", (2, 5, 3)), Tensor.of(normal(3, 4)), name="head")
    y = b.divide(b.subtract(b.plus(normal(4), y), 0.5), normal(1, 1, 4))
    graph = prepared(b.done(b.minimum(b.clamp(y, -1, 2), 0.5)))
    assert [(n.name, n.kind, n.layer.bounds) for n in graph.nodes] == [("head", "dense", (-1, 0.5))]


def test_a_product_that_is_read_twice_is_not_computed_twice():
    b = Sketch()
    y = b.transpose(b.dense(b.input("x", (2, 5, 3)), normal(4, 3)), (1, 0, 2))
    assert kinds(prepared(b.done(b.plus(y, normal(4)), b.clamp(y, 0, 1))))["dense"] == 1


def test_equal_layers_on_equal_inputs_are_computed_once():
    b = Sketch()
    x = b.input("x", (2, 3))
    weights = [normal(200, 3), normal(200, 3), normal(200, 3)]
    weights[2][1, 1] += 1
    assert kinds(prepared(b.done(*(b.dense(x, w) for w in weights)))) == {"dense": 2}


def test_integer_layers_keep_their_own_rounding():
    b, scale = Sketch(), Quantization(0.1, 3)
    x = b.input("x", (1, 2, 3), "int8", scale)
    weights = Tensor.of(np.arange(-6, 6, dtype=np.int8).reshape(4, 3), Quantization(0.3))
    y = b.one(Dense(weights=weights, output=scale), b.reshape(x, (2, 3)))
    for output in (scale, Quantization(0.3), scale):
        real = b.one(Convert(dtype=np.dtype("float32")), y)
        y = b.one(Convert(dtype=np.dtype("int8"), output=output), real)
    assert kinds(prepared(b.done(y))) == {"dense": 1, "convert": 4}


@pytest.mark.parametrize("spelling", ["divide", "rsqrt", "moments", "across rows"])
def test_layer_norm(spelling):
    b = Sketch()
    x, weights, bias = b.input("x", (2, 3, 8)), normal(8), normal(8, seed=1)
    axis = 1 if spelling == "across rows" else 2
    average = b.mean(x, axis)
    centred = b.subtract(x, average)
    if spelling == "moments":
        variance = b.subtract(b.mean(b.multiply(x, x), axis), b.multiply(average, average))
    else:
        variance = b.mean(b.pow(centred, 2.0), axis)
    variance = b.plus(variance, 1e-3)
    if spelling == "divide":
        y = b.plus(b.multiply(b.divide(centred, b.sqrt(variance)), weights), bias)
    else:
        factor = b.multiply(b.rsqrt(variance), weights)
        y = b.plus(b.multiply(x, factor), b.subtract(bias, b.multiply(average, factor)))
    assert (kinds(prepared(b.done(y))) == {"layer_norm": 1}) == (axis == 2)


def test_what_surrounds_a_sequence_layer_goes_into_it():
    b = Sketch()
    x = b.input("x", (None, None, 3))
    zeros = b.take(b.broadcast_to(Tensor.of(0.0), (2, x.shape[0], 4)), 0, 1)
    y = b.one(gru(time_major=True), b.flip(b.transpose(x, (1, 0, 2)), 0), zeros)
    graph = prepared(b.done(b.transpose(b.flip(y, 0), (1, 0, 2)), b.take(y, 0, -1)))
    (node,) = graph.nodes
    assert (node.layer.reverse, node.layer.time_major, len(node.operands)) == (True, False, 1)


@pytest.mark.parametrize("hold", [False, True])
def test_the_last_step_is_the_final_state_only_if_masked_steps_hold_it(hold):
    b = Sketch()
    x, mask = b.input("x", (6, 4, 3)), b.input("mask", (6, 4), bool)
    graph = prepared(b.done(b.take(b.one(gru(hold_output=hold), x, None, mask), 1, -1)))
    assert ("slice" in kinds(graph)) != hold


def test_two_directions_are_joined_without_a_transposition():
    b = Sketch()
    x = b.transpose(b.input("x", (2, 5, 3)), (1, 0, 2))
    both = b.stack([b.one(gru(time_major=True, reverse=r), x) for r in (False, True)], 1)
    y = b.transpose(b.reshape(b.transpose(both, (0, 2, 1, 3)), (5, 2, 8)), (1, 0, 2))
    assert kinds(prepared(b.done(y))) == {"gru": 2, "concat": 1}


def test_parts_that_are_joined_and_split_again_are_not_copied():
    b = Sketch()
    x = b.input("x", (None, 5, 3))
    blocks = b.reshape(b.concat([b.tanh(x), b.exp(x)], 2), (-1, 5, 2, 3))
    assert kinds(prepared(b.done(b.take(blocks, 2, 1)))) == {"elementwise": 1}


def test_the_last_step_of_a_computed_length_is_the_final_state():
    b = Sketch()
    y = b.one(gru(), b.take_range(b.input("x", (2, None, 3)), 1, 1, None, 2))
    assert kinds(prepared(b.done(b.take_range(y, 1, -1)))) == {"slice": 1, "gru": 1}


def test_negative_indices_that_the_graph_wraps():
    b = Sketch()
    i = b.input("i", (4,), "int32")
    wrapped = b.where(b.less(i, 0), b.plus(i, 5), i)
    graph = prepared(b.done(b.one(Gather(from_end=False), Tensor.of(normal(5, 2)), wrapped)))
    assert kinds(graph) == {"gather": 1}
    assert only(graph, "gather").from_end


def test_a_slice_of_a_slice_still_refuses_a_short_input():
    b = Sketch()
    x = b.input("x", (None,))
    graph = prepared(b.done(b.take(b.take_range(x, 0, None, -1), 0, 1)))
    with pytest.raises(cellgate.InputError):
        run(graph, normal(2))


def test_a_huge_declared_width_costs_no_memory():
    b = Sketch()
    x = b.input("x", (1, 2**30))
    centred = b.subtract(x, b.mean(x, 1))
    y = b.divide(centred, b.sqrt(b.plus(b.mean(b.multiply(centred, centred), 1), 1e-5)))
    tracemalloc.start()
    try:
        prepare(b.done(y))
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
