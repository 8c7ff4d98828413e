"""Checks of the numbers that layers with bounds or scales share."""

import math
from collections.abc import Iterator

import numpy as np

from ..tensor import Tensor
from .base import Bounds


def expect_bounds(bounds: Bounds) -> Iterator[str]:
    low, high = bounds
    if math.isnan(low) or math.isnan(high):
        yield f"bounds {bounds} are not numbers"


def expect_levels(name: str, tensor: Tensor) -> Iterator[str]:
    """Quantized arithmetic is done in int32."""
    if (
        tensor.quantization
        and tensor.dtype.kind in "iu"
        and not np.can_cast(tensor.dtype, np.int32)
    ):
        yield f"{name} is quantized {tensor.dtype}, which does not fit int32"
