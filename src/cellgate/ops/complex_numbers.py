"""Complex tensors, as pairs of real ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..graph import Shape
from .elementwise import ELEMENTWISE
from .pytrees import tree_leaves, tree_map
from .values import Value, apply


@dataclass(frozen=True)
class Complex:
    """The parts are values of one shape, or Python numbers."""

    real: Any
    imag: Any

    @property
    def shape(self) -> Shape:
        shape: Shape = self.real.shape
        return shape


def any_complex(arguments: Any) -> bool:
    return any(isinstance(x, Complex | complex) for x in tree_leaves(arguments))


def as_complex(x: Any) -> Complex:
    if isinstance(x, Value):
        return Complex(x, x.lift(0.0).broadcast_to(x.shape))
    return x if isinstance(x, Complex) else Complex(x.real, x.imag)


def by_part(function: Callable[..., Any]) -> Callable[..., Any]:
    """Extend a real function to complex tensors by applying it to each part."""

    def both(*given: Any, **named: Any) -> Any:
        def one(part: str) -> Any:
            args, options = tree_map(
                lambda x: getattr(x, part) if isinstance(x, Complex) else x, (given, named)
            )
            return function(*args, **options)

        real, imag = one("real"), one("imag")
        return Complex(real, imag) if isinstance(real, Value) else list(map(Complex, real, imag))

    return both


def joined(real: Value, imag: Value) -> Complex:
    shape = (real + imag).shape
    return Complex(real.broadcast_to(shape), imag.broadcast_to(shape))


def polar(abs: Value, angle: Value) -> Complex:
    return Complex(abs * apply("cos", angle), abs * apply("sin", angle))


def magnitude(x: Complex) -> Value:
    return ELEMENTWISE["hypot"](x.real, x.imag)


def _add(x: Any, other: Any) -> Complex:
    a, b = as_complex(x), as_complex(other)
    return Complex(a.real + b.real, a.imag + b.imag)


def _subtract(x: Any, other: Any) -> Complex:
    a, b = as_complex(x), as_complex(other)
    return Complex(a.real - b.real, a.imag - b.imag)


def _multiply(x: Any, other: Any) -> Complex:
    a, b = (x, other) if any_complex(x) else (other, x)
    if not any_complex(b):
        return Complex(a.real * b, a.imag * b)
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _divide(x: Any, other: Any) -> Complex:
    if not any_complex(other):
        return Complex(x.real / other, x.imag / other)
    power = other.real * other.real + other.imag * other.imag
    return _multiply(x, Complex(other.real / power, -other.imag / power))


# Functions with a complex argument.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": _add,
    **dict.fromkeys(("sub", "subtract"), _subtract),
    **dict.fromkeys(("mul", "multiply"), _multiply),
    **dict.fromkeys(("div", "divide", "truediv"), _divide),
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
    "conj": lambda x: Complex(x.real, -x.imag),
    "abs": magnitude,
    "angle": lambda x: apply("atan2", x.imag, x.real),
    "exp": lambda x: polar(apply("exp", x.real), x.imag),
}
