"""Runs a cell's stages over a row, or several side by side, a few vectors of cells at a time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .....arithmetic.cell import Cell, Row, Stage, Summary, Width
from .....arithmetic.primitives import Multiplier, Value
from .....graph.tensor import INT32, INT64
from ....kernels.code import Buffer, Symbolic, Variable
from ...llvm.code import LlvmCode
from ..matmul.gemm import Gemm


@dataclass(frozen=True)
class LayerMemory:
    """The constants and ranges that all the rows share."""

    cell: Cell
    ranges: Mapping[Width, tuple[Symbolic, Symbolic]]  # the first element to do, and the end
    constants: Mapping[str, Buffer | Symbolic]
    kinds: Mapping[str, type[Multiplier]]  # of the multipliers whose operands are bounded


class Sums(NamedTuple):
    """One target's results. Those of a product's `targets` are interleaved, a vector at a time."""

    parts: Sequence[Buffer]  # partial sums, which are added in this order
    targets: int


@dataclass(frozen=True)
class RowMemory:
    """Where one row's values are. Every vector has room to be read and written in whole spans."""

    inputs: Mapping[str, Sums]  # by gate
    products: Mapping[str, Sums]  # by target
    vectors: Mapping[str, Buffer]
    staged: Mapping[str, tuple[Gemm, Buffer]]  # copies of vectors, kept ready for a product


class VectorRow(Row):
    """A value holds some cells of each row. Stages that sum over a row take one row at a time."""

    lanes: LlvmCode

    def __init__(
        self, code: LlvmCode, layer: LayerMemory, rows: Sequence[RowMemory], span: int
    ) -> None:
        self.lanes, self.layer, self.rows, self.span = code, layer, rows, span
        self._piece = span & -span  # LLVM moves a value lane by lane unless it is a power of two
        self._numbers: dict[str, Value] = {}
        self._known: dict[str, Value] = {}  # the vectors that this piece has already set
        self._sums: dict[str, Variable] = {}
        self._start = self._left = code.index(0)

    def run(self, phases: Iterable[Stage | Summary]) -> None:
        code = self.lanes
        for phase in phases:
            if isinstance(phase, Summary):
                phase.run(self)
                continue
            self._sums = {
                name: code.variable(code.spread(code.literal(0, dtype), code.width))
                for name, dtype in phase.sums
            }
            first, width = self.layer.ranges[phase.width]
            with code.loop(width, first, self.span) as start:
                starts = (start + offset for offset in range(0, self.span, self._piece))
                pieces = [functools.partial(self._run_piece, phase, at, width) for at in starts]
                if phase.sums:  # which each piece reads and then writes
                    for piece in pieces:
                        piece()
                else:
                    code.together(*pieces)
            self._numbers |= {name: code.across("sum", v.get()) for name, v in self._sums.items()}

    def _run_piece(self, stage: Stage, start: Symbolic, width: Symbolic) -> None:
        self._start, self._left, self._known = start, width - start, {}
        stage.run(self)

    def _load(self, buffers: Iterable[Buffer]) -> Symbolic:
        return self.lanes.join(
            [self.lanes.load_vector(b + self._start, self._piece) for b in buffers]
        )

    def _load_sums(self, rows: Iterable[Sums]) -> Symbolic:
        code, lanes = self.lanes, self.lanes.isa.lanes

        def load(parts: Sequence[Buffer], start: Symbolic) -> Symbolic:
            return functools.reduce(
                operator.add, (code.load_vector(p + start, lanes) for p in parts)
            )

        return code.join(
            [
                load(parts, (self._start + i) * targets)
                for parts, targets in rows
                for i in range(0, self._piece, lanes)
            ]
        )

    def input(self, gate: str) -> Value:
        sums = self._load_sums(row.inputs[gate] for row in self.rows)
        return self.layer.cell.input_term(self, gate, sums)

    def product(self, target: str) -> Value:
        return self._load_sums(row.products[target] for row in self.rows)

    def constant(self, name: str) -> Value:
        found = self.layer.constants[name]
        return self._load([found] * len(self.rows)) if isinstance(found, Buffer) else found

    def multiplier(self, name: str) -> Multiplier:
        return self.layer.kinds.get(name, Multiplier)(*super().multiplier(name))

    def table(self, name: str) -> Value:
        return self.layer.constants[name]

    def get(self, name: str) -> Value:
        if name not in self.layer.cell.vectors:
            return self._numbers[name]
        if name in self._known:
            return self._known[name]
        return self._load(row.vectors[name] for row in self.rows)

    def set(self, name: str, value: Value) -> None:
        code = self.lanes
        if name not in self.layer.cell.vectors:
            self._numbers[name] = value
            return
        self._known[name] = value
        for row, part in zip(self.rows, code.split(value, self._piece), strict=True):
            code.store_vector(row.vectors[name] + self._start, part)
            if name in row.staged:
                products, buffer = row.staged[name]
                code.store_vector(buffer + self._start, products.staged(code, part))

    def add(self, name: str, value: Value) -> None:
        self._accumulate(name, self._live(value))

    def add_moments(self, total: str, squares: str, value: Value) -> None:
        # A span's sum fits int32, and two squares fit uint32.
        code, wide = self.lanes, self.lanes.cast(self._live(value), INT32)
        self._accumulate(total, code.cast(self._folded(wide), INT64))
        squared = code.cast(wide * wide, np.uint32)
        if squared.width % (2 * code.width) == 0:
            squared = operator.add(*code.split(squared, squared.width // 2))
        self._accumulate(squares, code.cast(squared, INT64))

    def _live(self, value: Symbolic) -> Value:
        return self.lanes.where(self.lanes.lanes_below(self._left, self._piece), value, 0)

    def _folded(self, value: Symbolic) -> Symbolic:
        return functools.reduce(operator.add, self.lanes.split(value, self.lanes.width))

    def _accumulate(self, name: str, value: Symbolic) -> None:
        self._sums[name].set(self._sums[name].get() + self._folded(value))
