"""A view of a graph as formulas on one row of the batch, which looks through data movement."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...graph import Array, Dim, Node, Tensor, compose, dims
from ...graph.layers import UNBOUNDED, Bounds, Concat, Dense, Elementwise, Reshape, Slice
from ..editing import WIDEST_ROW, Editor
from .row_sources import RowSource


class NoMatch(Exception):
    """A formula is not of the form that was looked for."""


def _are_static(*lengths: Dim) -> bool:
    return all(isinstance(n, int) for n in lengths)


def row_axes(x: Tensor, rows: Dim) -> int | None:
    """Return how many leading axes of x make up the rows, if the others have known lengths."""
    for count in range(x.rank + 1):
        if dims.product(x.shape[:count]) == rows:
            return count if _are_static(*x.shape[count:]) else None
    return None


def width(x: Tensor, rows: Dim) -> int:
    """Return the number of elements in each row of x."""
    if (count := row_axes(x, rows)) is None:
        raise NoMatch
    return dims.known(dims.product(x.shape[count:]))


@dataclass(frozen=True, eq=False)
class Expression:
    """Some `columns` of each of the `rows` of a float tensor."""

    b: Editor
    rows: Dim
    tensor: Tensor
    columns: Array
    clamped: bool = True  # False is the value before its layer's fused clamp

    @staticmethod
    def of(b: Editor, x: Tensor, rows: Dim) -> Expression:
        if (count := width(x, rows)) > WIDEST_ROW:
            raise NoMatch
        return Expression(b, rows, x, np.arange(count))

    @cached_property
    def origin(self) -> Expression:
        """The same values in the tensor that a layer computed, before any data movement."""
        step = self._before_movement()
        return step.origin if step else self

    @cached_property
    def node(self) -> Node | None:
        return self.b.producers.get(self.origin.tensor)

    @cached_property
    def bounds(self) -> Bounds:
        layer = self.node.layer if self.node and self.origin.clamped else None
        return layer.bounds if isinstance(layer, Dense | Elementwise) else UNBOUNDED

    @cached_property
    def function(self) -> str:
        """The last operation: an elementwise function's name, "clamp", or a layer's kind."""
        if self.bounds != UNBOUNDED:
            return "clamp"
        layer = self.node.layer if self.node else None
        return layer.function if isinstance(layer, Elementwise) else layer.kind if layer else ""

    @cached_property
    def arguments(self) -> tuple[Expression, ...]:
        """The operands of a clamp or an elementwise function."""
        origin, node = self.origin, self.node
        assert node
        if self.function == "clamp":
            inner = Expression(self.b, self.rows, origin.tensor, origin.columns, clamped=False)
            return inner.arguments if inner.function == "identity" else (inner,)
        return tuple(origin._operand(x) for x in node.operands)

    def arguments_of(self, function: str) -> tuple[Expression, ...]:
        return self.arguments if self.function == function else ()

    def in_both_orders(self, function: str) -> list[tuple[Expression, Expression]]:
        """Return the operands in both orders, if this commutative function is the last one."""
        arguments = self.arguments_of(function)
        return list(zip(arguments, reversed(arguments), strict=True))

    @cached_property
    def constant(self) -> Array | None:
        """The value in each column, if it is known and the equals in every row."""
        if (value := self.b.fill(self.tensor)) is not None:
            return np.full(len(self.columns), value)
        if self.tensor.data is None:
            return None
        rows = self.tensor.data.reshape(-1, width(self.tensor, self.rows))[:, self.columns]
        return rows[0] if (rows == rows[0]).all() else None

    @property
    def number(self) -> float | None:
        """The value, if it is known and the same in every row and column."""
        values = self.constant
        return float(values[0]) if values is not None and (values == values[0]).all() else None

    @property
    def whole(self) -> Tensor:
        """The tensor that holds exactly these values. Raises `NoMatch` if there is none."""
        count = len(self.columns)
        if count != width(self.tensor, self.rows) or (self.columns != np.arange(count)).any():
            raise NoMatch
        return self.b.unreshaped(self.tensor)

    def equals(self, other: Expression) -> bool:
        mine, theirs = self.origin, other.origin
        alike = mine.tensor is theirs.tensor and self.bounds == other.bounds
        return alike and np.array_equal(mine.columns, theirs.columns)

    def _at(self, x: Tensor, columns: Array) -> Expression:
        return Expression(self.b, self.rows, x, columns)

    def _operand(self, x: Tensor) -> Expression:
        """Return the elements of an operand that meet these columns. A constant may broadcast."""
        if x.shape == self.tensor.shape or x.size == self.tensor.size:
            return self._at(x, self.columns)
        count = row_axes(self.tensor, self.rows)
        outer = x.shape[: max(x.rank - self.tensor.rank + (count or 0), 0)]
        if x.data is None or count is None or dims.product(outer) != 1:
            raise NoMatch
        row = np.broadcast_to(x.data.reshape(x.sizes[len(outer) :]), self.tensor.sizes[count:])
        return Expression(self.b, 1, Tensor.of(row), self.columns)

    def _before_movement(self) -> Expression | None:
        """Return the same values in the input of a reshape, slice or join, if that made them."""
        node = self.b.producers.get(self.tensor)
        if not node or not isinstance(layer := node.layer, Reshape | Slice | Concat):
            return None
        x, count = node.operands[0], row_axes(self.tensor, self.rows)
        if count is None or row_axes(x, self.rows) is None:
            return None
        if isinstance(layer, Reshape):
            return self._at(x, self.columns)
        if x.shape[:count] != self.tensor.shape[:count] or count == x.rank:
            return None
        at = list(np.unravel_index(self.columns, self.tensor.sizes[count:]))
        if isinstance(layer, Slice):
            if not _are_static(*layer.starts):
                return None
            found = RowSource.of(self.b, x)
            if any(start != 0 for start in layer.starts[:count]) or (
                found and dims.product(found.node.outputs[0].shape[:-1]) != self.rows
            ):
                return None
            cuts = zip(layer.starts[count:], layer.steps[count:], at, strict=True)
            moved = [dims.known(start) + step * i for start, step, i in cuts]
            return self._at(x, np.ravel_multi_index(moved, x.sizes[count:]))
        if layer.axis < count:
            return None
        for part in node.operands:
            along, n = at[layer.axis - count], part.sizes[layer.axis]
            if along.min() >= 0 and along.max() < n:
                return self._at(part, np.ravel_multi_index(at, part.sizes[count:]))
            at[layer.axis - count] = along - n
        return None


def as_rows(b: Editor, x: Tensor, rows: Dim) -> Tensor:
    """Reshape x to [rows, width]."""
    return compose.reshape(b, x, (rows, x.size // rows))
