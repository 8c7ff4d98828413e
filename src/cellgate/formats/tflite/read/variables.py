"""Reads resource variables, which is how a stateful Keras 3 model keeps its state."""

from __future__ import annotations

from collections.abc import Sequence

from ....errors import ModelError, UnsupportedError
from ....graph import Tensor, Variable
from .operands import Handle, Operand
from .operator_call import OperatorCall, Translation
from .scope import SubgraphScope


def _handle(call: OperatorCall) -> Handle:
    handle = call.value(0)
    if not isinstance(handle, Handle):
        raise ModelError("operand 0 is no resource variable")
    return handle


def _call_once(call: OperatorCall) -> Sequence[Operand]:
    """Give the variables their initial values. One that nothing else assigns stays a constant."""
    scope = call.scope.inner()
    scope.run(call.file.subgraph(call.options["subgraph"]), [])
    context, changing = call.scope.context, _assigned(call)
    for handle, initial in scope.state.items():
        if handle in call.scope.state:
            continue
        if initial.data is None or call.scope.depth:
            raise UnsupportedError(f"variable {handle.name!r} has no constant initial value")
        call.scope.state[handle] = initial
        if changing is None or handle in changing:
            context.initial[handle] = initial
            call.scope.state[handle] = context.reads[handle] = initial.like(initial.shape)
    return []


def _assigned(call: OperatorCall) -> set[Handle] | None:
    """The variables that are assigned after initialization, or None if that is unknown."""
    file, found = call.file, set()
    for subgraph in file.model.subgraphs:
        if subgraph is file.subgraph(call.options["subgraph"]):
            continue
        handles: dict[int, Handle] = {}
        for operator in subgraph.operators:
            if file.name(operator) == "VAR_HANDLE":
                handles |= dict.fromkeys(operator.outputs, _named(file.options(operator)))
            elif file.name(operator) == "ASSIGN_VARIABLE" and operator.inputs:
                if operator.inputs[0] not in handles:
                    return None
                found.add(handles[operator.inputs[0]])
    return found


def _named(options: dict[str, str]) -> Handle:
    return Handle("/".join(filter(None, (options["container"], options["name"]))))


def _read_variable(call: OperatorCall) -> Tensor:
    handle = _handle(call)
    if handle not in call.scope.state:
        raise ModelError(f"variable {handle.name!r} is read before it has a value")
    return call.scope.state[handle]


def _assign_variable(call: OperatorCall) -> Sequence[Operand]:
    call.scope.state[_handle(call)] = call.tensor(1)
    return []


def changed_variables(scope: SubgraphScope) -> list[Variable]:
    """The resource variables that the main subgraph has changed."""
    context = scope.context
    return [
        Variable(handle.name, read, scope.state[handle], context.initial[handle].array)
        for handle, read in context.reads.items()
    ]


OPERATORS: dict[str, Translation] = {
    "CALL_ONCE": _call_once,
    "VAR_HANDLE": lambda call: _named(call.options),
    "READ_VARIABLE": _read_variable,
    "ASSIGN_VARIABLE": _assign_variable,
}
