"""Says why a model refuses a length that its layers alone would take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..errors import InputError
from ..graph import Pin, Tensor


def check(pins: Sequence[Pin], inputs: Sequence[Tensor], values: Sequence[Any]) -> None:
    for pin in pins:
        for x, value in zip(inputs, values, strict=True):
            if (x.name, x.rank) != (pin.tensor.name, len(value.shape)):
                continue
            given, wanted = value.shape[pin.axis], x.shape[pin.axis]
            if isinstance(wanted, int) and given != wanted:
                raise InputError(
                    f"input {x.name!r} has length {given} on axis {pin.axis}, but the model needs "
                    f"{wanted}: {pin.reason}. For other lengths, export it with a dynamic axis"
                )
