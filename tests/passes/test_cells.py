"""Cells are recognised by what they compute, and near misses are not."""

import dataclasses
import itertools
import random

import numpy as np
import pytest

from cellgate import UnsupportedError
from cellgate.graph import Tensor, Variable
from cellgate.graph.layers import Gate, Lstm
from cellgate.passes import prepare
from cellgate.passes.axes.request import BOTH
from cellgate.passes.cells.equivalence import agree
from cellgate.session.runner import Runner
from harness.lstm_models import assert_same
from tests.passes.graphs import Sketch, kinds, normal, only, prepared, run, shapes
from tests.passes.spellings import CELLS, INPUTS, GruCell, LstmCell, RnnCell, sequence

CELLS_TO_FIND = [
    *(LstmCell(order="".join(order)) for order in list(itertools.permutations("ifgo"))[::5]),
    *(
        LstmCell(order="ogfi", products=products, forget_bias=1.0)
        for products in ("joined", "each", "matmul", "interleaved", "hoisted")
    ),
    *(LstmCell(update=update) for update in ("coupled", "coupled to input", "interpolated")),
    LstmCell(inputs=CELLS),
    LstmCell(outputs=3),
    LstmCell(peephole=True, clip=0.4),
    LstmCell(peephole=True, norm=1e-8, update="coupled", outputs=4),
    LstmCell(gate="hard_sigmoid", activation="relu"),
    *(LstmCell(activation=name) for name in ("softsign", "softplus", "identity", "sigmoid")),
    *(
        GruCell(order, reset_after, update)
        for order, update in (("zrn", "plain"), ("rzn", "interpolated"), ("nzr", "swapped"))
        for reset_after in (True, False)
    ),
    RnnCell(),
    RnnCell("relu"),
]
NEAR_MISSES = [
    LstmCell(fault="one gate is different"),
    LstmCell(fault="subtracts"),
    LstmCell(fault="shows the old cell"),
    LstmCell(fault="lopsided clip", clip=0.4),
    LstmCell(fault="peeps at the old cell", peephole=True),
    LstmCell(norm=1e-2),
    GruCell(fault="leaks"),
    RnnCell(leak=0.5),
    GruCell(fault="resets the input too"),
]


def kind(cell):
    return {LstmCell: "lstm", GruCell: "gru", RnnCell: "rnn"}[type(cell)]


def both_ways(cell, free=None, **options):
    """The cell prepared as a loop and as an unrolled run, each checked against the plain layers."""
    unrolled = sequence(cell, loop=False, **options)
    return [
        prepared(sequence(cell, loop=True, **options), unrolled, free=free),
        prepared(unrolled, free=free),
    ]


@pytest.mark.parametrize("cell", CELLS_TO_FIND)
@pytest.mark.parametrize(("batch", "start"), [(1, "zeros"), (None, "given")])
def test_any_spelling_becomes_one_layer(cell, batch, start):
    for graph in both_ways(cell, "steps", batch=batch, start=start, steps=3):
        assert kinds(graph) == {kind(cell): 1}
        assert shapes(graph.inputs)[0][:2] == (None, None)


@pytest.mark.parametrize("cell", NEAR_MISSES)
def test_a_near_miss_is_no_recurrent_layer(cell):
    for graph in both_ways(cell, start="given"):
        assert not {"lstm", "gru", "rnn"} & set(kinds(graph))


@pytest.mark.parametrize(
    "cell", [LstmCell(), LstmCell(outputs=3), GruCell(reset_after=False), RnnCell()]
)
def test_a_mask_becomes_the_valid_input(cell):
    for graph in both_ways(cell, masked=True, batch=3, steps=5):
        assert kinds(graph) == {kind(cell): 1}
        assert only(graph, kind(cell)).hold_output


@pytest.mark.parametrize("cell", [LstmCell(), LstmCell(products="joined"), GruCell()])
def test_batches_with_names_of_their_own_are_tied(cell):
    b = Sketch()
    x, *state = (b.input(f"x{i}", (None, n)) for i, n in enumerate((INPUTS, *cell.widths)))
    plain, arrays = b.done(*cell(b, x, *state)), tuple(normal(3, s.shape[1]) for s in (x, *state))
    graph = prepare(plain)
    assert kinds(graph) == {kind(cell): 1}
    assert_same(run(graph, arrays), run(plain, arrays))


def test_batches_that_meet_outside_a_cell_still_broadcast():
    b = Sketch()
    graph = prepare(b.done(b.plus(b.input("x", (None, 3)), b.input("y", (None, 3)))))
    assert run(graph, (normal(1, 3), normal(4, 3)))[0].shape == (4, 3)


