"""Axis lengths that are known only when a model is run.

A `Dim` is an int or a `Size`: a polynomial in the lengths of free input axes. Arithmetic on dims
gives an int wherever the result is known, and `==` asks whether two are *provably* the same.
Conditions are dims that are 0 or 1.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias, TypeVar

from .. import limits
from ..errors import ModelError
from .recording import larger, smaller

_HEAVIEST = 2000  # symbols and calls in one formula


@dataclass(frozen=True)
class Symbol:
    """A free axis, or the value of an input that steers shapes and branches.

    Simplification takes an axis to be non-empty; shapes are checked again with real lengths.
    """

    name: str
    low: int = 1
    high: int = limits.ELEMENTS
    usual: int | None = field(default=None, compare=False)  # its length in the exported file

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class _Call:
    function: str
    a: Dim
    b: Dim

    def __repr__(self) -> str:
        return f"{self.function}({self.a}, {self.b})"


_Factors: TypeAlias = tuple[Symbol | _Call, ...]


@dataclass(frozen=True)
class Size:
    """A sum of terms, each an int times a product of symbols and irreducible calls."""

    terms: tuple[tuple[_Factors, int], ...]

    def __add__(self, other: Dim) -> Dim:
        if type(other) is int and other == 0:
            return self
        return _collect(self.terms + _terms(other))

    def __mul__(self, other: Dim) -> Dim:
        if type(other) is int and other:  # the terms stay as they are ordered
            return self if other == 1 else Size(tuple([(f, m * other) for f, m in self.terms]))
        return _collect((f + g, m * n) for f, m in self.terms for g, n in _terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        return " + ".join(
            "*".join(map(repr, factors if n == 1 and factors else (n, *factors)))
            for factors, n in self.terms
        )

    @cached_property
    def weight(self) -> int:
        """The number of symbols and calls in the formula, nested ones included."""
        calls = [f for factors, _ in self.terms for f in factors if isinstance(f, _Call)]
        inner = (d.weight for f in calls for d in (f.a, f.b) if isinstance(d, Size))
        return sum(len(factors) for factors, _ in self.terms) + sum(inner)

    @cached_property
    def symbol(self) -> Symbol | None:
        """The symbol, if this size is exactly one symbol."""
        match self.terms:
            case (((Symbol() as only,), 1),):
                return only
        return None

    def operands_of(self, function: str) -> tuple[Dim, Dim] | None:
        """The operands, if this size is exactly one call of that function."""
        match self.terms:
            case (((_Call() as only,), 1),) if only.function == function:
                return only.a, only.b
        return None


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]
_Number = TypeVar("_Number", int, Dim)


def free(name: str, usual: int | None = None) -> Size:
    """The length of a free axis. Axes of the same name have the same length."""
    return _atom(Symbol(name, usual=usual))


def usual(dim: Dim) -> int | None:
    """The length that the model was exported with, if it was exported with one."""
    lengths = {s.name: s.usual for s in symbols(dim) if s.usual is not None}
    length = substitute(dim, lengths)
    return length if isinstance(length, int) else None


def control(name: str) -> Size:
    """The value of the one-element integer or bool model input of this name."""
    return _atom(Symbol(name, -(2**63), 2**63 - 1))


def count(name: str) -> Size:
    """A number of things, which unlike the length of an axis may well be 0."""
    return _atom(Symbol(name, 0))


def minimum(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return smaller(a, b)
    low, high = bounds(a - b)
    return a if high <= 0 else b if low >= 0 else _atom(_Call("min", a, b))


def maximum(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return larger(a, b)
    low, high = bounds(a - b)
    return b if high <= 0 else a if low >= 0 else _atom(_Call("max", a, b))


def equal(a: Dim, b: Dim) -> Dim:
    low, high = bounds(a - b)
    return 1 if low == high == 0 else 0 if low > 0 or high < 0 else _atom(_Call("equal", a, b))


def less(a: Dim, b: Dim) -> Dim:
    low, high = bounds(a - b)
    return 1 if high < 0 else 0 if low >= 0 else _atom(_Call("less", a, b))


def select(condition: _Number, yes: _Number, no: _Number) -> _Number:
    return no + condition * (yes - no)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def total(dims: Iterable[Dim]) -> Dim:
    result: Dim = 0
    for dim in dims:
        result = result + dim
    return result


def known(dim: Dim) -> int:
    """A dim after real lengths have been put in."""
    assert isinstance(dim, int), dim
    return dim


def differ(a: Dim, b: Dim) -> bool:
    """Whether two lengths are known to be unequal."""
    return isinstance(a, int) and isinstance(b, int) and a != b


def shapes_differ(a: Shape, b: Shape) -> bool:
    return len(a) != len(b) or any(map(differ, a, b))


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """Replace the symbols that `values` names."""
    if isinstance(dim, int):
        return dim
    if dim.symbol:
        return values.get(dim.symbol.name, dim)

    def factor(f: Symbol | _Call) -> Dim:
        if isinstance(f, Symbol):
            return values[f.name] if f.name in values else _atom(f)
        return _CALLS[f.function](substitute(f.a, values), substitute(f.b, values))

    return total(n * product(map(factor, factors)) for factors, n in dim.terms)


def symbols(dim: Dim) -> set[Symbol]:
    found: set[Symbol] = set()
    for factors, _ in _terms(dim):
        for f in factors:
            found |= {f} if isinstance(f, Symbol) else symbols(f.a) | symbols(f.b)
    return found


def bounds(dim: Dim) -> tuple[int, int]:
    """The lower and upper bound of a dim."""
    if isinstance(dim, int):
        return dim, dim
    low = high = 0
    for factors, n in dim.terms:
        ends = [n]
        for f in factors:
            corners = [end * other for end in ends for other in _factor_bounds(f)]
            ends = [min(corners), max(corners)]
        low, high = low + ends[0], high + ends[-1]
    return low, high


def _factor_bounds(f: Symbol | _Call) -> tuple[int, int]:
    if isinstance(f, Symbol):
        return f.low, f.high
    if f.function in ("equal", "less"):
        return 0, 1
    a, b = bounds(f.a), bounds(f.b)
    if f.function == "div" and b[0] <= 0:
        return -max(map(abs, a)), max(map(abs, a))
    function: Callable[[int, int], int] = {"min": min, "max": max}.get(
        f.function, operator.floordiv
    )
    corners = [function(x, y) for x in a for y in b]
    return min(corners), max(corners)


def _atom(factor: Symbol | _Call) -> Size:
    return Size((((factor,), 1),))


def _terms(dim: Dim) -> tuple[tuple[_Factors, int], ...]:
    return dim.terms if isinstance(dim, Size) else (((), operator.index(dim)),)


def _collect(terms: Iterable[tuple[_Factors, int]]) -> Dim:
    sums: dict[_Factors, int] = {}
    for factors, n in terms:
        ordered = tuple(sorted(factors, key=repr)) if len(factors) > 1 else factors
        sums[ordered] = sums.get(ordered, 0) + n
    constant = sums.pop((), 0)
    kept = [(f, n) for f, n in sums.items() if n]
    if not kept:
        return constant
    if len(kept) > 1:
        kept.sort(key=lambda term: repr(term[0]))
    return _bounded(Size((*kept, ((), constant)) if constant else tuple(kept)))


def _bounded(size: Size) -> Size:
    """A formula can multiply in size at each layer, and would take forever to work with."""
    if size.weight > _HEAVIEST:
        raise ModelError(
            "a length depends on the free axes in too many ways; give them fixed lengths"
        )
    return size


def _floor_divide(a: Dim, b: Dim) -> Dim:
    """Zero for a zero divisor, which an empty axis can cause."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b else 0
    if b == 0 or a == 0:
        return 0
    if a == b:
        return 1
    if len(_terms(b)) > 1:
        (lead, m), *_ = _terms(b)
        candidate = _collect(_exact_terms(a, lead, m))
        return candidate if candidate * b == a else _atom(_Call("div", a, b))
    ((divisor, m),) = _terms(b)
    whole = _collect(_exact_terms(a, divisor, m))
    rest = a - whole * b
    if rest == 0 or (isinstance(rest, int) and isinstance(b, int)):
        return whole + rest // b if rest else whole
    shared = math.gcd(m, *(n for _, n in _terms(rest)))
    top, bottom = (_collect((f, n // shared) for f, n in _terms(d)) for d in (rest, b))
    return whole + _atom(_Call("div", top, bottom))


def _exact_terms(a: Dim, divisor: _Factors, m: int) -> Iterable[tuple[_Factors, int]]:
    """The terms of `a` that one term divides without a remainder, each over that term."""
    for factors, n in _terms(a):
        if n % m == 0 and Counter(divisor) <= Counter(factors):
            yield tuple((Counter(factors) - Counter(divisor)).elements()), n // m


_CALLS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "min": minimum,
    "max": maximum,
    "equal": equal,
    "less": less,
    "div": _floor_divide,
}
