"""Resizing by nearest neighbours or by interpolation, one axis at a time.

A *coordinate* is a position along the input's axis, in elements. It is a float32, since the
runtimes compute it so, and its rounding decides which neighbour is the nearest.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from ..graph import Dim, dims
from ..graph.tensor import FLOAT32, INT32
from .values import Value, apply, where

Alignment = Literal["half_pixel", "align_corners", "asymmetric"]
Rounding = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]

# A sum of this many taps, written out, is one elementwise kernel and faster than a reduction.
_MOST_UNROLLED_TAPS = 4


@dataclass(frozen=True)
class Filter:
    """An interpolation kernel: the weight of a tap by its distance, which is 0 from `radius` on."""

    radius: int
    weight: Callable[[Value], Value]


LINEAR = Filter(1, lambda distance: distance.affine(-1, 1).clip(0.0))


def cubic(a: float) -> Filter:
    """Keys' cubic convolution kernel."""

    def weight(d: Value) -> Value:
        near = d.affine(a + 2, -a - 3) * d * d + 1
        far = d.affine(a, -5 * a).affine(d, 8 * a).affine(d, -4 * a)
        return where(apply("less_equal", d, 1), near, where(apply("less", d, 2), far, 0))

    return Filter(2, weight)


def in_cheapest_order(x: Value, counts: Mapping[int, Dim]) -> list[int]:
    """The order in which to resize axes, given the new length of each.

    Axes that shrink go first. Those that grow follow from the innermost outward, since a gather
    along an inner axis is the slowest and should see the smallest tensor.
    """
    shrinking = sorted(axis for axis, n in counts.items() if dims.less(n, x.shape[axis]) == 1)
    return [*shrinking, *sorted(counts.keys() - shrinking, reverse=True)]


def source_coordinates(
    x: Value, axis: int, count: Dim, alignment: Alignment, scale: float | None = None
) -> Value:
    """The coordinate of each of `count` outputs. `scale` defaults to the ratio of the lengths."""
    output = x.arange(count, FLOAT32)
    old, new = x.length(x.shape[axis], FLOAT32), x.length(count, FLOAT32)
    if alignment == "align_corners":
        return output * (old - 1) / where(apply("equal", new, 1), 1, new - 1)
    half = 0.5 if alignment == "half_pixel" else 0
    return (output.affine(1, half) / (new / old if scale is None else scale)).affine(1, -half)


def nearest(x: Value, axis: int, coordinates: Value, rounding: Rounding) -> Value:
    function, shift = {
        "floor": ("floor", 0),
        "ceil": ("ceil", 0),
        "round_prefer_floor": ("ceil", -0.5),
        "round_prefer_ceil": ("floor", 0.5),
    }[rounding]
    return _sample(x, axis, apply(function, coordinates.affine(1, shift)))


def interpolate(
    x: Value,
    axis: int,
    coordinates: Value,
    kernel: Filter = LINEAR,
    *,
    blur: float = 1.0,
    exclude_outside: bool = False,
) -> Value:
    """The weighted sum of the elements around each coordinate.

    `blur` widens the filter, for antialiasing. A tap beyond either end reads the edge, or has no
    weight with `exclude_outside`.
    """
    taps, weights = filter_taps(coordinates, kernel, blur)
    if exclude_outside:
        weights = where(apply("equal", taps, clamped(taps, x.shape[axis])), weights, 0)
    weights = weights / weights.reduce("sum", 1, keep=True)
    weights = weights.reshape((*weights.shape, *[1] * (x.rank - axis - 1)))
    count = dims.known(taps.shape[1])
    if count > _MOST_UNROLLED_TAPS:
        return (_sample(x, axis, taps) * weights).reduce("sum", axis + 1)
    terms = [_sample(x, axis, taps.take(1, i)) * weights.take(1, i) for i in range(count)]
    return sum(terms[1:], terms[0])


def interpolate_integers(
    x: Value, coordinates: Mapping[int, Value], fraction_bits: int = 0
) -> Value:
    """Linear interpolation along several axes at once, in the order of ONNX Runtime's sums.

    The result is truncated, so the last bit of the sum can decide it. With `fraction_bits`, the
    weights are in fixed point.
    """
    one, dtype = 2**fraction_bits, INT32 if fraction_bits else FLOAT32
    corners: list[tuple[Value, list[Value]]] = [(x.cast(dtype), [])]
    for axis in sorted(coordinates):
        position = clamped(coordinates[axis], x.shape[axis])
        low = apply("floor", position)
        high = clamped(low + 1, x.shape[axis])
        position = apply("floor", position * one) if fraction_bits else position
        at_end, sides = apply("equal", low, high), []
        for near, far in ((low, high), (high, low)):
            weight = where(at_end, one / 2, apply("abs", position - far.affine(one))).cast(dtype)
            sides.append((near, weight.unsqueeze(*range(1, x.rank - axis))))
        corners = [(_sample(y, axis, at), [w, *ws]) for y, ws in corners for at, w in sides]
    terms = (functools.reduce(operator.mul, [*weights, y]) for y, weights in corners)
    total: Value = functools.reduce(operator.add, terms)
    total = apply("divide", total, one ** len(coordinates)) if fraction_bits else total
    return total.cast(x.dtype)


def filter_taps(coordinates: Value, kernel: Filter, blur: float = 1.0) -> tuple[Value, Value]:
    """The indices of a filter's taps around each coordinate, and their weights, on a new axis."""
    reach = math.ceil(kernel.radius * blur)
    centres = coordinates.unsqueeze(-1)
    taps = apply("floor", centres) + centres.arange(2 * reach, FLOAT32).affine(1, 1 - reach)
    return taps, kernel.weight(apply("abs", taps - centres).affine(1 / blur))


def clamped(coordinates: Value, n: Dim) -> Value:
    """The coordinates, moved inside an axis of length n."""
    return apply("minimum", apply("maximum", coordinates, 0), coordinates.length(n - 1, FLOAT32))


def _sample(x: Value, axis: int, indices: Value) -> Value:
    return x.gather(axis, clamped(indices, x.shape[axis]))
