"""Converts the arrays that users pass to those that kernels need, or refuses them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from ..graph import Array, DType, Tensor
from ..graph.tensor import FLOAT32, FLOAT64


def in_order(given: Any, inputs: Sequence[Tensor]) -> Sequence[Any]:
    """One value for each input, from an array, a tuple, or a mapping by name."""
    if isinstance(given, np.ndarray):
        given = (given,)
    elif isinstance(given, Mapping):
        names = [x.name for x in inputs]
        if len(given) != len(names) or not all(name in given for name in names):
            raise InputError(f"the inputs are {names}, but {list(given)} were given")
        return [given[name] for name in names]
    elif not isinstance(given, tuple) and not _lists_inputs(given, inputs):
        given = (given,)
    if len(given) != len(inputs):
        raise InputError(f"the inputs are {[x.name for x in inputs]}, but {len(given)} were given")
    values: Sequence[Any] = given
    return values


def _lists_inputs(given: Any, inputs: Sequence[Tensor]) -> bool:
    """For a model of one input, a list is an array's rows, unless it holds the whole array."""
    if not isinstance(given, list):
        return False
    return len(inputs) != 1 or [getattr(x, "ndim", None) for x in given[:2]] == [inputs[0].rank]


def accepted_type(dtype: DType, wanted: Tensor) -> DType:
    """The type in which an array of this type goes to the kernels."""
    if dtype.kind not in "fiub":
        raise InputError(f"input {wanted.name!r} needs numbers, but has type {dtype}")
    if wanted.quantization is None or dtype.newbyteorder("=") == wanted.dtype:
        return wanted.dtype
    if dtype.kind != "f":
        raise InputError(
            f"input {wanted.name!r} is quantized, and takes floats or {wanted.dtype}, not {dtype}"
        )
    return FLOAT32


def clean(value: Any, wanted: Tensor, unrounded: bool = False) -> Array:
    """The same numbers in a row-major, aligned array of the accepted type.

    With `unrounded`, float64 for a float64 model stays as it is, for the `RoundingCheck`.
    """
    if type(value) is not np.ndarray:
        value = as_array(value, wanted.name)
    array: Array = value
    if array.dtype is not wanted.dtype:
        exact = unrounded and wanted.rounded and array.dtype.char not in "ef"
        dtype = accepted_type(array.dtype, wanted)
        dtype = FLOAT64 if exact and dtype.kind == "f" else dtype
        with np.errstate(all="ignore"):
            array = array.astype(dtype, order="C", copy=False)
        if dtype.kind != "f" and array is not value and not np.array_equal(array, value):
            raise InputError(f"input {wanted.name!r} has values that {dtype} cannot hold")
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def is_clean(array: Array, wanted: Tensor) -> bool:
    """Whether `clean` would return this array as it is."""
    flags, dtype = array.flags, array.dtype
    return flags.c_contiguous and flags.aligned and dtype == accepted_type(dtype, wanted)


def as_array(value: Any, name: str) -> Array:
    """A plain array, of any type and layout, which shares the value's memory where it can."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InputError(f"input {name!r} has masked elements; fill them first")
    try:
        if hasattr(value, "detach"):  # a PyTorch tensor, which may be recording gradients
            value = value.detach()
            half = value.is_floating_point() and value.element_size() < 4
            value = (value.float() if half else value).resolve_neg()
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"input {name!r} is not an array: {error}") from None
