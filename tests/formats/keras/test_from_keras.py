"""Keras judges what was made from its models. Each test runs for Keras 3 and for tf-keras."""

import importlib
import importlib.util
import os

import numpy as np
import pytest

import cellgate
from cellgate.ops.pytrees import tree_leaves
from harness.shared import need

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning"),
]


@pytest.fixture(params=["keras", "tf_keras"])
def K(request):
    need(importlib.util.find_spec(request.param), request.param)
    os.environ.setdefault("KERAS_BACKEND", "torch")
    package = importlib.import_module(request.param)
    package.utils.set_random_seed(0)
    return package


def ops(K):
    """The functions that each version makes layers of, where their names agree."""
    return K.ops if hasattr(K, "ops") else importlib.import_module("tensorflow")


def to_numpy(y):
    return np.asarray(y.detach() if hasattr(y, "detach") else y)


def randomized(model):
    random = np.random.default_rng(1)
    for weight in model.weights:
        if "seed" not in weight.name and "count" not in weight.name:
            low = 0.5 if "variance" in weight.name else -0.5
            weight.assign(random.uniform(low, low + 1, weight.shape).astype("float32"))
    return model


def frames(*shape, holes=False):
    x = np.random.default_rng(shape).standard_normal(shape).astype("float32")
    if holes:  # at the end, at the start, and inside
        x[0, -3:] = x[1, :2] = x[1, 4] = 0
    return x


def tokens(*shape):
    return np.ceil(np.abs(frames(*shape, holes=True))).astype("int32")


def check(model, *cases, backend="reference"):
    read = cellgate.from_keras(randomized(model))
    session = cellgate.Session(read, backend=backend)
    for inputs in cases:
        expected = tree_leaves(model(inputs))
        for ours, theirs in zip(session.run(inputs), expected, strict=True):
            np.testing.assert_allclose(ours, to_numpy(theirs), 1e-4, 2e-5, strict=True)
    return read


def functional(K, function, *shapes, dtype="float32"):
    inputs = [K.Input(shape, dtype=dtype) for shape in shapes]
    return K.Model(inputs if len(inputs) > 1 else inputs[0], function(*inputs))


def kinds(model):
    return [node.kind for node in model.layers]


def recurrent_layers(L):
    both = {"return_sequences": True, "return_state": True}
    return [
        L.LSTM(7),
        L.LSTM(7, use_bias=False, **both),
        L.LSTM(7, go_backwards=True, **both),
        L.LSTM(7, "relu", "hard_sigmoid", go_backwards=True, dropout=0.5),
        L.LSTM(7, zero_output_for_mask=True, return_state=True),
        L.GRU(7, **both),
        L.GRU(7, reset_after=False, go_backwards=True),
        L.GRU(7, "softsign", use_bias=False),
        L.SimpleRNN(7, **both),
        L.RNN([L.LSTMCell(7), L.GRUCell(4)], return_sequences=True),
        L.Bidirectional(L.LSTM(7, return_state=True)),
        L.Bidirectional(L.LSTM(7, return_sequences=True)),
        L.Bidirectional(L.LSTM(7), backward_layer=L.GRU(3, go_backwards=True)),
        *(
            L.Bidirectional(L.GRU(4, return_sequences=True), merge_mode=mode)
            for mode in ("sum", "mul", "ave", None)
        ),
    ]


@pytest.mark.parametrize("masking", [False, True])
def test_recurrent_layers(K, masking):
    def every(x):
        x = K.layers.Masking()(x) if masking else x
        return tree_leaves([layer(x) for layer in recurrent_layers(K.layers)])

    model = check(functional(K, every, (None, 5)), frames(3, 8, 5, holes=True), backend="cpu")
    assert model.inputs[0].shape == (None, None, 5)
    assert {"lstm", "gru"} <= set(kinds(model))


