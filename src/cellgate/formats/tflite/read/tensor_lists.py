"""Reads TensorFlow's tensor lists, which a converted loop may keep as Flex operators."""

from __future__ import annotations

from ....graph import Tensor, compose, dims
from ....graph.layers import Gather, Require
from ....ops.movement import update_slice
from .movement import zeros
from .operands import EmptyList, tensor
from .operator_call import OperatorCall, Translation


def _set_item(call: OperatorCall) -> Tensor:
    items, (index,) = call.value(0), call.dims(1, 1)
    item = compose.unsqueeze(call.builder, call.tensor(2), 0)
    if isinstance(items, EmptyList):
        items = zeros(call.builder, item, (items.length, *item.shape[1:]))
    whole = tensor(items)
    if (n := whole.shape[0]) not in (0, index):
        return update_slice(call.builder, whole, item, [index])
    # A list of dynamic size grows when its next item is set.
    next_one = Require(condition=dims.equal(index, n), message="a list is not written in order")
    return compose.concat(call.builder, [whole, call.one(next_one, item)], 0)


def _length(call: OperatorCall) -> Tensor:
    items = call.value(0)
    lengths = (items.length,) if isinstance(items, EmptyList) else tensor(items).shape[:1]
    return compose.reshape(call.builder, call.builder.lengths(lengths, call.dtype), ())


OPERATORS: dict[str, Translation] = {
    "FlexTensorListReserve": lambda call: EmptyList(call.dims(1, 1)[0]),
    "FlexTensorListFromTensor": lambda call: call.tensor(),
    "FlexTensorListStack": lambda call: call.tensor(),
    "FlexTensorListSetItem": _set_item,
    "FlexTensorListGetItem": lambda call: call.one(
        Gather(from_end=False), call.tensor(0), call.tensor(1)
    ),
    "FlexTensorListLength": _length,
}
