"""What recurrent layers share (gates, sequences and state), and those whose only state is h."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from ...arithmetic.decomposed import CLAMPING, GATE_ACTIVATIONS, SQUASHING
from ...arithmetic.functions import ACTIVATIONS, Activation
from ..dims import Dim
from ..tensor import BOOL, FLOAT16, FLOAT32, INT8, INT16, INT32, INT64, DType, Quantization, Tensor
from .base import Layer, Parameters, expect, remembered

T = TypeVar("T")
TANH, SIGMOID = Activation("tanh"), Activation("sigmoid")

# How a float layer's parameters may be stored. int8 matrices make it "dynamic".
REAL_STORAGE = (FLOAT32, FLOAT16, INT16, INT8)


@dataclass(frozen=True, eq=False, kw_only=True)
class Gate(Parameters):
    input: Tensor  # [cells, inputs]
    recurrent: Tensor  # [cells, outputs]
    bias: Tensor  # [cells]
    peephole: Tensor | None = None  # [cells]
    norm: Tensor | None = None  # [cells], the weights of layer norm
    scale: float | None = None  # of the gate's int16 sum, in a decomposed layer or before a norm


@dataclass(frozen=True, eq=False, kw_only=True)
class Recurrent(Layer):
    """Takes (x, *initial state, valid) and gives (y, *final state). Only x is required.

    x is one step [batch, inputs], or a sequence [batch, steps, inputs] ([steps, batch, inputs] if
    `time_major`). Each state is [batch, width], and starts at zero if it is None.

    `valid` is a length for each row, or a bool mask shaped like x without its last axis. At a step
    that is not valid the state stays, and y is zero, or the state if `hold_output`.

    `reverse` runs from the last step to the first, and leaves each result at its input's time.
    """

    time_major: bool = False
    reverse: bool = False
    hold_output: bool = False
    stateful: bool = False  # its source keeps the state between calls, and takes each chunk alone
    variable_tensors: bool = False  # it counts as stateful once the model has any other state
    activation: Activation = TANH  # of the candidate; a name will do
    gate_activation: Activation = SIGMOID
    gate_clip: float = 0.0  # bounds each gate's sum before its activation; 0 is no clip
    symmetric: bool = False  # how float rows are quantized for int8 matrices

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in list(vars(self).items()):
            if name.endswith("activation") and isinstance(value, str):
                object.__setattr__(self, name, Activation(value))

    @property
    @abstractmethod
    def state_names(self) -> tuple[str, ...]: ...

    @property
    @abstractmethod
    def decomposed(self) -> bool:
        """Whether it is an integer layer that is defined by standard operators, not a fused one."""

    @property
    def recurrent_biases(self) -> dict[str, Tensor | None]:
        """Each gate's bias on its product with h."""
        return {}

    def activation_of(self, gate: str) -> Activation:
        return self.activation if gate in ("candidate", "cell") else self.gate_activation

    @property
    @abstractmethod
    def gates(self) -> dict[str, Gate]:
        """The gates that exist, by name."""

    @abstractmethod
    def states(self, x: Tensor) -> tuple[Tensor, ...]:
        """New tensors that describe the state for this input, in the order of `state_names`."""

    @remembered
    def _size(self, role: str, axis: int) -> int:
        """What most gates say, so that a message blames the odd one out."""
        shapes = [getattr(gate, role).sizes for gate in self.gates.values()]
        found = [shape[axis] if axis < len(shape) else 0 for shape in shapes]
        return int(max(found, key=found.count, default=0))

    @property
    def cells(self) -> int:
        return self._size("input", 0)

    @property
    def input_size(self) -> int:
        return self._size("input", 1)

    @property
    def output_size(self) -> int:
        return self.cells

    def batch(self, x: Tensor) -> Dim:
        return x.shape[1] if x.rank == 3 and self.time_major else x.shape[0]

    def steps(self, x: Tensor) -> Dim:
        return 1 if x.rank == 2 else x.shape[0 if self.time_major else 1]

    def operands(self, inputs: tuple[T | None, ...]) -> tuple[T | None, ...]:
        """The inputs after x, with None for those left out: (*state, valid)."""
        return (*inputs[1:], *[None] * (len(self.state_names) + 2 - len(inputs)))

    def problems(self, x: Tensor, *rest: Tensor | None) -> Iterator[str]:
        yield from self._sequence_problems(x, *rest)
        yield from self._own_problems(x.dtype, x.quantization)

    @remembered
    def _own_problems(self, dtype: DType, quantization: Quantization | None) -> list[str]:
        return [
            *self._option_problems(),
            *self._parameter_problems(Tensor((), dtype, quantization)),
        ]

    @abstractmethod
    def _parameter_problems(self, x: Tensor) -> Iterator[str]:
        """What is wrong with the parameters for an input of this type, whatever its shape."""

    def _sequence_problems(self, x: Tensor, *rest: Tensor | None) -> Iterator[str]:
        if x.rank not in (2, 3):
            yield f"the input has shape {list(x.shape)}, but needs two or three axes"
            return
        yield from expect("the input", x, (*x.shape[:-1], self.input_size), scaled=True)
        if len(rest) > len(self.state_names) + 1:
            yield f"this {self.kind} layer cannot take {1 + len(rest)} inputs"
            return
        *given, valid = self.operands((x, *rest))
        for name, state, wanted in zip(self.state_names, given, self.states(x), strict=True):
            if state is not None:
                yield from expect(f"state {name}", state, wanted.shape, (wanted.dtype,))
                if state.quantization not in (None, wanted.quantization):
                    yield f"state {name} has {state.quantization}, but needs {wanted.quantization}"
        if valid is not None and valid.dtype == BOOL:
            yield from expect("the mask", valid, x.shape[:-1])
        elif valid is not None:
            yield from expect("lengths", valid, (self.batch(x),), (INT32, INT64))

    def _gate_problems(self, matrices: tuple[DType, ...], bias: tuple[DType, ...]) -> Iterator[str]:
        cells, inputs, outputs = self.cells, self.input_size, self.output_size
        real = FLOAT32 in bias
        by_row = real or self.decomposed
        if min(cells, inputs, outputs) < 1:
            yield f"{cells} cells, {inputs} inputs and {outputs} outputs: none may be 0"
        for name, gate in self.gates.items():
            for role, tensor, shape in (
                ("input weights", gate.input, (cells, inputs)),
                ("recurrent weights", gate.recurrent, (cells, outputs)),
            ):
                label = f"{name} gate: {role}"
                yield from expect(label, tensor, shape, matrices, scaled=True, per_channel=by_row)
            for role, vector in (
                (f"{name} gate: bias", gate.bias),
                (f"{name}_bias", self.recurrent_biases.get(name)),
            ):
                if vector:
                    yield from expect(
                        role, vector, (cells,), bias, scaled=real, per_channel=self.decomposed
                    )

    def decomposition_problems(self) -> Iterator[str]:
        """Why a layer of this structure has no decomposed integer form."""
        for role, function in vars(self).items():
            if not isinstance(function, Activation):
                continue
            known = GATE_ACTIVATIONS if role == "gate_activation" else (*SQUASHING, *CLAMPING)
            if function.name not in known:
                yield f"there is no integer {function.name} as its {role.replace('_', ' ')}"
            elif function.name == "hard_sigmoid" and not (
                abs(function.alpha) <= 1 and 0 <= function.beta <= 1
            ):
                yield "an integer hard sigmoid needs a slope within ±1 and an offset from 0 to 1"

    def _decomposed_problems(self, x: Tensor) -> Iterator[str]:
        yield from expect("the input", x, dtypes=(INT8, INT16))
        yield from self.decomposition_problems()
        yield from self._gate_problems((INT8,), (INT32,))
        states = self.states(x.like((1, self.input_size)))
        for name, state in zip(self.state_names, states, strict=True):
            yield from expect(f"state {name}", state)
        weights = [w for gate in self.gates.values() for w in (gate.input, gate.recurrent)]
        if any(t.zero_point for t in (*weights, *(t for t in (x, *states) if t.dtype == INT16))):
            yield "its weights and its int16 values need zero points of 0"
        for name, gate in self.gates.items():
            most = 1 if self.activation_of(name).name in SQUASHING else math.inf
            if not 2**-25 < (gate.scale or 0) < most:
                yield f"{name} gate: its sum needs a scale between 2**-25 and {most}"

    def _option_problems(self) -> Iterator[str]:
        for name, value in vars(self).items():
            if isinstance(value, Activation) and value.name not in ACTIVATIONS:
                yield f"{name} is {value.name!r}, but needs to be one of {', '.join(ACTIVATIONS)}"
            elif name.endswith("_clip") and not value >= 0:
                yield f"{name} is {value}, but needs to be 0 (none) or more"


