"""ONNX forms for the TorchScript operators that PyTorch's exporter cannot write, or writes badly.

Each function is a *symbolic*, as the exporter calls them: it takes the exporter's graph context and
the operator's arguments, and adds ONNX nodes. The passes later recognise the cells again.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from ..onnx.protos import TensorProto

# The exporter uses the symbolic of the newest opset. This one is newer than those of its own that
# we replace, and it is seldom used, so a user's registrations are left as they are.
_OPSET = 15


def _linear(g: Any, x: Any, weights: Any, bias: Any) -> Any:
    return g.op("Gemm", x, weights, *[bias] * (not bias.node().mustBeNone()), transB_i=1)


def _gru_cell(g: Any, x: Any, h: Any, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any) -> Any:
    count = {"num_outputs_i": 3} if g.opset >= 18 else {}
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = (
        g.op("Split", sums, axis_i=1, outputs=3, **count)
        for sums in (_linear(g, x, w_ih, b_ih), _linear(g, h, w_hh, b_hh))
    )
    reset = g.op("Sigmoid", g.op("Add", x_reset, h_reset))
    update = g.op("Sigmoid", g.op("Add", x_update, h_update))
    new = g.op("Tanh", g.op("Add", x_new, g.op("Mul", reset, h_new)))
    return g.op("Add", new, g.op("Mul", update, g.op("Sub", h, new)))


def _rnn_cell(
    activation: str, g: Any, x: Any, h: Any, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any
) -> Any:
    return g.op(activation, g.op("Add", _linear(g, x, w_ih, b_ih), _linear(g, h, w_hh, b_hh)))


def _contains(g: Any, items: Any, element: Any) -> Any:
    """`element in items`, with which the cells check the rank of their input."""
    if items.node().kind() == "prim::ListConstruct":
        tests = (g.op("Equal", item, element) for item in items.node().inputs())
        return functools.reduce(functools.partial(g.op, "Or"), tests)
    hits = g.op("Cast", g.op("Equal", items, element), to_i=TensorProto.INT64)
    return g.op("Cast", g.op("ReduceMax", hits, keepdims_i=0), to_i=TensorProto.BOOL)


def _unbind(g: Any, x: Any, dim: Any, _outputs: int | None = None) -> Any:
    """The exporter's own form gives the items one axis too many, and then fails to join them."""
    axis = int(dim.node().t("value"))
    if _outputs is None:
        return g.op("SplitToSequence", x, axis_i=axis, keepdims_i=0)
    sizes, axes = (g.op("Constant", value_t=torch.tensor(n)) for n in ([1] * _outputs, [axis]))
    parts = g.op("Split", x, sizes, axis_i=axis, outputs=_outputs)
    return [g.op("Squeeze", part, axes) for part in (parts if _outputs > 1 else [parts])]


_SYMBOLICS: dict[str, Callable[..., Any]] = {
    "aten::gru_cell": _gru_cell,
    "aten::rnn_tanh_cell": functools.partial(_rnn_cell, "Tanh"),
    "aten::rnn_relu_cell": functools.partial(_rnn_cell, "Relu"),
    "aten::__contains_": _contains,
    "aten::unbind": _unbind,
}


@contextlib.contextmanager
def extended_exporter() -> Iterator[None]:
    """Register the symbolics for the time of one export, and keep the exporter from printing."""
    with contextlib.ExitStack() as stack:
        for name, symbolic in _SYMBOLICS.items():
            torch.onnx.register_custom_op_symbolic(name, symbolic, _OPSET)  # type: ignore[attr-defined]
            stack.callback(torch.onnx.unregister_custom_op_symbolic, name, _OPSET)  # type: ignore[attr-defined]
        # On any failure it would write the module's whole graph to the standard output.
        stack.enter_context(mock.patch.object(torch._C, "_jit_onnx_log", create=True))
        yield
