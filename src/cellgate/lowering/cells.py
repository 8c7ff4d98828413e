"""Chooses the cell of a recurrent layer, and gives it its matrices and constants."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ..arithmetic.cell import Cell, Product
from ..arithmetic.gru import GruCell
from ..arithmetic.lstm import FloatLstm, Int8Lstm, Uint8Lstm
from ..arithmetic.rnn import RnnCell
from ..graph import Array, Tensor
from ..graph.layers import Gru, Lstm, Recurrent
from ..graph.layers.recurrent import SingleState
from ..graph.tensor import FLOAT32, INT8, INT16, UINT8
from . import decomposed, int8_lstm, lstm_faults, micro_lstm
from .matrix import Matrix, matrix
from .recurrence import CustomRecurrent, Recurrence, multiplier_constants, widths


def lower(layer: Recurrent, x: Tensor) -> Recurrence:
    """The cell, matrices and constants of any recurrent layer, for an input of this type."""
    if isinstance(layer, CustomRecurrent):
        return layer.recurrence
    if layer.decomposed:
        return decomposed.lower(layer, x)
    if isinstance(layer, SingleState):
        return _float_gru_or_rnn(layer)
    assert isinstance(layer, Lstm)
    if x.dtype == INT16 or (x.dtype == INT8 and layer.match == "micro"):
        return micro_lstm.lower(layer, x)
    return {FLOAT32: _float_lstm, INT8: _int8_lstm, UINT8: _uint8_lstm}[x.dtype](layer, x)


def _float_clips(layer: Recurrent) -> dict[str, Array]:
    clips = {name: value for name, value in vars(layer).items() if name.endswith("_clip")}
    return {name: np.array(value, np.float32) for name, value in clips.items() if value}


def _float_gru_or_rnn(layer: SingleState) -> Recurrence:
    cell: Cell = RnnCell(activation=layer.activation, gate_clip=layer.gate_clip > 0)
    if isinstance(layer, Gru):
        cell = GruCell(
            reset_after=layer.candidate_bias is not None,
            activation=layer.activation,
            gate_activation=layer.gate_activation,
            gate_clip=layer.gate_clip > 0,
        )
    make, gates = partial(matrix, FLOAT32, symmetric=layer.symmetric), layer.gates
    inputs = make([gate.input for gate in gates.values()], [gate.bias for gate in gates.values()])
    targets = (phase.targets for phase in cell.phases if isinstance(phase, Product))
    matrices = tuple(
        make(
            [gates[name].recurrent for name in names], list(map(layer.recurrent_biases.get, names))
        )
        for names in targets
    )
    return Recurrence(cell, widths(layer), inputs, matrices, _float_clips(layer))


def _structure(layer: Lstm) -> dict[str, Any]:
    return {
        "coupled": layer.input_gate is None,
        "peephole": layer.forget_gate.peephole is not None,
        "norm": layer.forget_gate.norm is not None,
        "projection": layer.projection is not None,
    }


def _matrices(layer: Lstm, x: Tensor, state_zero: int = 0, hidden_zero: int = 0) -> list[Matrix]:
    """The input matrix, the recurrent matrix and any projection."""
    make = partial(matrix, x.dtype, symmetric=layer.symmetric, ignore_weight_zero=x.dtype == INT8)
    gates = layer.gates.values()
    biases = [None if gate.norm else gate.bias for gate in gates]  # layer norm comes before them
    matrices = [
        make([gate.input for gate in gates], biases, source_zero=x.zero_point),
        make([gate.recurrent for gate in gates], source_zero=state_zero),
    ]
    if projection := layer.projection:
        matrices.append(make([projection.weights], [projection.bias], source_zero=hidden_zero))
    return matrices


def _float_lstm(layer: Lstm, x: Tensor) -> Recurrence:
    cell = FloatLstm(
        **_structure(layer),
        activation=layer.activation,
        gate_activation=layer.gate_activation,
        output_activation=layer.output_activation or layer.activation,
        cell_clip=layer.cell_clip > 0,
        gate_clip=layer.gate_clip > 0,
        projection_clip=layer.projection_clip > 0,
    )
    constants: dict[str, Array] = _float_clips(layer)
    for name, gate in layer.gates.items():
        if gate.peephole:
            constants[f"{name}.peephole"] = gate.peephole.real()
        if gate.norm:
            constants |= {f"{name}.norm": gate.norm.real(), f"{name}.bias": gate.bias.real()}
            constants["cells"] = np.array(layer.cells, np.float32)
    first, *rest = _matrices(layer, x)
    return Recurrence(cell, widths(layer), first, tuple(rest), constants)


def _int8_lstm(layer: Lstm, x: Tensor) -> Recurrence:
    assert layer.scales
    constants = int8_lstm.constants(layer, x)
    cell = Int8Lstm(
        **_structure(layer),
        cell_clip="cell_clip" in constants,
        cell_exponent=layer.cell_exponent,
        separate_output="y.zero" in constants,
        stale_tanh=lstm_faults.stale_tanh(layer),
    )
    hidden_zero = int(constants.get("hidden.zero", 0))
    first, *rest = _matrices(layer, x, layer.scales.state.zero_point, hidden_zero)
    return Recurrence(cell, widths(layer), first, tuple(rest), constants)


def _uint8_lstm(layer: Lstm, x: Tensor) -> Recurrence:
    gate = layer.forget_gate
    scale = gate.bias.scale if gate.bias.quantization else gate.input.scale / 128
    first, *rest = _matrices(layer, x, 128)
    constants = multiplier_constants("gates", 4096 * scale)
    return Recurrence(Uint8Lstm(), widths(layer), first, tuple(rest), constants)