@dataclass(frozen=True, eq=False, kw_only=True)
class SingleState(Recurrent):
    """A layer whose output is its whole state.

    The type of x chooses the arithmetic: float32, int8 or int16. An integer layer has int8 weights,
    int32 biases, a `Gate.scale` for each gate, and in `output` the scale of h and y.
    """

    arity = (1, 3)

    output: Quantization | None = None

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("h",)

    @property
    def decomposed(self) -> bool:
        return self.output is not None

    def states(self, x: Tensor) -> tuple[Tensor, ...]:
        dtype = x.dtype if self.output else FLOAT32
        return (Tensor((self.batch(x), self.cells), dtype, self.output),)

    def _parameter_problems(self, x: Tensor) -> Iterator[str]:
        if self.decomposed:
            yield from self._decomposed_problems(x)
        elif x.dtype in (INT8, INT16):
            yield f"the input is {x.dtype}, but the output has no scale"
        else:
            yield from expect("the input", x, dtypes=(FLOAT32,))
            yield from self._gate_problems(REAL_STORAGE, REAL_STORAGE)
        for name, gate in self.gates.items():
            if gate.peephole or gate.norm:
                yield f"{name} gate: only an LSTM has peepholes and layer norm"

    def outputs(self, x: Tensor, *rest: Tensor | None) -> tuple[Tensor, ...]:
        states = self.states(x)
        return (states[0].like((*x.shape[:-1], self.cells)), *states)


