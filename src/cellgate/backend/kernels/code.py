"""The code generator that kernels are written against, for LLVM IR, C, OpenCL C and CUDA C++.

A kernel is written for one *item* of work, which one vector processes: a SIMD register on a CPU,
a work-group on a GPU. A value is either uniform (`width` 1) or has a lane for each element of that
vector; where the two meet, the uniform one is broadcast. Branches and loop bounds are uniform.
"""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ...arithmetic.lanes import Lanes
from ...arithmetic.primitives import Value
from ...graph import DType

Combine: TypeAlias = Literal["sum", "product", "min", "max"]


class Failure(enum.Enum):
    """What a kernel can find wrong with its data."""

    INDEX = "an index is outside its axis"
    LENGTH = "a length is negative or past the last step"
    NAN = "NaN cannot be quantized"
    TRIPS = "the loop has reached the limit on its trips"


def _operator(symbol: str, reflected: bool = False) -> Callable[[Symbolic, Value], Symbolic]:
    def method(self: Symbolic, other: Value) -> Symbolic:
        a, b = self.code.alike(self, other)
        return self.code.binary(symbol, *((b, a) if reflected else (a, b)))

    return method


@dataclass(frozen=True, eq=False, slots=True)
class Symbolic:
    """A value in the program being written. `//` and `%` are for indices, never negative."""

    code: Code
    text: str
    dtype: DType
    width: int = 1

    __array_ufunc__ = None  # so that a NumPy number on the left defers to these operators

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", True)
    __mod__, __rmod__ = _operator("%"), _operator("%", True)
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", True)
    __rshift__, __rrshift__ = _operator(">>"), _operator(">>", True)
    __and__, __rand__ = _operator("&"), _operator("&", True)
    __or__, __ror__ = _operator("|"), _operator("|", True)
    __xor__, __rxor__ = _operator("^"), _operator("^", True)
    __lt__, __le__ = _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")
    __eq__, __ne__ = _operator("=="), _operator("!=")  # type: ignore[assignment]

    def __neg__(self) -> Symbolic:
        return self * -1.0 if self.dtype.kind == "f" else self.__rsub__(0)

    def __invert__(self) -> Symbolic:
        return self ^ self.code.literal((~np.zeros((), self.dtype)).item(), self.dtype)

    def __bool__(self) -> bool:
        raise TypeError("this value is known only when the kernel runs: use `when` or `where`")


@dataclass(frozen=True, eq=False)
class Buffer:
    """A pointer to elements of one type. Bools are stored as bytes."""

    code: Code
    text: str
    dtype: DType

    def __add__(self, elements: Value) -> Buffer:
        return self.code.advance(self, elements)


class Variable(ABC):
    """A value that a loop or branch can change. It keeps the type and width of its first value."""

    @abstractmethod
    def get(self) -> Symbolic: ...

    @abstractmethod
    def set(self, value: Value) -> None: ...


class Span(ABC):
    """One iteration of a vectorized loop. In the last, the lanes past the end are masked."""

    @property
    @abstractmethod
    def index(self) -> Symbolic:
        """Each lane's position in the loop."""

    @abstractmethod
    def load(self, buffer: Buffer, stride: Value = 1) -> Symbolic:
        """`buffer[index * stride]`. Lanes past the end read nothing, and hold anything.

        A stride that is the Python number 1 or 0 is fastest, and 0 gives a uniform value.
        """

    @abstractmethod
    def store(self, buffer: Buffer, value: Value, stride: Value = 1) -> None:
        """Lanes past the end write nothing."""

    @abstractmethod
    def keep(self, value: Value, neutral: Value) -> Symbolic:
        """`value`, but `neutral` in the lanes past the end."""


class Code(Lanes):
    """The body of one kernel. `lookup` takes a `Buffer` as its table."""

    width: int  # lanes in a vector
    index_type: DType  # of sizes, loop counters and positions

    def alike(self, *values: Value) -> list[Symbolic]:
        """Give Python numbers the type of the others, and all of them one width."""
        typed = [v for v in values if isinstance(v, Symbolic)]
        assert len({v.dtype for v in typed}) == 1, [v.dtype for v in typed]
        dtype, width = typed[0].dtype, max(v.width for v in typed)
        return [
            self.spread(v if isinstance(v, Symbolic) else self.literal(v, dtype), width)
            for v in values
        ]

    def index(self, value: Value) -> Symbolic:
        """A Python int, or an integer value, as an index."""
        converted: Symbolic = self.cast(value, self.index_type)
        return converted

    @abstractmethod
    def literal(self, number: Any, dtype: DTypeLike) -> Symbolic: ...

    @abstractmethod
    def spread(self, value: Symbolic, width: int) -> Symbolic:
        """Broadcast a uniform value to every lane. A value of this width is returned unchanged."""

    @abstractmethod
    def binary(self, symbol: str, a: Symbolic, b: Symbolic) -> Symbolic:
        """An operator of `Symbolic`, on values of one type and width."""

    @abstractmethod
    def advance(self, buffer: Buffer, elements: Value) -> Buffer:
        """The pointer moved on by a uniform number of elements."""

    @abstractmethod
    def load(self, buffer: Buffer, index: Value = 0) -> Symbolic:
        """Load one element at a uniform index, or gather one for each lane."""

    @abstractmethod
    def store(self, buffer: Buffer, index: Value, value: Value) -> None:
        """Write a uniform value at a uniform index, once."""

    @abstractmethod
    def variable(self, first: Symbolic) -> Variable: ...

    @abstractmethod
    def loop(
        self, stop: Value, start: Value = 0, step: Value = 1
    ) -> AbstractContextManager[Symbolic]:
        """`for i in range(start, stop, step)` with a positive step; gives i."""

    @abstractmethod
    def when(self, condition: Symbolic) -> AbstractContextManager[None]:
        """`if`. Values made inside are not seen outside: use a variable."""

    @abstractmethod
    def spans(self, count: Value) -> Iterator[Span]:
        """Loop over `count` elements, a vector at a time. A masked tail repeats the body."""

    def wide_spans(self, count: Value, vectors: int) -> Iterator[Span]:
        """As `spans`, unrolled up to `vectors` times (a power of two) on targets that gain."""
        return self.spans(count)

    def fma(self, a: Value, b: Value, c: Value) -> Symbolic:
        """a * b + c, which in floats may be rounded only once."""
        total: Symbolic = a * b + c
        return total

    @abstractmethod
    def across(self, combine: Combine, value: Symbolic) -> Symbolic:
        """Reduce the lanes of a value to a uniform one. NaN propagates."""

    @abstractmethod
    def fail(self, condition: Symbolic, failure: Failure) -> None:
        """Make the run raise if the condition holds in any lane. The kernel goes on."""

    def lookup(self, table: Value, index: Value) -> Value:
        return self.load(table, index)
