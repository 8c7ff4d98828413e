"""Where the standard leaves room or float32 rounds, the result is ONNX Runtime's."""

import numpy as np
import pytest

import cellgate

from .files import assert_like_onnx_runtime, judge, normal, run, write


@pytest.mark.parametrize("function", ["Affine", "ThresholdedRelu", "ScaledTanh", "LeakyRelu"])
@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_the_default_alphas_of_recurrent_activations(kind, gates, function):
    names = {"LSTM": ["Sigmoid", function, "Tanh"], "GRU": ["Sigmoid", function], "RNN": [function]}
    listed = ", ".join(f'"{name}"' for name in names[kind])
    node = f"y = {kind}<hidden_size=4, activations=[{listed}]>(x, w, r)"
    text = f"(float[5, 2, 3] x) => (float[5, 1, 2, 4] y) {{ {node} }}"
    data = write(text, w=(1, 4 * gates, 3), r=(1, 4 * gates, 4))
    assert_like_onnx_runtime(data, x=normal(5, 2, 3))


@pytest.mark.parametrize(
    ("mode", "scale", "n"),
    [("linear", 1.02, 15), ("nearest", 1.02, 29), ("nearest", 31 / 7, 7), ("nearest", 14 / 3, 46)],
)
@pytest.mark.parametrize("free", [False, True])
def test_resizing_by_a_scale(mode, scale, n, free):
    node = f'y = Resize<mode="{mode}", coordinate_transformation_mode="asymmetric">(x, , s)'
    text = f"(float[1, 1, 1, {'n' if free else n}] x) => (float[1, 1, 1, m] y) {{ {node} }}"
    assert_like_onnx_runtime(write(text, s=[1, 1, 1, scale]), x=normal(1, 1, 1, n))


@pytest.mark.parametrize(("function", "rounding"), [("Mul", "Ceil"), ("Div", "Floor")])
def test_a_share_of_a_length_is_rounded_as_in_float32(function, rounding):
    nodes = f"""n = Shape(x)  real = Cast<to=1>(n)  share = {function}(real, c)
        whole = {rounding}(share)  count = Cast<to=7>(whole)  y = ConstantOfShape(count)"""
    data = write(f"(float[n] x) => (float[m] y) {{ {nodes} }}", c=0.3)
    session = cellgate.Session(cellgate.load(data), backend="reference")
    for n in (10, 15, 30, 40, 49, 50, 60, 90, 100, 110, 1500, 6600):
        assert session.run(normal(n))[0].shape == judge(data, {"x": normal(n)})[0].shape


def test_the_largest_integer_ends_a_slice_in_either_direction():
    text = "(float[n] x) => (float[m] y) { y = Slice(x, back, end, axis, back) }"
    assert_like_onnx_runtime(write(text, back=[-1], end=[2**63 - 1], axis=[0]), x=normal(5))


@pytest.mark.parametrize(
    ("options", "depth"),
    [("group=1", 256), ("group=2, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 1]", 128)],
)
def test_an_integer_convolution_is_exact_beyond_float32(options, depth):
    random = np.random.default_rng(0)
    x, w = (random.integers(256, size=s, dtype="u1") for s in [(2, 256, 6, 7), (4, depth, 3, 3)])
    node = f"y = ConvInteger<{options}>(x, w, zero)"
    text = f"(uint8[n, 256, h, 7] x) => (int32[n, 4, a, b] y) {{ {node} }}"
    data = write(text, w=w, zero=np.uint8(3))
    np.testing.assert_array_equal(run(data, {"x": x})[0], judge(data, {"x": x})[0], strict=True)


def test_a_loop_without_an_initial_condition_obeys_its_break():
    """ONNX Script writes `for i in range(n): ... break` in this form."""
    text = """(float[1] x) => (float[1] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool on, float[1] v) => (bool more, float[1] next) {
            next = Add(v, one)  small = Less(next, three)  more = Squeeze(small) }> }"""
    data = write(text, n=9, one=1.0, three=3.0)
    for start in (-20, 0, 5):
        assert_like_onnx_runtime(data, x=np.float32([start]))


@pytest.mark.parametrize(
    ("declared", "x", "nodes"),
    [
        ("int64[3]", [0, 1, 2], "u = Unsqueeze(c, first)  t = Cast<to=11>(x)  y = Sub(t, u)"),
        ("int64[1]", [1], "t = Cast<to=11>(x)  y = Sub(t, c)"),
        ("double[1]", [1], "e = Add(c, five)  r = Range(c, e, step)  y = Sub(r, x)"),
        (
            "double[4]",
            [0, 1, 5, 7],
            """last, gaps = Scan<num_scan_inputs=1, body=b (double p, double t) => (q, gap) {
                q = Identity(t)  gap = Sub(t, p) }>(c, x)  y = Identity(gaps)""",
        ),
    ],
    ids=["moved constant", "one element", "range", "scan"],
)
def test_unix_times_stay_in_float64(declared, x, nodes):
    values = {"c": 1700000000.3, "five": 5.0, "step": 0.7}
    constants = " ".join(f"{k} = Constant<value=double {{{v}}}>()" for k, v in values.items())
    data = write(f"({declared} x) => (y) {{ {constants} {nodes} }}", first=[0])
    x = (np.array(x) + 1700000000).astype(declared.partition("[")[0])
    np.testing.assert_allclose(run(data, {"x": x})[0], judge(data, {"x": x})[0], 0, 1e-5)


