"""Arithmetic as C99 statements: one for each operation, with integer constants folded.

Signed overflow is undefined in C, so wrapping operations are done in unsigned types. The code does
assume what every current compiler does: narrowing wraps, and `>>` of a negative number rounds down.
"""

from __future__ import annotations

import math
import operator
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...arithmetic import float16
from ...arithmetic.primitives import Value
from ...graph import DType
from ...graph.tensor import BOOL, FLOAT16, FLOAT32, INT32
from ..cpu.llvm import float_math
from ..kernels.code import Combine, Symbolic
from .code import ScalarCode

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_COMPARISONS = {**_ORDERINGS, "==": operator.eq, "!=": operator.ne}
_WRAPPING = {"+": operator.add, "-": operator.sub, "*": operator.mul, "<<": operator.lshift}
_OTHERS = {
    ">>": operator.rshift,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "//": operator.floordiv,
    "%": operator.mod,
}
_RIGHT_IDENTITIES = {"+": 0, "-": 0, "|": 0, "^": 0, "<<": 0, ">>": 0, "*": 1, "//": 1, "/": 1}
# Polynomials are several times faster than a microcontroller's libm, and accurate enough.
_POLYNOMIALS = ("exp", "expm1", "log", "log1p", "sigmoid", "tanh", "erf", "atan")


def value_type(dtype: DType) -> str:
    """A bool is a byte that is 0 or 1, and a float16 is its bits."""
    names = {"float64": "double", "float32": "float", "float16": "uint16_t", "bool": "uint8_t"}
    return names.get(dtype.name, f"{dtype}_t")


def number_text(number: Any, dtype: DType) -> str:
    """An integer or a finite float as a constant expression."""
    if dtype == FLOAT32:
        return f"{np.float32(number)!s}f"
    if dtype.kind == "f":
        return repr(float(number))
    suffix = "u" * (dtype.kind == "u" and dtype.itemsize >= 4) + "LL" * (dtype.itemsize == 8)
    if dtype.itemsize >= 4 and number == -(2 ** (8 * dtype.itemsize - 1)):
        return f"INT{8 * dtype.itemsize}_MIN"
    return f"{int(number)}{suffix}"


