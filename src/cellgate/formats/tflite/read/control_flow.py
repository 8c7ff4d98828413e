"""Reads IF and WHILE. A loop is a `Scan`, unless its shapes change or it assigns variables."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from .... import limits
from ....errors import ModelError, UnsupportedError
from ....graph import Tensor, compose
from ....graph.layers import Choose
from ....graph.tensor import BOOL
from ....ops.builders.shapes import ShapeBuilder
from ....ops.control_flow import selections
from ....ops.control_flow.branches import static_condition, taken_if
from ....ops.control_flow.trip import Trip, scalar
from ....ops.control_flow.while_loop import WhileLoop
from .movement import zeros
from .operands import EmptyList, Handle, Operand, tensor
from .operator_call import OperatorCall, Translation
from .scope import SubgraphScope


def _if(call: OperatorCall) -> Sequence[Operand]:
    """If the condition depends on data, both branches run and one result is selected."""
    test, operands = call.tensor(), call.values()[1:]
    known = static_condition(call.builder, test)
    by_data = known is None and test.dtype == BOOL and test.size == 1

    def branch(key: str) -> tuple[list[Operand], dict[Handle, Tensor]]:
        scope = call.scope.inner()
        with taken_if(call.builder, test, key == "then") if by_data else contextlib.nullcontext():
            return scope.run(call.file.subgraph(call.options[key]), operands), scope.state

    def either(yes: Operand, no: Operand) -> Operand:
        if yes == no:
            return yes
        a, b = tensor(yes), tensor(no)
        if known is not None:
            return call.one(Choose(condition=known), a, b)
        if y := selections.either(call.builder, compose.reshape(call.builder, test, ()), a, b):
            return y
        raise UnsupportedError(f"data chooses between shapes {list(a.shape)} and {list(b.shape)}")

    if isinstance(known, int):
        outputs, call.scope.state = branch("then" if known else "otherwise")
        return outputs
    (first, first_state), (second, second_state) = branch("then"), branch("otherwise")
    if len(first) != len(second) or first_state.keys() != second_state.keys():
        raise ModelError("its branches give different outputs")
    call.scope.state = {h: tensor(either(x, second_state[h])) for h, x in first_state.items()}
    return list(map(either, first, second))


class _While(WhileLoop[ShapeBuilder]):
    def __init__(self, call: OperatorCall) -> None:
        condition, body = (call.file.subgraph(call.options[key]) for key in ("condition", "body"))
        values = call.values()
        if not len(values) == len(body.inputs) == len(body.outputs) or len(condition.outputs) != 1:
            raise ModelError("its operands do not fit its condition and its body")
        self.scope, self.condition, self.body = call.scope, condition, body
        constant = {k for k, i in enumerate(body.inputs) if body.outputs[k] == i}
        super().__init__(call.builder, values, constant)

    def new_builder(self) -> ShapeBuilder:
        return ShapeBuilder()

    def test(self, builder: ShapeBuilder, values: Sequence[Operand]) -> Tensor:
        going = tensor(self.scope.inner(builder).run(self.condition, values)[0])
        if going.size != 1 or going.dtype != BOOL:
            raise ModelError(f"the condition is {going.dtype} {list(going.shape)}, not a bool")
        return going

    def step(self, trip: Trip[ShapeBuilder], values: Sequence[Operand]) -> list[Operand]:
        scope = self.scope.inner(trip.builder)
        outputs = scope.run(self.body, values)
        if scope.state != self.scope.state:
            raise UnsupportedError("it assigns variables")
        return outputs

    def first_value(self, start: Operand, end: Operand) -> Operand:
        if isinstance(start, EmptyList) and isinstance(end, Tensor):
            return zeros(self.outer, end, (start.length, *end.shape[1:]))
        return start

    def unrolled(self) -> list[Operand]:
        scope, values = self.scope.inner(), self.values
        for _ in range(limits.UNROLLED_TRIPS + 1):
            going = scalar(self.outer, scope.run(self.condition, values)[0])
            if not isinstance(going, int):
                raise UnsupportedError("its number of trips is not fixed")
            if not going:
                self.scope.state = scope.state
                return values
            before = _static_state(scope, values)
            values = scope.run(self.body, values)
            if _static_state(scope, values) == before:
                break
        raise ModelError(f"the loop makes more than {limits.UNROLLED_TRIPS:,} trips, the limit")


def _static_state(scope: SubgraphScope, values: list[Operand]) -> list[object]:
    """Everything that a static condition can depend on: the shapes, and the known elements."""
    tensors = [x for x in (*values, *scope.state.values()) if isinstance(x, Tensor)]
    return [
        (x.shape, repr(scope.builder.dims_of(x)) if x.data is None else x.data.tobytes())
        for x in tensors
    ]


OPERATORS: dict[str, Translation] = {"IF": _if, "WHILE": lambda call: _While(call).outputs()}
