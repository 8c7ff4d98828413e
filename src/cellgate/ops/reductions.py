"""Reductions that take more than one layer."""

from __future__ import annotations

import math

from ..graph import dims
from ..graph import layers as ly
from ..graph.tensor import FLOAT32
from . import movement
from .elementwise import power
from .values import Axes, Value, apply, where


def cumulative_sum(x: Value, axis: int, exclusive: bool = False, reverse: bool = False) -> Value:
    """An `exclusive` sum leaves out each element itself, and a `reverse` one starts at the end."""
    axis = x.axis(axis)
    y = x.flip(axis) if reverse else x
    if exclusive:
        shifted = y.composed(movement.pad, [(int(other == axis), 0) for other in range(x.rank)])
        y = shifted.take_run(axis, 0, x.shape[axis])
    y = y.through(ly.CumulativeSum(axis=axis))
    return y.flip(axis) if reverse else y


def cumulative_product(
    x: Value, axis: int, exclusive: bool = False, reverse: bool = False
) -> Value:
    """Each result is a product of its own, so the cost is quadratic in the length of the axis."""
    axis = x.axis(axis)
    factor, result = (x.arange(x.shape[axis], trailing=x.rank - axis - i) for i in (1, 0))
    order = (result, factor) if reverse else (factor, result)
    included = apply("less" if exclusive else "less_equal", *order)
    return where(included, x.unsqueeze(axis), 1).reduce("product", axis + 1, promote=False)


def moments(x: Value, axes: Axes) -> tuple[Value, Value]:
    """The mean and the population variance, with `axes` left at length 1."""
    mean = x.reduce("mean", axes, keep=True)
    return mean, apply("squared_difference", x, mean).reduce("mean", axes, keep=True)


def variance(x: Value, axes: Axes, keep: bool, correction: float = 0) -> Value:
    deviations = apply("squared_difference", x, x.reduce("mean", axes, keep=True))
    count = dims.product(x.shape[axis] for axis in x.axes(axes))
    return deviations.reduce("sum", axes, keep) / apply("maximum", x.lift(count) - correction, 0)


def log_sum_exp(x: Value, axes: Axes, keep: bool) -> Value:
    x = x.cast(FLOAT32)
    peak = x.reduce("max", axes, keep=True)
    peak = where(apply("less", apply("abs", peak), math.inf), peak, 0)
    y = apply("log", apply("exp", x - peak).reduce("sum", axes, keep=True)) + peak
    return y if keep else y.squeeze(*x.axes(axes))


def vector_norm(x: Value, order: float, axes: Axes, keep: bool) -> Value:
    if order == 2:
        return apply("sqrt", (x * x).reduce("sum", axes, keep))
    size = apply("abs", x)
    if math.isinf(order):
        return size.reduce("max" if order > 0 else "min", axes, keep)
    if order == 0:
        return apply("not_equal", x, 0).reduce("sum", axes, keep)
    return power(power(size, order).reduce("sum", axes, keep), 1 / order)


def arg_max(
    x: Value, axis: int | None, keep: bool = False, smallest: bool = False, last: bool = False
) -> Value:
    """The index of the largest or `smallest` element; of equal ones, the first or the `last`.

    With no axis, it is the index among all elements.
    """
    if axis is None:
        return arg_max(x.reshape([-1]), 0, False, smallest, last).reshape([1] * x.rank * keep)
    y = x.through(ly.ArgMax(axis=x.axis(axis), smallest=smallest, last=last))
    return y if keep else y.squeeze(axis)
