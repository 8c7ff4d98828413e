"""Placeholders for dynamic axes, by which a kernel is chosen before their lengths are known."""

from typing import TypeVar

from ...graph import Tensor
from ...graph.layers import Layer

_LENGTH = 61
_Layer = TypeVar("_Layer", bound=Layer)


def with_placeholders(layer: _Layer) -> _Layer:
    return layer.map_dims(lambda _: _LENGTH)


def placeholder_shape(x: Tensor) -> tuple[int, ...]:
    return tuple(n if isinstance(n, int) else _LENGTH for n in x.shape)
