"""The arguments of `quantize`, as the rest of the quantizer reads them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ..graph import Array
from .progress import Track

Scheme: TypeAlias = Literal["int8", "uint8", "int16", "dynamic"]
# Takes the float model's outputs for one sample, then the quantized model's. Higher is better.
Metric: TypeAlias = Callable[[list[Array], list[Array]], float]


@dataclass(frozen=True)
class Config:
    scheme: Scheme
    full_integer: bool
    target: float | None  # in dB, or as a score of the metric; None lets the search choose
    keep_float: frozenset[str]  # names of layers
    metric: Metric | None
    backend: str
    track: Track

    @property
    def may_fall_back(self) -> bool:
        """Whether a layer may be left in float for the sake of accuracy."""
        return not self.full_integer and self.target != -math.inf
