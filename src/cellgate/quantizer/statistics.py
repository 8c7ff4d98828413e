"""The statistics of calibration, and their collectors. Their size never grows with the samples."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from ..graph import Array

T = TypeVar("T")
_BATCH_VALUES = 1 << 15  # that are gathered before any arithmetic is done on them
_BATCH_ROWS = 256  # or this many rows for a deep covariance, which costs as much to update
_DEEPEST = 4096  # columns; past this a covariance takes too much memory
_OVERFULL = 1.25  # a reservoir is thinned out when it holds this many times its room
_FEW_CHANNELS = 48  # up to this, NumPy reduces a transposed copy faster than the rows themselves
_RUNS = 16  # of consecutive rows whose extremes are kept; at least half as many are in use
_RESERVOIR_VALUES = 1 << 15  # that stand for a tensor's distribution


@dataclass(frozen=True, eq=False)
class Spread:
    """The distribution of a tensor's rows; channels lie along the last axis."""

    lows: Array  # [runs, channels]: the least value in each of a few runs of consecutive rows
    highs: Array  # [runs, channels]
    reservoir: Array  # [rows, channels]: a uniform random sample of all the rows
    count: int  # of all rows

    @staticmethod
    def between(low: float, high: float) -> Spread:
        """The spread of values that are known to reach these ends, and never to pass them."""
        return Spread(np.array([[low]]), np.array([[high]]), np.zeros((1, 1)), 1)

    @property
    def low(self) -> Array:
        """[channels]"""
        return np.asarray(self.lows.min(0))

    @property
    def high(self) -> Array:
        """[channels]"""
        return np.asarray(self.highs.max(0))

    @functools.cached_property
    def extremes(self) -> tuple[float, float]:
        return float(self.lows.min()), float(self.highs.max())

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.extremes).all())

    def rescaled(self, centre: Array, unit: Array) -> Spread:
        """The spread of (x - centre) / unit."""
        lows, highs, reservoir = (
            (x - centre) / unit for x in (self.lows, self.highs, self.reservoir)
        )
        return Spread(lows, highs, reservoir, self.count)

    def floored(self, least: float) -> Spread:
        """The spread of max(x, least)."""
        lows, highs, reservoir = (
            np.maximum(x, least) for x in (self.lows, self.highs, self.reservoir)
        )
        return Spread(lows, highs, reservoir, self.count)

    def taken(self, channels: Array) -> Spread:
        """The spread of x[..., channels]."""
        lows, highs, reservoir = (x[:, channels] for x in (self.lows, self.highs, self.reservoir))
        return Spread(lows, highs, reservoir, self.count)


@dataclass(frozen=True, eq=False)
class Moments:
    """The mean and covariance of the rows that a matrix multiplies, by convolution group."""

    mean: Array  # [groups, depth]
    covariance: Array  # [groups, depth, depth]
    count: int

    def rescaled(self, centre: Array, unit: Array) -> Moments:
        """The moments of (x - centre) / unit; both arguments are shaped like the mean."""
        covariance = self.covariance / (unit[:, :, None] * unit[:, None, :])
        return Moments((self.mean - centre) / unit, covariance, self.count)

    def taken(self, columns: Array) -> Moments:
        """The moments of x[..., columns]."""
        covariance = self.covariance[:, columns][:, :, columns]
        return Moments(self.mean[:, columns], covariance, self.count)

    def about_zero(self) -> Moments:
        """Uncentred moments, for a product that has no bias to take up the mean of its error."""
        squares = self.covariance + self.mean[:, :, None] * self.mean[:, None, :]
        return dataclasses.replace(self, mean=np.zeros_like(self.mean), covariance=squares)


@dataclass(frozen=True, eq=False)
class CellStatistics:
    """The values inside a recurrent layer."""

    cell_peak: float  # the largest magnitude of the last state, c in an LSTM, at any step
    start: tuple[float, float]  # the least and the largest h that a sequence started from
    rows: Array  # x and the h before it, side by side, at a random sample of the steps
    hidden: Spread  # h before any projection
    hidden_moments: Moments | None  # only with a projection
    resting: bool  # every step started from h = 0, so the samples say little about the state


