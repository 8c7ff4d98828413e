"""The int16 activations as tables, one after the other, in the buffer that every kernel is given."""

import functools

import numpy as np

from ...graph import Array
from ...reference.lanes import activation_table

_FUNCTIONS = (None, *range(7))  # the logistic function, then tanh by its integer bits


def centre(integer_bits: int | None) -> int:
    """Where a function's value at 0 is. The value at a, of either sign, is a places on."""
    return (_FUNCTIONS.index(integer_bits) << 16) + (1 << 15)


@functools.cache
def activations() -> Array:
    return np.concatenate([np.roll(activation_table(bits), 1 << 15) for bits in _FUNCTIONS])


@functools.cache
def distinct(integer_bits: int | None) -> int:
    """How many entries from 0 up it takes, in whole 16 bytes, until the rest are all the same."""
    upper = activation_table(integer_bits)[: 1 << 15]
    return (int(np.flatnonzero(upper != upper[-1])[-1]) + 1) // 8 * 8 + 8
