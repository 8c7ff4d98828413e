"""A function over `Lanes` with its constants bound, in a way that lets kernels extract them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .lanes import Lanes
from .primitives import Value


class Table(NamedTuple):
    """An array for `lanes.lookup`."""

    entries: Value


class Formula(NamedTuple):
    """`function(lanes, *operands, **arguments)`.

    An argument's type says when it is needed. NumPy numbers, tables, and arrays (with an element
    for each position of the last axis) are read when a kernel runs, so that layers that differ
    only in those share a kernel. Anything else is compiled in. Tuples, and so formulas, may nest.
    """

    function: Callable[..., Value]
    arguments: tuple[tuple[str, Any], ...] = ()

    def __call__(self, lanes: Lanes, *operands: Value) -> Value:
        return self.function(lanes, *operands, **dict(self.arguments))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments)
        return f"{self.function.__name__}({arguments})"


def formula(function: Callable[..., Value], /, **arguments: Any) -> Formula:
    return Formula(function, tuple(arguments.items()))


def in_turn(lanes: Lanes, *operands: Value, steps: tuple[Formula, ...]) -> Value:
    """The first step takes the operands, and each later one the result before it."""
    for step in steps:
        operands = (step(lanes, *operands),)
    return operands[0]


def chain(*steps: Formula) -> Formula:
    """Compose formulas, from left to right."""
    return steps[0] if len(steps) == 1 else formula(in_turn, steps=steps)


def tabulated(lanes: Lanes, x: Value, *, inner: Formula, dtype: str) -> Value:
    """A function of one 8-bit or 16-bit value, for which kernels use a table of all its results."""
    return inner(lanes, x)
