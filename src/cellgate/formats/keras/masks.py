"""The masks that Keras attaches to tensors and passes from layer to layer."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from ...ops.values import Value, apply

# The mask that Keras has attached to a value. Arithmetic makes a new value, which has none.
MASKS: weakref.WeakKeyDictionary[Value, Value] = weakref.WeakKeyDictionary()


def with_mask(x: Value, mask: Value | None) -> Value:
    """A new value for the tensor of x, with this mask attached."""
    y = Value(x.builder, x.tensor)
    if mask:
        MASKS[y] = mask
    return y


def mask_of(x: Any) -> Value | None:
    return MASKS.get(x) if isinstance(x, Value) else None


def merged_masks(function: str, masks: list[Value | None]) -> Value | None:
    """The "and" or the "or" of those masks that are present."""
    present = [mask for mask in masks if mask]
    return functools.reduce(functools.partial(apply, function), present) if present else None
