"""A recurrent layer as a cell with its matrices and constants."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..arithmetic.cell import Cell, Product, Width
from ..arithmetic.fixed_point import quantize_multiplier
from ..arithmetic.primitives import Multiplier
from ..errors import ModelError
from ..graph import Array, Tensor
from ..graph.layers import Gate, Recurrent
from ..graph.tensor import FLOAT32
from .matrix import Matrix


@dataclass(frozen=True, eq=False)
class Recurrence:
    """All that a kernel needs to run the steps of a layer."""

    cell: Cell
    widths: dict[Width, int]
    input: Matrix  # its targets are `cell.gates`
    matrices: tuple[Matrix, ...]  # one for each `Product` phase
    constants: dict[str, Array]  # what `Row.constant` gives: a number or [cells]

    @property
    def products(self) -> dict[Product, Matrix]:
        phases = (phase for phase in self.cell.phases if isinstance(phase, Product))
        return dict(zip(phases, self.matrices, strict=True))


@dataclass(frozen=True, eq=False, kw_only=True)
class CustomRecurrent(Recurrent):
    """What a backend runs in place of a loop whose body is a cell. No model has one."""

    kind = "scan"
    arity = (1, math.inf)
    recurrence: Recurrence

    @property
    def state_names(self) -> tuple[str, ...]:
        return self.recurrence.cell.states

    @property
    def gates(self) -> dict[str, Gate]:
        return {}

    @property
    def decomposed(self) -> bool:
        return False

    @property
    def cells(self) -> int:
        return self.recurrence.widths["cells"]

    @property
    def input_size(self) -> int:
        return int(self.recurrence.input.weights.shape[-1])

    def states(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(Tensor((self.batch(x), self.cells), FLOAT32) for _ in self.state_names)

    def outputs(self, x: Tensor, *rest: Tensor | None) -> tuple[Tensor, ...]:
        return (Tensor((*x.shape[:-1], self.cells), FLOAT32), *self.states(x))

    def _parameter_problems(self, x: Tensor) -> Iterator[str]:
        return iter(())


def widths(layer: Recurrent) -> dict[Width, int]:
    return {"cells": layer.cells, "outputs": layer.output_size}


def multiplier_constants(name: str, real: float | Multiplier) -> dict[str, Array]:
    """The constants that `Row.multiplier` reads."""
    if not isinstance(real, Multiplier):
        if not real < 2**30:
            raise ModelError(f"the scales give {name} a multiplier of {real}, which is past 2**30")
        real = quantize_multiplier(real)
    return {f"{name}.{part}": np.array(value, np.int32) for part, value in real._asdict().items()}
