"""Reads the operators that combine the elements along an axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ....graph import Tensor, compose
from ....graph.layers import Reduce, Softmax, TopK
from ....ops.reductions import arg_max
from ..file import schema
from ..file.decoded import dtype_of
from .operator_call import OperatorCall, Translation


def _reduce(call: OperatorCall) -> Tensor:
    x = call.tensor()
    axes = tuple(sorted({compose.axis_of(axis, x.rank) for axis in call.ints(1)}))
    function: Any = schema.REDUCTIONS[call.name]
    output = call.quantization if x.quantization else None
    y = call.one(Reduce(function=function, axes=axes, output=output), x) if axes else x
    return y if call.options["keep_dims"] else compose.squeeze(call.builder, y, *axes)


def _arg_max(call: OperatorCall) -> Tensor:
    x = call.lifted()
    y = arg_max(x, call.axis(1, x.rank), smallest=call.name == "ARG_MIN")
    return call.builder.convert(y.tensor, call.dtype)


def _top_k(call: OperatorCall) -> Sequence[Tensor]:
    x, (count,) = call.tensor(), call.dims(1, 1)
    values, indices = call.builder.add(TopK(axis=x.rank - 1, count=count), x)
    return values, call.builder.convert(indices, dtype_of(call.result(1)))


def _softmax(call: OperatorCall) -> Tensor:
    beta, log = call.options.get("beta", 1.0), call.name == "LOG_SOFTMAX"
    return call.one(Softmax(beta=beta, log=log, output=call.quantization), call.tensor())


OPERATORS: dict[str, Translation] = {
    **dict.fromkeys(schema.REDUCTIONS, _reduce),
    "ARG_MAX": _arg_max,
    "ARG_MIN": _arg_max,
    "TOPK_V2": _top_k,
    "SOFTMAX": _softmax,
    "LOG_SOFTMAX": _softmax,
}
