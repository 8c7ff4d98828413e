"""The equations of TFLite Micro's LSTM, with int8 or int16 activations."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce
from operator import add

from . import micro
from .cell import I8, I16, I32, I64, Row, clipped
from .lstm import LstmCell
from .primitives import Multiplier, Value

_ONE_IN_Q15 = Multiplier(2**30, 0, 14)


@dataclass(frozen=True, kw_only=True)
class MicroLstm(LstmCell):
    """Each product is rescaled and narrowed to int16 by itself, and int16 sums saturate."""

    cell_exponent: int  # c has scale 2**this

    tables = ("sigmoid",)

    def _activate(self, row: Row, gate: str, argument: Value) -> Value:
        activation = micro.tanh if gate == "cell" else micro.sigmoid
        return row.observe(gate, activation(row.lanes, row.table("sigmoid"), argument))

    def _update(self, row: Row) -> None:
        lanes = row.lanes
        input_gate, forget, candidate = (
            self._activate(row, gate, self._sum(row, gate)) for gate in ("input", "forget", "cell")
        )
        kept = _product(row, forget, row.get("c"), _ONE_IN_Q15)  # fits int16: the gate is below 1
        added = _product(row, input_gate, candidate, row.multiplier("c"))
        c = lanes.add_saturating(lanes.cast(kept, I16), lanes.saturate(added, I16))
        row.set("c", clipped(row, c, "cell_clip") if self.cell_clip else c)

    def _output(self, row: Row) -> None:
        lanes, left = row.lanes, self.cell_exponent + 12  # brings c to Q3.12
        scale = 3 << max(left, 0), max(-left, 0)
        squash = partial(micro.tanh, lanes, row.table("sigmoid"), row.get("c"), *scale)
        gate, squashed = self._output_gate(row, squash)
        h = _product(row, gate, squashed, row.multiplier("h"))
        row.set("h", lanes.saturate(h + row.constant("h.zero"), self._types[0]))


def _product(row: Row, a: Value, b: Value, by: Multiplier) -> Value:
    return row.lanes.rescale(row.lanes.cast(a, I32) * row.lanes.cast(b, I32), by)


@dataclass(frozen=True, kw_only=True)
class MicroInt8Lstm(MicroLstm):
    _types = (I8, I16)

    def input_term(self, row: Row, gate: str, product: Value) -> Value:
        return row.lanes.saturate(row.lanes.rescale(product, row.multiplier(f"{gate}.input")), I16)

    def _sum(self, row: Row, gate: str) -> Value:
        lanes = row.lanes
        recurrent = lanes.rescale(row.product(gate), row.multiplier(f"{gate}.recurrent"))
        return lanes.add_saturating(row.input(gate), lanes.saturate(recurrent, I16))


@dataclass(frozen=True, kw_only=True)
class MicroInt16Lstm(MicroLstm):
    """The 16x8 LSTM, whose accumulators have 64 bits.

    Kernels accumulate in 32 bits. So a matrix whose sums could overflow those is split into `parts`
    whose sums cannot, and the parts are added here.
    """

    parts: int = 1

    _types = (I16, I16)

    @property
    def gates(self) -> tuple[str, ...]:
        return tuple(part for gate in super().gates for part in self._parts(gate))

    def _parts(self, gate: str) -> list[str]:
        return [f"{gate}.{part}" for part in range(self.parts)]

    def _sum(self, row: Row, gate: str) -> Value:
        lanes, parts = row.lanes, self._parts(gate)
        sums = {
            "input": [
                *(lanes.cast(row.input(p), I64) for p in parts),
                row.constant(f"{gate}.bias"),
            ],
            "recurrent": [lanes.cast(row.product(p), I64) for p in parts],
        }
        scaled = (
            micro.rescale_wide(lanes, reduce(add, terms), row.multiplier(f"{gate}.{source}"))
            for source, terms in sums.items()
        )
        return lanes.add_saturating(*(lanes.saturate(term, I16) for term in scaled))
