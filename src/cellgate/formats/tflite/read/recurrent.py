"""Reads the fused recurrent operators."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....arithmetic.functions import Activation
from ....errors import ModelError, UnsupportedError
from ....graph import Graph, Quantization, Tensor, compose
from ....graph.layers import Gate, Lstm, LstmScales, Projection, Recurrent, Rnn
from ....graph.layers.lstm import GATES
from ....graph.tensor import FLOAT32, INT8, INT16, INT32, UINT8
from ....passes.variables import live_variables
from ..file import schema
from .operator_call import OperatorCall, Translation
from .products import normalized_parameter

_GateOperands = dict[str, dict[str, Any]]  # by gate and role

# Operands of the bidirectional operator: the first parameter, state and auxiliary weights.
_FORWARD, _BACKWARD, _AUXILIARY = (1, (35, 36), 40), (18, (37, 38), 44), 39


def _gate_operands(
    call: OperatorCall, x: Tensor, first: int, roles: Sequence[tuple[str, str]]
) -> _GateOperands:
    parts: _GateOperands = defaultdict(dict)
    for position, (gate, role) in enumerate(roles, first):
        if call.has(position) and (value := call.parameter(position)).size:
            parts[gate][role] = normalized_parameter(value, x)
    return parts


def _layer(call: OperatorCall, x: Tensor, parts: _GateOperands, **options: Any) -> Lstm:
    activation = schema.CELL_ACTIVATIONS.get(call.options["activation"])
    if x.dtype == FLOAT32 and activation is None:
        raise UnsupportedError(f"activation {call.options['activation']} is not supported")
    gates = {}
    for name in GATES:
        if name == "input" and "input" not in parts[name]:
            continue
        if missing := {"input", "recurrent", "bias"} - set(parts[name]):
            raise ModelError(f"{name} gate: the {' and '.join(sorted(missing))} tensor is missing")
        if call.options.get("diagonal"):
            parts[name]["recurrent"] = _diagonal(call, parts[name]["recurrent"])
        gates[name] = Gate(**parts[name])
    projection = parts["projection"]
    return Lstm.from_gates(
        gates,
        projection=Projection(**projection) if "weights" in projection else None,
        cell_clip=call.options["cell_clip"],
        projection_clip=call.options["projection_clip"],
        activation=activation if x.dtype == FLOAT32 else "tanh",
        time_major=bool(call.options.get("time_major")),
        symmetric=_symmetric(call, x, gates["cell"]),
        **options,
    )


def _symmetric(call: OperatorCall, x: Tensor, gate: Gate) -> bool:
    return (
        x.dtype == FLOAT32
        and INT8 in (gate.input.dtype, gate.recurrent.dtype)
        and not call.options["asymmetric"]
    )


def _diagonal(call: OperatorCall, weights: Tensor) -> Tensor:
    if weights.rank != 1:
        raise ModelError(f"diagonal recurrent weights cannot have shape {list(weights.shape)}")
    call.file.reserve(weights.sizes[0] ** 2)
    return Tensor.of(np.diag(weights.array), weights.quantization, weights.name)


def _run(
    call: OperatorCall, layer: Recurrent, x: Tensor, positions: Sequence[int]
) -> tuple[Tensor, ...]:
    """Add the layer, and leave its final state in the operator's variable tensors."""
    indices = [call.index(position) for position in positions]
    starts: list[Tensor | None] = []
    for position, index, width in zip(
        positions, indices, (layer.output_size, layer.cells), strict=False
    ):
        private = call.frame.is_private_state(index)
        start = None if private else call.tensor(position)
        if start and start.rank != 2:
            start = compose.reshape(call.builder, start, (-1, width))
        starts.append(start)
    if all(call.frame.declared(index).is_variable for index in indices) and not any(starts):
        layer = layer.replace(stateful=True)
    outputs = call.builder.add(layer, x, *starts)
    for index, end in zip(indices, outputs[1:], strict=True):
        if call.frame.declared(index).is_variable:
            call.frame.values[index] = end
    return outputs


def classify_variable_tensors(graph: Graph) -> Graph:
    """Decide whether the fused layers' variable tensors are state of the model's own.

    The converter gives variable tensors to every LSTM, even in a classifier. So they count as state
    only in a file that takes one step a call, or that has other variables. Otherwise the layers are
    only marked, because `carry` may still give the model state of its own.
    """
    fused = {n: n.layer for n in graph.nodes if isinstance(n.layer, Recurrent) and n.layer.stateful}
    by_step = any(
        not layer.reverse and layer.steps(n.operands[0]) == 1 for n, layer in fused.items()
    )
    if not fused or by_step or (graph.variables and live_variables(graph).variables):
        return graph
    nodes = (
        dataclasses.replace(n, layer=n.layer.replace(stateful=False, variable_tensors=True))
        if n in fused
        else n
        for n in graph.nodes
    )
    return dataclasses.replace(graph, nodes=tuple(nodes))


def _scale(call: OperatorCall, declared: schema.Tensor) -> Quantization:
    found = call.checked_quantization(declared)
    if found is None:
        raise ModelError(f"tensor {declared.name!r} of an integer LSTM has no scale")
    return found


