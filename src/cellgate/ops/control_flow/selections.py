"""Tensors whose length depends on data: some of the elements along one axis of a padded tensor."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...graph import Tensor, compose
from ...graph.compose import apply
from ...graph.layers import (
    Concat,
    Convert,
    CumulativeSum,
    Elementwise,
    Gather,
    Reduce,
    ScatterElements,
)
from ...graph.tensor import INT64
from ..builders.shapes import PaddedSelection, ShapeBuilder
from ..movement import arange


def selected(b: ShapeBuilder, selection: PaddedSelection) -> Tensor:
    """The selected elements.

    The builder remembers the padded form, which a loop around it needs.
    """
    x, axis, count, mask = selection
    if count:
        length = b.measure(count).item()
        x = compose.take_run(b, x, axis, 0, length)
        mask = mask and compose.take_run(b, mask, 0, 0, length)
    if mask:
        x = b.one(Gather(axis=axis), x, positions_of(b, mask))
    if x is not selection.padded:
        b.selections[x] = selection
    return x


def positions_of(b: ShapeBuilder, mask: Tensor) -> Tensor:
    """The indices at which a vector of bools is true, in order."""
    ones, n = b.one(Convert(dtype=INT64), mask), mask.shape[0]
    # Scatter each true index to its rank, counted from 1, and all the false ones to slot 0.
    places = apply(b, "multiply", b.one(CumulativeSum(axis=0), ones), ones)
    room = compose.broadcast_to(b, Tensor.of(0), (n + 1,))
    order = b.one(ScatterElements(axis=0), room, places, arange(b, n))
    return compose.take_run(b, order, 0, 1, b.measure(total(b, mask)).item())


def total(b: ShapeBuilder, mask: Tensor) -> Tensor:
    """The number of true elements in a vector of bools, as a scalar."""
    ones = b.one(Convert(dtype=INT64), mask)
    return compose.reshape(b, b.one(Reduce(function="sum", axes=(0,)), ones), ())


def padded(b: ShapeBuilder, parts: Sequence[Tensor], axis: int) -> tuple[Tensor, Tensor | None]:
    """Concatenate the padded forms of the parts.

    If any has padding, also return a mask of the rest.
    """
    selections = [_selection(b, x, axis) for x in parts]
    whole = compose.concat(b, [each.padded for each in selections], axis)
    if not any(each.count or each.mask for each in selections):
        return whole, None
    return whole, compose.concat(b, [_mask(b, each) for each in selections], 0)


def only_if(b: ShapeBuilder, test: Tensor, x: Tensor, axis: int) -> Tensor:
    """x if a scalar bool is true, and otherwise none of its elements along the axis."""
    whole = _selection(b, x, axis)
    return selected(
        b, PaddedSelection(whole.padded, axis, None, apply(b, "and", _mask(b, whole), test))
    )


def appended(b: ShapeBuilder, before: Tensor, after: Tensor) -> tuple[int, list[Tensor]] | None:
    """The axis and the parts, if `after` is `before` with those parts concatenated to its end."""
    parts: list[Tensor] = []
    axes = set()
    while after is not before:
        node = b.producers.get(after)
        if node is None or not isinstance(node.layer, Concat):
            return None
        after, *more = node.operands
        parts[:0] = more
        axes.add(node.layer.axis)
    return (axes.pop(), parts) if len(axes) == 1 else None


def either(b: ShapeBuilder, test: Tensor, yes: Tensor, no: Tensor) -> Tensor | None:
    """Select one of two tensors by data, if they have the same shape or one extends the other."""
    if yes.shape == no.shape:
        return b.one(Elementwise(function="where", output=yes.quantization), test, yes, no)
    for shorter, longer, negated in ((no, yes, False), (yes, no, True)):
        if found := appended(b, shorter, longer):
            (axis, parts), wanted = found, apply(b, "not", test) if negated else test
            return compose.concat(b, [shorter, *(only_if(b, wanted, x, axis) for x in parts)], axis)
    return None


def _selection(b: ShapeBuilder, x: Tensor, axis: int) -> PaddedSelection:
    found = b.selections.get(x)
    return found if found and found.axis == axis else PaddedSelection(x, axis)


def _mask(b: ShapeBuilder, selection: PaddedSelection) -> Tensor:
    n, count = selection.padded.shape[selection.axis], selection.count
    mask = selection.mask or compose.broadcast_to(b, Tensor.of(np.True_), (n,))
    return apply(b, "and", mask, apply(b, "less", arange(b, n), count)) if count else mask
