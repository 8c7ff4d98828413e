"""The equations of the float, int8 and uint8 LSTM."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from . import fixed_point
from .cell import (
    F32,
    I8,
    I16,
    I32,
    I64,
    U8,
    Cell,
    Phase,
    Product,
    Row,
    Stage,
    Summary,
    Vector,
    clipped,
)
from .functions import Activation
from .primitives import Multiplier, Value


@dataclass(frozen=True, kw_only=True)
class LstmCell(Cell):
    """The phases of an LSTM step, which the float and integer kernels share."""

    coupled: bool = False  # CIFG
    peephole: bool = False
    norm: bool = False
    projection: bool = False
    cell_clip: bool = False

    @property
    def gates(self) -> tuple[str, ...]:
        return ("input", "forget", "cell", "output")[self.coupled :]

    @property
    def vectors(self) -> dict[str, Vector]:
        state, cell = self._types
        vectors = {"h": Vector(state, "outputs"), "c": Vector(cell)}
        vectors[self.result] = vectors["h"]
        if self.projection:
            vectors["hidden"] = Vector(state)
        if self.norm:
            vectors |= {f"{gate}.sum": Vector(cell) for gate in self.gates}
        return vectors

    @property
    def phases(self) -> tuple[Phase, ...]:
        phases: list[Phase] = [Product("h", self.gates)]
        # The output gate's peephole sees the new cell state, so it is normalized later.
        if self.norm and self.peephole:
            phases += [*self._norm_phases(self.gates[:-1]), Stage(self._update)]
            phases += [*self._norm_phases(("output",)), Stage(self._output)]
        else:
            phases += [*(self._norm_phases(self.gates) if self.norm else ()), Stage(self._step)]
        if self.projection:
            phases += [
                Product("hidden", ("projection",), "outputs"),
                Stage(self._project, "outputs"),
            ]
        return tuple(phases)

    def _step(self, row: Row) -> None:
        self._update(row)
        self._output(row)

    def _argument(self, row: Row, gate: str) -> Value:
        """What a gate's activation is applied to."""
        return self._normalized(row, gate) if self.norm else self._sum(row, gate)

    def _update_gates(self, row: Row, one: float) -> list[Value]:
        """The input, forget and cell gates. `one` is what the coupled gates add up to."""
        names = self.gates[:-1]
        arguments = row.lanes.together(*(partial(self._argument, row, gate) for gate in names))
        pairs = zip(names, arguments, strict=True)
        gates = row.lanes.together(*(partial(self._activate, row, *pair) for pair in pairs))
        return [row.observe("input", one - gates[0]), *gates] if self.coupled else gates

    def _output_gate(self, row: Row, squash: Callable[[], Value]) -> list[Value]:
        """The output gate and the cell state's activation, which are computed together."""
        argument = self._argument(row, "output")
        return row.lanes.together(partial(self._activate, row, "output", argument), squash)

    def _activate(self, row: Row, gate: str, argument: Value) -> Value:
        """Integer gates are Q0.15, from Q3.12 arguments."""
        lanes = row.lanes
        value = lanes.tanh16(argument, 3) if gate == "cell" else lanes.sigmoid16(argument)
        return row.observe(gate, value)

    @property
    @abstractmethod
    def _types(self) -> tuple[np.dtype[Any], np.dtype[Any]]:
        """The types of h and of c."""

    @abstractmethod
    def _sum(self, row: Row, gate: str) -> Value:
        """A gate's input, recurrent and peephole terms, added up."""

    @abstractmethod
    def _update(self, row: Row) -> None:
        """Set c."""

    @abstractmethod
    def _output(self, row: Row) -> None:
        """Set h, or "hidden" if there is a projection."""

    def _norm_phases(self, gates: tuple[str, ...]) -> Iterator[Phase]:
        """The phases that store these gates' sums, and find their means and variances."""
        raise NotImplementedError

    def _normalized(self, row: Row, gate: str) -> Value:
        """A gate's sum after layer norm. Only the float and int8 cells have that."""
        raise NotImplementedError

    def _project(self, row: Row) -> None:
        """Set h from the projection's product. Only the float and int8 cells have one."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class FloatLstm(LstmCell):
    """Also the dynamic LSTM, which differs only in its matrix products."""

    activation: Activation
    gate_activation: Activation
    output_activation: Activation
    gate_clip: bool = False
    projection_clip: bool = False

    _types = (F32, F32)

    def _sum(self, row: Row, gate: str) -> Value:
        total = row.input(gate) + row.product(gate)
        if self.peephole and gate != "cell":
            total = total + row.constant(f"{gate}.peephole") * row.get("c")
        return total

    def _activate(self, row: Row, gate: str, argument: Value) -> Value:
        if self.gate_clip:
            argument = clipped(row, argument, "gate_clip")
        activation = self.activation if gate == "cell" else self.gate_activation
        return row.observe(gate, activation(row.lanes, argument))

    def _update(self, row: Row) -> None:
        input_gate, forget, candidate = self._update_gates(row, 1.0)
        c = forget * row.get("c") + input_gate * candidate
        row.set("c", clipped(row, c, "cell_clip") if self.cell_clip else c)

    def _output(self, row: Row) -> None:
        gate, squashed = self._output_gate(
            row, partial(self.output_activation, row.lanes, row.get("c"))
        )
        row.set("hidden" if self.projection else "h", gate * squashed)

    def _project(self, row: Row) -> None:
        h = row.product("projection")
        row.set("h", clipped(row, h, "projection_clip") if self.projection_clip else h)

    def _norm_phases(self, gates: tuple[str, ...]) -> Iterator[Phase]:
        # Two passes: the mean of squares less the squared mean would cancel in float32.
        def keep(row: Row) -> None:
            for gate in gates:
                row.set(f"{gate}.sum", self._sum(row, gate))
                row.add(f"{gate}.total", row.get(f"{gate}.sum"))

        def mean(row: Row) -> None:
            for gate in gates:
                row.set(f"{gate}.mean", row.get(f"{gate}.total") / row.constant("cells"))

        def spread(row: Row) -> None:
            for gate in gates:
                centred = row.get(f"{gate}.sum") - row.get(f"{gate}.mean")
                row.add(f"{gate}.squares", centred * centred)

        def gain(row: Row) -> None:
            for gate in gates:
                variance = row.get(f"{gate}.squares") / row.constant("cells")
                row.set(f"{gate}.gain", 1.0 / row.lanes.math("sqrt", variance + 1e-8))

        yield Stage(keep, sums=tuple((f"{gate}.total", F32) for gate in gates))
        yield Summary(mean)
        yield Stage(spread, sums=tuple((f"{gate}.squares", F32) for gate in gates))
        yield Summary(gain)

    def _normalized(self, row: Row, gate: str) -> Value:
        unit = (row.get(f"{gate}.sum") - row.get(f"{gate}.mean")) * row.get(f"{gate}.gain")
        return unit * row.constant(f"{gate}.norm") + row.constant(f"{gate}.bias")


@dataclass(frozen=True, kw_only=True)
class Int8Lstm(LstmCell):
    """LiteRT's integer LSTM: x and h are int8, and c and the gates are int16."""

    cell_exponent: int  # c has scale 2**this
    separate_output: bool = False  # y is not quantized like h
    # LiteRT's fault at a cell scale that it has no tanh for: the input gate stands in for tanh(c),
    # and what is added to c wraps. Only the reference backend keeps the gate for this.
    stale_tanh: bool = False

    _types = (I8, I16)

    @property
    def result(self) -> str:
        return "y" if self.separate_output else "h"

    def input_term(self, row: Row, gate: str, product: Value) -> Value:
        scaled = row.lanes.rescale(product, row.multiplier(f"{gate}.input"))
        return row.lanes.cast(row.lanes.clamp(scaled, -32768, 32767), I16)

    def _sum(self, row: Row, gate: str) -> Value:
        lanes = row.lanes
        recurrent = lanes.rescale(row.product(gate), row.multiplier(f"{gate}.recurrent"))
        total = lanes.saturate(lanes.cast(row.input(gate), I32) + recurrent, I16)
        if self.peephole and gate != "cell":
            total = lanes.saturate(lanes.cast(total, I32) + self._peephole(row, gate), I16)
        return total

    def _peephole(self, row: Row, gate: str) -> Value:
        """The peephole term, rounded as M↑, or as M in the cells whose `ties` is -1.

        LiteRT's vector loop and its scalar tail differ so. Taking 1 off a negative value before
        the shift turns one rounding into the other.
        """
        lanes, by = row.lanes, row.multiplier(f"{gate}.peephole")
        product = row.constant(f"{gate}.peephole") * lanes.cast(row.get("c"), I32)
        high = lanes.high_product(product << by.left, by.mantissa)
        return lanes.shift_half_up(high + ((high >> 31) & row.constant(f"{gate}.ties")), by.right)

    def _update(self, row: Row) -> None:
        lanes = row.lanes
        input_gate, forget, candidate = self._update_gates(row, 32767)
        kept = lanes.scaled_product(forget, row.get("c"), 15)
        added = lanes.scaled_product(input_gate, candidate, 30 + self.cell_exponent)
        if added.dtype == I16 or self.stale_tanh:
            c = lanes.add_saturating(kept, lanes.cast(added, I16))
        else:
            c = lanes.saturate(lanes.cast(kept, I32) + added, I16)
        row.set("c", clipped(row, c, "cell_clip") if self.cell_clip else c)

    def _squashed(self, row: Row) -> Value:
        """tanh(c). A cell scale that has no routine is first brought to the nearest that has."""
        lanes, c, bits = row.lanes, row.get("c"), 15 + self.cell_exponent
        if self.stale_tanh:
            return row.get("input.gate")
        if bits < 0:
            return lanes.tanh16(lanes.shift_half_away(c, -bits), 0)
        return lanes.tanh16(lanes.shift_left_saturating(c, max(bits - 6, 0)), min(bits, 6))

    def _output(self, row: Row) -> None:
        lanes = row.lanes
        gate, squashed = self._output_gate(row, partial(self._squashed, row))
        hidden = lanes.cast(gate, I32) * lanes.cast(squashed, I32)
        for name in ("hidden",) if self.projection else dict.fromkeys(("h", self.result)):
            scaled = lanes.rescale(hidden, row.multiplier(name)) + row.constant(f"{name}.zero")
            row.set(name, lanes.saturate(scaled, I8))

    def _project(self, row: Row) -> None:
        for name in dict.fromkeys(("h", self.result)):
            scaled = row.lanes.rescale(row.product("projection"), row.multiplier(name))
            zero, low, high = (row.constant(f"{name}.{part}") for part in ("zero", "low", "high"))
            row.set(name, fixed_point.offset_and_clamp(row.lanes, scaled, zero, low, high, I8))

    def _norm_phases(self, gates: tuple[str, ...]) -> Iterator[Phase]:
        sums = tuple((f"{gate}.{name}", I64) for gate in gates for name in ("total", "squares"))
        yield Stage(partial(self._keep, gates), sums=sums)
        yield Summary(partial(self._moments, gates))

    def _keep(self, gates: tuple[str, ...], row: Row) -> None:
        for gate in gates:
            row.set(f"{gate}.sum", self._sum(row, gate))
            row.add_moments(f"{gate}.total", f"{gate}.squares", row.get(f"{gate}.sum"))

    def _moments(self, gates: tuple[str, ...], row: Row) -> None:
        def measure(gate: str) -> fixed_point.RowStatistics:
            sums = row.get(f"{gate}.total"), row.get(f"{gate}.squares")
            guard = row.constant(f"{gate}.guard")
            return fixed_point.moments(row.lanes, *sums, row.constant("cells"), guard)

        found = row.lanes.together(*(partial(measure, gate) for gate in gates))
        for gate, (mean, gain) in zip(gates, found, strict=True):
            row.set(f"{gate}.mean", mean)
            row.set(f"{gate}.gain", gain.mantissa)
            row.set(f"{gate}.shift", gain.right)

    def _normalized(self, row: Row, gate: str) -> Value:
        gain = Multiplier(row.get(f"{gate}.gain"), 0, row.get(f"{gate}.shift"))
        return fixed_point.normalize(
            row.lanes,
            row.get(f"{gate}.sum"),
            fixed_point.RowStatistics(row.get(f"{gate}.mean"), gain),
            row.constant(f"{gate}.norm"),
            row.constant(f"{gate}.bias"),
            row.multiplier(f"{gate}.norm"),
        )


@dataclass(frozen=True, kw_only=True)
class Uint8Lstm(LstmCell):
    """h has scale 1/128 and zero point 128, and c is Q4.11."""

    _types = (U8, I16)

    def _sum(self, row: Row, gate: str) -> Value:
        total = row.input(gate) + row.product(gate)
        return row.lanes.saturate(row.lanes.rescale_half_up(total, row.multiplier("gates")), I16)

    def _update(self, row: Row) -> None:
        lanes = row.lanes
        input_gate, forget, candidate = self._update_gates(row, 32767)
        added, kept = (
            lanes.high_product(input_gate, candidate),
            lanes.high_product(forget, row.get("c")),
        )
        row.set("c", lanes.add_saturating(lanes.shift_half_away(added, 4), kept))

    def _output(self, row: Row) -> None:
        lanes = row.lanes
        doubled = lanes.shift_left_saturating(row.get("c"), 1)
        hidden = lanes.high_product(*self._output_gate(row, partial(lanes.tanh16, doubled, 3)))
        row.set("h", lanes.bitcast(lanes.saturate(lanes.shift_half_away(hidden, 8), I8), U8) ^ 128)
