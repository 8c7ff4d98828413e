"""Chooses the interval that a quantized tensor spans."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ...graph import Array, Node
from ...graph.layers import Softmax
from ...graph.tensor import INT8
from ..roles import function_of
from ..statistics import Spread
from ..storage import Storage

Response: TypeAlias = Callable[[Array], Array]

_UNNOTICED = 0.02 * 2**-16 / 12  # a fiftieth of the noise of rounding the response to int8
# Shares of the margin in `likely_range`. Most tails fall off faster than an exponential, and the
# layers that follow a tensor soften its rare large errors.
_OUTPUT_MARGIN, _INNER_MARGIN = 0.8, 0.4
_SHRINKS = np.geomspace(1, 1 / 32, 31)  # the shares of each end of the range that are tried
_CONFIDENT, _CERTAIN = 2.0, 5.0  # logits
_UNSEEN = 0.1  # the weight of the stretched rows, beside the sampled ones


@dataclass(frozen=True)
class Use:
    """A tensor as one consumer sees it. It may be clipped only if `response` saturates."""

    spread: Spread
    response: Response | None = None
    output: bool = False  # whether the consumer is the user

    def likely_range(self) -> tuple[float, float]:
        return likely_range(self.spread, _OUTPUT_MARGIN if self.output else _INNER_MARGIN)


def response_of(node: Node) -> Response | None:
    """The function of a layer that saturates, and so does not need all of its input's range."""
    if isinstance(node.layer, Softmax) and not node.layer.log:
        beta = node.layer.beta
        return lambda rows: _softmax(beta * rows)
    responses: dict[str, Response] = {"tanh": np.tanh, "sigmoid": lambda x: np.tanh(x / 2)}
    return responses.get(function_of(node))


def either_way(logits: Spread) -> Use:
    """A symmetric range of logits, so that a detector calibrated on one class can give both."""
    reach = min(max(map(abs, logits.extremes)), _CERTAIN)
    return Use(Spread.between(-reach, reach) if reach > _CONFIDENT else Spread.between(0, 0))


def _softmax(rows: Array) -> Array:
    powers: Array = np.exp(rows - rows.max(-1, keepdims=True))
    powers /= powers.sum(-1, keepdims=True)
    return powers


def hull(*intervals: tuple[float, float]) -> tuple[float, float]:
    """The least interval that holds these and 0."""
    ends = [0.0, *(end for interval in intervals for end in interval)]
    return min(ends), max(ends)


def likely_range(spread: Spread, share: float = _INNER_MARGIN) -> tuple[float, float]:
    """The range that was seen, widened for what a few samples are likely to have missed.

    Past the largest of n values lies a share of about 1/n. If that tail decays with scale b, a
    margin m leaves a clipping error of power 2b² exp(-m/b) / n, while rounding has span² / (12 *
    255²). Their sum is least at m = b ln(12 * 255² * b / (n * span)). A hard limit, such as a
    pixel's, shows as b = 0.

    Values that come in runs, as a slow sensor's do, are less evidence than their number suggests.
    So the tail is also judged by the peaks of whole runs, and the wider margin is taken.
    """
    low, high = hull(spread.extremes)
    values = spread.reservoir.ravel()
    count = min(math.isqrt(len(values)), len(values) - 1)
    if high == low or count < 1:
        return low, high
    n = spread.count * math.sqrt(len(spread.low))  # the values of a row are not independent

    def beyond(decay: float, n: float) -> float:
        return decay * math.log(max(12 * 255**2 * decay / (n * (high - low)), 1))

    def margin(values: Array, peaks: Array) -> float:
        tail = np.partition(values, -count - 1)[-count - 1 :]
        single = share * beyond(float(np.mean(tail[1:] - tail[0])), n)
        median, *above = np.sort(peaks)[(len(peaks) - 1) // 2 :].tolist()
        if not above:
            return single
        passing = max(float(np.mean(values > median)), len(above) / n)
        return max(single, _INNER_MARGIN * beyond(np.mean(above) - median, len(above) / passing))

    lows, highs = -spread.lows.min(1), spread.highs.max(1)
    return low and low - margin(-values, lows), high and high + margin(values, highs)


def best_range(uses: Sequence[Use]) -> tuple[float, float]:
    """The interval with the least error in the responses, found by moving one end at a time."""
    needed = hull(*(r.likely_range() for r in uses if not r.response))
    models = [_ClippingNoise(r.spread, r.response) for r in uses if r.response]
    widest = hull(needed, *(model.widest for model in models))
    if not models:
        return widest
    best = widest
    for end in (0, 1, 0):
        candidates = [
            (value, best[1]) if end == 0 else (best[0], value)
            for value in (widest[end] * _SHRINKS).tolist()
            if abs(value) >= abs(needed[end])
        ]
        noises = np.array([sum(model.noise(*ends) for model in models) for ends in candidates])
        # Clipping is a risk and a coarser step is not, so take the widest that is about as good.
        best = candidates[np.argmax(noises <= min(noises.min() * 1.3, noises.min() + _UNNOTICED))]
    return best


class _ClippingNoise:
    """Predicts the error in a response, if its input is quantized to a given range.

    It uses the sampled rows, and a few of them stretched to the likely range as unseen ones.
    """

    def __init__(self, spread: Spread, response: Response) -> None:
        self.widest, seen = likely_range(spread, _OUTPUT_MARGIN), hull(spread.extremes)
        stretch = (self.widest[1] - self.widest[0]) / (seen[1] - seen[0] or 1)
        rows, mean = spread.reservoir, spread.reservoir.mean(0)
        stretched = mean + (rows[:: max(len(rows) // 256, 1)] - mean) * stretch
        self._rows = np.concatenate([rows, stretched]).astype(np.float32)
        shares = [1 / len(rows), _UNSEEN / len(stretched)]
        self._weights = np.repeat(shares, [len(rows), len(stretched)])
        self._response, self._exact = response, response(self._rows)
        # The same rounding errors for every candidate, so that luck does not pick the winner.
        self._dither = np.random.default_rng(0).random(self._rows.shape, np.float32) - 0.5

    def noise(self, low: float, high: float) -> float:
        step = Storage.spanning(low, high, INT8).scale.step
        stored = np.clip(self._rows + step * self._dither, low, high)
        return float(self._weights @ np.mean((self._response(stored) - self._exact) ** 2, 1))
