"""The equations of the float GRU. The integer one is in `decomposed`."""

from __future__ import annotations

from dataclasses import dataclass

from .cell import F32, Cell, Phase, Product, Row, Stage, Vector, clipped
from .functions import Activation
from .primitives import Value


@dataclass(frozen=True, kw_only=True)
class GruCell(Cell):
    reset_after: bool  # the reset gate scales the candidate's recurrent product, not h
    activation: Activation
    gate_activation: Activation
    gate_clip: bool = False

    @property
    def gates(self) -> tuple[str, ...]:
        return ("update", "reset", "candidate")

    @property
    def vectors(self) -> dict[str, Vector]:
        return {name: Vector(F32) for name in (("h",) if self.reset_after else ("h", "reset h"))}

    @property
    def phases(self) -> tuple[Phase, ...]:
        if self.reset_after:
            return Product("h", self.gates), Stage(self._update)
        first, second = Product("h", self.gates[:2]), Product("reset h", self.gates[2:])
        return first, Stage(self._reset), second, Stage(self._update)

    def _gate(self, row: Row, gate: str, recurrent: Value) -> Value:
        total = row.input(gate) + recurrent
        if self.gate_clip:
            total = clipped(row, total, "gate_clip")
        activation = self.activation if gate == "candidate" else self.gate_activation
        return row.observe(gate, activation(row.lanes, total))

    def _reset(self, row: Row) -> None:
        row.set("reset h", self._gate(row, "reset", row.product("reset")) * row.get("h"))

    def _update(self, row: Row) -> None:
        recurrent = row.product("candidate")
        if self.reset_after:
            recurrent = recurrent * self._gate(row, "reset", row.product("reset"))
        candidate = self._gate(row, "candidate", recurrent)
        update = self._gate(row, "update", row.product("update"))
        row.set("h", candidate + update * (row.get("h") - candidate))
