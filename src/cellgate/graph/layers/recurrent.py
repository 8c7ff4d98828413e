"""What recurrent layers share (gates, sequences and state), and those whose only state is h."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, TypeVar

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
    scale: float | None = None  # of the gate's int16 sum before an int8 layer normalizes it


@dataclass(frozen=True, eq=False, kw_only=True)
class Recurrent(Layer):
    """Takes (x, *initial state, valid) and gives (y, *final state). Only x is required.

    x is one step [batch, inputs], or a sequence [batch, steps, inputs] ([steps, batch, inputs] if
    `time_major`). Each state is [batch, width], and starts at zero if it is None.

    `valid` is a length for each row, or a bool mask shaped like x without its last axis. At a step
    that is not valid the state stays, and y is zero, or the state if `hold_output`.

    `reverse` runs from the last step to the first, and leaves each result at its input's time.
    """

    state_names: ClassVar[tuple[str, ...]]

    time_major: bool = False
    reverse: bool = False
    hold_output: bool = False
    stateful: bool = False  # its source keeps the state between calls, and takes each chunk alone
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
        """For an input of this type, whatever its shape."""

    def _sequence_problems(self, x: Tensor, *rest: Tensor | None) -> Iterator[str]:
        if x.rank not in (2, 3):
            yield f"the input has shape {list(x.shape)}, but needs two or three axes"
            return
        yield from expect("the input", x, (*x.shape[:-1], self.input_size), scaled=True)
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
        cells, inputs, outputs, real = (
            self.cells,
            self.input_size,
            self.output_size,
            FLOAT32 in bias,
        )
        if min(cells, inputs, outputs) < 1:
            yield f"{cells} cells, {inputs} inputs and {outputs} outputs: none may be 0"
        for name, gate in self.gates.items():
            for role, tensor, shape in (
                ("input weights", gate.input, (cells, inputs)),
                ("recurrent weights", gate.recurrent, (cells, outputs)),
            ):
                label = f"{name} gate: {role}"
                yield from expect(label, tensor, shape, matrices, scaled=True, per_channel=real)
            yield from expect(f"{name} gate: bias", gate.bias, (cells,), bias, scaled=real)

    def _option_problems(self) -> Iterator[str]:
        for name, value in vars(self).items():
            if isinstance(value, Activation) and value.name not in ACTIVATIONS:
                yield f"{name} is {value.name!r}, but needs to be one of {', '.join(ACTIVATIONS)}"
            elif name.endswith("_clip") and not value >= 0:
                yield f"{name} is {value}, but needs to be 0 (none) or more"


@dataclass(frozen=True, eq=False, kw_only=True)
class SingleState(Recurrent):
    """A float layer without a cell state."""

    arity = (1, 3)
    state_names = ("h",)

    @property
    def recurrent_biases(self) -> dict[str, Tensor | None]:
        """By gate, what is added to the product with h."""
        return {}

    def states(self, x: Tensor) -> tuple[Tensor]:
        return (Tensor((self.batch(x), self.cells), FLOAT32),)

    def _parameter_problems(self, x: Tensor) -> Iterator[str]:
        yield from expect("the input", x, dtypes=(FLOAT32,))
        yield from self._gate_problems(REAL_STORAGE, REAL_STORAGE)
        for name, gate in self.gates.items():
            if bias := self.recurrent_biases.get(name):
                yield from expect(f"{name}_bias", bias, (self.cells,), REAL_STORAGE)
            if gate.peephole or gate.norm:
                yield f"{name} gate: only an LSTM has peepholes and layer norm"

    def outputs(self, x: Tensor, *rest: Tensor | None) -> tuple[Tensor, ...]:
        return (Tensor((*x.shape[:-1], self.cells), FLOAT32), *self.states(x))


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
    """

    kind = "gru"

    update_gate: Gate
    reset_gate: Gate
    candidate_gate: Gate
    candidate_bias: Tensor | None = None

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