def test_an_encoder_and_a_decoder(K):
    L = K.layers

    def network(source, target):
        embed = L.Embedding(9, 4, mask_zero=True)
        memory, *state = L.Bidirectional(L.LSTM(3, return_sequences=True, return_state=True))(
            embed(source)
        )
        start = [L.Concatenate()(state[::2]), L.Concatenate()(state[1::2])]
        y = L.LSTM(6, return_sequences=True)(embed(target), initial_state=start)
        context = L.Attention(use_scale=True)([y, memory])
        return L.TimeDistributed(L.Dense(9, "softmax"))(L.Concatenate()([y, context]))

    check(functional(K, network, (None,), (None,), dtype="int32"), [tokens(3, 8), tokens(3, 6)])


def test_a_stateful_model_streams(K):
    L = K.layers
    layers = [L.LSTM(7, stateful=True, return_sequences=True), L.GRU(4, stateful=True), L.Dense(2)]
    model = K.Sequential([K.Input((3, 5), batch_size=2), *layers])
    chunks = list(frames(4, 2, 3, 5))
    expected = [to_numpy(model(chunk)) for chunk in chunks]
    held = to_numpy(layers[0].states[0].numpy()).copy()
    stream = cellgate.Session(cellgate.from_keras(model)).stream()
    np.testing.assert_allclose([stream.run(chunk)[0] for chunk in chunks], expected, atol=1e-5)
    np.testing.assert_array_equal(layers[0].states[0].numpy(), held)


@pytest.mark.parametrize("steps", [slice(None, 10), slice(-8, None)])
def test_a_slice_that_takes_all_of_a_fixed_length_has_no_stream(K, steps):
    model = functional(K, lambda x: K.layers.GRU(3)(x[:, steps]), (8, 4))
    with pytest.raises(cellgate.UnsupportedError, match="fixes axis 1"):
        cellgate.Session(cellgate.from_keras(model), backend="reference").stream()


def test_only_the_stateful_layers_of_a_stateful_model_carry_on(K):
    L = K.layers
    both = L.Bidirectional(L.LSTM(4, stateful=True, return_sequences=True))
    model = K.Sequential(
        [K.Input((3, 5), batch_size=2), L.Conv1D(4, 2, padding="causal"), both, L.GRU(3)]
    )
    chunks, stream = list(frames(3, 2, 3, 5)), cellgate.Session(cellgate.from_keras(model)).stream()
    expected = [to_numpy(model(chunk)) for chunk in chunks]
    np.testing.assert_allclose([stream.run(chunk)[0] for chunk in chunks], expected, atol=1e-5)


def test_masks_pass_through_other_layers(K):
    L = K.layers

    def network(a, b):
        x, y = L.Masking()(a), L.Masking()(b)
        inner = K.Sequential([L.Dense(5), L.Dropout(0.5), L.LayerNormalization()])
        merges = (L.Add, L.Subtract, L.Multiply, L.Average, L.Maximum, L.Minimum, L.Concatenate)
        branches = [merge()([x, other]) for merge in merges for other in (y, b)]
        branches += [inner(x), L.TimeDistributed(L.Dense(2))(x), L.Conv1D(2, 1)(x), x * 2.0]
        branches += [L.Concatenate(1)([x, y]), L.AdditiveAttention()([x, y])]
        pooled = [L.GlobalAveragePooling1D()(branch) for branch in branches]
        query = L.Masking()(a)
        attended = L.MultiHeadAttention(2, 3)(query, L.Masking()(b))
        residual = L.GlobalAveragePooling1D()(L.Add()([query, attended]))
        return [*branches, *pooled, attended, residual]

    a = frames(3, 8, 5, holes=True)
    check(functional(K, network, (8, 5), (8, 5)), [a, a[::-1, ::-1] * 2])


