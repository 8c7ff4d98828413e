"""Folds the operators around a recurrent layer into the layer's own options."""

from __future__ import annotations

from collections.abc import Sequence

from ...graph import Tensor, compose
from ...graph.layers import Recurrent, Slice, Transpose
from ...graph.tensor import BOOL
from .movement import final_step
from .simplifier import Rules, Simplifier


def _defaults(
    b: Simplifier, layer: Recurrent, x: Tensor, *rest: Tensor | None
) -> Sequence[Tensor] | None:
    """Drop an initial state of zeros, and a mask or lengths that keep every step."""
    *states, valid = layer.operands((x, *rest))
    kept = [None if state and b.is_zero(state) else state for state in states]
    value = b.fill(valid) if valid else None
    if value is not None and value.item() == (True if value.dtype == BOOL else layer.steps(x)):
        valid = None
    kept.append(valid)
    while kept and kept[-1] is None:
        kept.pop()
    return None if tuple(kept) == rest else b.add(layer, x, *kept, name=b.name)


def _swapped_axes(
    b: Simplifier, layer: Recurrent, x: Tensor, *rest: Tensor | None
) -> Sequence[Tensor] | None:
    """Fold a transposition into `time_major`. A batch of 1 goes first, where it may be freed."""
    order, transpose = (1, 0, 2), b.made_by(x, Transpose)
    lone_row = x.rank == 3 and layer.time_major and x.shape[1] == 1 != x.shape[0]
    if not lone_row and not (transpose and transpose.order == order):
        return None
    *states, valid = layer.operands((x, *rest))
    if valid and valid.dtype == BOOL:
        valid = compose.transpose(b, valid, (1, 0))
    swapped = layer.replace(time_major=not layer.time_major)
    y, *ends = b.add(swapped, compose.transpose(b, x, order), *states, valid, name=b.name)
    return compose.transpose(b, y, order), *ends


def _reversed_input(
    b: Simplifier, layer: Recurrent, x: Tensor, *rest: Tensor | None
) -> Sequence[Tensor] | None:
    """Rewrite a layer on a reversed sequence as one that runs in the other direction."""

    def is_reversed(x: Tensor) -> bool:
        cut = b.made_by(b.unreshaped(x), Slice)
        return bool(cut and min(cut.steps) < 0)

    *states, valid = layer.operands((x, *rest))
    if x.rank != 3 or not is_reversed(x) or (valid and valid.dtype != BOOL):
        return None
    axis = int(not layer.time_major)
    if is_reversed(forward := compose.flip(b, x, axis)):
        return None
    mask = valid and compose.flip(b, valid, axis)
    y, *ends = b.add(layer.replace(reverse=not layer.reverse), forward, *states, mask, name=b.name)
    return compose.flip(b, y, axis), *ends


def _last_step(b: Simplifier, layer: Slice, y: Tensor) -> Tensor | None:
    """Rewrite a slice of a recurrent layer's last step as its final h."""
    if not (found := b.recurrent(y, 0)) or not (last := final_step(*found)):
        return None
    node, recurrent = found
    if (last.starts, last.counts) == (layer.starts, layer.counts):
        return compose.unsqueeze(b, node.outputs[1], int(not recurrent.time_major))
    return None


RULES: Rules = (
    (Recurrent, _defaults),
    (Recurrent, _swapped_axes),
    (Recurrent, _reversed_input),
    (Slice, _last_step),
)
