"""What the passes make of loops."""

import numpy as np
import pytest

import cellgate
from cellgate import limits
from cellgate.graph import Tensor, compose
from cellgate.graph.layers import Gather
from cellgate.graph.scan import Scan
from cellgate.lowering.custom_cells import as_recurrent
from cellgate.passes import prepare
from cellgate.passes.axes.request import BOTH
from cellgate.passes.folding import FoldingBuilder
from cellgate.passes.loops import unrolled
from harness.lstm_models import assert_same
from tests.passes.graphs import Sketch, kinds, normal, only, prepared, run, shapes
from tests.passes.spellings import INPUTS, LstmCell, sequence
from tests.support import loop_cases
from tests.support.loop_cases import CELLS, GENERAL, WIDTH, graph_of, widths


def loop(step, steps):
    """x [steps, 3] through `step(body, total, x)`, beside a counter that nothing reads."""
    body, b = Sketch(), Sketch()
    count, total, x = (
        body.input("count", (), "int32"),
        body.input("total", (3,)),
        body.input("x", (3,)),
    )
    new = step(body, total, x)
    x = b.input("x", (steps, 3))
    scan = Scan(
        body=body.done(body.plus(count, 1), new, new), steps=x.shape[0], carried=2, sequences=1
    )
    return b.done(
        *b.add(scan, Tensor.of(np.int32(0)), Tensor.of(np.ones(3)), x, name="summing")[1:]
    )


def summing(b, total, x):
    return b.plus(total, x)


@pytest.mark.parametrize("steps", [0, 1, 4, None, limits.UNROLLED_TRIPS + 1])
def test_a_loop_of_any_length_runs(steps):
    x, graph = normal(6 if steps is None else steps, 3) / 64, prepare(loop(summing, steps))
    assert kinds(graph)["scan"] == (steps not in (0, 1))
    assert_same(run(graph, x), [1 + x.sum(0), 1 + x.cumsum(0)])


def loops_of(graph):
    return [kinds(node.layer.body) for node in graph.nodes if node.kind == "scan"]


@pytest.mark.parametrize("case", GENERAL + CELLS, ids=lambda case: case.__name__)
def test_optimizing_keeps_the_result_and_frees_both_axes(case):
    graph = prepare(graph_of(case, 5, 2), frozenset({"steps"}))
    assert shapes(graph.inputs) == [(None, None, 3)]
    x = normal(7, 3, 3)
    assert_same(run(graph, x), run(graph_of(case), x))
    written_out = unrolled(prepare(graph_of(case, 7, 3)))
    assert not loops_of(written_out)
    assert_same(run(written_out, x), run(graph, x))


def test_a_batch_whose_rows_meet_in_a_loop_stays_fixed():
    @widths(3)
    def pooling(b, x, h):
        return [b.plus(x, b.mean(h, 0))]

    assert shapes(prepare(graph_of(pooling, 5, 2)).inputs) == [(5, 2, 3)]


def test_only_the_cycle_of_the_state_stays_in_the_loop():
    assert loops_of(prepare(graph_of(loop_cases.min_gru))) == [{"elementwise": 3}]


def test_a_large_tensor_is_not_stored_for_all_steps():
    (body,) = loops_of(prepare(graph_of(loop_cases.matrix_memory)))
    assert body["matmul"] == 1
    assert not body["dense"]


def test_stacked_cells_come_apart():
    @widths(*[WIDTH] * 4)
    def stacked(b, x, *state):
        *first, y = loop_cases.layer_norm_lstm(b, x, *state[:2])
        *second, y = loop_cases.layer_norm_lstm(b, b.multiply(y, 2.0), *state[2:])
        return *first, *second, b.dense(y, normal(2, WIDTH))

    graph = prepared(graph_of(stacked))
    scans = [node.layer for node in graph.nodes if node.kind == "scan"]
    assert [bool(as_recurrent(scan)) for scan in scans] == [True, True]
    assert kinds(graph)["dense"] == 1


def test_a_cycle_may_read_a_value_from_inside_another():
    @widths(3, 3)
    def stabilized(b, x, peak, total):  # as in RWKV and xLSTM
        peak = b.maximum(b.plus(peak, -0.5), x)
        total = b.plus(b.multiply(total, 0.5), b.exp(b.subtract(x, peak)))
        return peak, total, total

    assert len(loops_of(prepared(graph_of(stabilized)))) == 2


def test_a_product_with_the_input_and_the_state_is_split():
    @widths(WIDTH)
    def joined(b, x, h):
        return [b.sin(b.dense(b.concat([x, h], 1), normal(WIDTH, WIDTH + 3), normal(WIDTH)))]

    assert as_recurrent(only(prepared(graph_of(joined)), "scan"))


def test_a_loop_without_state_runs_at_any_length():
    graph, x = prepare(loop(lambda b, total, x: b.tanh(x), None)), normal(7, 3)
    assert_same(run(graph, x), [np.tanh(x[-1]), np.tanh(x)])


def test_a_cell_in_a_loop_of_unknown_length_is_recognised():
    graph, x = (
        prepare(sequence(LstmCell(), loop=True, batch=None, steps=None)),
        normal(2, 5, INPUTS),
    )
    assert kinds(graph) == {"lstm": 1}
    assert_same(run(graph, x), run(sequence(LstmCell(), loop=False, steps=5), x))


def test_one_step_of_one_row_has_its_batch_first():
    graph, x = (
        prepare(sequence(LstmCell(), loop=True, batch=1, steps=1), BOTH),
        normal(2, 5, INPUTS),
    )
    assert shapes(graph.inputs) == [(None, None, INPUTS)]
    assert_same(run(graph, x), run(sequence(LstmCell(), loop=False, steps=5), x))


def test_constants_are_folded_only_within_the_limit():
    b = FoldingBuilder(room=100)
    small, large = (compose.broadcast_to(b, Tensor.of(2.0), (n,)) for n in (20, 6))
    assert (small.array == 2).all()
    assert large.data is None


def test_a_constant_index_out_of_range_is_the_models_fault():
    with pytest.raises(cellgate.ModelError):
        FoldingBuilder().add(Gather(), Tensor.of(np.ones(3)), Tensor.of(3))