def test_a_mask_of_finished_rows_and_an_output_that_grows():
    b = Sketch()
    x, done = b.input("x", (3, 4, INPUTS)), b.input("done", (3, 4), bool)
    h, y = b.input("h", (3, CELLS)), Tensor.of(np.zeros((3, 0, CELLS)))
    for t in range(4):
        h = b.where(b.take_run(done, 1, t, 1), h, *GruCell()(b, b.take(x, 1, t), h))
        y = b.concat([y, b.unsqueeze(h, 1)], 1)
    graph = prepared(b.done(y), free="steps")
    assert kinds(graph) == {"gru": 1, "elementwise": 1}
    assert shapes(graph.outputs) == [(None, None, CELLS)]


def miswired(seed):
    """An unrolled run with one function changed, or one input taken from elsewhere."""
    choose = random.Random(seed).choice
    graph = sequence(
        choose(CELLS_TO_FIND),
        loop=False,
        batch=choose([1, 2, None]),
        steps=3,
        start=choose(["zeros", "given"]),
        masked=choose([False, False, True]),
    )
    nodes, position = list(graph.nodes), choose(range(len(graph.nodes)))
    layer, inputs = nodes[position].layer, list(nodes[position].inputs)
    if layer.kind == "elementwise" and len(inputs) == 2 and choose([True, False]):
        layer = layer.replace(function=choose(["add", "subtract", "multiply", "maximum"]))
    else:
        i = choose(range(len(inputs)))
        earlier = [inputs[i], *graph.inputs, *(node.outputs[0] for node in nodes[:position])]
        inputs[i] = choose(
            [x for x in earlier if (x.shape, x.dtype) == (inputs[i].shape, inputs[i].dtype)]
        )
    nodes[position] = dataclasses.replace(nodes[position], layer=layer, inputs=tuple(inputs))
    return dataclasses.replace(graph, nodes=tuple(nodes)).pruned()


def test_a_run_with_one_wire_changed_keeps_its_outputs():
    for seed in range(100):
        prepared(miswired(seed), tolerance=1e-3)


def test_a_masked_output_starts_from_zero_even_if_the_state_does_not():
    for graph in both_ways(LstmCell(), masked=True, start="given", batch=6, steps=5):
        assert kinds(graph)["lstm"] == 1


@pytest.mark.parametrize(
    "cell", [LstmCell(), LstmCell(products="hoisted"), LstmCell(outputs=3, peephole=True)]
)
def test_a_first_step_without_its_zero_state_joins_the_rest(cell):
    assert kinds(prepared(sequence(cell, loop=False, start="folded"))) == {"lstm": 1}


def test_a_first_step_with_other_weights_stays_apart():
    b = Sketch()
    x, state = b.input("x", (1, 3, INPUTS)), (None, None)
    for t in range(3):
        state = LstmCell(seed=int(t == 0))(b, b.take(x, 1, t), *state)
    graph = prepared(b.done(state[0]))
    assert (kinds(graph)["lstm"], kinds(graph)["dense"]) == (1, 1)


@pytest.mark.parametrize("products", ["two", "joined"])
def test_int8_weights_keep_their_bits_and_scales(products):
    cell = LstmCell(int8=True, products=products, order="gifo")
    plain = sequence(cell, loop=False)
    layer = only(prepared(sequence(cell, loop=True), plain, tolerance=0.02), "lstm")
    weights = next(node.layer.weights for node in plain.nodes if node.kind == "dense")
    assert layer.cell_gate.input.dtype == np.int8
    np.testing.assert_array_equal(layer.cell_gate.input.real(), weights.real()[:CELLS, -INPUTS:])


def test_stacked_cells_with_layers_around_each_step():
    b = Sketch()
    x = b.input("x", (1, 5, 3))
    first = second = (Tensor.of(np.zeros((1, CELLS))),) * 2
    outputs = []
    for t in range(5):
        first = LstmCell()(b, b.tanh(b.dense(b.take(x, 1, t), normal(INPUTS, 3))), *first)
        second = LstmCell(inputs=CELLS, seed=1)(b, first[0], *second)
        outputs.append(b.dense(second[0], normal(2, CELLS)))
    graph = prepared(b.done(b.stack(outputs, 1)), free="steps")
    assert kinds(graph) == {"dense": 2, "elementwise": 1, "lstm": 2}
    assert shapes(graph.outputs) == [(None, None, 2)]


def test_steps_that_feed_on_their_own_output_are_not_joined():
    b = Sketch()
    x, *state = (
        b.input(name, (2, n)) for name, n in zip("xhc", (INPUTS, CELLS, CELLS), strict=True)
    )
    for _ in range(3):
        state = LstmCell()(b, x, *state)
        x = b.dense(state[0], normal(INPUTS, CELLS))
    assert kinds(prepared(b.done(x))) == {"lstm": 3, "dense": 3}


