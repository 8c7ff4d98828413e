"""Writes an LSTM as one fused operator, which runs forward over [batch, steps, inputs]."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from .... import limits
from ....errors import UnsupportedError
from ....graph import Quantization, Tensor, compose
from ....graph.layers import Lstm, Projection
from ....graph.layers.lstm import GATES, JOINED_ORDER
from ....graph.tensor import FLOAT32, INT16, INT32, UINT8
from ....lowering.lstm_faults import litert_faults
from ..file import schema
from .emitter import Emitter, PendingOperator
from .products import as_float, is_hybrid
from .state import variable_tensor

_SEQUENCE = "UNIDIRECTIONAL_SEQUENCE_LSTM"
_MICRO_CELL_EXPONENTS = range(-15, -6)
_ACTIVATIONS = {name: code for code, name in schema.CELL_ACTIVATIONS.items()}


def _weight_tensors(layer: Lstm) -> list[Tensor]:
    """The parameters that the operator needs to have one type."""
    roles = ("input", "recurrent", "peephole", "weights")
    return [tensor for name, tensor in layer.parameters() if name.split(".")[-1] in roles]


def _hybrid(w: Emitter, layer: Lstm) -> bool:
    """Whether the hybrid operator takes these weights.

    They have to be int8, with one scale each.
    """
    return all(is_hybrid(w, t) and not isinstance(t.scale, tuple) for t in _weight_tensors(layer))


def fuses_in_float(w: Emitter, layer: Lstm, x: Tensor) -> bool:
    """Whether the target's float operator computes this layer."""
    inner, outer = layer.activation, layer.output_activation or layer.activation
    if layer.gate_activation.name != "sigmoid" or layer.gate_clip or inner.name != outer.name:
        return False
    if layer.output_size > layer.cells:  # LiteRT's projection writes past its scratch buffer
        return False
    if w.target == "micro":
        plain = layer.map_parameters(lambda parameter: Tensor(parameter.shape, FLOAT32))
        return inner.name == "tanh" and not any(plain.micro_problems(x))
    return inner.name in _ACTIVATIONS


def _integer_faults(w: Emitter, layer: Lstm, x: Tensor) -> Iterator[str]:
    assert layer.scales
    if w.target == "micro":
        yield from layer.micro_problems(x)
        if layer.match is None and layer.scales.output != layer.scales.state:
            yield "TFLite Micro takes the state and output scales to be equal, and they are not"
        if layer.match is None and layer.cell_exponent not in _MICRO_CELL_EXPONENTS:
            yield f"TFLite Micro's tanh is wrong for a cell scale of 2**{layer.cell_exponent}"
        if any(weights.zero_point for weights in _weight_tensors(layer)):
            yield "TFLite Micro applies the weights' zero points, which an LSTM is to ignore"
    elif x.dtype == INT16 or layer.match == "micro":
        yield f"only TFLite Micro has this {x.dtype} LSTM's arithmetic"
    elif layer.match is None:
        yield from (f"LiteRT gets this LSTM wrong: {fault}" for fault in litert_faults(layer))


def check_integer(w: Emitter, layer: Lstm, x: Tensor) -> None:
    """Raise if the target would compute an int8 or int16 layer wrongly."""
    if layer.scales and (faults := list(_integer_faults(w, layer, x))):
        raise UnsupportedError("; ".join(faults))


def with_padded_projection(w: Emitter, layer: Lstm) -> Lstm:
    """The layer with unused outputs added, where LiteRT needs them to be right.

    Its integer peephole covers only as many cells as there are outputs.
    """
    extra = layer.cells - layer.output_size
    faulty = layer.scales and layer.forget_gate.peephole and w.target != "micro" and not layer.match
    if not faulty or not layer.projection or extra <= 0:
        return layer

    def padded(parameter: Tensor, axis: int) -> Tensor:
        widths = [(0, extra * (i == axis)) for i in range(parameter.rank)]
        return Tensor.of(np.pad(parameter.array, widths), parameter.quantization)

    weights, bias = layer.projection.weights, layer.projection.bias
    return layer.replace(
        projection=Projection(weights=padded(weights, 0), bias=bias and padded(bias, 0)),
        **{
            f"{n}_gate": g.replace(recurrent=padded(g.recurrent, 1)) for n, g in layer.gates.items()
        },
    )