def test_plain_layers(K):
    L = K.layers
    activations = "relu elu selu gelu swish mish softplus softsign hard_sigmoid softmax exponential"
    layers = [
        *map(L.Activation, activations.split()),
        L.Dense(3, L.LeakyReLU(0.1), use_bias=False),
        L.Dense(3, lambda x: x * x),
        L.EinsumDense("abc,cde->abde", (None, 2, 3), bias_axes="de"),
        L.ReLU(1.0, 0.1, 0.3),
        L.PReLU(shared_axes=[1]),
        L.ELU(0.5),
        L.Softmax(1),
        L.Conv1D(4, 3, 2, "same", groups=2, activation="relu"),
        L.Conv1D(4, 3, padding="causal", dilation_rate=2),
        L.DepthwiseConv1D(3, depth_multiplier=2),
        L.SeparableConv1D(4, 2, padding="same"),
        *(L.Conv1DTranspose(2, n, 3, mode) for n in (2, 4, 5) for mode in ("same", "valid")),
        *(L.Conv1DTranspose(2, n, 2, "same", output_padding=1) for n in (3, 4)),
        L.MaxPooling1D(3, 2, "same"),
        L.AveragePooling1D(2),
        L.GlobalMaxPooling1D(keepdims=True),
        L.BatchNormalization(),
        L.BatchNormalization(scale=False, center=False),
        L.LayerNormalization(center=False),
        L.GroupNormalization(2),
        L.UnitNormalization(),
        L.Normalization(mean=np.arange(6.0), variance=np.arange(1.0, 7)),
        L.Rescaling(0.5, 1),
        L.Permute((2, 1)),
        L.Reshape((-1, 3)),
        L.Flatten(),
        L.ZeroPadding1D((1, 2)),
        L.Cropping1D((2, 1)),
        L.UpSampling1D(2),
        L.SpatialDropout1D(0.5),
        L.TimeDistributed(K.Sequential([L.Reshape((3, 2)), L.Conv1D(2, 2), L.Flatten()])),
        K.Sequential([L.Reshape((-1, 3, 2)), L.Conv2D(2, 2), L.MaxPooling2D(), L.UpSampling2D()]),
        K.Sequential([L.GlobalAveragePooling1D(), L.RepeatVector(3)]),
    ]

    def network(x):
        pairs = [L.Dot(2, normalize=True), L.Dot((1, 1)), L.Attention(score_mode="concat")]
        attended = L.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
        return [*(layer(x) for layer in layers), *(layer([x, x]) for layer in pairs), attended]

    check(functional(K, network, (None, 6)), frames(2, 9, 6), frames(1, 12, 6))


UNARY = "abs exp tanh sigmoid square sin floor sign"


def test_functions(K):
    F = ops(K)

    def network(x):
        shared = [
            *(getattr(F, f)(x) for f in UNARY.split()),
            *(1 - x, x / 3, x**2, -x, x[:, -1], x[..., 1:5:2], F.maximum(x, 0.5)),
            F.where(x > 0, x, x * 2),
            F.cast(x * 5, "int32"),
            F.matmul(x, F.transpose(x, (0, 2, 1))),
            F.einsum("btf,bsf->bts", x, x),
            F.squeeze(F.expand_dims(x, 1), 1),
            F.reshape(x, (-1, 3)),
            F.stack([x, x], axis=1),
            *F.split(x, 2, axis=2),
            F.tile(x, (1, 2, 1)),
            F.pad(x, ((0, 0), (1, 2), (0, 0))),
            F.argmax(x, axis=1),
            F.cumsum(x, axis=1),
            F.zeros_like(x),
        ]
        if F is not getattr(K, "ops", None):
            rows = F.reshape(x, (F.shape(x)[0], -1))
            return [
                *shared,
                rows,
                F.reduce_mean(x, 1),
                F.concat([x, x], 1),
                F.nn.l2_normalize(x, 2),
            ]
        reductions = (F.sum, F.mean, F.max, F.min, F.prod, F.var, F.std, F.logsumexp)
        activations = (F.relu, F.gelu, F.silu, F.leaky_relu, F.log_softmax, F.hard_sigmoid)
        return [
            *shared,
            *(f(x, axis=1, keepdims=True) for f in reductions),
            *(f(x) for f in activations),
            K.activations.relu(x, threshold=-0.5),
            *(F.clip(x, 0, 1), F.flip(x, 1), F.roll(x, 2, 1), F.repeat(x, 2, 2), F.normalize(x)),
            *(F.take(x, [0, 3], axis=2), F.one_hot(F.argmax(x, 2), 6), F.moveaxis(x, 0, 2)),
            F.dot(x, np.ones((6, 2), "float32")),
        ]

    check(functional(K, network, (None, 6)), frames(2, 7, 6))


