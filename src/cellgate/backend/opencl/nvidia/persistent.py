"""The kernel that takes rows of the batch through a whole sequence. See `schedule` for its parts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ....arithmetic.cell import Product, Stage, Summary, Width
from ....arithmetic.lanes import Value
from ....graph import DType
from ....graph.tensor import BOOL, INT64
from ...kernels.code import Buffer, Symbolic, Variable
from .. import sequence
from ..code import UINT32, stored
from ..sequence import ConstantRow, Constants
from ..source import GroupKernel
from . import ptx
from .exchange import Exchange, team_words
from .fragments import components
from .ptx import WARP, NvidiaCode
from .resident import LoneProduct, ResidentProduct, TeamProduct
from .schedule import Schedule


@dataclass(frozen=True)
class Persistent(GroupKernel):
    """Input terms are [row, cell, 4 gates]. The layer's numbers are part of the code."""

    schedule: Schedule
    term_type: DType
    constants: Constants
    numbers: tuple[tuple[str, DType, float], ...]
    valid: DType | None

    def new_code(self) -> NvidiaCode:
        return NvidiaCode(self.schedule.lanes, self.schedule.spare_bytes)

    def prelude(self) -> str:
        return ptx.PRELUDE

    def signature(self) -> dict[str, DType | None]:
        shape = self.schedule.shape
        signature = sequence.sequence_signature(shape.cell, self.valid)
        signature |= {"terms": self.term_type, "exchange": UINT32}
        signature |= dict.fromkeys(("teams", "team_rows", "patience"))
        for number, operands in enumerate(shape.operands):
            signature |= {f"{number} weights": UINT32, f"{number} bias": operands.result}
        return signature

    def write(self, code: NvidiaCode, args: Mapping[str, Any], item: Symbolic) -> None:
        team = item // self.schedule.members
        member = _Member(self, code, args, team, item % self.schedule.members)
        code.line("commit_copies();")
        code.line("await_copies(0);")
        code.barrier()
        height = args["team_rows"]
        with code.loop(args["batch"], team * height, args["teams"] * height) as top:
            member.run(top, code.minimum(height, args["batch"] - top))
        if member.exchange:
            member.exchange.leave()


class _Element(ConstantRow):
    """One cell of one row, whose values stay in one lane's registers."""

    lanes: NvidiaCode

    def __init__(self, member: _Member, width: Width, turn: int) -> None:
        kernel, code, schedule = member.kernel, member.code, member.schedule
        super().__init__(code, kernel.constants, member.args["constants"], schedule.shape.cells)
        self._member, size, count = member, schedule.slice(width), schedule.shape.width(width)
        self.offset = code.lane % size  # in the slice
        self.index = member.number * size + self.offset
        at_once = schedule.rows_at_once(width)
        row = code.lane // size + turn * at_once
        self.present = (code.lane < size * at_once) & (row < member.rows)
        self.real = self.present & (self.index < count)
        # An element that is not real computes something harmless, and stores nothing.
        self.row, self.cell = (
            code.minimum(row, member.rows - 1),
            code.minimum(self.index, count - 1),
        )
        self.batch_row = member.top + self.row
        self.length = sequence.read_length(code, member.args, self.batch_row)
        self.vectors: dict[str, Variable] = {}
        self.known: dict[str, Symbolic] = {}  # in the stage that is being written
        self.terms = ""

    def constant(self, name: str) -> Value:
        for key, dtype, value in self._member.kernel.numbers:
            if key == name:
                return self.lanes.literal(value, dtype)
        return super().constant(name)

    def input(self, gate: str) -> Value:
        terms = components(self.lanes, self.terms, self._member.kernel.term_type, 4)
        return terms[self._member.cell.gates.index(gate)]

    def product(self, target: str) -> Value:
        if f"{target}.product" not in self.known:
            product = next(p for p in self._member.products if target in p.phase.targets)
            results = product.results(self.row, self.offset)
            self.known |= {f"{name}.product": value for name, value in results.items()}
        return self.known[f"{target}.product"]

    def get(self, name: str) -> Value:
        if name in self.vectors:
            return self.vectors[name].get()
        if name in self.known:
            return self.known[name]
        return self.lanes.read(self._member.totals[name], self.row)

    def set(self, name: str, value: Value) -> None:
        if name in self.vectors:
            self.vectors[name].set(value)
        else:
            self.known[name] = value

    def add(self, name: str, value: Value) -> None:
        place = self.row * self._member.schedule.slice("cells") + self.offset
        addend = self.lanes.where(self.real, value, 0)
        self.lanes.write(self._member.addends[name], place, addend, self.present)


