"""The multipliers, zero points and clips of an int8 LSTM.

Which steps are rounded to float32 matters: in double, about one random layer in 25 changes.
"""

from __future__ import annotations

import numpy as np

from ..arithmetic import fixed_point
from ..arithmetic.lstm import LstmCell
from ..arithmetic.primitives import Multiplier, multiplier_kind
from ..errors import ModelError
from ..graph import Array, Tensor, dims
from ..graph.layers import Lstm
from ..graph.tensor import INT8, UINT8
from .lstm_faults import short_peephole
from .recurrence import Recurrence, multiplier_constants


def constants(layer: Lstm, x: Tensor) -> dict[str, Array]:
    """The constants that `Int8Lstm` reads, by name."""
    assert layer.scales
    found = _output_constants(layer)
    for name, gate in layer.gates.items():
        sum_scale = _f32(gate.scale or 0) if gate.norm else 2**-12
        found |= multiplier_constants(f"{name}.input", _ratio(gate.input.scale, x.scale, sum_scale))
        recurrent = _ratio(gate.recurrent.scale, layer.scales.state.step, sum_scale)
        found |= multiplier_constants(f"{name}.recurrent", recurrent)
        if gate.peephole:
            real = _f32(2.0**layer.cell_exponent * gate.peephole.scale / sum_scale)
            found |= multiplier_constants(f"{name}.peephole", real)
            weights, away = _peephole(layer, x, gate.peephole.array.astype(np.int32))
            found[f"{name}.peephole"] = weights
            found[f"{name}.ties"] = -(away & (found[f"{name}.peephole.right"] > 0)).astype(np.int32)
        if gate.norm:
            if gate.norm.scale >= 2**18:
                raise ModelError(f"{name} gate: the scale of the layer norm weights is past 2**18")
            found |= multiplier_constants(
                f"{name}.norm", fixed_point.norm_multiplier(gate.norm.scale)
            )
            found[f"{name}.norm"], found[f"{name}.bias"] = gate.norm.array, gate.bias.array
            found[f"{name}.guard"] = _number(fixed_point.variance_guard(gate.norm.scale))
            found["cells"] = _number(layer.cells)
    if limit := int(min(_ratio(layer.cell_clip, 1, layer.scales.cell.step), 32767)):
        found["cell_clip"] = np.array(limit, np.int16)
    return found


def multiplier_kinds(recurrence: Recurrence) -> dict[str, type[Multiplier]]:
    """For each multiplier of an 8-bit LSTM, the cheapest class that its operands' bounds allow.

    All gates get the same class, so that more layers share a kernel.
    """
    eight_bits = recurrence.input.form.source in (INT8, UINT8)
    if not (eight_bits and isinstance(recurrence.cell, LstmCell)):
        return {}
    gates, constants = recurrence.cell.gates, recurrence.constants
    inputs, recurrent, *projection = (m.largest() for m in (recurrence.input, *recurrence.matrices))
    hidden = 32767 * 32768  # a gate times a tanh
    groups = [
        {"gates": max(inputs) + max(recurrent)},
        {f"{gate}.input": n for gate, n in zip(gates, inputs, strict=True)}
        | {f"{gate}.recurrent": n for gate, n in zip(gates, recurrent, strict=True)},
        {f"{gate}.norm": fixed_point.USUAL_NORMALIZED for gate in gates},
        {"hidden": hidden},
        dict.fromkeys(("h", "y"), projection[0][0] if projection else hidden),
    ]
    kinds: dict[str, type[Multiplier]] = {}
    for bounds in groups:
        found = {
            name: multiplier_kind(
                Multiplier(*(int(constants[f"{name}.{part}"]) for part in Multiplier._fields)), n
            )
            for name, n in bounds.items()
            if f"{name}.mantissa" in constants
        }
        widest = min(found.values(), key=lambda kind: len(kind.mro()), default=Multiplier)
        kinds |= dict.fromkeys(found, widest)
    return kinds


def _peephole(layer: Lstm, x: Tensor, weights: Array) -> tuple[Array, Array]:
    """Each cell's peephole weight, and whether its product rounds ties away from zero.

    LiteRT rounds so in the cells after the last whole vector of 16.
    """
    width = layer.cells
    index: Array = np.arange(width)
    if layer.match == "litert" and short_peephole(layer):
        # LiteRT walks the rows that it runs together as one array, `outputs` cells at a time.
        rows = dims.known(layer.batch(x)) if x.rank == 2 or layer.time_major else 1
        width, flat = layer.output_size, np.arange(rows * layer.cells).reshape(rows, layer.cells)
        index = flat % width
        weights = np.where(flat < rows * width, weights[index], 0)
    return weights, index >= width // 16 * 16


def _output_constants(layer: Lstm) -> dict[str, Array]:
    """The constants for h, and for y and the projection's input if those have their own scales."""
    scales, faulty = layer.scales, layer.match is not None
    assert scales
    wanted = {"h": scales.hidden if faulty and not layer.projection else scales.state}
    if scales.output != scales.state and not faulty:
        wanted["y"] = scales.output
    found: dict[str, Array] = {}
    for name, scale in wanted.items():
        zero = scale.zero_point
        found[f"{name}.zero"] = _number(zero)
        if layer.projection is None:
            found |= multiplier_constants(name, _f32(2**-30 / scale.step))
            continue
        found |= multiplier_constants(
            name, _ratio(layer.projection.weights.scale, scales.hidden.step, scale.step)
        )
        centre, step = (0, scales.output.step) if faulty else (zero, scale.step)
        limit = int(min(_ratio(layer.projection_clip, 1, step), 127 + abs(centre))) or 255
        found[f"{name}.low"] = _number(max(centre - limit, -128))
        found[f"{name}.high"] = _number(min(centre + limit, 127))
    if layer.projection:
        found |= multiplier_constants("hidden", _f32(2**-30 / scales.hidden.step))
        found["hidden.zero"] = _number(scales.hidden.zero_point * (-1 if faulty else 1))
    return found


def _f32(value: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(value))


def _ratio(a: float, b: float, c: float) -> float:
    """a * b / c in float32."""
    return _f32(_f32(_f32(a) * b) / c) if c else float("inf")


def _number(value: int) -> Array:
    return np.array(value, np.int32)