def test_subclasses_and_lambdas(K):
    L, F = K.layers, ops(K)

    class Pooling(L.Layer):
        def build(self, shape):
            self.w = self.add_weight(shape=(shape[-1], 1), name="w")

        def call(self, x, mask=None):
            scores = F.exp(F.matmul(x, self.w)) * F.expand_dims(F.cast(mask, "float32"), -1)
            return F.einsum("bto,btf->bf", scores, x)

    class Classifier(K.Model):
        def __init__(self):
            super().__init__()
            self.embed = L.Embedding(9, 4, mask_zero=True)
            self.lstm = L.LSTM(5, return_sequences=True)
            self.pool, self.half_ = Pooling(), L.Lambda(lambda x: x / 2)

        def call(self, x, training=False):
            y = self.embed(x)
            return {"score": self.half_(self.lstm(y, training=training)[:, -1]), "z": self.pool(y)}

    model = Classifier()
    with pytest.raises(cellgate.InputError, match="call it"):
        cellgate.from_keras(model)
    model(tokens(2, 8))
    calls = len(model.lstm._inbound_nodes)
    read = check(model, tokens(3, 8))
    assert "lstm" in kinds(read) and read.outputs[0].name == "score"
    assert len(model.lstm._inbound_nodes) == calls


def leaky_cell(K):
    class Leaky(K.layers.Layer):
        state_size = output_size = 4

        def build(self, shape):
            self.w = self.add_weight(shape=(shape[-1], 4), name="w")

        def call(self, x, states):
            h = states[0] * 0.5 + ops(K).matmul(x, self.w)
            return h * 2, [h]

    return Leaky()


@pytest.mark.parametrize("masking", [False, True])
def test_other_cells_run_as_loops(K, masking):
    def network(x):
        x = K.layers.Masking()(x) if masking else x
        own = K.layers.RNN(leaky_cell(K), return_sequences=True, go_backwards=True)
        both = K.layers.Bidirectional(K.layers.GRU(2, activation="selu", return_sequences=True))
        return [own(x), both(x), *K.layers.LSTM(3, activation="selu", return_state=True)(x)]

    cases = frames(2, 7, 5, holes=True), frames(3, 1, 5)
    check(functional(K, network, (None, 5)), *cases)


def test_a_stateful_loop_streams(K):
    own = K.layers.RNN(leaky_cell(K), stateful=True)
    model = K.Sequential([K.Input((None, 5), batch_size=2), own])
    stream = cellgate.Session(cellgate.from_keras(model), backend="reference").stream()
    for chunk in (frames(2, steps, 5) for steps in (3, 1, 4)):
        np.testing.assert_allclose(stream.run(chunk)[0], to_numpy(model(chunk)), atol=1e-5)


def test_convolutional_lstms(K):
    def network(x):
        options = {"return_sequences": True, "return_state": True}
        y, *state = K.layers.ConvLSTM2D(3, (2, 3), 2, "same", go_backwards=True, **options)(x)
        last = K.layers.ConvLSTM2D(3, 3, padding="same", dilation_rate=2, activation="relu")
        return [y, state[1], last(y, initial_state=state), K.layers.ConvLSTM1D(2, 2)(y[:, :, 0])]

    check(functional(K, network, (None, 5, 6, 2)), frames(2, 4, 5, 6, 2), frames(1, 2, 5, 6, 2))


