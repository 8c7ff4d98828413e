"""`Lanes` that emit layers, so that shared equations can spell out what has no kernel."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from ....arithmetic.functions import FUNCTIONS
from ....arithmetic.lanes import Lanes
from ....arithmetic.primitives import Value
from ....ops import values
from ....ops.values import operator_method
from .emitter import Emitter


class Traced(values.Value):
    """A value that also has the comparison operators, which equations over `Lanes` use."""

    __lt__, __le__ = operator_method("less"), operator_method("less_equal")
    __gt__, __ge__ = operator_method("greater"), operator_method("greater_equal")
    __eq__, __ne__ = operator_method("equal"), operator_method("not_equal")  # type: ignore[assignment]


class TracingLanes(Lanes):
    def __init__(self, emitter: Emitter) -> None:
        self.emitter = emitter

    def apply(self, function: str, *operands: Value) -> Value:
        return values.where(*operands) if function == "where" else values.apply(function, *operands)

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        return x.cast(dtype) if isinstance(x, Traced) else np.array(x, dtype)

    def where(self, condition: Value, yes: Value, no: Value) -> Value:
        return self.apply("where", condition, yes, no)

    def minimum(self, a: Value, b: Value) -> Value:
        return self.apply("minimum", a, b)

    def maximum(self, a: Value, b: Value) -> Value:
        return self.apply("maximum", a, b)

    def abs(self, x: Value) -> Value:
        return self.apply("abs", x)

    def math(self, function: str, *operands: Value) -> Value:
        return self.apply(function, *operands)

    def _unsupported(self, *operands: Value, **named: Value) -> Value:
        raise self.emitter.lacks(f"kernel for this function of {operands[0].dtype}")

    bitcast = quotient = leading_zeros = lookup = _unsupported


def _erf(lanes: Lanes, x: Value) -> Value:
    """Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7."""
    t = 1.0 / (lanes.abs(x) * 0.3275911 + 1.0)
    series = t * 1.061405429
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + coefficient) * t
    return _copy_sign(lanes, 1.0 - series * lanes.math("exp", -(x * x)), x)


def _copy_sign(lanes: Lanes, magnitude: Value, like: Value) -> Value:
    return lanes.where(like < 0, -magnitude, magnitude)


def _log1p(lanes: Lanes, x: Value) -> Value:
    """A small x would be lost in `1 + x`, so a series is used there."""
    series = x * (1.0 - x * (0.5 - x * (1 / 3)))
    return lanes.where(lanes.abs(x) < 0.02, series, lanes.math("log", x + 1.0))


def _half_exp(lanes: Lanes, x: Value) -> Value:
    return lanes.math("exp", x - math.log(2))


def _inverse_hyperbolic(lanes: Lanes, x: Value, offset: float) -> Value:
    return lanes.math("log", x + lanes.math("sqrt", x * x + offset))


# Float functions in terms of those that the runtimes have.
DECOMPOSITIONS: dict[str, Callable[..., Value]] = {
    "erf": _erf,
    "floor_divide": FUNCTIONS["floor_divide"].compute,
    "expm1": lambda lanes, x: lanes.math("tanh", x * 0.5) * (lanes.math("exp", x) + 1.0),
    "log1p": _log1p,
    "tan": lambda lanes, x: lanes.math("sin", x) / lanes.math("cos", x),
    "sinh": lambda lanes, x: _half_exp(lanes, x) - _half_exp(lanes, -x),
    "cosh": lambda lanes, x: _half_exp(lanes, x) + _half_exp(lanes, -x),
    "asinh": lambda lanes, x: _copy_sign(lanes, _inverse_hyperbolic(lanes, lanes.abs(x), 1.0), x),
    "acosh": lambda lanes, x: _inverse_hyperbolic(lanes, x, -1.0),
    "atanh": lambda lanes, x: lanes.math("log", (1.0 + x) / (1.0 - x)) * 0.5,
    "trunc": lambda lanes, x: _copy_sign(lanes, lanes.math("floor", lanes.abs(x)), x),
    "remainder": lambda lanes, a, b: _copy_sign(
        lanes, lanes.math("modulo", lanes.abs(a), lanes.abs(b)), a
    ),
    **{name: FUNCTIONS[name].compute for name in ("softplus", "sign")},
}
