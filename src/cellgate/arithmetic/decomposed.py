"""The integer cells that no runtime has a fused kernel for, decomposed into standard operators.

These are the GRU, the simple RNN, and the LSTM with activations other than sigmoid and tanh. Each
method of `Operators` is an int16 operator that LiteRT and TFLite Micro compute with the same bits.
The cells use nothing else, so a saved file can hold the same steps. docs/arithmetic.md derives
the forms used here.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from . import micro
from .cell import I16, I32, Cell, Phase, Product, Row, Stage, Vector
from .primitives import NarrowMultiplier, Value

SQUASHING = ("sigmoid", "tanh", "hard_sigmoid")  # these give Q0.15
GATE_ACTIVATIONS = ("sigmoid", "hard_sigmoid")  # these give [0, 1)
# The other activations only clamp, and so keep the scale of their input.
CLAMPING = {
    "identity": (-np.inf, np.inf),
    "relu": (0.0, np.inf),
    "relu6": (0.0, 6.0),
    "relu_n1_to_1": (-1.0, 1.0),
}
LOWEST, HIGHEST = -(2**15), 2**15 - 1  # of int16


class Operators:
    """The operators on one row. Values are held in int32 lanes, and names select constants."""

    def __init__(self, row: Row, cell: DecomposedCell) -> None:
        self.row, self.cell, self.lanes = row, cell, row.lanes

    def get(self, name: str) -> Value:
        return self.lanes.cast(self.row.get(name), I32)

    def set(self, name: str, value: Value) -> None:
        self.row.set(name, self.lanes.cast(value, self.cell.vectors[name].dtype))

    def input_product(self, gate: str) -> Value:
        """FULLY_CONNECTED of x, to the scale of the gate's sum."""
        return self._rescaled(f"{gate}.input", self.row.input(gate))

    def recurrent_product(self, gate: str) -> Value:
        """FULLY_CONNECTED of h, to the same scale."""
        return self._rescaled(f"{gate}.recurrent", self.row.product(gate))

    def add(self, a: Value, b: Value) -> Value:
        """ADD of two values that have one scale."""
        return self._saturated(a + b)

    def multiply(self, gate: Value, x: Value) -> Value:
        """MUL by a gate in Q0.15, which keeps the scale of x. This equals M(gate * x; 2**-15)."""
        product = gate * x
        return (product + ((product >> 31) * 2 + (2**14 + 1))) >> 15

    def multiply_complement(self, gate: Value, x: Value) -> Value:
        """(1 - gate) * x, as a MUL and a SUB, which cannot overflow."""
        return x - self.multiply(gate, x)

    def clamp(self, name: str, x: Value) -> Value:
        """MAXIMUM and MINIMUM."""
        return self.lanes.clamp(x, *(self.row.constant(f"{name}.{end}") for end in ("low", "high")))

    def activate(self, name: str, function: str, x: Value) -> Value:
        """LOGISTIC or TANH; a MUL and an ADD for the hard sigmoid; or a clamp."""
        lanes, constant = self.lanes, self.row.constant
        if function in CLAMPING:
            return x if function == "identity" else self.clamp(name, x)
        if function == "hard_sigmoid":
            by = NarrowMultiplier(*self.row.multiplier(name))
            sloped = self._saturated(lanes.rescale(x * constant(f"{name}.slope"), by))
            return lanes.clamp(sloped + constant(f"{name}.offset"), 0, HIGHEST)
        squash = micro.tanh if function == "tanh" else micro.sigmoid
        numbers = constant(f"{name}.multiplier"), constant(f"{name}.shift")
        return lanes.cast(squash(lanes, self.row.table("sigmoid"), x, *numbers), I32)

    def requantize(self, name: str, x: Value) -> Value:
        """QUANTIZE to another scale, and perhaps to int8."""
        if name not in self.cell.requantized:
            return x
        scaled = self.lanes.rescale(x, NarrowMultiplier(*self.row.multiplier(name)))
        return self.clamp(name, scaled + self.row.constant(f"{name}.zero"))

    def _rescaled(self, name: str, sums: Value) -> Value:
        """For a multiplier in [2**-17, 1), `micro.rescale_wide` is a single high product."""
        return self._saturated(self.lanes.high_product(sums, self.row.constant(name)))

    def _saturated(self, x: Value) -> Value:
        return self.lanes.clamp(x, LOWEST, HIGHEST)


