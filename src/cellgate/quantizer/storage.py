"""How a real tensor is stored: a type and a scale."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from ..graph import Array, DType, Quantization, Tensor
from ..graph.layers import Convert
from ..graph.tensor import FLOAT32, INT8, INT16, UINT8

# Room for values larger than any sample's. Sixteen bits can spare it; eight cannot.
HEADROOM = 2.0


class Content(Enum):
    """What a tensor holds, which decides its type and how its scale is chosen."""

    VALUES = auto()  # in eight bits
    WIDE = auto()  # values in sixteen bits
    CELLS = auto()  # an LSTM's cell state
    FLOATS = auto()  # not quantized; also for a mixture, such as h and c in one tensor


@dataclass(frozen=True)
class Storage:
    """A type with its scale and zero point, apart from any tensor."""

    dtype: DType
    quantization: Quantization | None = None

    @staticmethod
    def of(x: Tensor) -> Storage:
        return Storage(x.dtype, x.quantization)

    @staticmethod
    def spanning(low: float, high: float, dtype: DType, symmetric: bool = False) -> Storage:
        """The finest scale that holds the interval and 0. int16 always has zero point 0."""
        low, high, top = min(low, 0.0), max(high, 0.0), np.iinfo(dtype).max
        if high - low < 1e-20:  # nothing but zeros was seen
            low, high = -1.0, 1.0
        if symmetric or dtype == INT16:
            return Storage(dtype, Quantization(max(high, -low) / top))
        step = (high - low) / 255
        return Storage(dtype, Quantization(step, round(np.iinfo(dtype).min - low / step)))

    @staticmethod
    def holding(values: Array, dtype: DType) -> Storage:
        """The finest scale that holds all these values."""
        return Storage.spanning(float(values.min(initial=0)), float(values.max(initial=0)), dtype)

    @property
    def scale(self) -> Quantization:
        assert self.quantization
        return self.quantization

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and highest real values."""
        info, (step, zero) = np.iinfo(self.dtype), (self.scale.step, self.scale.zero_point)
        return step * (info.min - zero), step * (info.max - zero)

    @property
    def reach(self) -> float:
        """The largest magnitude."""
        return max(map(abs, self.limits))

    @property
    def converter(self) -> Convert:
        return Convert(dtype=self.dtype, output=self.quantization)

    def signed(self) -> Storage:
        """uint8 as the int8 that holds the same numbers."""
        if self.dtype != UINT8:
            return self
        return Storage(INT8, Quantization(self.scale.step, self.scale.zero_point - 128))

    def widened(self) -> Storage:
        """The int16 that holds every 8-bit value exactly, whatever the zero point."""
        return Storage(INT16, Quantization(self.scale.step / 128))

    def constant(self, values: Array, name: str = "") -> Tensor:
        """Real values as a constant tensor of this storage. They saturate at its limits."""
        if self.quantization is None:
            return Tensor.of(values, name=name)
        info = np.iinfo(self.dtype)
        stored = np.rint(values.astype(np.float64) / self.scale.step) + self.scale.zero_point
        return Tensor.of(
            stored.clip(info.min, info.max).astype(self.dtype), self.quantization, name
        )


REAL = Storage(FLOAT32)
