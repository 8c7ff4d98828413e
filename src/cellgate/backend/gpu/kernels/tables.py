"""The int16 activations as tables, in the one buffer that every kernel is given."""

import functools

import numpy as np

from ....graph import Array
from ....reference.lanes import activation_table

_FUNCTIONS = (None, *range(7))  # the logistic function, then tanh by its integer bits

# tanh(x) is 2 logistic(2 x) - 1, also in gemmlowp's routines. So one table from 0 up, which goes on
# past the logistic function's own range until it is constant, serves tanh with 2 or more bits too.
SHARED_START, SHARED_COUNT = len(_FUNCTIONS) << 16, 37_488


def centre(integer_bits: int | None) -> int:
    """The index of a function's value at 0. Its value at x is at that index plus x."""
    return (_FUNCTIONS.index(integer_bits) << 16) + (1 << 15)


@functools.cache
def activations() -> Array:
    whole = [np.roll(activation_table(bits), 1 << 15) for bits in _FUNCTIONS]
    beyond = (activation_table(3)[1 << 14 : SHARED_COUNT // 2] >> 1) + (1 << 14)
    return np.concatenate([*whole, activation_table(None)[: 1 << 15], np.repeat(beyond, 2)])
