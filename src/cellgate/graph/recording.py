"""Traces integer arithmetic, as a tracing JIT does, so that it can be replayed on other inputs.

A `Recorded` passes for an int, and code that is given some needs to know nothing of them. Its
arithmetic goes on a `Tape` as instructions. Each comparison goes there as a *guard*, and any other
use (a hash, an index, a float, an array) as a guard that the number is exactly what it was. With
other inputs that pass every guard, the code would have taken the same path, through the same
checks, and so the instructions give its results.

That holds for any code, because a `Recorded` is not really an int: nothing can read it unnoticed.
But a tape serves more inputs if its code uses the functions here, which leave few guards or none.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray


class Op(enum.IntEnum):
    """A tape's instructions. Those from `LESS` on are guards."""

    ADD, SUBTRACT, MULTIPLY, DIVIDE, SMALLER, LARGER, LESS, EQUAL = range(8)


_FUNCTIONS: tuple[Callable[[int, int], int], ...] = (
    *(operator.add, operator.sub, operator.mul, operator.floordiv, min, max),
    *(operator.lt, operator.eq),
)


class Tape:
    """Numbered registers: the inputs, and then constants and results, each written once."""

    def __init__(self, inputs: Iterable[int]) -> None:
        self.values = list(inputs)  # of the registers
        self.inputs = [cast(int, Recorded(self, i, n)) for i, n in enumerate(self.values)]
        # By an operation and its operands' registers, in running order.
        self.instructions: dict[tuple[Op, int, int], Recorded] = {}
        self._constants: dict[int, int] = {}

    def register(self, number: Any) -> int:
        if type(number) is Recorded and number.tape is self:
            return number.register
        number = operator.index(number)
        if (found := self._constants.get(number)) is None:
            found = self._constants[number] = len(self.values)
            self.values.append(number)
        return found

    def apply(self, op: Op, a: Any, b: Any) -> Recorded:
        key, values = (op, self.register(a), self.register(b)), self.values
        if (result := self.instructions.get(key)) is None:
            values.append(_FUNCTIONS[op](values[key[1]], values[key[2]]))
            result = self.instructions[key] = Recorded(self, len(values) - 1, values[-1])
        return result


def _arithmetic(op: Op, neutral: int | None = None, reflected: bool = False) -> Any:
    def method(self: Recorded, other: Any) -> Any:
        if type(other) is int:
            if other == neutral:
                return self
        elif not isinstance(other, int | np.integer):
            return _exactly(_FUNCTIONS[op], reflected)(self, other)
        return self.tape.apply(op, other, self) if reflected else self.tape.apply(op, self, other)

    return method


def _comparison(op: Op, plain: Any, reflected: bool = False, outcome: bool = True) -> Any:
    def method(self: Recorded, other: Any) -> Any:
        if not isinstance(other, int | np.integer):
            return _exactly(plain)(self, other)
        guard = self.tape.apply(op, other, self) if reflected else self.tape.apply(op, self, other)
        return guard.value == outcome

    return method


def _exactly(function: Callable[..., Any], reflected: bool = False) -> Any:
    """An operator that has no instruction. Objects other than numbers get their own turn."""

    def method(self: Recorded, other: Any) -> Any:
        if not isinstance(other, int | float | np.generic | np.ndarray):
            return NotImplemented
        return function(other, int(self)) if reflected else function(int(self), other)

    return method


class Recorded:
    __slots__ = ("register", "tape", "value")

    def __init__(self, tape: Tape, register: int, value: int) -> None:
        self.tape, self.register, self.value = tape, register, value

    __class__ = int  # type: ignore[assignment]  # what `isinstance` goes by; `type` does not
    __array_priority__ = 1  # so that a NumPy number on the left defers to these operators

    __add__ = __radd__ = _arithmetic(Op.ADD, 0)
    __mul__ = __rmul__ = _arithmetic(Op.MULTIPLY, 1)
    __sub__, __rsub__ = _arithmetic(Op.SUBTRACT, 0), _arithmetic(Op.SUBTRACT, None, True)
    __floordiv__, __rfloordiv__ = _arithmetic(Op.DIVIDE, 1), _arithmetic(Op.DIVIDE, None, True)

    __eq__ = _comparison(Op.EQUAL, operator.eq)
    __ne__ = _comparison(Op.EQUAL, operator.ne, outcome=False)
    __lt__ = _comparison(Op.LESS, operator.lt)
    __ge__ = _comparison(Op.LESS, operator.ge, outcome=False)
    __gt__ = _comparison(Op.LESS, operator.gt, reflected=True)
    __le__ = _comparison(Op.LESS, operator.le, reflected=True, outcome=False)

    __truediv__, __rtruediv__ = _exactly(operator.truediv), _exactly(operator.truediv, True)
    __pow__, __rpow__ = _exactly(pow), _exactly(pow, True)
    __lshift__, __rlshift__ = _exactly(operator.lshift), _exactly(operator.lshift, True)
    __rshift__, __rrshift__ = _exactly(operator.rshift), _exactly(operator.rshift, True)
    __and__ = __rand__ = _exactly(operator.and_)
    __or__ = __ror__ = _exactly(operator.or_)
    __xor__ = __rxor__ = _exactly(operator.xor)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return larger(cast(int, self), -self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __bool__(self) -> bool:
        return not self.tape.apply(Op.EQUAL, self, 0).value

    def __index__(self) -> int:
        self.tape.apply(Op.EQUAL, self, self.value)
        return self.value

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(int(self))

    def __format__(self, form: str) -> str:
        return format(int(self), form)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        return np.array(int(self), dtype)

    def bit_length(self) -> int:
        return int(self).bit_length()


def example(n: int) -> int:
    """The current value, without a guard. Use it only for a choice that is right either way."""
    number: Any = n
    return number.value if type(number) is Recorded else n


def always(n: int, value: int) -> bool:
    """Whether `n` has this value for all inputs. It adds no guard, so False is always safe."""
    return type(cast(Any, n)) is not Recorded and n == value


def _branchless(op: Op) -> Callable[[int, int], int]:
    def function(a: Any, b: Any) -> Any:
        recorded = a if type(a) is Recorded else b
        return recorded.tape.apply(op, a, b) if type(recorded) is Recorded else plain(a, b)

    plain = _FUNCTIONS[op]
    return function


smaller, larger = _branchless(Op.SMALLER), _branchless(Op.LARGER)  # `min` and `max`, with no guard


def clamped(n: int, low: int, high: int) -> int:
    """Clamp without a guard. If the bounds cross, `low` wins."""
    return larger(low, smaller(n, high))


def below(a: int, b: int) -> int:
    """`a < b` as 0 or 1."""
    return clamped(b - a, 0, 1)


def runs(count: int, most: int) -> list[tuple[int, int]]:
    """The start and length of each run of up to `most` in `count`.

    A tape gets enough for twice the count, and so serves anything up to that. Its last runs may
    be empty, and must then make only calls of no items.
    """
    recorded = Recorded in map(type, (count, most))
    number = -(-example(count) * (1 + recorded) // example(most))
    if count > number * most:  # never, but asking leaves the guard
        raise AssertionError
    return [(i * most, clamped(count - i * most, 0, most)) for i in range(number)]


class RecordedTable(tuple[int, ...]):
    """Stands for an int32 array of these numbers, in the arguments of a call."""


def table(numbers: Sequence[int]) -> NDArray[np.int32]:
    """An int32 array for a kernel to read, which may hold recorded numbers."""
    if Recorded in map(type, numbers):
        return cast(NDArray[np.int32], RecordedTable(numbers))
    return np.array(numbers, np.int32)
