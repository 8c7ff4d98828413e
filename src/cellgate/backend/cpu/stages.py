"""Runs a cell's stages over one row, a few vectors of cells at a time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ...arithmetic.cell import Cell, Row, Stage, Summary, Width
from ...arithmetic.lanes import Multiplier, ShortMultiplier, Value
from ...graph.tensor import INT32, INT64
from ..kernels.code import Buffer, Symbolic, Variable
from .code import LlvmCode
from .product import Products


@dataclass(frozen=True)
class RowMemory:
    """Where one row's values are. Every vector has room to be read and written in whole spans."""

    inputs: Mapping[str, Buffer]  # by gate
    products: Mapping[str, Buffer]  # by target
    vectors: Mapping[str, Buffer]
    staged: Mapping[str, tuple[Products, Buffer]]  # copies of vectors, kept ready for a product


class VectorRow(Row):
    lanes: LlvmCode

    def __init__(
        self,
        code: LlvmCode,
        cell: Cell,
        span: int,
        widths: Mapping[Width, Symbolic],
        constants: Mapping[str, Buffer | Symbolic],
        short: Collection[str],
        memory: RowMemory,
    ) -> None:
        self.lanes, self.cell, self.span = code, cell, span
        self.widths, self.constants, self.memory = widths, constants, memory
        self.short = short  # the names of the multipliers that are
        self._numbers: dict[str, Value] = {}
        self._known: dict[str, Value] = {}  # the vectors that this span has already read or set
        self._sums: dict[str, Variable] = {}
        self._start = self._left = code.index(0)

    def run(self, phases: Iterable[Stage | Summary]) -> None:
        code = self.lanes
        for phase in phases:
            if isinstance(phase, Summary):
                phase.run(self)
                continue
            zeros = {
                name: code.spread(code.literal(0, dtype), code.width) for name, dtype in phase.sums
            }
            self._sums = {name: code.variable(zero) for name, zero in zeros.items()}
            with code.loop(self.widths[phase.width], step=self.span) as start:
                self._start, self._left, self._known = start, self.widths[phase.width] - start, {}
                phase.run(self)
            self._numbers |= {name: code.across("sum", v.get()) for name, v in self._sums.items()}

    def _load(self, buffer: Buffer) -> Symbolic:
        return self.lanes.load_vector(buffer + self._start, self.span)

    def input(self, gate: str) -> Value:
        return self.cell.input_term(self, gate, self._load(self.memory.inputs[gate]))

    def product(self, target: str) -> Value:
        return self._load(self.memory.products[target])

    def constant(self, name: str) -> Value:
        found = self.constants[name]
        return self._load(found) if isinstance(found, Buffer) else found

    def multiplier(self, name: str) -> Multiplier:
        found = super().multiplier(name)
        return ShortMultiplier(*found) if name in self.short else found

    def table(self, name: str) -> Value:
        return self.constants[name]

    def get(self, name: str) -> Value:
        if name not in self.memory.vectors:
            return self._numbers[name]
        return self._known[name] if name in self._known else self._load(self.memory.vectors[name])

    def set(self, name: str, value: Value) -> None:
        code = self.lanes
        if name not in self.memory.vectors:
            self._numbers[name] = value
            return
        self._known[name] = value
        code.store_vector(self.memory.vectors[name] + self._start, value)
        if name in self.memory.staged:
            products, buffer = self.memory.staged[name]
            code.store_vector(buffer + self._start, products.staged(code, value))

    def add(self, name: str, value: Value) -> None:
        self._accumulate(name, self._live(value))

    def add_moments(self, total: str, squares: str, value: Value) -> None:
        # A span's sum fits int32, and two squares fit uint32.
        code, wide = self.lanes, self.lanes.cast(self._live(value), INT32)
        self._accumulate(total, code.cast(self._folded(wide), INT64))
        squared = code.cast(wide * wide, np.uint32)
        if squared.width > code.width:
            squared = operator.add(*code.split(squared, squared.width // 2))
        self._accumulate(squares, code.cast(squared, INT64))

    def _live(self, value: Symbolic) -> Value:
        return self.lanes.where(self.lanes.lanes_below(self._left, self.span), value, 0)

    def _folded(self, value: Symbolic) -> Symbolic:
        return functools.reduce(operator.add, self.lanes.split(value, self.lanes.width))

    def _accumulate(self, name: str, value: Symbolic) -> None:
        self._sums[name].set(self._sums[name].get() + self._folded(value))
