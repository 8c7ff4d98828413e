"""Lookup tables for the integer functions that LiteRT does not round to the nearest step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ....graph import Array, Tensor
from ....graph.layers import Gather
from ....graph.tensor import FLOAT32, INT8, INT16, INT32
from ....ops import activations
from ....ops.values import Value
from .operator_call import OperatorCall, Translation

_INTERVALS, _INTERVAL_BITS = 512, 7  # of an int16 table, which LiteRT interpolates


def _all_values(x: Tensor) -> Array:
    return np.arange(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max + 1)


def _truncated_roots(call: OperatorCall, x: Tensor, y: Tensor) -> Array:
    """LiteRT's integer SQRT truncates."""
    real = np.maximum(_all_values(x) - x.zero_point, 0).astype(FLOAT32) * np.float32(x.scale)
    return np.asarray(np.trunc(np.sqrt(real) / np.float32(y.scale)) + y.zero_point)


def _interpolated(call: OperatorCall, x: Tensor, y: Tensor) -> Array:
    """LiteRT's int16 functions interpolate linearly in a table of 513 entries.

    Each entry is moved by half the error at the middle of its interval.
    """
    (first, last), (low, high) = (
        (np.array([-(2**15), 2**15 - 1], FLOAT32) - t.zero_point) * np.float32(t.scale)
        for t in (x, y)
    )
    step = (last - first) / _INTERVALS
    knots = first + np.arange(_INTERVALS + 1, dtype=FLOAT32) * step

    def steps(real: Array) -> Array:
        if call.name == "GELU":
            constant = Value(call.builder, Tensor.of(real))
            values = activations.gelu(constant, call.options["approximate"]).tensor.array
        else:
            wide = real.astype(float)
            values = np.exp(wide) if call.name == "EXP" else np.where(real > 0, np.log(wide), low)
        return np.asarray(values.astype(FLOAT32) * (2**16 / (high - low))).clip(-1e30, 1e30)

    samples = _rounded(steps(knots[:-1]))
    error = _rounded((steps(knots[1:]) + samples) / 2) - _rounded(steps(knots[:-1] + step / 2))
    entries = np.append(samples - _rounded(error / 2), _rounded(steps(last[None])))
    table = entries.clip(-(2**15), 2**15 - 1).astype(INT32)
    index, offset = np.divmod(_all_values(x) + 2**15, 2**_INTERVAL_BITS)
    slope = np.diff(table).astype(INT16).astype(INT32)[index]
    between = (slope * offset + 2 ** (_INTERVAL_BITS - 1)) >> _INTERVAL_BITS
    return np.asarray(table[index] + between).astype(INT16)


def _rounded(x: Array) -> Array:
    """Round to the nearest integer, with ties away from zero."""
    return np.asarray(np.trunc(x + np.copysign(0.5, x.astype(float))), FLOAT32)


_TABLES: dict[str, Callable[[OperatorCall, Tensor, Tensor], Array]] = {
    "SQRT": _truncated_roots,
    **dict.fromkeys(("EXP", "GELU", "LOG"), _interpolated),
}


def with_lookup_tables(others: dict[str, Translation]) -> dict[str, Translation]:
    """The same translations, but with a table for the operators and types that need one."""

    def translate(call: OperatorCall) -> Any:
        x, dtypes = call.tensor(), (INT8, INT16) if call.name == "SQRT" else (INT16,)
        if not (x.quantization and call.quantization and x.dtype == call.dtype in dtypes):
            return others[call.name](call)
        ends = np.iinfo(x.dtype)
        with np.errstate(all="ignore"):
            values = _TABLES[call.name](call, x, Tensor((), x.dtype, call.quantization))
            table = Tensor.of(values.clip(ends.min, ends.max).astype(x.dtype), call.quantization)
        places = Value(call.builder, call.stored(x)).cast(INT32) - ends.min
        return call.one(Gather(from_end=False), table, places.tensor)

    return others | {name: translate for name in _TABLES if name in others}
