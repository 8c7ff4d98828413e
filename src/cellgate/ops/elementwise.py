"""The elementwise functions that have the same names in PyTorch, Keras and NumPy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from ..graph.tensor import BOOL, FLOAT32
from .values import Value, apply, promoted, where

SMALL_POWERS = (1, 2, 3, 4)  # these are computed by multiplying


def _plain(names: str) -> dict[str, Callable[..., Value]]:
    return {name: functools.partial(apply, name) for name in names.split()}


def _rounding(function: str) -> Callable[[Value], Value]:
    return lambda x: apply(function, x) if x.dtype == FLOAT32 else x


def _logical(function: str) -> Callable[..., Value]:
    return lambda *operands: apply(function, *(x.cast(BOOL) for x in promoted(*operands)))


def power(x: Any, y: Any) -> Value:
    if isinstance(x, Value) and y in SMALL_POWERS:
        return functools.reduce(Value.__mul__, [promoted(x, y)[0]] * int(y))
    base, exponent = promoted(x, y)
    if base.dtype.kind in "iu":
        return integer_power(base, exponent)
    return apply("pow", base, exponent)


def integer_power(x: Value, exponent: Value) -> Value:
    """Exact exponentiation by squaring.

    Six bits cover every exponent that does not always overflow.
    """
    total, square = x.lift(1).cast(x.dtype), x
    for bit in range(6):
        total = total * where(exponent & (1 << bit), square, 1)
        square = square * square
    fraction = apply("less", exponent, 0) & apply("greater", apply("abs", x), 1)
    zero = apply("greater", exponent, 0) & apply("equal", x, 0)
    wrapped = apply("greater", exponent, 63) & apply("equal", x & 1, 0)
    return where(fraction | zero | wrapped, 0, total)


def floor_divide(x: Any, y: Any) -> Value:
    """Python's `//`, which floors the exact quotient of two floats: `0.5 // 0.1` is 4.

    The layer's own `floor_divide` floors the rounded quotient, as TensorFlow does, and gives 5.
    """
    x, y = promoted(x, y)
    if x.dtype != FLOAT32:
        return apply("floor_divide", x, y)
    rest = apply("remainder", x, y)
    toward_zero = apply("round", (x - rest) / y)
    below_zero = apply("less", rest * apply("sign", y), 0)
    return where(apply("equal", y, 0), x / y, toward_zero - below_zero.cast(FLOAT32))


def log_add_exp(a: Value, b: Value) -> Value:
    gap = where(apply("equal", a, b), 0.0, apply("abs", a - b))  # infinities have no difference
    return apply("maximum", a, b) + apply("softplus", -gap)


# The polynomial of Numerical Recipes' erfcc, highest power first. It is within 1.2e-7, relatively.
_ERFC = (0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807, -0.18628806, 0.09678418,
         0.37409196, 1.00002368, -1.26551223)  # fmt: skip


def erfc(x: Value) -> Value:
    """The complementary error function.

    `1 - erf(x)` would lose the tail, which a likelihood needs.
    """
    size = apply("abs", x.cast(FLOAT32))
    t = 1 / size.affine(0.5, 1)
    series = functools.reduce(lambda total, c: total * t + c, _ERFC[1:], x.lift(_ERFC[0]))
    tail = t * apply("exp", series - size * size)
    return where(apply("less", x, 0), 2 - tail, tail)


_ARCS = ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")


ELEMENTWISE: dict[str, Callable[..., Value]] = {
    **_plain("exp expm1 log log1p sqrt rsqrt tanh sigmoid erf sin cos tan sinh cosh"),
    **_plain("abs negative sign add subtract multiply minimum maximum"),
    **_plain("equal not_equal less less_equal greater greater_equal"),
    **{f"{arc}{f}": functools.partial(apply, f"a{f}") for f in _ARCS for arc in ("a", "arc")},
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc", "round")},
    **{f"logical_{name}": _logical(name) for name in ("not", "and", "or", "xor")},
    **{f"bitwise_{name}": functools.partial(apply, name) for name in ("not", "and", "or", "xor")},
    "floor_divide": floor_divide,
    "absolute": functools.partial(apply, "abs"),
    "divide": lambda a, b: a / b,
    "true_divide": lambda a, b: a / b,
    "reciprocal": lambda x: 1 / x,
    "square": lambda x: x * x,
    "exp2": lambda x: apply("pow", 2.0, x),
    "log2": lambda x: apply("log", x) / math.log(2),
    "log10": lambda x: apply("log", x) / math.log(10),
    "erfc": erfc,
    "hypot": lambda a, b: apply("sqrt", a * a + b * b),
    "logaddexp": log_add_exp,
    "isnan": lambda x: apply("not_equal", x, x),
    "isinf": lambda x: apply("equal", apply("abs", x), math.inf),
    "isfinite": lambda x: apply("less", apply("abs", x), math.inf),
}
