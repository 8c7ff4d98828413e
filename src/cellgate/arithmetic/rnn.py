"""The equation of the float simple RNN. The integer one is in `decomposed`."""

from __future__ import annotations

from dataclasses import dataclass

from .cell import F32, Cell, Phase, Product, Row, Stage, Vector, clipped
from .functions import Activation


@dataclass(frozen=True, kw_only=True)
class RnnCell(Cell):
    activation: Activation
    gate_clip: bool = False

    @property
    def gates(self) -> tuple[str, ...]:
        return ("candidate",)

    @property
    def vectors(self) -> dict[str, Vector]:
        return {"h": Vector(F32)}

    @property
    def phases(self) -> tuple[Phase, ...]:
        return Product("h", self.gates), Stage(self._update)

    def _update(self, row: Row) -> None:
        total = row.input("candidate") + row.product("candidate")
        if self.gate_clip:
            total = clipped(row, total, "gate_clip")
        row.set("h", row.observe("candidate", self.activation(row.lanes, total)))
