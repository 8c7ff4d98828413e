"""What a tensor of a .tflite file can stand for while the file is read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ....errors import ModelError, UnsupportedError
from ....graph import Dim, Tensor
from ....ops.complex_numbers import Complex


@dataclass(frozen=True)
class Handle:
    """The name of a resource variable."""

    name: str


@dataclass(frozen=True)
class EmptyList:
    """A tensor list whose element shape is not known yet.

    Once an element is set, it is a tensor.
    """

    length: Dim


Operand: TypeAlias = Tensor | Handle | EmptyList | Complex


def tensor(value: Operand | Sequence[Operand]) -> Tensor:
    """The operand, which has to be an ordinary tensor with at most one scale."""
    if not isinstance(value, Tensor):
        raise ModelError(
            "a resource, an empty list or a spectrum stands where a real tensor is needed"
        )
    if value.quantization and isinstance(value.quantization.scale, tuple):
        raise UnsupportedError(f"tensor {value.name!r} has several scales, but is no weight matrix")
    return value