class _Member:
    """Writes the work of one work-group."""

    def __init__(
        self,
        kernel: Persistent,
        code: NvidiaCode,
        args: Mapping[str, Any],
        team: Symbolic,
        number: Symbolic,
    ) -> None:
        self.kernel, self.code, self.args, self.number = kernel, code, args, number
        self.schedule = schedule = kernel.schedule
        self.cell, self.exchange = schedule.shape.cell, None
        if schedule.members > 1:
            memory = args["exchange"] + team * team_words(schedule)
            self.exchange = Exchange(code, schedule, memory, number, args["patience"])
        self.products: list[ResidentProduct] = [
            TeamProduct(self.exchange, code, schedule, i, args, number)
            if self.exchange
            else LoneProduct(code, schedule, i, args, number)
            for i in range(len(schedule.shares))
        ]
        self.addends: dict[str, Buffer] = {}  # [rows, slice]
        self.totals: dict[str, Buffer] = {}  # [rows]
        for stage in schedule.shape.sums:
            for table, size in (
                (self.addends, schedule.rows * schedule.slice("cells")),
                (self.totals, schedule.rows),
            ):
                whole = code.local(stage.sums[0][1], len(stage.sums) * size, "sums")
                table |= {name: whole + i * size for i, (name, _) in enumerate(stage.sums)}

    def run(self, top: Symbolic, rows: Symbolic) -> None:
        """All the steps of `rows` rows from `top` on."""
        code, args, schedule = self.code, self.args, self.schedule
        self.top, self.rows = top, rows
        cells = [_Element(self, "cells", i) for i in range(schedule.turns("cells"))]
        self._elements: dict[Width, list[_Element]] = {"cells": cells, "outputs": cells}
        if schedule.shape.outputs != schedule.shape.cells:
            turns = range(schedule.turns("outputs"))
            self._elements["outputs"] = [_Element(self, "outputs", i) for i in turns]
        for name, element, index in self._state():
            element.vectors[name] = code.variable(
                sequence.first_state(code, args, name, index, element.real)
            )
        self._publish(self.products[0], args["count"] > 0, 0)
        # Where steps are short, their terms are asked for a step early.
        early = schedule.members == 1 or len(cells) == 1
        kind = f"uint{self.kernel.term_type.itemsize}"
        coming = [code.raw(kind, self._terms(e, 0, kind)) for e in cells] if early else []
        with code.loop(args["count"]) as step:
            for i, element in enumerate(cells):
                terms = code.raw(kind, coming[i] if early else self._terms(element, step, kind))
                element.terms = f"as_{stored(self.kernel.term_type)}4({terms})"
                if early:
                    code.line(f"{coming[i]} = {self._terms(element, step + 1, kind)};")
            self._step(step)
        for name, element, index in self._state():
            target = args[f"{name} out"]
            code.write(target, index, element.get(name), element.real & code.given(target))

    def _holders(self, name: str) -> list[_Element]:
        return self._elements[self.cell.vectors[name].width]

    def _state(self) -> Iterator[tuple[str, _Element, Symbolic]]:
        for name in sequence.states(self.cell):
            width = self.schedule.shape.width(self.cell.vectors[name].width)
            yield from ((name, e, e.batch_row * width + e.cell) for e in self._holders(name))

    def _terms(self, element: _Element, step: Value, kind: str) -> str:
        args = self.args
        row = args["term_first"] + element.batch_row * args["term_row"] + args["term_step"] * step
        place = (
            args["terms"]
            + self.code.cast(row * self.schedule.shape.cells + element.cell, INT64) * 4
        )
        wanted = element.real & (args["count"] > step)
        return f"{wanted.text} ? *(global {kind} *){place.text} : ({kind})(0)"

    def _step(self, step: Symbolic) -> None:
        code, args, cell = self.code, self.args, self.cell
        t = args["first"] + step * args["direction"]
        everyone = dict.fromkeys(e for elements in self._elements.values() for e in elements)
        live = {e: sequence.is_valid(code, args, t, e.batch_row, e.length) for e in everyone}
        before = [
            (name, e, e.get(name)) for name in sequence.states(cell) for e in self._holders(name)
        ]
        for name, vector in cell.vectors.items():
            for element in self._holders(name) if name not in sequence.states(cell) else ():
                zero = code.spread(code.literal(0, vector.dtype), code.width)
                element.vectors[name] = code.variable(zero)

        summaries, products = [], iter(self.products)
        for phase in cell.phases:
            if isinstance(phase, Product):
                product = next(products)
                if product.number:
                    self._publish(product, code.literal(True, BOOL), 0)
                product.multiply(self.rows)
            elif isinstance(phase, Summary):
                summaries.append(phase)
            else:
                self._stage(phase, summaries)

        for name, element, old in before:
            if (taken := live[element]) is not None:
                element.set(name, code.where(taken, element.get(name), old))
        self._publish(self.products[0], step + 1 < args["count"], 1)
        with self._busy(cell.vectors["h"].width) as elements:
            for element in elements:
                self._write_output(element, t, live[element])
        if self.exchange:
            self.exchange.turn.set(self.exchange.turn.get() + 1)

    @contextlib.contextmanager
    def _busy(self, width: Width) -> Iterator[list[_Element]]:
        """Only lanes that have an element enter. They take all theirs without further branches."""
        with self.code.when(self._elements[width][0].present):
            yield self._elements[width]

    def _stage(self, stage: Stage, summaries: list[Summary]) -> None:
        with self._busy(stage.width) as elements:
            for element in elements:
                element.known = {}
                for phase in (*summaries, stage):  # the compiler drops what this stage does not use
                    phase.run(element)
        if stage.sums:
            self._add_up(stage)

    def _publish(self, product: ResidentProduct, wanted: Symbolic, ahead: int) -> None:
        extent = self.schedule.shape.extent(product.source_width)
        with self._busy(product.source_width) as elements:
            for e in elements:
                value = self.code.where(e.real, e.get(product.phase.source), 0)
                product.publish(
                    e.row, e.index, value, wanted & e.present & (e.index < extent), ahead
                )

    def _write_output(self, element: _Element, t: Symbolic, live: Symbolic | None) -> None:
        code, args = self.code, self.args
        value = sequence.output(element, self.cell, args, live)
        index = sequence.position(args, t, element.batch_row) * self.schedule.shape.outputs
        code.write(args["y"], index + element.cell, value, element.real & code.given(args["y"]))

    def _add_up(self, stage: Stage) -> None:
        """Each sum of each row is added up by a few neighbouring lanes, always in one order."""
        code, schedule, (first, dtype) = self.code, self.schedule, stage.sums[0]
        count, size = len(stage.sums) * schedule.rows, schedule.slice("cells")
        lanes = min(WARP, 1 << max(0, (schedule.lanes // count).bit_length() - 1))

        def combined(value: Symbolic) -> Symbolic:
            for bit in range(lanes.bit_length() - 1):
                value = value + code.swap_lanes(value, 1 << bit)
            return value

        code.barrier()
        with code.loop(count, 0, schedule.lanes // lanes) as start:
            number = start + code.lane // lanes
            wanted = (number < count) & (number % schedule.rows < self.rows)
            part = code.variable(code.spread(code.literal(0, dtype), code.width))
            with code.loop(size, code.lane % lanes, lanes) as i:
                part.set(part.get() + code.read(self.addends[first], number * size + i, wanted))
            total = combined(part.get())
            if self.exchange:
                total = combined(self.exchange.total(stage, number, total, wanted, lanes))
            code.write(self.totals[first], number, total, wanted & (code.lane % lanes == 0))
        code.barrier()
