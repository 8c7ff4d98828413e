"""Lanes that are NumPy arrays."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..arithmetic.lanes import Lanes
from ..arithmetic.primitives import Value
from ..graph import Array

_MATH: dict[str, Callable[..., Any]] = {
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf, otypes=[float]),
}


class NumpyLanes(Lanes):
    """Computes the primitives as they are defined.

    Integers are meant to wrap, so use it under `np.errstate(all="ignore")`.
    """

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        return np.asarray(x).astype(dtype, copy=False)

    def bitcast(self, x: Value, dtype: DTypeLike) -> Value:
        return np.asarray(x).view(dtype)

    def where(self, condition: Value, yes: Value, no: Value) -> Value:
        return np.where(condition, yes, no)

    def minimum(self, a: Value, b: Value) -> Value:
        return np.minimum(a, b)

    def maximum(self, a: Value, b: Value) -> Value:
        return np.maximum(a, b)

    def abs(self, x: Value) -> Value:
        return np.abs(x)

    def quotient(self, a: Value, b: Value) -> Value:
        return (a - np.fmod(a, b)) // b

    def leading_zeros(self, x: Value) -> Value:
        return (8 * x.dtype.itemsize - np.frexp(x.astype(np.float64))[1]).astype(x.dtype)

    def math(self, function: str, *operands: Value) -> Value:
        compute = _MATH.get(function) or getattr(np, function)
        dtype = np.float64 if getattr(operands[0], "dtype", None) == np.float64 else np.float32
        return np.asarray(compute(*(np.asarray(x, np.float64) for x in operands))).astype(dtype)

    def lookup(self, table: Value, index: Value) -> Value:
        return table[index]

    def sigmoid16(self, a: Value) -> Value:
        return activation_table(None)[np.asarray(a).view(np.uint16)]

    def tanh16(self, a: Value, integer_bits: int) -> Value:
        return activation_table(integer_bits)[np.asarray(a).view(np.uint16)]


LANES = NumpyLanes()


@functools.cache
def activation_table(integer_bits: int | None) -> Array:
    """int16 tanh (the logistic function for None) of every input, indexed by its bits as uint16."""
    a = np.arange(1 << 16, dtype=np.uint16).view(np.int16)
    table: Array = (
        Lanes.sigmoid16(LANES, a) if integer_bits is None else Lanes.tanh16(LANES, a, integer_bits)
    )
    return table
