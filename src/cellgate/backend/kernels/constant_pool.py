"""Moves the constants of formulas into buffers, so that layers of one structure share a kernel."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from ...arithmetic.formula import Formula, Table, formula, tabulated
from ...arithmetic.lanes import Lanes
from ...arithmetic.primitives import Value
from ...graph import Array, DType
from ...reference.lanes import LANES
from .code import Code

_Tree = TypeVar("_Tree", bound=tuple[Any, ...])


class Slot(NamedTuple):
    """The offset of a scalar or a table in the buffer of its type, or the number of a vector."""

    kind: Literal["number", "table", "vector"]
    dtype: str
    position: int

    def __repr__(self) -> str:
        return f"<{self.dtype} {self.kind} {self.position}>"


class ConstantPool:
    """Scalars and tables in a buffer for each type, and per-channel `vectors` one by one."""

    def __init__(self) -> None:
        self._parts: defaultdict[str, list[Any]] = defaultdict(list)
        self._sizes: defaultdict[str, int] = defaultdict(int)
        self.vectors: list[Array] = []

    def take(self, value: Any) -> Any:
        """Copy a formula, or a tuple that holds formulas, with a `Slot` for each constant."""
        if isinstance(value, np.generic):
            return self._append("number", value)
        if isinstance(value, np.ndarray):
            self.vectors.append(value)
            return Slot("vector", _name(value.dtype), len(self.vectors) - 1)
        if not isinstance(value, tuple):
            return value
        if isinstance(value, Table):
            return Table(self._append("table", value.entries))
        if isinstance(value, Formula) and value.function is tabulated:
            return self.take(_as_table(value))
        return _rebuilt(value, [self.take(part) for part in value])

    def _append(self, kind: Literal["number", "table"], values: Any) -> Slot:
        dtype = _name(values.dtype)
        slot = Slot(kind, dtype, self._sizes[dtype])
        self._parts[dtype].append(values)
        self._sizes[dtype] += values.size
        return slot

    def buffers(self) -> dict[str, Array]:
        """The arguments that `signature` names."""
        return {
            f"{dtype} numbers": np.concatenate(parts, axis=None)
            for dtype, parts in self._parts.items()
        }


@functools.cache
def _name(dtype: DType) -> str:
    return dtype.name  # which NumPy works out slowly


def _rebuilt(old: _Tree, parts: Sequence[Any]) -> _Tree:
    return tuple.__new__(type(old), parts)


def _as_table(marked: Formula) -> Formula:
    arguments = dict(marked.arguments)
    dtype = np.dtype(arguments["dtype"])
    every = np.arange(256**dtype.itemsize).astype(dtype)
    with np.errstate(all="ignore"):
        return formula(_look_up, table=Table(arguments["inner"](LANES, every)))


def _look_up(lanes: Lanes, x: Value, *, table: Table) -> Value:
    return lanes.translate(table.entries, x)


def slots(tree: Any) -> list[Slot]:
    if isinstance(tree, Slot):
        return [tree]
    return [slot for part in tree for slot in slots(part)] if isinstance(tree, tuple) else []


def signature(tree: Any) -> dict[str, DType | None]:
    return {f"{s.dtype} numbers": np.dtype(s.dtype) for s in slots(tree) if s.kind != "vector"}


def loaded(
    code: Code, args: Mapping[str, Any], tree: _Tree, vectors: Sequence[Value] = ()
) -> _Tree:
    """Replace each slot by its value in the kernel: a load, a buffer, or one of `vectors`.

    Each formula loads its scalars when it is called. They would not all fit in registers, and a
    load is as cheap from their buffer as from the stack.
    """

    def filled(value: Any) -> Any:
        if isinstance(value, Slot):
            if value.kind == "vector":
                return vectors[value.position]
            place = args[f"{value.dtype} numbers"] + value.position
            return place if value.kind == "table" else code.load(place)
        if isinstance(value, Formula):
            return lambda *operands: value.function(*operands, **dict(filled(value.arguments)))
        return _rebuilt(value, list(map(filled, value))) if isinstance(value, tuple) else value

    result: _Tree = filled(tree)
    return result