def test_a_share_of_a_length_in_float64_is_rounded_as_in_float64():
    nodes = """c = Constant<value=double {0.3}>()  n = Shape(x)  real = Cast<to=11>(n)
        share = Mul(real, c)  whole = Ceil(share)  count = Cast<to=7>(whole)
        y = ConstantOfShape(count)"""
    data = write(f"(float[n] x) => (float[m] y) {{ {nodes} }}")
    for n in (10, 49, 50, 100):
        assert_like_onnx_runtime(data, x=normal(n))


def test_integers_keep_their_bits():
    text = "(int64[3] x) => (int64[3] y) { y = Pow(x, five) }"
    assert_like_onnx_runtime(write(text, five=5.0), x=np.int64([127, -101, 0]))
    text = "(float[3] x) => (uint8[3] y) { y = Cast<to=2>(x) }"
    x = np.float32([-1.5, 300, 7])
    assert cellgate.Session(cellgate.load(write(text))).run(x)[0].tolist() == [255, 44, 7]


@pytest.mark.parametrize(
    "count",
    [
        "s = Shape(at)  y = Identity(s)",
        "t = Transpose<perm=[1, 0]>(at)  y = Shape<end=1>(t)",
        "n = Size(at)  y = Unsqueeze(n, zero)",
    ],
)
def test_nonzero_can_be_counted(count):
    data = write(f"(float[n, 3] x) => (int64[k] y) {{ at = NonZero(x)  {count} }}", zero=[0])
    for x in (np.zeros((2, 3), np.float32), normal(5, 3).clip(0)):
        assert_like_onnx_runtime(data, x=x)


def squeezed(then, rank):
    shape = ", ".join("abc"[:rank])
    text = f"(float[n, 5, 1] x) => (float[{shape}] y) {{ s = Squeeze(x)  {then} }}"
    return write(text, w=(5, 3))


def test_a_squeezed_batch_of_one_runs_where_only_the_shape_differs():
    data = squeezed("h = MatMul(s, w)  y = Softmax<axis=-1>(h)", 2)
    for x in (normal(1, 5, 1), normal(4, 5, 1)):
        found, wanted = run(data, x)[0], judge(data, {"x": x})[0]
        np.testing.assert_allclose(found.squeeze(), wanted, atol=1e-6)


def test_a_squeezed_batch_of_one_is_refused_where_the_values_would_differ():
    data = squeezed("y = Softmax<axis=0>(s)", 2)
    assert_like_onnx_runtime(data, x=normal(4, 5, 1))
    with pytest.raises(cellgate.InputError, match=r"squeeze\(\) drops the axis of n at length 1"):
        run(data, normal(1, 5, 1))


def test_a_free_axis_that_is_broadcast_gives_the_right_result_or_an_error():
    text = "(float[n] x, float[m] z) => (float[k] y) {{ total = Add(x, z)  y = {} }}"
    inputs = {"x": normal(1), "z": normal(4)}
    assert_like_onnx_runtime(write(text.format("Tanh(total)")), **inputs)
    with pytest.raises(cellgate.InputError, match="repeat the input"):
        run(write(text.format("Gather(total, last)"), last=[-1]), inputs)


def test_fixed_is_not_suggested_for_the_main_input():
    text = "(float[2, 3, 3] x, int64[2] other) => (float[a, b, c] y) {{ {} }}"
    with pytest.raises(cellgate.UnsupportedError, match=r"data of \['x'\]; export the model"):
        cellgate.load(write(text.format("y = Conv(x, x)")))
    with pytest.raises(cellgate.UnsupportedError, match=r"fixed=\{'other'"):
        cellgate.load(write(text.format("y = ReduceMax(x, other)"), 18))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        ((1, 8, 7, 9), [1, 8, 17, 13]),
        ((1, 8, 3, 9), [1, 8, 3, 14]),
        ((1, 7, 9, 8), [1, 17, 5, 8]),
        ((5, 7, 9), [6, 11, 13]),
    ],
)
def test_linear_resizing_of_integers(dtype, shape, sizes):
    types = (f"{dtype}[{', '.join(map(str, lengths))}]" for lengths in (shape, sizes))
    text = '({} x) => ({} y) {{ y = Resize<mode="linear">(x, , , s) }}'.format(*types)
    data, x = write(text, s=sizes), np.random.default_rng(0).integers(-128, 128, shape)
    session = cellgate.Session(cellgate.load(data))
    for given in (x.astype(dtype), np.full(shape, 101, dtype)):  # a flat image can lose a step
        (wanted,) = judge(data, {"x": given})
        np.testing.assert_array_equal(session.run(given)[0], wanted, strict=True)