def test_spectra(K):
    F = ops(K)

    def enhancer(x):
        z = F.signal.stft(x, 11, 5)
        size, phase = F.cast(F.abs(z), F.complex64), F.cast(F.math.angle(z), F.complex64)
        mixed = size * F.exp(1j * phase) / 2 + z, F.signal.stft(x, 12, 4, fft_length=14)
        y = F.signal.overlap_and_add(F.signal.frame(x, 10, 4), 3)
        return [y, *map(F.math.imag, mixed), F.math.real(F.complex(x, x) * F.complex(x, -x))]

    def network(x):
        parts = K.ops.rfft(K.ops.extract_sequences(x, 10, 4), 12)
        plain = K.ops.stft(x, 16, 4, 16, "hamming", center=False)
        return [*K.ops.stft(x, 12, 5, 16), *plain, *parts, K.ops.irfft(parts, 11)]

    check(functional(K, network if hasattr(K, "ops") else enhancer, (40,)), frames(2, 40))
    if not hasattr(K, "ops"):
        with pytest.raises(cellgate.UnsupportedError, match="complex"):
            cellgate.from_keras(functional(K, lambda x: F.signal.stft(x, 8, 4), (40,)))


def test_cropping_to_one_step_is_not_taken_for_the_last(K):
    def network(x):
        return K.layers.Cropping1D((7, 0))(K.layers.GRU(3, return_sequences=True)(x))

    assert check(functional(K, network, (8, 2)), frames(2, 8, 2)).inputs[0].shape[1] == 8


def test_names_and_dicts(K):
    a, b = K.Input((3,), name="left"), K.Input((3,), name="right")
    model = K.Model({"right": b, "left": a}, {"sum": a + b, "difference": a - b})
    read = check(model, {"left": frames(2, 3), "right": frames(2, 3) * 3})
    assert [x.name for x in read.inputs + read.outputs] == ["left", "right", "difference", "sum"]


def test_every_unsupported_layer_is_named(K):
    L = K.layers

    def network(x):
        y = L.Dropout(0.5, name="second")(L.RandomFlip()(x), training=True)
        return L.Discretization([0.0], name="third")(y)

    with pytest.raises(cellgate.UnsupportedError, match=r"(?s)RandomFlip.*third.*second.*training"):
        cellgate.from_keras(functional(K, network, (4, 3, 2)))


def test_a_layer_that_computes_otherwise_than_it_reads_is_refused(K):
    class Summing(K.layers.Average):
        def _merge_function(self, inputs):
            return inputs[0] + inputs[1]

    with pytest.raises(cellgate.UnsupportedError, match="does not compute"):
        cellgate.from_keras(functional(K, lambda x: Summing()([x, x]), (3,)))


def test_only_models_are_read(K):
    with pytest.raises(cellgate.InputError, match="Keras model"):
        cellgate.from_keras(K.layers.Dense(2))


def test_differences_of_unix_times(K):
    times = K.Input((None, 1), dtype="float64")
    model = K.Model(times, K.layers.LSTM(3)(times[:, 1:] - times[:, :-1]))
    x = 1.7e9 + np.abs(frames(2, 7, 1)).astype(float).cumsum(1)
    (y,) = cellgate.Session(cellgate.from_keras(model), backend="reference").run(x)
    np.testing.assert_allclose(y, to_numpy(model(x)), atol=1e-5)


