"""Takes what surrounds a recurrent layer into the layer's own options."""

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
    """A state of zeros, and a mask or lengths that leave nothing out, need not be given."""
    *states, valid = layer.operands((x, *rest))
    kept = [None if state and b.is_zero(state) else state for state in states]
    full = valid and (value := b.fill(valid)) is not None
    if full and valid and value.item() == (True if valid.dtype == BOOL else layer.steps(x)):  # type: ignore[union-attr]
        valid = None
    kept.append(valid)
    while kept and kept[-1] is None:
        kept.pop()
    return None if tuple(kept) == rest else b.add(layer, x, *kept, name=b.name)


def _swapped_axes(
    b: Simplifier, layer: Recurrent, x: Tensor, *rest: Tensor | None
) -> Sequence[Tensor] | None:
    if not (turn := b.made_by(x, Transpose)) or turn.order != (1, 0, 2):
        return None
    *states, valid = layer.operands((x, *rest))
    if valid and valid.dtype == BOOL:
        valid = compose.transpose(b, valid, (1, 0))
    swapped = layer.replace(time_major=not layer.time_major)
    y, *ends = b.add(swapped, b.source(x), *states, valid, name=b.name)
    return compose.transpose(b, y, turn.order), *ends


def _reversed_input(
    b: Simplifier, layer: Recurrent, x: Tensor, *rest: Tensor | None
) -> Sequence[Tensor] | None:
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
    if not (recurrent := b.made_by(y, Recurrent)) or y is not (node := b.producers[y]).outputs[0]:  # type: ignore[type-abstract]
        return None
    last = final_step(recurrent, node.inputs, node.outputs)
    if last and (last.starts, last.counts) == (layer.starts, layer.counts):
        return compose.unsqueeze(b, node.outputs[1], int(not recurrent.time_major))
    return None


RULES: Rules = (
    (Recurrent, _defaults),
    (Recurrent, _swapped_axes),
    (Recurrent, _reversed_input),
    (Slice, _last_step),
)