class Collector(ABC, Generic[T]):
    """Absorbs rows in batches of a fixed size, so the result never depends on how they arrive."""

    def __init__(self, row: tuple[int, ...], fewest_rows: int = 1) -> None:
        self.count = 0
        self._row, self._batch = row, max(_BATCH_VALUES // max(math.prod(row), 1), fewest_rows)
        self._waiting: list[Array] = []
        self._waiting_rows = 0

    def add(self, values: Array) -> None:
        if not values.size:
            return
        self._waiting.append(values.reshape(-1, *self._row))
        self._waiting_rows += len(self._waiting[-1])
        if self._waiting_rows >= self._batch:
            self._flush(self._waiting_rows - self._waiting_rows % self._batch)

    def __bool__(self) -> bool:
        """Whether it has been given any row."""
        return bool(self.count or self._waiting_rows)

    def result(self) -> T:
        if self._waiting_rows:
            self._flush(self._waiting_rows)
        return self._result()

    def _flush(self, count: int) -> None:
        """Absorb the first `count` of the waiting rows."""
        rows = np.concatenate(self._waiting)
        self._waiting, self._waiting_rows = [rows[count:].copy()], len(rows) - count
        for start in range(0, count, self._batch):
            batch = rows[start : start + self._batch]
            with np.errstate(invalid="ignore", over="ignore"):
                self._absorb(batch)
            self.count += len(batch)

    @abstractmethod
    def _absorb(self, rows: Array) -> None: ...

    @abstractmethod
    def _result(self) -> T: ...


class SpreadCollector(Collector[Spread]):
    """`rows` is the least number that the reservoir holds, however wide they are."""

    def __init__(self, channels: int, rows: int = 16) -> None:
        super().__init__((channels,))
        # The maxima of the values and of their negatives, for each run of `_run` rows.
        self._peaks, self._run = np.full((_RUNS, 2, channels), -np.inf), 1
        self._room = max(_RESERVOIR_VALUES // max(channels, 1), rows)
        self._random = np.random.default_rng(0)
        # Reservoir sampling: every row draws a ticket, and those with the lowest ones stay.
        self._reservoir: list[Array] = []
        self._tickets: list[Array] = []
        self._held, self._highest_ticket = 0, 1.0

    def _absorb(self, rows: Array) -> None:
        self._update_peaks(rows)
        self._draw(rows)

    def _update_peaks(self, rows: Array) -> None:
        while self.count + len(rows) > _RUNS * self._run:
            merged = np.maximum(self._peaks[::2], self._peaks[1::2])
            self._peaks = np.concatenate([merged, np.full_like(merged, -np.inf)])
            self._run *= 2
        first, done = divmod(self.count, self._run)
        columns = rows.T.copy() if rows.shape[1] <= _FEW_CHANNELS else rows.T
        cuts = [0, *range(self._run - done, len(rows), self._run), len(rows)]
        for i, (start, stop) in enumerate(itertools.pairwise(cuts)):
            peaks, run = self._peaks[first + i], columns[:, start:stop]
            np.maximum(peaks, [run.max(1), -run.min(1)], out=peaks)

    def _draw(self, rows: Array) -> None:
        tickets = self._random.random(len(rows))
        (lucky,) = np.nonzero(tickets < self._highest_ticket)
        if len(lucky):
            self._reservoir.append(rows.take(lucky, 0))
            self._tickets.append(tickets[lucky])
            self._held += len(lucky)
        if self._held > _OVERFULL * self._room:
            self._thin_out()

    def _thin_out(self) -> None:
        """Keep as many rows as there is room for, in the order in which they came."""
        rows, tickets = np.concatenate(self._reservoir), np.concatenate(self._tickets)
        if len(tickets) > self._room:
            self._highest_ticket = np.partition(tickets, self._room - 1)[self._room - 1]
        (kept,) = np.nonzero(tickets <= self._highest_ticket)
        self._reservoir, self._tickets = [rows.take(kept, 0)], [tickets[kept]]
        self._held = len(kept)

    def _result(self) -> Spread:
        self._thin_out()
        peaks = self._peaks[: math.ceil(self.count / self._run)]
        return Spread(-peaks[:, 1], peaks[:, 0], self._reservoir[0], self.count)


class MomentCollector(Collector[Moments]):
    def __init__(self, groups: int, depth: int) -> None:
        super().__init__((groups, depth), min(depth, _BATCH_ROWS))
        # Sums are taken about the first batch's mean, so that a large offset cancels no digits.
        self._origin = np.zeros((groups, depth), np.float32)
        self._sum, self._squares = np.zeros((groups, depth)), np.zeros((groups, depth, depth))

    def _absorb(self, rows: Array) -> None:
        if not self.count:
            self._origin = rows.mean(0)
        centred = np.ascontiguousarray((rows - self._origin).swapaxes(0, 1))
        self._sum += centred.sum(1)
        self._squares += centred.swapaxes(1, 2) @ centred

    def _result(self) -> Moments:
        mean = self._sum / self.count
        covariance = self._squares / self.count - mean[:, :, None] * mean[:, None, :]
        variances = np.einsum("gcc->gc", covariance)  # a view
        np.maximum(variances, 0, out=variances)  # rounding can take one below
        return Moments(self._origin + mean, covariance, self.count)


def moment_collector(groups: int, depth: int) -> MomentCollector | None:
    """None for a product that is too deep. Its weights are then simply rounded to nearest."""
    return MomentCollector(groups, depth) if groups * depth**2 <= _DEEPEST**2 else None
