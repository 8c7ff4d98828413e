"""Recognises replicate padding, which readers write as a join with copies of the first step."""

from __future__ import annotations

from ...graph import Tensor
from ...graph import layers as ly
from ...passes.rules.shapes import long_axes, unit_origins, with_axis
from .scope import Scope


def repeats_first_step(scope: Scope, before: Tensor, x: Tensor) -> bool:
    """Whether `before` consists of copies of the first step of x."""
    if scope.old.made_by(before, ly.Broadcast):
        before = scope.old.source(before)
    if before.shape != with_axis(x.shape, scope.chunks[x].axis, 1):
        return False
    axes = long_axes(before.shape)
    return _origin(scope, before, axes) == _origin(scope, x, axes)


def _origin(scope: Scope, x: Tensor, axes: list[int]) -> tuple[Tensor, list[int]]:
    """Return the tensor that x rearranges or is the first step of, and these axes of x in it."""
    while (node := scope.old.producers.get(x)) and node.operands:
        layer, source = node.layer, node.operands[0]
        if isinstance(layer, ly.Transpose):
            axes = [layer.order[a] for a in axes]
        elif isinstance(layer, ly.Reshape) and (origins := unit_origins(layer, source)):
            axes = [origin for a in axes if (origin := origins[a]) is not None]
        elif isinstance(layer, ly.Slice) and source in scope.chunks:
            first = with_axis(source.shape, scope.chunks[source].axis, 1)
            if (x.shape, set(layer.starts), set(layer.steps)) != (first, {0}, {1}):
                break
        else:
            break
        x = source
    return x, axes
