"""Operators that combine the elements along axes."""

from __future__ import annotations

import functools
from collections.abc import Callable

from ....errors import ModelError
from ....graph import Tensor
from ....graph.compose import axis_of
from ....graph.layers import TopK
from ....graph.layers.reductions import Reduction
from ....ops import indexing, reductions
from ....ops.activations import softmax
from ....ops.values import Value, apply
from ..builder import OnnxBuilder
from ..registry import Ints, operator


def _plain(function: Reduction, x: Value, axes: Ints) -> Value:
    return x.reduce(function, axes, keep=True, promote=False)


# Each keeps the reduced axes, and its result is cast to the input's type.
_REDUCTIONS: dict[str, Callable[[Value, Ints], Value]] = {
    "ReduceSum": functools.partial(_plain, "sum"),
    "ReduceMean": functools.partial(_plain, "mean"),
    "ReduceMax": functools.partial(_plain, "max"),
    "ReduceMin": functools.partial(_plain, "min"),
    "ReduceProd": functools.partial(_plain, "product"),
    "ReduceL1": lambda x, axes: _plain("sum", apply("abs", x), axes),
    "ReduceL2": lambda x, axes: reductions.vector_norm(x, 2, axes, True),
    "ReduceSumSquare": lambda x, axes: _plain("sum", x * x, axes),
    "ReduceLogSum": lambda x, axes: apply("log", _plain("sum", x, axes)),
    "ReduceLogSumExp": lambda x, axes: reductions.log_sum_exp(x, axes, True),
}


def _reduce(
    reduction: Callable[[Value, Ints], Value],
    b: OnnxBuilder,
    x: Value,
    given: Tensor | None = None,
    *,
    axes: Ints = (),
    keepdims: bool = True,
    noop_with_empty_axes: bool = False,
) -> Value:
    axes = b.ints(given, "axes") if given and given.size != 0 else axes
    if not axes and not noop_with_empty_axes:
        axes = range(x.rank)
    y = reduction(x, axes).cast(x.dtype)
    return y if keepdims else y.squeeze(*axes)


def _arg_max(
    smallest: bool,
    x: Value,
    *,
    axis: int = 0,
    keepdims: bool = True,
    select_last_index: bool = False,
) -> Value:
    return reductions.arg_max(x, axis, keepdims, smallest, select_last_index)


def _over_axis(
    function: Callable[[Value, int], Value], b: OnnxBuilder, x: Value, *, axis: int | None = None
) -> Value:
    """Before opset 13 these operators flatten all the axes from `axis` on, and act on those."""
    if b.opset >= 13:
        return function(x, -1 if axis is None else axis)
    return function(x.merge(1 if axis is None else axis), -1).reshape(x.shape)


def _hardmax(x: Value, axis: int) -> Value:
    best = reductions.arg_max(x, axis)
    return indexing.one_hot(best, x.shape[axis], axis, x.lift(1.0), x.lift(0.0))


for _name, _reduction in _REDUCTIONS.items():
    operator(_name)(functools.partial(_reduce, _reduction))
operator("ArgMax")(functools.partial(_arg_max, False))
operator("ArgMin")(functools.partial(_arg_max, True))
operator("Softmax")(functools.partial(_over_axis, softmax))
operator("LogSoftmax")(functools.partial(_over_axis, functools.partial(softmax, log=True)))
operator("Hardmax")(functools.partial(_over_axis, _hardmax))


@operator("CumSum")
def cumulative_sum(
    b: OnnxBuilder, x: Value, axis: Tensor, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    return reductions.cumulative_sum(x, b.integer(axis, "axis"), exclusive, reverse)


@operator("CumProd")
def cumulative_product(
    b: OnnxBuilder, x: Value, axis: Tensor, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    return reductions.cumulative_product(x, b.integer(axis, "axis"), exclusive, reverse)


@operator("TopK")
def top_k(
    b: OnnxBuilder,
    x: Tensor,
    count: Tensor | None = None,
    *,
    k: int | None = None,
    axis: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> tuple[Tensor, ...]:
    wanted = b.dim(count, "k") if count else k
    if wanted is None:
        raise ModelError("input 'k' is missing")
    return b.add(TopK(axis=axis_of(axis, x.rank), count=wanted, largest=largest), x)
