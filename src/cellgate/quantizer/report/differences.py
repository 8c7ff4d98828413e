"""Running totals of how two versions of a tensor differ."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ...graph import Array, Graph, Tensor
from ..roles import channels
from ..search.fidelity import Errors, decibels, differences
from ..storage import Storage
from .views import ReaderView

_DRIFT_POINTS = 64
_NOTICED = 2**-8  # a change in a reader's result, which is one int8 step of a probability
# A fit for each channel shows rescaling if it removes this much of the noise, over enough rows.
_FIT_GAIN, _FIT_ROWS = 2.0, 12


@dataclass(frozen=True)
class Difference:
    """One row of a comparison: how an output or a layer differs between the two models."""

    name: str
    kind: str  # of the layer, or "output", or "state" for an output that is carried
    dtype: str  # in the second model
    snr: float  # dB; infinite where nothing differs
    variation: float  # dB; the SNR of what varies, without each channel's mean
    largest_error: float
    saturation: float  # the share of the first model's values that the second's type cannot hold
    agreement: float | None = None  # for indices and bools: the share that are equal
    rescaled: bool = False  # the channels were equalised, and are compared in their old units
    drift: tuple[tuple[int, float], ...] = ()  # for a recurrent layer: (step, SNR from there on)
    through: str | None = None  # the function of its reader, if it is measured after that


class Drift:
    """Signal and noise by step, in bins that widen as the steps go on."""

    def __init__(self) -> None:
        self._width, self._sums = 1, np.zeros((2, _DRIFT_POINTS))

    def add(self, start: int, exact: Array, found: Array) -> None:
        """Both are [steps, batch, width], from step `start` on."""
        while start + len(exact) > self._width * _DRIFT_POINTS:
            halved = self._sums.reshape(2, -1, 2).sum(2)
            self._width, self._sums = 2 * self._width, np.hstack([halved, 0 * halved])
        bins = np.arange(start, start + len(exact)) // self._width
        for sums, values in zip(self._sums, (exact, found - exact), strict=True):
            np.add.at(sums, bins, np.square(values, dtype=np.float64).sum((1, 2)))

    def result(self) -> tuple[tuple[int, float], ...]:
        points = enumerate(self._sums.T.tolist())
        return tuple((i * self._width, decibels(*sums)) for i, sums in points if any(sums))


class Tally:
    """Compares the tensor `before` of the graph with its counterpart `after` in another model.

    `units` are a gain and an offset for each channel, which undo the equalisation of `after`.
    With a `view`, errors and saturation are those of that function of the tensor.
    """

    def __init__(
        self,
        graph: Graph,
        name: str,
        kind: str,
        before: Tensor,
        after: Tensor,
        units: tuple[Array, Array] | None = None,
        view: ReaderView | None = None,
    ) -> None:
        self.view = view
        self.name, self.kind, self.before, self.after = name, kind, before, after
        self.drift, self._errors, self._units = Drift(), Errors(graph, before), units
        self.count = self._equal = self._outside = 0
        self._largest = 0.0
        self._sums = np.zeros((4, channels(before)))  # of exact, found, found² and exact * found
        self._limits = (-math.inf, math.inf)
        if after.quantization:
            low, high = Storage.of(after).limits
            self._limits = low - after.scale, high + after.scale

    def add(self, exact: Array, found: Array) -> None:
        exact, found = exact.astype(np.float64), found.astype(np.float64).reshape(exact.shape)
        if self.view:
            see, held = self.view.function, exact.clip(*self._limits)
            exact, found = see(exact), see(found)
            self._outside += int(np.count_nonzero(np.abs(see(held) - exact) > _NOTICED))
        exact, found = (x.reshape(-1, self._sums.shape[1]) for x in (exact, found))
        gain, offset = self._units or (1.0, 0.0)
        low, high = (limit * gain + offset for limit in self._limits)
        restored = found * gain + offset
        signal, error = differences(exact, restored)
        self.count += exact.size
        self._equal += exact.size - int(np.count_nonzero(error))
        if not self.view:
            self._outside += int(np.count_nonzero((exact < low) | (exact > high)))
        self._errors.add(exact, restored)
        self._largest = float(np.abs(error).max(initial=self._largest))
        if np.isfinite(found).all():
            self._sums += [x.sum(0) for x in (signal, found, found * found, signal * found)]

    def fitted_units(self) -> tuple[Array, Array] | None:
        """The least-squares units, if it is plain that the channels have been rescaled."""
        rows = self.count // self._sums.shape[1]
        signal, noise = self._errors.powers
        if rows < _FIT_ROWS or noise <= 1e-8 * signal:
            return None
        exact, found, squares, products = self._sums / rows
        variance, covariance = squares - found**2, products - exact * found
        varies = (variance > 1e-9 * squares) & (covariance > 0)
        gain = np.divide(covariance, variance, out=np.ones_like(variance), where=varies)
        left = signal - rows * np.sum(exact**2 + varies * gain * covariance)
        return (gain, exact - gain * found) if left * _FIT_GAIN < noise else None

    def result(self) -> Difference:
        discrete = self.before.dtype.kind != "f" and not self.before.quantization
        fidelity = self._errors.result()
        return Difference(
            self.name,
            self.kind,
            str(self.after.dtype),
            fidelity.snr,
            fidelity.variation,
            self._largest,
            self._outside / self.count,
            self._equal / self.count if discrete else None,
            self._units is not None,
            self.drift.result(),
            self.view.name if self.view else None,
        )