class CValues(ScalarCode):
    width, index_type = 1, INT32

    def __init__(self) -> None:
        self._integers: dict[str, int] = {}  # the value of each integer literal, by its text
        self.library: set[str] = set()  # the functions of libm that are called

    @abstractmethod
    def define(self, expression: str, dtype: DType) -> Symbolic:
        """A new variable with this value."""

    @abstractmethod
    def helper(self, name: str, compute: Callable[..., Value], *operands: Symbolic) -> Symbolic:
        """`compute(*operands)`, as a call of a C function that is written once under this name."""

    def known(self, value: Symbolic) -> int | None:
        """The value of an integer or bool literal."""
        return None if value.dtype.kind == "f" else self._integers.get(value.text)

    def literal(self, number: Any, dtype: DTypeLike) -> Symbolic:
        dtype = np.dtype(dtype)
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                real = np.array(number, dtype)
            if dtype == FLOAT16:
                return Symbolic(self, str(real.view(np.uint16)), dtype)
            if not math.isfinite(real):
                bits = int(np.float32(real).view(np.uint32))
                return Symbolic(self, f"(({value_type(dtype)})float_of_bits({bits:#x}u))", dtype)
            text = number_text(real, dtype)
        else:
            low = 0 if dtype == BOOL else int(np.iinfo(dtype.name).min)
            whole = bool(number) if dtype == BOOL else (int(number) - low) % 256**dtype.itemsize
            text = number_text(whole + low, dtype)
        text = f"({text})" if text[0] == "-" else text
        if dtype.kind != "f":
            self._integers[text] = whole + low
        return Symbolic(self, text, dtype)

    def spread(self, value: Symbolic, width: int) -> Symbolic:
        return value

    def across(self, combine: Combine, value: Symbolic) -> Symbolic:
        return value

    def _converted(self, expression: str, dtype: DType) -> Symbolic:
        return self.define(f"({value_type(dtype)})({expression})", dtype)

    def binary(self, symbol: str, a: Symbolic, b: Symbolic) -> Symbolic:
        dtype = a.dtype
        if dtype == FLOAT16:
            wide = self.binary(symbol, self.cast(a, FLOAT32), self.cast(b, FLOAT32))
            return wide if symbol in _COMPARISONS else self.cast(wide, dtype)
        if dtype.kind != "f" and (folded := self._folded(symbol, a, b)) is not None:
            return folded
        plain = f"{a.text} {symbol.replace('//', '/')} {b.text}"
        if symbol in _COMPARISONS:
            return self.define(plain, BOOL)
        if dtype.kind != "f" and symbol in _WRAPPING:
            unsigned = "(uint64_t)" if dtype.itemsize == 8 else "(uint32_t)"
            return self._converted(f"{unsigned}{a.text} {symbol} {unsigned}{b.text}", dtype)
        return self.define(plain, dtype) if dtype.itemsize >= 4 else self._converted(plain, dtype)

    def _folded(self, symbol: str, a: Symbolic, b: Symbolic) -> Symbolic | None:
        """The result, if it is known now. Compilers warn about most of these cases."""
        x, y, dtype = self.known(a), self.known(b), a.dtype
        if compare := _COMPARISONS.get(symbol):
            if a.text == b.text or None not in (x, y):
                return self.literal(compare(x or 0, y or 0), BOOL)
            ends = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            results = {
                compare(first if x is None else x, second if y is None else y)
                for first in ends
                for second in ends
            }
            always = symbol in _ORDERINGS and len(results) == 1
            return self.literal(results.pop(), BOOL) if always else None
        # An undefined operation is in code that does not run, or its result is not selected.
        bad_shift = symbol in ("<<", ">>") and not 0 <= (y or 0) < 8 * dtype.itemsize
        if bad_shift or (symbol in ("/", "//", "%") and y == 0):
            return self.literal(0, dtype)
        if x is not None and y is not None and symbol != "/":
            return self.literal((_WRAPPING | _OTHERS)[symbol](x, y), dtype)
        if y is not None and y == _RIGHT_IDENTITIES.get(symbol):
            return a
        if x is not None and symbol in "+*|^" and x == _RIGHT_IDENTITIES[symbol]:
            return b
        if (symbol in "*&" and 0 in (x, y)) or (symbol, y) == ("%", 1):
            return self.literal(0, dtype)
        return None

    def cast(self, x: Value, dtype: DTypeLike) -> Symbolic:
        dtype = np.dtype(dtype)
        if not isinstance(x, Symbolic):
            return self.literal(x, dtype)
        if x.dtype == dtype:
            return x
        if (number := self.known(x)) is not None:
            return self.literal(number, dtype)
        if x.dtype == FLOAT16:
            return self.cast(
                self.helper("widen_half", lambda v: float16.widened(self, v), x), dtype
            )
        if dtype == FLOAT16:
            single = self.cast(x, FLOAT32)
            return self.helper("narrow_to_half", lambda v: float16.narrowed(self, v), single)
        if dtype == BOOL:
            return x != 0
        return self.define(f"({value_type(dtype)}){x.text}", dtype)

    def bitcast(self, x: Value, dtype: DTypeLike) -> Symbolic:
        dtype = np.dtype(dtype)
        if x.dtype != dtype and dtype == FLOAT32:
            return self.define(f"float_of_bits((uint32_t){x.text})", dtype)
        if x.dtype != dtype and x.dtype == FLOAT32:
            return self._converted(f"bits_of_float({x.text})", dtype)
        return self._converted(x.text, dtype)

    def where(self, condition: Value, yes: Value, no: Value) -> Symbolic:
        a, b = self.alike(yes, no)
        if (chosen := self.known(condition)) is not None or a.text == b.text:
            return a if chosen else b
        choice = f"{condition.text} ? {a.text} : {b.text}"
        narrow = a.dtype.itemsize < 4
        return self._converted(choice, a.dtype) if narrow else self.define(choice, a.dtype)

    def minimum(self, a: Value, b: Value) -> Symbolic:
        a, b = self.alike(a, b)
        return self.where(b < a, b, a)

    def maximum(self, a: Value, b: Value) -> Symbolic:
        a, b = self.alike(a, b)
        return self.where(b > a, b, a)

    def abs(self, x: Value) -> Symbolic:
        if x.dtype.kind != "f":
            return self.where(x < 0, -x, x)
        if x.dtype.itemsize == 8:
            return self._from_libm("fabs", x)
        bits = self.bitcast(x, f"int{8 * x.dtype.itemsize}")
        return self.bitcast(bits & np.iinfo(bits.dtype).max, x.dtype)

    def quotient(self, a: Value, b: Value) -> Symbolic:
        return self.binary("/", *self.alike(a, b))

    def leading_zeros(self, x: Value) -> Symbolic:
        def search(rest: Symbolic) -> Symbolic:
            bits = 8 * rest.dtype.itemsize
            count = self.literal(bits - 1, rest.dtype)
            while bits := bits // 2:
                high = rest >> bits
                count, rest = (
                    self.where(high != 0, count - bits, count),
                    self.where(high != 0, high, rest),
                )
            return count

        return self.helper(f"leading_zeros_{x.dtype}", search, x)

    def fma(self, a: Value, b: Value, c: Value) -> Symbolic:
        a, b, c = self.alike(a, b, c)
        if a.dtype != FLOAT32:
            return super().fma(a, b, c)
        return self.define(f"MULTIPLY_ADD({a.text}, {b.text}, {c.text})", FLOAT32)

    def math(self, function: str, *operands: Value) -> Symbolic:
        values = self.alike(*operands)
        if values[0].dtype.itemsize == 8:
            return self._from_libm(function, *values)
        if function in ("rint", "trunc"):
            return self.helper(
                f"{function}_f32", lambda x: self.round_to_integer(function, x), *values
            )
        if function in _POLYNOMIALS:
            polynomial = float_math.FUNCTIONS[function]
            return self.helper(f"{function}_f32", lambda x: polynomial(self, x), *values)
        return self._from_libm(f"{function}f", *values)

    def _from_libm(self, name: str, *operands: Symbolic) -> Symbolic:
        self.library.add(name)
        return self.define(f"{name}({', '.join(x.text for x in operands)})", operands[0].dtype)

    def sigmoid16(self, a: Value) -> Symbolic:
        return self.helper("sigmoid16", super().sigmoid16, a)

    def tanh16(self, a: Value, integer_bits: int) -> Symbolic:
        definition = super().tanh16
        return self.helper(f"tanh16_q{integer_bits}", lambda x: definition(x, integer_bits), a)
