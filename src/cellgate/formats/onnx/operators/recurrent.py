"""`LSTM`, `GRU` and `RNN`, each of which becomes one of our layers for each direction."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....arithmetic.functions import Activation
from ....errors import ModelError, UnsupportedError
from ....graph import Array, Shape, Tensor, compose, dims
from ....graph.compose import apply
from ....graph.layers import Gate, Lstm, Recurrent
from ....graph.tensor import FLOAT32
from ....ops.cells import gru, rnn, split_gates
from ....ops.products import dynamic_weights
from ..builder import OnnxBuilder
from ..registry import Floats, Texts, choice, operator

LSTM_ORDER = ("input", "output", "forget", "cell")  # peepholes have the first three
GRU_ORDER = ("update", "reset", "candidate")

_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}

# Our name, and ONNX Runtime's defaults for the alpha and beta that the function takes.
_ACTIVATIONS: dict[str, tuple[str, tuple[float, ...]]] = {
    "relu": ("relu", ()),
    "tanh": ("tanh", ()),
    "sigmoid": ("sigmoid", ()),
    "affine": ("affine", (0.0, 0.0)),
    "leakyrelu": ("leaky_relu", (0.01,)),
    "thresholdedrelu": ("thresholded_relu", (0.0,)),
    "scaledtanh": ("scaled_tanh", (0.0, 0.0)),
    "hardsigmoid": ("hard_sigmoid", (0.2, 0.5)),
    "elu": ("elu", (1.0,)),
    "softsign": ("softsign", ()),
    "softplus": ("softplus", ()),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecurrentOptions:
    """The attributes that all three operators have."""

    activation_alpha: Floats = ()
    activation_beta: Floats = ()
    activations: Texts = ()
    clip: float = math.inf
    direction: str = "forward"
    hidden_size: int | None = None
    layout: bool = False  # batch first

    @property
    def reversals(self) -> tuple[bool, ...]:
        return choice("direction", self.direction, _DIRECTIONS)

    def functions(self, *usual: str) -> list[list[Activation]]:
        """The activations of each direction. `usual` is the default for one direction.

        Each activation that has an alpha or a beta takes the next one in that attribute's list.
        """
        count, directions = len(usual), len(self.reversals)
        names = self.activations or usual * directions
        if len(names) not in (count * directions, count * 2):
            raise ModelError(f"it has {len(names)} activations, but needs {count * directions}")
        given, found = (iter(self.activation_alpha), iter(self.activation_beta)), []
        for name in names:
            ours, defaults = choice("an activation", name.lower(), _ACTIVATIONS)
            found.append(Activation(ours, *map(next, given, defaults)))
        return [found[start : start + count] for start in range(0, count * directions, count)]

    def shared(self, reverse: bool) -> dict[str, Any]:
        """The options that every recurrent layer takes, by our layers' names."""
        if not self.clip > 0:
            raise ModelError(f"clip is {self.clip}, but needs to be positive")
        clip = self.clip if self.clip < np.finfo(FLOAT32).max else 0.0
        return {"time_major": not self.layout, "reverse": reverse, "gate_clip": clip}


@dataclasses.dataclass(frozen=True)
class _Weights:
    """One direction's parameters, each with a block of rows for each gate."""

    input: Tensor
    recurrent: Tensor
    input_bias: Array
    recurrent_bias: Array

    @property
    def bias(self) -> Array:
        total: Array = self.input_bias + self.recurrent_bias
        return total


def _parameter(b: OnnxBuilder, x: Tensor | None, role: str, shape: tuple[int, ...]) -> Array:
    array = b.constant(x, role) if x else np.zeros(shape, FLOAT32)
    if array.shape != shape or array.dtype != FLOAT32:
        raise ModelError(
            f"{role} is {array.dtype} {list(array.shape)}, but needs to be float {list(shape)}"
        )
    return array


