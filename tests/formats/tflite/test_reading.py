"""Files that we build, read here and run by LiteRT's reference kernels."""

import math

import numpy as np
import pytest

import cellgate
from cellgate.formats.tflite.file import flatbuffer, schema
from cellgate.formats.tflite.file.decoded import File
from cellgate.formats.tflite.read import reader
from cellgate.formats.tflite.read.litert_faults import litert_operator_faults
from harness.litert_models import run_litert, to_tflite
from harness.random_layers import random_input, random_layer
from tests.support.layer_models import values

from . import control_flow, fused
from .files import COMPLEX, VARIANT, Net, litert
from .operators import CASES, X, built, f32, i32
from .saving import agree, rounded, run

FLEX = {
    **{f"FlexA{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "tanh")},
    **{
        f"Flex{name}": getattr(np, name.lower())
        for name in ("Cosh", "Sinh", "Tan", "Expm1", "Log1p")
    },
    "FlexAcosh": np.arccosh,
    "FlexErf": np.vectorize(math.erf),
    "FlexSoftplus": lambda x: np.logaddexp(x, 0),
    "FlexAddV2": np.add,
    "FlexMul": np.multiply,
    "FlexRealDiv": np.divide,
    "FlexSub": np.subtract,
}


def inputs_of(data, seed=0):
    rng = np.random.default_rng(seed)
    return [values(rng, x.shape, x.dtype) for x in reader.translate(File(data), {}).inputs]


def as_litert(data, arrays=None, tolerance=1e-5):
    arrays = inputs_of(data) if arrays is None else arrays
    model = cellgate.load(data)
    agree(run(model, arrays), litert(data)(*arrays), tolerance)
    return model


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_operators(case):
    as_litert(*built(*case))


@pytest.mark.parametrize("name", FLEX)
def test_tensorflow_functions(name):
    x = X(9, span=(1, 2) if name == "FlexAcosh" else (0.1, 0.9))
    data, arrays = built(name, [x] * getattr(FLEX[name], "nin", 1), {})
    agree(run(cellgate.load(data), arrays), [FLEX[name](*arrays)])


def test_the_length_of_a_list():
    net = Net()
    items = net.op("FlexTensorListFromTensor", [net.input((-1, 2)), [2]], net.tensor((), VARIANT))
    data = net.gives(net.op("FlexTensorListLength", [items], net.tensor((), "int32"))).file()
    assert run(cellgate.load(data), [np.zeros((7, 2), np.float32)]) == [7]


def test_a_move_between_two_scales_rescales_unless_it_is_to_match():
    net, x = Net(), np.int8([-40, 3, 100])
    y = net.op("REVERSE_V2", [net.input((3,), "int8", 0.5), [0]], net.tensor((), "int8", 0.25, -90))
    data = net.gives(y).file()
    assert run(cellgate.load(data), [x])[0].tolist() == [110, -84, -128]
    matched = cellgate.Session(cellgate.load(data), raw=True, match="litert")
    np.testing.assert_array_equal(matched.run(x), litert(data)(x))


def spectrum():
    net = Net()
    z = net.op("RFFT2D", [net.input((3, 1, 12)), [1, 16]], net.tensor((), COMPLEX))
    z = net.op("SQUEEZE", [z], net.tensor((), COMPLEX), axes=[1])
    return net.gives(*(net.op(name, [z]) for name in ("REAL", "IMAG", "COMPLEX_ABS"))).file()


def test_a_spectrum():
    as_litert(spectrum())


@pytest.mark.parametrize(
    "options",
    [
        {"activation": 1},
        {"time_major": True},
        {"name": "RNN", "activation": 4},
        {"weights": "int8"},
    ],
    ids=str,
)
def test_simple_rnn_operators(options):
    assert [node.kind for node in as_litert(fused.simple(**options)).layers] == ["rnn"]


def test_every_operator_is_tested():
    files = [
        control_flow.loop("list", "list"),
        control_flow.branch("data"),
        control_flow.running_total(),
        fused.sequence(),
        fused.bidirectional(),
        fused.simple(),
        spectrum(),
    ]
    names = {name for data in files for name in File(data).operator_names()}
    others = {"LSTM", "RNN", "FlexTensorListLength", *FLEX}
    assert names | others | {case[0] for case in CASES} == set(reader.OPERATORS)


@pytest.mark.parametrize(
    "options",
    [{}, {"diagonal": True}, {"listed": True}, {"weights": "int8"}, {"weights": "uint8"}],
    ids=str,
)
def test_forms_of_the_sequence_operator(options):
    model = as_litert(fused.sequence(**options))
    assert [node.kind for node in model.layers] == ["lstm"]


@pytest.mark.parametrize("weights", ["float", "int8"])
@pytest.mark.parametrize("auxiliary", [None, "weighted", "backward"])
@pytest.mark.parametrize(("merge", "time_major"), [(False, False), (True, True)])
def test_bidirectional(weights, auxiliary, merge, time_major):
    """With merged outputs and batch first, LiteRT's results for later rows vary from run to run."""
    data = fused.bidirectional(weights, auxiliary, merge, time_major)
    arrays = inputs_of(data)
    if (weights, auxiliary) == ("int8", "weighted"):
        # We join the two input matrices in float, so use inputs that LiteRT's rounding keeps.
        arrays = [rounded(x, -1, symmetric=True) for x in arrays]
    as_litert(data, arrays)


@pytest.mark.parametrize("read", ["gather", "backward", "slice", "square"])
@pytest.mark.parametrize("write", ["concat", "update"])
@pytest.mark.parametrize("steps", [0, 3, control_flow.STEPS])
def test_loops(read, write, steps):
    data = control_flow.loop(read, write, steps=steps)
    as_litert(data)
    scans = [node for node in reader.translate(File(data), {}).nodes if node.kind == "scan"]
    assert len(scans) == (steps > 0)


def test_tensor_lists():
    arrays = inputs_of(control_flow.loop())
    model = cellgate.load(control_flow.loop("list", "list"))
    agree(run(model, arrays), litert(control_flow.loop())(*arrays))


@pytest.mark.parametrize("write", ["concat", "update", "list"])
def test_a_loop_over_a_free_axis_is_a_scan(write):
    graph = reader.translate(File(control_flow.loop(write=write, free=True)), {})
    (scan,) = (node for node in graph.nodes if node.kind == "scan")
    assert scan.layer.steps == graph.inputs[0].shape[0] == graph.outputs[0].shape[0]


@pytest.mark.parametrize("kept_in", ["tensor", "list"])
def test_data_decides_what_a_loop_keeps(kept_in):
    """Counts up to 9, and keeps in a tensor the values that are positive, or all in a list."""
    main = Net()
    condition, body, yes, no = (Net(main) for _ in range(4))
    kinds = [((1,),), ((), "int32"), ((-1, 1),)]
    x, *_ = (condition.input(*kind) for kind in kinds)
    condition.gives(condition.op("LESS", [x, f32(9)], condition.tensor((1,), "bool")))
    x, count, kept = (body.input(*kind) for kind in kinds)
    yes.gives(yes.op("CONCATENATION", [yes.input((-1, 1)), yes.input((1, 1))]))
    no.gives([no.input((-1, 1)), no.input((1, 1))][0])
    if kept_in == "list":
        start = main.op("FlexTensorListReserve", [[1], i32(0)], main.tensor((), VARIANT))
        kept = body.op("FlexTensorListSetItem", [kept, count, x], body.tensor((), VARIANT))
    else:
        start = main.op("FILL", [[0, 1], f32(0)])
        positive = body.op("GREATER", [x, f32(0)], body.tensor((1,), "bool"))
        operands = [positive, kept, body.op("RESHAPE", [x, [1, 1]])]
        kept = body.op("IF", operands, then=yes.index, otherwise=no.index)
    following = body.op("ADD", [count, i32(1)], body.tensor((), "int32"))
    body.gives(body.op("ADD", [x, f32(1)]), following, kept)
    ends = [main.tensor(*kind) for kind in kinds]
    starts = [main.input((1,)), i32(0), start]
    main.op("WHILE", starts, ends, condition=condition.index, body=body.index)
    model = cellgate.load(main.gives(ends[2]).file())
    for first in (-2.5, 7, 12):
        values = np.arange(first, 9, dtype=f32)
        wanted = values if kept_in == "list" else values[values > 0]
        agree(run(model, [np.array([first], f32)]), [wanted[:, None]])


def test_a_loop_that_data_stops():
    main = Net()
    condition, body = Net(main), Net(main)
    condition.gives(condition.op("LESS", [condition.input(), f32(9)], condition.tensor((), "bool")))
    body.gives(body.op("ADD", [body.input(), f32(1)]))
    data = main.gives(main.op("WHILE", [main.input()], condition=1, body=2)).file()
    for start in (-30.5, 8, 12):
        as_litert(data, [np.array(start, f32)])


@pytest.mark.parametrize("decided_by", ["constant", "input", "data"])
def test_branches(decided_by):
    data = control_flow.branch(decided_by)
    for seed in range(4):
        as_litert(data, inputs_of(data, seed))


def test_fixed_inputs():
    x = inputs_of(control_flow.branch("input"))[0]
    model = cellgate.load(control_flow.branch("input"), fixed={"test": True})
    agree(run(model, [x]), [x + 1])
    for fixed in ({"tset": True}, {"test": "yes"}, {"test": [1, 0]}, {"test": 2}):
        with pytest.raises(cellgate.InputError, match="cannot fix"):
            cellgate.load(control_flow.branch("input"), fixed=fixed)


def test_resource_variables_are_the_state_of_a_stream():
    data = control_flow.running_total()
    invoke, model = litert(data), cellgate.load(data)
    assert [variable.name for variable in model.graph.variables] == ["total"]
    stream = cellgate.Session(model, backend="reference").stream()
    for seed in range(3):
        (x,) = inputs_of(data, seed)
        agree(stream.run(x), invoke(x))


def test_shape_arithmetic_keeps_axes_free():
    net = Net()
    x, whole = net.input((-1, -1, 4)), lambda: net.tensor((), "int32")
    shape = net.op("SHAPE", [x], whole())
    rows = net.op("REDUCE_PROD", [net.op("SLICE", [shape, [0], [2]], whole()), [0]], whole())
    halves = net.op("PACK", [net.op("MUL", [rows, i32(2)], whole()), i32(2)], whole(), count=2)
    model = cellgate.load(net.gives(net.op("RESHAPE", [x, halves])).file())
    assert [node.kind for node in model.layers] == ["reshape"]
    array = values(np.random.default_rng(0), (3, 5, 4))
    agree(run(model, [array]), [array.reshape(30, 2)])


def test_all_unsupported_operators_are_named_at_once():
    net = Net()
    y = net.op("My\x1bOp", [net.op("SVDF", [net.op("FlexRoll", [net.input((2,))])])])
    with pytest.raises(
        cellgate.UnsupportedError, match=r"FlexRoll, SVDF, custom operator 'My\\x1bOp'"
    ):
        cellgate.load(net.gives(y).file())


@pytest.mark.parametrize("kind", ["float", "hybrid", "int8", "uint8"])
def test_the_single_step_operator_streams_at_any_batch(kind):
    options = {} if kind == "uint8" else {"peephole": True, "layer_norm": True, "cell_clip": 2}
    layer = random_layer(kind, 7, 19, **options)
    model = cellgate.load(to_tflite(layer, "step", batch=2))
    for batch in (2, 3):
        x = random_input(layer, 5, batch)
        y, h, c = run_litert(to_tflite(layer, "step", batch), x, resolver="BUILTIN_REF")
        session = cellgate.Session(model, backend="reference", raw=True)
        stream = session.stream()
        agree([stream.run(step)[0] for step in x], y)
        agree(list(stream.state.values()), [h, c])
        agree(session.run(x[0]), y[:1])


def test_operators_that_only_other_signatures_use_do_not_matter():
    data, arrays = built("NEG", [X(3)], {})
    model = flatbuffer.decode(schema.Model, data)
    model.codes = [*model.codes, schema.OperatorCode(32, "FlexSave", 1, 32)]
    saving = schema.Subgraph(operators=[schema.Operator(len(model.codes) - 1)])
    model.subgraphs = [*model.subgraphs, saving]
    data = bytes(flatbuffer.encode(model, schema.IDENTIFIER))
    agree(run(cellgate.load(data), arrays), [-arrays[0]])


@pytest.mark.parametrize("scales", [0.01, [0.01] * 48, [0.01, 0.02] * 24])
def test_a_hybrid_convolution_of_one_window_rounds_as_litert_does(scales):
    rng, net = np.random.default_rng(0), Net()
    weights = net.constant(rng.integers(-127, 128, (48, 1, 1, 32), np.int8), scales)
    operands = [net.input((1, 1, 1, 32)), weights, np.zeros(48, np.float32)]
    data = net.gives(net.op("CONV_2D", operands, stride_h=1, stride_w=1)).file()
    x = rng.uniform(-0.5, 1, (1, 1, 1, 32)).astype(np.float32)
    agree(litert(data)(x), run(cellgate.load(data), [x]))


@pytest.mark.parametrize(("scale", "zeros"), [(0.5, (3, -3)), (0.5, (3, 3)), (0.25, (0, 0))])
def test_a_quantized_negation_that_litert_gets_wrong_is_reported(scale, zeros):
    net, steps = Net(), np.arange(-4, 4)
    x, y = net.input((8,), "int8", 0.5, zeros[0]), net.tensor((8,), "int8", scale, zeros[1])
    data, stored = net.gives(net.op("NEG", [x], y)).file(), np.int8(steps + zeros[0])
    (found,) = cellgate.Session(cellgate.load(data), backend="reference", raw=True).run(stored)
    np.testing.assert_array_equal(found, -steps * 0.5 / scale + zeros[1])
    differs = not np.array_equal(litert(data)(stored)[0], found)
    assert differs == any(litert_operator_faults(data)) == (zeros != (3, -3))


@pytest.mark.parametrize("name", ["ADD", "SUB"])
@pytest.mark.parametrize("power_of_two", [False, True])
def test_int16_sums_at_scales_that_are_powers_of_two(name, power_of_two):
    net = Net()
    inputs = [net.input([999], "int16", scale) for scale in (2**-12, 2**-10)]
    y = net.op(name, inputs, net.tensor([999], "int16", 2**-10), power_of_two=power_of_two)
    data = net.gives(y).file()
    arrays = tuple(np.random.default_rng(0).integers(-(2**15), 2**15, (2, 999), "int16"))
    (ours,) = cellgate.Session(cellgate.load(data), backend="reference").run(arrays)
    np.testing.assert_array_equal(ours * 2**10, litert(data)(*arrays)[0])