def test_floor_division_is_that_of_each_version(K):
    given, x = K.Input((60,)), np.arange(-30, 30, dtype="float32")[None] / 10
    model = K.Model(given, given // 0.1)
    (y,) = cellgate.Session(cellgate.from_keras(model), backend="reference").run(x)
    np.testing.assert_array_equal(y, to_numpy(model(x)))


def test_a_squeezed_batch_of_one_row_is_right_or_refused(K):
    total = ops(K).sum if hasattr(K, "ops") else ops(K).reduce_sum

    def squeezed(axis):
        class Shares(K.layers.Layer):
            def call(self, y):
                y = ops(K).exp(ops(K).squeeze(y))
                return y / total(y, axis=axis, keepdims=True)

            def compute_output_shape(self, shape):
                return shape[:2]

        return functional(K, lambda x: Shares()(K.layers.Dense(1)(x)), (4, 3))

    model, row = squeezed(-1), frames(1, 4, 3)
    (found,) = cellgate.Session(check(model, frames(3, 4, 3))).run(row)
    np.testing.assert_allclose(found[0], to_numpy(model(row)), 1e-5)
    session = cellgate.Session(check(squeezed(0), frames(3, 4, 3)))
    with pytest.raises(cellgate.InputError, match="squeeze"):
        session.run(row)


def test_a_cell_with_an_initial_state_of_its_own(K):
    class Warm(K.layers.LSTMCell):
        def get_initial_state(self, inputs=None, batch_size=None, dtype=None):
            return [ops(K).ones((batch_size, 4)) * level for level in (0.3, -0.7)]

    check(functional(K, K.layers.RNN(Warm(4)), (None, 3)), frames(3, 2, 3), frames(1, 5, 3))


def test_a_stateful_layer_that_is_given_a_state(K):
    x = K.Input(batch_shape=(2, None, 3))
    y = K.layers.GRU(4, stateful=True)(x, initial_state=K.layers.Dense(4)(x[:, 0]))
    model = randomized(K.Model(x, y))
    stream = cellgate.Session(cellgate.from_keras(model), backend="reference").stream()
    for chunk in np.split(frames(2, 6, 3), 3, 1):
        np.testing.assert_allclose(stream.run(chunk)[0], to_numpy(model(chunk)), atol=1e-5)


def test_a_layer_that_writes_its_own_variable_is_refused_and_left_as_it_was(K):
    class Counter(K.layers.Layer):
        def build(self, shape):
            self.calls = self.add_weight(name="n", shape=(), initializer="zeros", trainable=False)

        def call(self, x):
            self.calls.assign_add(1.0)
            return x + self.calls * 0.001

    model = functional(K, Counter(), (None, 3))
    before = model.get_weights()
    with pytest.raises(cellgate.UnsupportedError, match="state"):
        cellgate.from_keras(model)
    assert model.get_weights() == before


def test_a_cell_takes_differences_of_unix_times_in_float64(K):
    class Gaps(K.layers.Layer):
        state_size = output_size = 1

        def call(self, time, states):
            return ops(K).tanh((time - states[0]) / 9), [time]

    x = K.Input((None, 1), dtype="float64")
    model = K.Model(x, K.layers.RNN(Gaps(dtype="float64"), True, dtype="float64")(x))
    times = 1.7e9 + np.abs(frames(2, 9, 1)).astype(float).cumsum(1)
    (y,) = cellgate.Session(cellgate.from_keras(model), backend="reference").run(times)
    np.testing.assert_allclose(y, np.tanh(np.diff(times, axis=1, prepend=0) / 9), atol=1e-5)


def test_the_type_of_a_reduction_applies_to_its_elements(K):
    if not hasattr(K, "ops"):
        pytest.skip("TensorFlow's reductions take no type")

    def forward(x):
        return K.ops.cumsum(x, 1, dtype="int32") + K.ops.prod(x, 1, True, dtype="int32")

    check(functional(K, forward, (4, 3)), frames(2, 4, 3) * 3)


def test_tensorflow_functions_that_share_a_name_with_others(K):
    if hasattr(K, "ops"):
        pytest.skip("only tf-keras makes layers of TensorFlow's functions")
    tf = ops(K)
    model = functional(K, lambda x: tf.compat.v1.where(x[:, 0] > 0, x, -x), (4,))
    check(model, np.float32([[1, 2, 3, 4], [-1, 2, 3, 4], [5, 6, 7, 8], [-5, 6, 7, 8]]))
    check(functional(K, lambda x: tf.math.is_nan(tf.experimental.numpy.log(x)), (4,)), frames(2, 4))
    with pytest.raises(cellgate.UnsupportedError, match="normalize"):
        cellgate.from_keras(functional(K, tf.linalg.normalize, (4,)))
