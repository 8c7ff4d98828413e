"""The form in which a recurrent cell is stated, so that one schedule can run any of them.

A step is a list of phases. A `Product` multiplies one of the row's vectors by constant matrices.
A `Stage` computes each element of the row by itself, and may add to sums over the row. A `Summary`
turns those sums into numbers for later stages. The products of the layer's *input* do not depend on
the state, so they are no phase: a schedule computes them whenever it likes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from .lanes import Lanes
from .primitives import Multiplier, Value

Width: TypeAlias = Literal["cells", "outputs"]  # the two differ only with a projection

F32, I8, U8 = np.dtype("float32"), np.dtype("int8"), np.dtype("uint8")
I16, I32, I64 = np.dtype("int16"), np.dtype("int32"), np.dtype("int64")


class Row(ABC):
    """One row of the batch at one step, as the lanes of a stage see it. Schedules provide this."""

    lanes: Lanes

    @abstractmethod
    def input(self, gate: str) -> Value:
        """`Cell.input_term` of this step's input product, bias included."""

    @abstractmethod
    def product(self, target: str) -> Value:
        """The result of an earlier `Product`, bias included: float32 or int32."""

    @abstractmethod
    def constant(self, name: str) -> Value:
        """One of the layer's constants: a number, or a vector with an element for each cell."""

    @abstractmethod
    def get(self, name: str) -> Value:
        """One of `Cell.vectors`, as last set; or a number that a summary set."""

    @abstractmethod
    def set(self, name: str, value: Value) -> None:
        """Store one of `Cell.vectors`, or in a summary a number."""

    @abstractmethod
    def add(self, name: str, value: Value) -> None:
        """Add to a sum over the whole row, which the next summary can `get`."""

    def table(self, name: str) -> Value:
        """One of `Cell.tables`, whole, for `Lanes.lookup`."""
        return self.constant(name)

    def add_moments(self, total: str, squares: str, value: Value) -> None:
        """Add int16 values, and their squares, to two int64 sums."""
        wide = self.lanes.cast(value, np.int64)
        self.add(total, wide)
        self.add(squares, wide * wide)

    def observe(self, gate: str, value: Value) -> Value:
        """Pass a gate's value through; the reference backend records it."""
        return value

    def multiplier(self, name: str) -> Multiplier:
        """A fixed-point multiplier, whose three parts are constants of the layer."""
        return Multiplier(*(self.constant(f"{name}.{part}") for part in Multiplier._fields))


def clipped(row: Row, value: Value, name: str) -> Value:
    """Clamp a value to plus or minus the named constant."""
    limit = row.constant(name)
    return row.lanes.clamp(value, -limit, limit)


@dataclass(frozen=True)
class Product:
    """Multiplies the vector `source` by one matrix for each of the `targets`."""

    source: str
    targets: tuple[str, ...]
    width: Width = "cells"  # of each target


@dataclass(frozen=True)
class Stage:
    """Elementwise work, with one lane for each element of the row."""

    run: Callable[[Row], None]
    width: Width = "cells"
    sums: tuple[tuple[str, np.dtype[Any]], ...] = ()  # those that `run` adds to


@dataclass(frozen=True)
class Summary:
    """Scalar work on the sums of the stage before it, such as layer norm's mean."""

    run: Callable[[Row], None]


Phase: TypeAlias = Product | Stage | Summary


@dataclass(frozen=True)
class Vector:
    """The type and the width of a value that a row keeps between phases."""

    dtype: np.dtype[Any]
    width: Width = "cells"


@dataclass(frozen=True, kw_only=True)
class Cell(ABC):
    """Structure only: sizes, weights and scales are no part of a cell, so kernels can be shared."""

    @property
    @abstractmethod
    def gates(self) -> tuple[str, ...]:
        """The names of the gates that have input weights."""

    @property
    @abstractmethod
    def vectors(self) -> dict[str, Vector]:
        """What a row holds: the state ("h", perhaps "c"), the result and values between stages."""

    @property
    @abstractmethod
    def phases(self) -> tuple[Phase, ...]:
        """One step, in order."""

    @property
    def states(self) -> tuple[str, ...]:
        """The vectors that one step hands to the next."""
        return tuple(name for name in ("h", "c") if name in self.vectors)

    @property
    def tables(self) -> tuple[str, ...]:
        """The constants that are looked up, and so have any length."""
        return ()

    @property
    def result(self) -> str:
        """The vector that is the step's output."""
        return "h"

    def input_term(self, row: Row, gate: str, product: Value) -> Value:
        """A gate's input product as it is stored. This may read only scalar constants of `row`."""
        return product