@dataclass(frozen=True, kw_only=True)
class DecomposedCell(Cell):
    dtype: str  # of x and h: int8 or int16
    activation: str
    gate_activation: str
    gate_clip: bool
    requantized: tuple[str, ...]  # the conversions whose two scales differ
    operators: Callable[[Row, DecomposedCell], Operators] = Operators  # or those that write a file

    tables = ("sigmoid",)

    def _stage(self, run: Callable[[Operators], None]) -> Stage:
        return Stage(lambda row: run(self.operators(row, self)))

    def _gate(self, ops: Operators, gate: str, recurrent: Value | None = None) -> Value:
        recurrent = ops.recurrent_product(gate) if recurrent is None else recurrent
        total = ops.add(ops.input_product(gate), recurrent)
        if self.gate_clip:
            total = ops.clamp(f"{gate}.clip", total)
        function = self.activation if gate in ("candidate", "cell") else self.gate_activation
        return ops.row.observe(gate, ops.activate(gate, function, total))

    def _gates(self, ops: Operators, *gates: str) -> list[Value]:
        return ops.lanes.together(*(partial(self._gate, ops, gate) for gate in gates))


@dataclass(frozen=True, kw_only=True)
class DecomposedRnn(DecomposedCell):
    gates = ("candidate",)

    @property
    def vectors(self) -> dict[str, Vector]:
        return {"h": Vector(np.dtype(self.dtype))}

    @property
    def phases(self) -> tuple[Phase, ...]:
        return Product("h", self.gates), self._stage(self._update)

    def _update(self, ops: Operators) -> None:
        ops.set("h", ops.requantize("h", self._gate(ops, "candidate")))


@dataclass(frozen=True, kw_only=True)
class DecomposedGru(DecomposedCell):
    """The state is int16, since a slow unit changes by less than an int8 step at a time.

    With int8 activations the state is therefore "c", and "h" is that state rounded to int8.
    """

    reset_after: bool  # the reset gate scales the candidate's recurrent product, not h

    gates = ("update", "reset", "candidate")

    @property
    def state(self) -> str:
        return "h" if self.dtype == "int16" else "c"

    @property
    def vectors(self) -> dict[str, Vector]:
        multiplied = ("h",) if self.reset_after else ("h", "reset h")
        return dict.fromkeys(multiplied, Vector(np.dtype(self.dtype))) | {self.state: Vector(I16)}

    @property
    def phases(self) -> tuple[Phase, ...]:
        if self.reset_after:
            return Product("h", self.gates), self._stage(self._update)
        first, second = Product("h", self.gates[:2]), Product("reset h", self.gates[2:])
        return first, self._stage(self._reset), second, self._stage(self._update)

    def _reset(self, ops: Operators) -> None:
        kept = ops.multiply(self._gate(ops, "reset"), ops.get(self.state))
        ops.set("reset h", ops.requantize("h", kept))

    def _update(self, ops: Operators) -> None:
        if self.reset_after:
            update, reset = self._gates(ops, "update", "reset")
            recurrent = ops.multiply(reset, ops.recurrent_product("candidate"))
            candidate = self._gate(ops, "candidate", recurrent)
        else:
            update, candidate = self._gates(ops, "update", "candidate")
        added = ops.requantize("added", ops.multiply_complement(update, candidate))
        state = ops.add(ops.multiply(update, ops.get(self.state)), added)
        ops.set(self.state, state)
        if self.state != "h":
            ops.set("h", ops.requantize("h", state))


@dataclass(frozen=True, kw_only=True)
class DecomposedLstm(DecomposedCell):
    output_activation: str
    cell_clip: bool

    gates = ("input", "forget", "cell", "output")

    @property
    def vectors(self) -> dict[str, Vector]:
        return {"h": Vector(np.dtype(self.dtype)), "c": Vector(I16)}

    @property
    def phases(self) -> tuple[Phase, ...]:
        return Product("h", self.gates), self._stage(self._update)

    def _update(self, ops: Operators) -> None:
        input_gate, forget, candidate, output_gate = self._gates(ops, *self.gates)
        added = ops.requantize("added", ops.multiply(input_gate, candidate))
        c = ops.add(ops.multiply(forget, ops.get("c")), added)
        c = ops.clamp("c.clip", c) if self.cell_clip else c
        ops.set("c", c)
        activated = ops.activate("c", self.output_activation, c)
        ops.set("h", ops.requantize("h", ops.multiply(output_gate, activated)))
