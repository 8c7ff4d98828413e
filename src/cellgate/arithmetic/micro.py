"""The primitives of TFLite Micro's int16 kernels: table activations and a 64-bit rescaling."""

import numpy as np
from numpy.typing import NDArray

from .lanes import Lanes
from .primitives import Multiplier, Value


def _table() -> NDArray[np.int32]:
    """sigmoid(i / 24) in Q0.16 in the low half of entry i, and the rise to the next in the high.

    A chord between exact samples would lie below the curve, so each sample is raised by an eighth
    of its height above the chord between its neighbours. The last one saturates.
    """
    exact = 2**16 / (1 + np.exp(-np.arange(-1, 257) / 24))
    knots = np.rint(exact[1:-1] - np.diff(exact, 2) / 16).astype(np.int32)
    knots[-1] = 2**16 - 1
    table: NDArray[np.int32] = knots | np.diff(knots, append=knots[-1]) << 16
    return table


TABLE = _table()


def sigmoid(lanes: Lanes, table: Value, x: Value, multiplier: Value = 3, shift: Value = 0) -> Value:
    """The logistic function, from int16 to Q0.15. `table` is `TABLE`, as `lanes.lookup` takes it.

    x * multiplier / 2**shift is the argument in units of 2**-12 / 3: the defaults are for Q3.12.
    """
    position = _position(lanes, x, multiplier, shift)
    upper = lanes.minimum((_interpolate(lanes, table, position, 9) + 2**9) >> 10, 2**15 - 1)
    return lanes.cast(lanes.where(position < 0, 2**15 - upper, upper), np.int16)


def tanh(lanes: Lanes, table: Value, x: Value, multiplier: Value = 3, shift: Value = 0) -> Value:
    """tanh(x) = 2 sigmoid(2 x) - 1, with the arguments of `sigmoid`."""
    position = _position(lanes, x, multiplier, shift)
    upper = (_interpolate(lanes, table, position, 8) + (2**7 - 2**23)) >> 8
    return lanes.cast(lanes.where(position < 0, -upper, upper), np.int16)


def _position(lanes: Lanes, x: Value, multiplier: Value, shift: Value) -> Value:
    return (lanes.cast(x, np.int32) * multiplier + ((1 << shift) >> 1)) >> shift


def _interpolate(lanes: Lanes, table: Value, position: Value, bits: int) -> Value:
    """The table at |position| / 2**bits, times 2**bits."""
    distance = lanes.abs(position)
    entry = lanes.lookup(table, lanes.minimum(distance >> bits, len(TABLE) - 1))
    return ((entry & 0xFFFF) << bits) + (entry >> 16) * (distance & ((1 << bits) - 1))


def rescale_wide(lanes: Lanes, x: Value, by: Multiplier) -> Value:
    """Multiply int64 values below 2**47 by a real number below 2**14, giving int32, which wraps.

    The mantissa is first rounded to 15 bits. The product is rounded once, with ties up.
    """
    mantissa = lanes.minimum((lanes.cast(by.mantissa, np.int64) + 2**15) >> 16, 2**15 - 1)
    bits = lanes.cast(15 + by.right - by.left, np.int64)
    half = lanes.cast(1, np.int64) << (bits - 1)
    return lanes.cast((x * mantissa + half) >> bits, np.int32)
