"""Keras's merging layers.

They differ between versions in how they merge masks. tf-keras keeps a step where every input has
it, and Keras 3 keeps it where any input does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ...ops.einsum import einsum
from ...ops.pytrees import tree_leaves
from ...ops.values import Value, apply, concat, where
from .layer_call import KerasCall
from .masks import merged_masks, with_mask
from .operations import normalize


def _merge(function: str, call: KerasCall, inputs: list[Value]) -> Value:
    rank, masks = max(x.rank for x in inputs), call.masks
    parts = [x.unsqueeze(*range(1, 1 + rank - x.rank)) for x in inputs]
    everywhere = merged_masks("or", masks) if all(masks) else None
    live = [mask and mask.unsqueeze(-1) for mask in masks]
    if call.is_legacy or function in ("add", "subtract", "average"):
        live = [None] * len(parts)
    if function == "multiply":
        parts = [where(mask, x, 1.0) if mask else x for mask, x in zip(live, parts, strict=True)]
        y = functools.reduce(Value.__mul__, parts)
        y = where(everywhere.unsqueeze(-1), y, 0.0) if everywhere and any(live) else y
    else:
        y, so_far = parts[0], live[0]
        for x, mask in zip(parts[1:], live[1:], strict=True):
            # Where one side is masked, Keras 3 puts the other in its place.
            x = where(mask, x, y) if mask else x
            y = where(so_far, y, x) if so_far else y
            y = apply("add" if function == "average" else function, y, x)
            so_far = so_far and mask and so_far | mask
    y = y / len(parts) if function == "average" else y
    return with_mask(y, merged_masks("and", masks) if call.is_legacy else everywhere)


def _concatenate(call: KerasCall, inputs: list[Value]) -> Value:
    y, axis = concat(inputs, call.layer.axis), inputs[0].axis(call.layer.axis)
    if not any(call.masks):
        return with_mask(y, None)
    masks = [mask or y.lift(True) for mask in call.masks]
    if axis == y.rank - 1:
        joined = merged_masks("and" if call.is_legacy else "or", list(masks))
        return with_mask(y, joined and joined.broadcast_to(y.shape[:-1]))
    pairs = zip(masks, inputs, strict=True)
    return with_mask(y, concat([mask.broadcast_to(x.shape[:-1]) for mask, x in pairs], axis))


def _dot(call: KerasCall, inputs: list[Value]) -> Value:
    sides = []
    axes = (tree_leaves(call.layer.axes) * 2)[:2]
    for x, axis in zip(inputs, axes, strict=True):
        x = normalize(x, axis, 2, 1e-6 if call.is_legacy else None) if call.layer.normalize else x
        sides.append(x.move_axis(axis, -1))
    left, right = "cdef"[: sides[0].rank - 2], "ghij"[: sides[1].rank - 2]
    y = einsum(f"b{left}k,b{right}k->b{left}{right}", *sides)
    return y.unsqueeze(1) if y.rank == 1 else y


# These set the masks of their outputs.
MERGING: dict[str, Callable[..., Any]] = {
    **{
        kind: functools.partial(_merge, kind.lower())
        for kind in ("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum")
    },
    "Concatenate": _concatenate,
    "Dot": _dot,
}