@dataclass(frozen=True, eq=False, kw_only=True)
class Rnn(SingleState):
    """h = activation(W x + U h + b)."""

    kind = "rnn"

    candidate_gate: Gate

    @property
    def gates(self) -> dict[str, Gate]:
        return {"candidate": self.candidate_gate}


@dataclass(frozen=True, eq=False, kw_only=True)
class Gru(SingleState):
    """h = (1 - update) * candidate + update * h.

    With `candidate_bias`, the reset gate scales the candidate's recurrent product plus that bias
    (PyTorch, Keras, ONNX's `linear_before_reset`). Without, it scales h before the product.

    An int8 layer takes (x, h, c, valid) and gives (y, h, c), as an LSTM does. Its real state is c,
    in int16 with the scale `state`, and h is that state rounded to int8.
    """

    kind = "gru"
    arity = (1, 4)

    update_gate: Gate
    reset_gate: Gate
    candidate_gate: Gate
    candidate_bias: Tensor | None = None
    state: Quantization | None = None

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("h", "c") if self.state else ("h",)

    def states(self, x: Tensor) -> tuple[Tensor, ...]:
        (h,) = super().states(x)
        return (h, Tensor(h.shape, INT16, self.state)) if self.state else (h,)

    def _parameter_problems(self, x: Tensor) -> Iterator[str]:
        yield from super()._parameter_problems(x)
        if bool(self.state) != (x.dtype == INT8):
            yield "an int8 GRU needs a scale for its int16 state, and no other GRU has one"

    @property
    def gates(self) -> dict[str, Gate]:
        return {
            "update": self.update_gate,
            "reset": self.reset_gate,
            "candidate": self.candidate_gate,
        }

    @property
    def recurrent_biases(self) -> dict[str, Tensor | None]:
        return {"candidate": self.candidate_bias}
