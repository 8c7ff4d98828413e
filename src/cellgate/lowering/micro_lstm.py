"""An integer LSTM as TFLite Micro computes it."""

from __future__ import annotations

import numpy as np

from ..arithmetic import micro
from ..arithmetic.micro_lstm import MicroInt8Lstm, MicroInt16Lstm
from ..errors import ModelError
from ..graph import Array, Tensor
from ..graph.layers import Lstm
from ..graph.tensor import INT16
from .matrix import matrix
from .recurrence import Recurrence, multiplier_constants, widths

# Weights whose magnitudes add up to no more than this keep a sum of int16 products inside int32.
_WEIGHT_BUDGET = 2**16 - 1


def lower(layer: Lstm, x: Tensor) -> Recurrence:
    assert layer.scales
    gates, constants = layer.gates, _constants(layer, x)
    inputs, recurrent = [g.input for g in gates.values()], [g.recurrent for g in gates.values()]
    clip, exponent = layer.cell_clip > 0, layer.cell_exponent
    if x.dtype == INT16:
        parts = max(int(_part_of_each(w).max()) + 1 for w in (*inputs, *recurrent))
        first, second = (matrix(INT16, _split(w, parts)) for w in (inputs, recurrent))
        constants |= {f"{name}.bias": gate.bias.array for name, gate in gates.items()}
        cell = MicroInt16Lstm(cell_clip=clip, cell_exponent=exponent, parts=parts)
        return Recurrence(cell, widths(layer), first, (second,), constants)
    biases = [gate.bias for gate in gates.values()]
    return Recurrence(
        MicroInt8Lstm(cell_clip=clip, cell_exponent=exponent),
        widths(layer),
        matrix(x.dtype, inputs, biases, source_zero=x.zero_point),
        (matrix(x.dtype, recurrent, source_zero=layer.scales.state.zero_point),),
        constants,
    )


def _constants(layer: Lstm, x: Tensor) -> dict[str, Array]:
    """Micro knows the state's scale only: y is a copy of h, whatever scale it is said to have."""
    assert layer.scales
    state, cell_step = layer.scales.state, layer.scales.cell.step
    found = {"sigmoid": micro.TABLE, "h.zero": np.array(state.zero_point, np.int32)}
    found |= multiplier_constants("h", 2**-30 / state.step) | multiplier_constants(
        "c", 2**-30 / cell_step
    )
    for name, gate in layer.gates.items():
        for role, step in (("input", x.scale), ("recurrent", state.step)):
            real = step * getattr(gate, role).scale * 2**12  # in double, unlike LiteRT
            if x.dtype == INT16 and not real < 2**7:
                raise ModelError(f"{name} gate: the {role} scales give a multiplier past 2**7")
            found |= multiplier_constants(f"{name}.{role}", real)
    if layer.cell_clip > 0:
        stored = float(np.float32(min(layer.cell_clip, 2**17)))  # as a file holds it
        limit = min(stored / cell_step, 2**15 - 1)
        found["cell_clip"] = np.array(int(limit), np.int16)
    return found


def _part_of_each(weights: Tensor) -> Array:
    """The part that each weight goes to. A row's parts are runs that stay inside the budget."""
    magnitudes = np.abs(weights.array.astype(np.int64))
    parts: Array = magnitudes.cumsum(axis=1) // (_WEIGHT_BUDGET - 127)
    return parts


def _split(matrices: list[Tensor], parts: int) -> list[Tensor]:
    """For each matrix, `parts` matrices that add up to it."""
    return [
        Tensor.of(weights.array * (_part_of_each(weights) == part))
        for weights in matrices
        for part in range(parts)
    ]
