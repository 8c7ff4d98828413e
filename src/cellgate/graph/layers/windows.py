"""Layers that slide a window over [batch, *space, channels]."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from .. import dims
from ..dims import Dim, Shape
from ..tensor import FLOAT32, INT8, INT16, UINT8, Tensor
from .base import UNBOUNDED, Bounds, Layer, expect
from .rules import expect_bounds


@dataclass(frozen=True, eq=False, kw_only=True)
class Windowed(Layer):
    """Each option has an entry for each of the one to three spatial axes."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: tuple[tuple[Dim, Dim], ...]  # (before, after)
    # How the padding follows from the input's lengths, should they change.
    padding_rule: Literal["fixed", "same", "other"] = "fixed"

    @property
    @abstractmethod
    def extents(self) -> tuple[int, ...]:
        """The window's shape."""

    def _window_problems(self, x: Tensor) -> Iterator[str]:
        options = (self.extents, self.strides, self.dilations, self.padding)
        if not 3 <= x.rank <= 5 or any(len(option) != x.rank - 2 for option in options):
            yield f"a window of {list(self.extents)} does not fit an input of shape {list(x.shape)}"
        elif not all(0 < n < 2**31 for n in self.extents + self.strides + self.dilations):
            yield "window, strides and dilations need to be positive"
        elif any(isinstance(n, int) and not 0 <= n < 2**31 for pair in self.padding for n in pair):
            yield f"padding {list(self.padding)} is out of range"
        elif any(isinstance(n, int) and n < 0 for n in self._positions(x)):
            yield f"the input's shape {list(x.shape)} is too small for window {list(self.extents)}"

    def _positions(self, x: Tensor) -> Shape:
        """The output's shape without its channels."""
        axes = zip(
            x.shape[1:-1], self.extents, self.strides, self.dilations, self.padding, strict=True
        )
        shape = [x.shape[0]]
        for n, extent, stride, dilation, (before, after) in axes:
            count = (before + n + after - (extent - 1) * dilation - 1) // stride + 1
            shape.append(dims.maximum(count, 0) if n == 0 else count)  # empty, but not too short
        return tuple(shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool(Windowed):
    """The maximum or the mean of each window. Padding takes no part, and scales stay."""

    kind = "pool"
    function: Literal["max", "mean"]
    window: tuple[int, ...]
    bounds: Bounds = UNBOUNDED

    @property
    def extents(self) -> tuple[int, ...]:
        return self.window

    def problems(self, x: Tensor) -> Iterator[str]:
        yield from expect("the input", x, dtypes=(FLOAT32, INT8, UINT8, INT16))
        yield from self._window_problems(x)
        yield from expect_bounds(self.bounds)
        if self.function not in ("max", "mean"):
            yield f"there is no pooling function {self.function!r}"

    def outputs(self, x: Tensor) -> tuple[Tensor]:
        return (x.like((*self._positions(x), x.shape[-1])),)