def _sizes(x: Tensor, w: Shape, r: Shape, gates: int, options: RecurrentOptions) -> tuple[int, int]:
    """Check the shapes of W and R, and return the numbers of directions and of cells."""
    if not x.rank == len(w) == len(r) == 3:
        raise ModelError(f"X {list(x.shape)}, W {list(w)} and R {list(r)} need three axes each")
    directions, cells = len(options.reversals), options.hidden_size or dims.known(r[2])
    for role, shape, width in (("W", w, x.shape[2]), ("R", r, cells)):
        wanted = (directions, gates * cells, width)
        if cells < 1 or dims.shapes_differ(shape, wanted):
            raise ModelError(
                f"{role} has shape {list(shape)}, but {cells} cells need {list(wanted)}"
            )
    return directions, cells


def _weights(
    b: OnnxBuilder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    gates: int,
    options: RecurrentOptions,
) -> list[_Weights]:
    matrices = b.constant(w, "W"), b.constant(r, "R")
    directions, cells = _sizes(x, w.shape, r.shape, gates, options)
    biases = _parameter(b, bias, "B", (directions, 2 * gates * cells))
    return [
        _Weights(Tensor.of(own), Tensor.of(recurrent), *np.split(offsets, 2))
        for own, recurrent, offsets in zip(*matrices, biases, strict=True)
    ]


def _run(
    b: OnnxBuilder,
    layers: Sequence[Recurrent],
    x: Tensor,
    lengths: Tensor | None,
    states: Sequence[Tensor | None],
) -> tuple[Tensor, ...]:
    """Add a layer for each direction, and arrange the results as ONNX does.

    Y is [steps, directions, batch, cells] and a state is [directions, batch, cells]. With the batch
    first, they are [batch, steps, directions, cells] and [batch, directions, cells].
    """
    first, directions = layers[0], len(layers)
    axis = 0 if first.time_major else 1
    wanted = [first.batch(x), first.cells]
    wanted.insert(axis, directions)
    for name, state in zip(first.state_names, states, strict=True):
        if state and dims.shapes_differ(state.shape, tuple(wanted)):
            raise ModelError(
                f"initial_{name} has shape {list(state.shape)}, but {first.cells} cells need "
                f"{wanted}" + _PROJECTION_HINT * (name == "c")
            )
    results = [
        b.add(layer, x, *(s and compose.take(b, s, axis, index) for s in states), lengths)
        for index, layer in enumerate(layers)
    ]
    sequences, *finals = zip(*results, strict=True)
    joined = compose.concat(b, sequences, 2)
    shape = (*x.shape[:2], directions, first.cells)
    y = compose.unsqueeze(b, joined, 2) if directions == 1 else compose.reshape(b, joined, shape)
    lasts = [compose.stack(b, parts, axis) for parts in finals]
    if lengths:  # ONNX Runtime gives a row without steps zeros, not its initial state
        shape = (1, first.batch(x), 1) if first.time_major else (first.batch(x), 1, 1)
        empty = apply(b, "equal", compose.reshape(b, lengths, shape), 0)
        lasts = [
            last if _is_zero(b, state) else apply(b, "where", empty, 0, last)
            for last, state in zip(lasts, states, strict=True)
        ]
    return compose.transpose(b, y, (0, 2, 1, 3)) if first.time_major else y, *lasts


_PROJECTION_HINT = (
    ". PyTorch writes this for an LSTM with proj_size, and leaves the projection out, as ONNX's "
    "LSTM has none: use cellgate.from_torch on the module"
)


def _is_zero(b: OnnxBuilder, state: Tensor | None) -> bool:
    return state is None or ((data := b.source_of(state).data) is not None and not data.any())