def emit_fused(w: Emitter, layer: Lstm, x: Tensor, starts: Sequence[Tensor | None]) -> list[Tensor]:
    """Emit the operator. Returns y, and the variable tensors that then hold h and c."""
    if x.dtype == UINT8:
        return _basic(w, layer, x, starts)
    check_integer(w, layer, x)
    y, *ends = layer.outputs(x)
    state = [variable_tensor(w, end, start) for start, end in zip(starts, ends, strict=True)]
    stored = dict(layer.parameters())
    hybrid = x.dtype == FLOAT32 and _hybrid(w, layer)
    kept = _weight_tensors(layer) if hybrid else []

    def operand(gate: str, role: str) -> Tensor | None:
        parameter = stored.get(f"{gate}.{role}" if gate == "projection" else f"{gate}_gate.{role}")
        if parameter is None or parameter in kept:
            return parameter
        if x.dtype == FLOAT32:
            return as_float(w, parameter)
        if role == "bias":
            return Tensor.of(parameter.array, _bias_scale(layer, x, gate))
        return Tensor.of(parameter.array, Quantization(parameter.scale))

    operands = [
        x,
        *(operand(*role) for role in schema.LSTM_PARAMETERS),
        *state,
        *(operand(*role) for role in schema.LSTM_NORMS),
    ]
    options = {
        "activation": _ACTIVATIONS[layer.activation.name],
        "cell_clip": min(layer.cell_clip, 2.0**127),
        "projection_clip": min(layer.projection_clip, 2.0**127),
        "asymmetric": hybrid and not layer.symmetric,
    }
    w.emit(PendingOperator(_SEQUENCE, operands, [y], options, _intermediates(layer, x)))
    return [y, *state]


def _bias_scale(layer: Lstm, x: Tensor, name: str) -> Quantization:
    assert layer.scales
    if layer.projection and name == "projection":
        return Quantization(layer.projection.weights.scale * layer.scales.hidden.step)
    gate = layer.gates[name]
    return Quantization(gate.norm.scale / 1024 if gate.norm else x.scale * gate.input.scale)


def _intermediates(layer: Lstm, x: Tensor) -> list[Tensor]:
    if layer.scales is None:
        return []
    gates = [layer.gates.get(name) for name in GATES]
    steps = [gate.scale if gate and gate.norm and gate.scale else 2**-12 for gate in gates]
    sums = [Tensor((0,), INT16, Quantization(step)) for step in steps]
    return [*sums, Tensor((0,), x.dtype, layer.scales.hidden)]


def _basic(w: Emitter, layer: Lstm, x: Tensor, starts: Sequence[Tensor | None]) -> list[Tensor]:
    """The uint8 operator takes one step, and copies the new state back into its variables."""
    batch, steps, inputs = x.sizes
    if steps > limits.UNROLLED_TRIPS:
        raise w.lacks(f"uint8 LSTM over a sequence, and {steps} steps are too many to unroll")
    gates, like = [layer.gates[name] for name in JOINED_ORDER], layer.states(x)
    first = layer.forget_gate
    weights = Tensor.of(
        np.block([[gate.input.array, gate.recurrent.array] for gate in gates]),
        first.input.quantization,
    )
    bias = Tensor.of(
        np.concatenate([gate.bias.array for gate in gates]).astype(INT32),
        first.bias.quantization or Quantization(first.input.scale / 128),
    )
    h, c = (variable_tensor(w, end, start) for start, end in zip(starts, like, strict=True))
    options, ys = {"activation": schema.TANH, "kernel": schema.BASIC_KERNEL}, []
    for step in range(steps):
        outputs = [
            *(state.like(state.shape) for state in like),
            x.like((batch, inputs + layer.cells)),
            Tensor((batch, 4 * layer.cells), INT16, Quantization(2**-12)),
        ]
        w.emit(
            PendingOperator(
                "LSTM", [compose.take(w, x, 1, step), h, weights, bias, c], outputs, options
            )
        )
        ys.append(outputs[0])
    return [compose.stack(w, ys, 1), h, c]