def _integer_scales(call: OperatorCall, parts: _GateOperands) -> LstmScales:
    inner = [call.frame.declared(index) for index in call.operator.intermediates]
    if len(inner) != 5:
        raise UnsupportedError(
            f"an integer LSTM needs 5 intermediate tensors, and this has {len(inner)}"
        )
    for name, declared in zip(GATES, inner, strict=False):
        if "norm" in parts[name]:
            parts[name]["scale"] = _scale(call, declared).step
    h, c = (_scale(call, call.frame.declared(call.index(i))) for i in schema.LSTM_STATE)
    return LstmScales(
        state=h, cell=c, hidden=_scale(call, inner[4]), output=_scale(call, call.result())
    )


def _lstm(call: OperatorCall) -> Tensor | Sequence[Tensor]:
    if call.options.get("kernel") == schema.BASIC_KERNEL:
        return _basic(call)
    x = call.tensor()
    parts = _gate_operands(call, x, 1, schema.LSTM_PARAMETERS)
    for gate, roles in _gate_operands(call, x, 20, schema.LSTM_NORMS).items():
        parts[gate] |= roles
    options: dict[str, Any] = {}
    if x.dtype in (INT8, INT16):
        options["scales"] = _integer_scales(call, parts)
    if x.dtype == INT16:  # only TFLite Micro runs these, and it does not read the hidden scale
        scales = dataclasses.replace(options["scales"], hidden=options["scales"].state)
        options |= {"scales": scales, "match": "micro"}
    layer = _layer(call, x, parts, **options)
    if call.name == "LSTM" and x.rank == 3:
        layer = layer.replace(time_major=True)
    return _run(call, layer, x, schema.LSTM_STATE)[0]


def _basic(call: OperatorCall) -> Sequence[Tensor]:
    """The basic kernel. Its last two outputs are scratch space, which empty tensors stand for."""
    x, weights, bias = call.tensor(), call.parameter(2), call.parameter(3)
    _, h, c = _run(
        call, Lstm.from_joined(weights, bias, litert_starts_at_0=x.dtype == UINT8), x, (1, 4)
    )
    scratch = [call.result(i) for i in (2, 3)]
    return [h, c, *(Tensor.of(np.zeros(0, schema.TYPES.get(s.type, INT32))) for s in scratch)]


def _bidirectional(call: OperatorCall) -> Sequence[Tensor]:
    x, outputs = call.tensor(), []
    if x.dtype != FLOAT32:
        raise UnsupportedError(f"the input is {x.dtype}, but needs to be float32")
    extra = call.tensor(_AUXILIARY) if call.has(_AUXILIARY) else None
    for reverse, (first, state, auxiliary) in enumerate((_FORWARD, _BACKWARD)):
        parts, source = _gate_operands(call, x, first, schema.LSTM_PARAMETERS), x
        more = _gate_operands(call, x, auxiliary, [(gate, "input") for gate in GATES])
        if extra and extra.size and more:
            source = compose.concat(call.builder, [x, extra], -1)
            for gate, roles in more.items():
                parts[gate]["input"] = _joined_columns(parts[gate].get("input"), roles["input"])
        elif extra and extra.size and reverse:
            source = extra
        layer = _layer(call, source, parts, reverse=bool(reverse))
        outputs.append(_run(call, layer, source, state)[0])
    return [compose.concat(call.builder, outputs, -1)] if call.options["merge"] else outputs


def _joined_columns(weights: Tensor | None, more: Tensor) -> Tensor:
    """Two input matrices side by side.

    The result is float, since int8 ones have different scales.
    """
    if not weights or (weights.rank, more.rank) != (2, 2) or weights.shape[0] != more.shape[0]:
        raise ModelError(f"auxiliary weights {list(more.shape)} do not fit their gate")
    for part in (weights, more):
        for problem in part.problems():
            raise ModelError(f"tensor {part.name!r} {problem}")
    with np.errstate(all="ignore"):
        return Tensor.of(np.hstack([weights.real(), more.real()]), name=weights.name)


def _rnn(call: OperatorCall) -> Tensor:
    x, code = call.tensor(), call.options["activation"]
    if code and code not in schema.CELL_ACTIVATIONS:
        raise UnsupportedError(f"activation {code} is not supported")
    weights, recurrent, bias = (normalized_parameter(call.parameter(i), x) for i in (1, 2, 3))
    gate = Gate(input=weights, recurrent=recurrent, bias=bias)
    layer = Rnn(
        candidate_gate=gate,
        activation=Activation(schema.CELL_ACTIVATIONS.get(code, "identity")),
        time_major=bool(call.options.get("time_major")),
        symmetric=_symmetric(call, x, gate),
    )
    return _run(call, layer, x, [4])[0]


OPERATORS: dict[str, Translation] = {
    "RNN": _rnn,
    "UNIDIRECTIONAL_SEQUENCE_RNN": _rnn,
    "LSTM": _lstm,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
    "BIDIRECTIONAL_SEQUENCE_LSTM": _bidirectional,
}