def _lstms(
    b: OnnxBuilder,
    directions: list[_Weights],
    peepholes: Tensor | None,
    input_forget: bool,
    options: RecurrentOptions,
) -> list[Lstm]:
    cells, layers = directions[0].recurrent.sizes[1], []
    vectors = _parameter(b, peepholes, "P", (len(directions), 3 * cells))
    functions = options.functions("sigmoid", "tanh", "tanh")
    for weights, vector, (f, g, h), reverse in zip(
        directions, vectors, functions, options.reversals, strict=True
    ):
        gates = split_gates(LSTM_ORDER, weights.input, weights.recurrent, weights.bias)
        if vector.any():
            for name, peephole in zip(LSTM_ORDER, np.split(vector, 3), strict=False):
                gates[name] = gates[name].replace(peephole=peephole)
        if input_forget:
            gates["forget"] = _complement_gate(gates.pop("input"), f)
        own = {"gate_activation": f, "activation": g, "output_activation": None if h == g else h}
        layers.append(Lstm.from_gates(gates, **own, **options.shared(reverse)))
    return layers


def _complement_gate(gate: Gate, function: Activation) -> Gate:
    """The gate that gives 1 minus this one.

    With coupled gates ONNX derives the forget gate from the input gate, and our layer does the
    reverse.
    """
    straight = function.name in ("hard_sigmoid", "affine") and function.beta == 0.5
    if function.name != "sigmoid" and not straight:
        raise UnsupportedError(f"input_forget is not supported with {function.name} gates")
    return gate.map_parameters(lambda p: Tensor.of(-p.array, p.quantization))


@operator("LSTM", RecurrentOptions)
def lstm(
    b: OnnxBuilder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: bool = False,
    options: RecurrentOptions,
) -> tuple[Tensor, ...]:
    layers = _lstms(b, _weights(b, x, w, r, bias, 4, options), peepholes, input_forget, options)
    return _run(b, layers, x, lengths, (h, c))


@operator("com.microsoft.DynamicQuantizeLSTM", RecurrentOptions)
def dynamic_lstm(
    b: OnnxBuilder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    h: Tensor | None,
    c: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    *,
    input_forget: bool = False,
    options: RecurrentOptions,
) -> tuple[Tensor, ...]:
    """W and R are transposed, with a scale for each direction or for each of its columns."""
    w, r = (compose.transpose(b, matrix, (0, 2, 1)) for matrix in (w, r))
    scales = [b.constant(p, "a scale or zero point") for p in (w_scale, w_zero, r_scale, r_zero)]
    stored = _weights(b, x, w, r, bias, 4, options)
    if any(array.shape[:1] != (len(stored),) for array in scales):
        raise ModelError(f"scales and zero points need a first axis of {len(stored)}")
    directions = []
    for weights, *own in zip(stored, *scales, strict=True):
        pair = [
            dynamic_weights(weights.input.array, *own[:2]),
            dynamic_weights(weights.recurrent.array, *own[2:]),
        ]
        directions.append(dataclasses.replace(weights, input=pair[0], recurrent=pair[1]))
    return _run(b, _lstms(b, directions, peepholes, input_forget, options), x, lengths, (h, c))


@operator("GRU", RecurrentOptions)
def gated_unit(
    b: OnnxBuilder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    linear_before_reset: bool = False,
    options: RecurrentOptions,
) -> tuple[Tensor, ...]:
    directions, layers = _weights(b, x, w, r, bias, 3, options), []
    functions = options.functions("sigmoid", "tanh")
    for weights, (f, g), reverse in zip(directions, functions, options.reversals, strict=True):
        apart = (weights.input_bias, weights.recurrent_bias)
        layer = gru(
            GRU_ORDER,
            weights.input,
            weights.recurrent,
            *(apart if linear_before_reset else (weights.bias,)),
            gate_activation=f,
            activation=g,
            **options.shared(reverse),
        )
        layers.append(layer)
    return _run(b, layers, x, lengths, (h,))


@operator("RNN", RecurrentOptions)
def simple_rnn(
    b: OnnxBuilder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    options: RecurrentOptions,
) -> tuple[Tensor, ...]:
    directions, functions = _weights(b, x, w, r, bias, 1, options), options.functions("tanh")
    layers = [
        rnn(weights.input, weights.recurrent, weights.bias, activation=f, **options.shared(reverse))
        for weights, (f,), reverse in zip(directions, functions, options.reversals, strict=True)
    ]
    return _run(b, layers, x, lengths, (h,))
