"""A cell whose equations are data: the body of a user's own loop."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

from .cell import F32, Cell, Phase, Product, Row, Stage, Summary, Vector
from .functions import FUNCTIONS
from .primitives import Value


class Instruction(NamedTuple):
    """One of `FUNCTIONS` of earlier instructions' results, or a `Row` method that reads a name."""

    function: str
    operands: tuple[int, ...] = ()
    name: str = ""


class Equations(NamedTuple):
    """One stage. It computes every instruction first, so it can overwrite what it has read."""

    instructions: tuple[Instruction, ...]
    sets: tuple[tuple[str, int], ...]  # a vector, and the instruction that gives its value
    sums: tuple[tuple[str, int], ...]  # likewise for sums over the row

    def run(self, row: Row) -> None:
        values: list[Value] = []
        for function, operands, name in self.instructions:
            values.append(
                getattr(row, function)(name)
                if name
                else FUNCTIONS[function].compute(row.lanes, *(values[i] for i in operands))
            )
        for name, i in self.sets:
            row.set(name, values[i])
        for name, i in self.sums:
            row.add(name, values[i])


def _keep_sums(row: Row) -> None:
    """An empty summary. Later stages read the sums, and compilers hoist the scalar work on them."""


@dataclass(frozen=True, kw_only=True)
class CustomCell(Cell):
    """A float32 cell that interprets `program`. `lowering/custom_cells.py` makes one."""

    program: tuple[Product | Equations, ...]
    input_blocks: tuple[str, ...]
    state_names: tuple[str, ...]  # the first is "h"
    output: str

    @property
    def gates(self) -> tuple[str, ...]:
        return self.input_blocks

    @property
    def states(self) -> tuple[str, ...]:
        return self.state_names

    @property
    def result(self) -> str:
        return self.output

    @property
    def vectors(self) -> dict[str, Vector]:
        stages = (part for part in self.program if isinstance(part, Equations))
        names = (*self.state_names, *(name for stage in stages for name, _ in stage.sets))
        return dict.fromkeys(names, Vector(F32))

    @functools.cached_property
    def phases(self) -> tuple[Phase, ...]:
        phases: list[Phase] = []
        for part in self.program:
            if isinstance(part, Product):
                phases.append(part)
            else:
                phases.append(Stage(part.run, sums=tuple((name, F32) for name, _ in part.sums)))
                phases += [Summary(_keep_sums)] * bool(part.sums)
        return tuple(phases)