def test_two_runs_that_read_each_other_are_not_joined():
    b = Sketch()
    x, y, *rest = (b.input(name, (1, CELLS)) for name in "xyhcgd")
    left, right = rest[:2], rest[2:]
    for _ in range(2):
        left, right = (
            LstmCell(inputs=CELLS)(b, x, *left),
            LstmCell(inputs=CELLS, seed=1)(b, y, *right),
        )
        x, y = b.tanh(right[0]), b.tanh(left[0])
    assert kinds(prepared(b.done(x, y)))["lstm"] == 4


def test_a_run_breaks_where_its_cell_state_is_read():
    b = Sketch()
    x, states = b.input("x", (1, 4, INPUTS)), [(b.input("h", (1, CELLS)), b.input("c", (1, CELLS)))]
    for t in range(4):
        states.append(LstmCell()(b, b.take(x, 1, t), *states[-1]))
    assert kinds(prepared(b.done(states[2][1], states[4][0])))["lstm"] == 2


def test_fused_layers_of_one_step_are_joined():
    gates = {
        name: Gate(input=normal(4, 3, seed=i), recurrent=normal(4, 4, seed=i), bias=normal(4))
        for i, name in enumerate(("input", "forget", "cell", "output"))
    }
    b = Sketch()
    x, state, outputs = b.input("x", (2, 5, 3)), (), []
    for t in reversed(range(5)):
        y, *state = b.add(Lstm.from_gates(gates), b.take_run(x, 1, t, 1), *state)
        outputs.insert(0, y)
    graph = prepared(b.done(b.concat(outputs, 1)))
    assert kinds(graph) == {"lstm": 1}
    assert only(graph, "lstm").reverse


@pytest.mark.parametrize("loop", [True, False])
def test_a_recognised_run_streams(loop):
    graph, x = prepare(sequence(LstmCell(), loop=loop, batch=1), BOTH), normal(2, 7, INPUTS)
    stream = Runner(graph, backend="reference").stream()
    chunks = [stream.run(chunk)[0] for chunk in np.split(x, [2, 3], 1)]
    whole = run(sequence(LstmCell(), loop=False, batch=2, steps=7), x)
    assert_same([np.concatenate(chunks, 1)], whole[:1])


@pytest.mark.parametrize("damped", [False, True])
def test_a_run_in_pieces_is_never_restarted_in_a_stream(damped):
    def every_cell_state(steps):
        b, cells = Sketch(), []
        x = b.input("x", (None, steps, INPUTS))
        state = [b.broadcast_to(Tensor.of(0.0), (x.shape[0], CELLS))] * 2
        for t in range(steps):
            h, c = LstmCell()(b, b.take(x, 1, t), *state)
            state = h, b.tanh(c) if damped else c
            cells.append(b.plus(h, c))
        return b.done(b.stack(cells, 1))

    graph = prepared(every_cell_state(3))
    assert kinds(graph)["lstm"] == 3
    with pytest.raises(UnsupportedError, match="unrolled"):
        Runner(graph, backend="reference").stream()


@pytest.mark.parametrize("shown", [False, True])
def test_variables_become_the_layers_own_state_unless_something_else_reads_them(shown):
    b = Sketch()
    x, old = b.input("x", (1, CELLS)), [Tensor((1, CELLS), "float32") for _ in "hc"]
    new = LstmCell(inputs=CELLS)(b, x, *old)
    b.variables += map(Variable, "hc", old, new, [normal(1, CELLS), np.zeros((1, CELLS), "f4")])
    plain = b.done(b.plus(new[0], old[1]) if shown else new[0])
    graph = prepared(plain)
    assert [variable.name for variable in graph.variables] == ["h", "c"] * shown
    rows, *alone = (Runner(g, backend="reference").stream() for g in (graph, plain, plain))
    for frame in normal(3, 2, CELLS):
        expected = [stream.run(row[None])[0] for stream, row in zip(alone, frame, strict=True)]
        assert_same(rows.run(frame), [np.concatenate(expected)])


def test_variables_that_reach_no_output_are_dropped():
    b = Sketch()
    seed, first, second = (Tensor((1, 3), "float32") for _ in range(3))
    x, zeros = b.input("x", (1, 3)), np.zeros((1, 3), "f4")
    changes = [("seed", seed, b.plus(seed, 1.0)), ("first", first, x), ("second", second, first)]
    b.variables += [Variable(*change, zeros) for change in changes]
    graph = prepare(b.done(b.tanh(second)))
    assert [variable.name for variable in graph.variables] == ["first", "second"]
    assert kinds(graph) == {"elementwise": 1}


def test_the_numerical_check_tells_close_from_equal():
    b = Sketch()
    x = b.input("x", (None, 4))
    y = b.sigmoid(x)
    same = b.plus(b.multiply(b.tanh(b.multiply(x, 0.5)), 0.5), 0.5)
    assert agree(b.producers, [x], {y: same})
    assert not agree(b.producers, [x], {y: b.clamp(same, 0.1, 1)})
