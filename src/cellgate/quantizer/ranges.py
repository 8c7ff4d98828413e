"""Chooses the interval that an int8 tensor spans."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ..graph import Array, Node
from ..graph.layers import Softmax
from ..graph.tensor import INT8
from .abilities import function_of
from .statistics import Spread
from .storage import Storage

Response: TypeAlias = Callable[[Array], Array]

_SHRINKS = np.geomspace(1, 1 / 32, 31)


@dataclass(frozen=True)
class Reading:
    """A tensor as one layer sees it. Without a response, none of its values may be clipped."""

    spread: Spread
    response: Response | None = None


def response_of(node: Node) -> Response | None:
    """The function of a layer that saturates, and so does not need all of its input's range."""
    if isinstance(node.layer, Softmax) and not node.layer.log:
        beta = node.layer.beta
        return lambda rows: softmax(beta * rows)
    responses: dict[str, Response] = {"tanh": np.tanh, "sigmoid": lambda x: np.tanh(x / 2)}
    return responses.get(function_of(node))


def softmax(rows: Array) -> Array:
    powers: Array = np.exp(rows - rows.max(-1, keepdims=True))
    return powers / np.sum(powers, -1, keepdims=True)


def extremes(readings: Sequence[Reading]) -> tuple[float, float]:
    ends = [end for reading in readings for end in reading.spread.extremes]
    return min([0.0, *ends]), max([0.0, *ends])


def best_range(readings: Sequence[Reading]) -> tuple[float, float]:
    """The interval with the least error in the responses, found by moving one end at a time."""
    needed = extremes([reading for reading in readings if not reading.response])
    judges = [_Judge(r.spread, r.response) for r in readings if r.response]
    widest = extremes(readings)
    if not judges:
        return widest
    best = list(widest)
    for end in (0, 1, 0):
        candidates = [
            (value, best[1]) if end == 0 else (best[0], value)
            for value in widest[end] * _SHRINKS
            if abs(value) >= abs(needed[end])
        ]
        best = list(min(candidates, key=lambda ends: sum(judge.noise(*ends) for judge in judges)))
    return best[0], best[1]


class _Judge:
    def __init__(self, spread: Spread, response: Response) -> None:
        self._rows, self._response = spread.drawn.astype(np.float32), response
        self._exact = response(self._rows)
        # The same rounding errors for every candidate, so that luck does not pick the winner.
        self._dither = np.random.default_rng(0).random(self._rows.shape, np.float32) - 0.5

    def noise(self, low: float, high: float) -> float:
        step = Storage.spanning(low, high, INT8).scale.step
        stored = np.clip(self._rows + step * self._dither, float(low), float(high))
        return float(np.mean((self._response(stored) - self._exact) ** 2))
