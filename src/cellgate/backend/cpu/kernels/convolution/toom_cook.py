"""Winograd's minimal filtering along one axis: F(m, r) gives m outputs of a filter of r taps.

It takes m + r - 1 multiplies, one for each *term*, in place of m times r (Lavin and Gray, "Fast
Algorithms for Convolutional Neural Networks"). As in Toom-Cook multiplication, each term belongs to
a point at which polynomials are evaluated. For F(2, 3), with the points 0, 1, -1 and infinity:

    terms = (d2 - d0, d2 + d1, d2 - d1, d3 - d1) * (-g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2)
    outputs = (t0 + t1 + t2, t1 - t2 + t3)

There no output depends on an input outside its window. With more outputs they do, but only by
rounding errors. The points come in pairs of opposite sign, which share most of their arithmetic.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from .....arithmetic.primitives import Value
from .....graph import Array

# By the number of terms, the positive points with the least rounding error among those of few bits.
_POINTS = {
    1: (),
    3: (5 / 8,),
    4: (1.0,),
    5: (3 / 8, 5 / 4),
    6: (5 / 8, 3 / 2),
    7: (3 / 8, 3 / 4, 2.0),
    8: (1 / 2, 1.0, 2.0),
}
MOST_TERMS = max(_POINTS)

Fma: TypeAlias = Callable[[Value, Value, Value], Value]


@dataclass(frozen=True)
class Algorithm:
    """Its terms are in the order: the point 0 if their number is even, the pairs, and infinity.

    F(1, 1) changes nothing, and stands for the plain sum.
    """

    outputs: int
    taps: int

    @property
    def terms(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def _pairs(self) -> tuple[float, ...]:
        return _POINTS[self.terms]

    @property
    def _zeros(self) -> int:
        return 1 - self.terms % 2

    def _power(self, point: float, output: int) -> float:
        """What an output takes of a term. It is at most 1, so that all terms are on one scale."""
        return point**output / max(abs(point), 1.0) ** (self.outputs - 1)

    def input_terms(self, fma: Fma, inputs: Sequence[Value]) -> list[Value]:
        """Each term weighs the inputs by the polynomial whose roots are the other points."""

        def weighed(roots: Sequence[float], first: int) -> Value:
            factors = np.atleast_1d(np.poly(np.square(roots)))
            return _combined(fma, factors.tolist(), inputs[first::2][len(roots) :: -1])

        terms = [weighed(self._pairs, 0)] * self._zeros
        for point in self._pairs:
            others = [other for other in self._pairs if other != point]
            low, high = (weighed(others, self._zeros + i) for i in (0, 1))
            terms += fma(low, point, high), fma(low, -point, high)
        return [*terms, weighed(self._pairs, self._zeros)]

    def from_terms(self, fma: Fma, terms: Sequence[Value]) -> list[Value]:
        """The outputs, from the products of input and weight terms."""
        pairs = list(zip(terms[self._zeros : -1 : 2], terms[self._zeros + 1 :: 2], strict=True))
        halves, outputs = ([a + b for a, b in pairs], [a - b for a, b in pairs]), []
        for i in range(self.outputs):
            ends = [terms[0]] * (self._zeros and i == 0) + [terms[-1]] * (i == self.outputs - 1)
            factors = [1.0] * len(ends) + [self._power(point, i) for point in self._pairs]
            outputs.append(_combined(fma, factors, [*ends, *halves[i % 2]]))
        return outputs

    def weight_matrix(self) -> Array:
        """[terms, taps], in float64."""
        points = np.array([0.0] * self._zeros + [p * s for p in self._pairs for s in (1, -1)])
        rows = [
            point ** np.arange(self.taps)
            / np.prod(point - np.delete(points, i))
            / self._power(point, 0)
            for i, point in enumerate(points)
        ]
        return np.array([*rows, np.eye(self.taps)[-1]])


def _combined(fma: Fma, factors: Sequence[float], values: Sequence[Value]) -> Value:
    total = values[0] * factors[0]
    for factor, value in zip(factors[1:], values[1:], strict=True):
        total = fma(value, factor, total)
    return total


@functools.cache
def amplification(algorithm: Algorithm) -> float:
    """How many times larger than an output its terms are, at worst, on random data."""

    def fma(a: Value, b: Value, c: Value) -> Value:
        return a * b + c

    units = list(np.eye(algorithm.terms))
    matrices = algorithm.input_terms(fma, units), algorithm.weight_matrix()
    sizes = np.prod([np.linalg.norm(matrix, axis=1) for matrix in matrices], axis=0)
    errors = np.linalg.norm(np.array(algorithm.from_terms(fma, units)) * sizes, axis=1)
    return float(errors.max() / algorithm.taps**0.5)
