"""The recipe for the LSTM that runtimes have a fused kernel for: int8, 16x8, uint8 and hybrid."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...graph import Array, DType, Quantization, Tensor
from ...graph.layers import Gate, Lstm, LstmScales, Projection, Recurrent
from ...graph.layers.lstm import UINT8_CELL, UINT8_STATE
from ...graph.tensor import INT8, INT16, INT32, UINT8
from ..config import Scheme
from ..rounding import Columns, finest_step, int8_matrix, integer_bias, per_tensor, round_weights
from ..statistics import CellStatistics, Moments, Spread
from ..storage import Storage
from .lstm import DEFAULT_CELL_PEAK, LstmRecipe
from .recipe import with_gates
from .saturation import desaturated

LARGEST_CELL = 64.0  # LiteRT has a tanh only for cell ranges that are a power of two from 1 to this
DEFAULT_C = Storage(INT16, Quantization(DEFAULT_CELL_PEAK / 2**15))
UINT8_H, UINT8_C = Storage(UINT8, UINT8_STATE), Storage(INT16, UINT8_CELL)  # x is stored as h is
_UNEVEN = 2.5  # the step of one shared scale, over the typical step that a row needs


class FusedLstmRecipe(LstmRecipe):
    row_scales = False

    @property
    def has_its_activations(self) -> bool:
        """Whether the layer has the fused kernel's sigmoid and tanh, and no gate clip that counts.

        An integer gate's sum saturates at 8, so a wider clip changes nothing.
        """
        layer = self.layer.replace(gate_clip=0.0) if self.layer.gate_clip >= 8 else self.layer
        return layer.has_standard_activations

    @property
    def dynamic_row_scales(self) -> bool:
        """LiteRT's hybrid kernel has one scale for each matrix, which suits all but uneven rows."""
        gates = self.layer.gates.values()
        peaks = [np.abs(w.real()).max(1) for gate in gates for w in (gate.input, gate.recurrent)]
        return any(rows.max() > _UNEVEN * np.sqrt(np.square(rows).mean()) for rows in peaks)

    def objection(self, scheme: Scheme) -> str | None:
        extra = _extras(self.layer)
        return f"TFLite Micro's 16x8 LSTM has no {extra}" if extra and scheme == "int16" else None

    def uint8_objection(self, source: Spread, seen: CellStatistics) -> str | None:
        """The uint8 LSTM's ranges are fixed."""
        if extra := _extras(self.layer):
            return f"the uint8 LSTM has no {extra}"
        low, high = source.extremes
        if max(-low, high) > 1:
            return f"its input spans {low:.3g} to {high:.3g}, and the uint8 LSTM's -1 to 1"
        if (peak := seen.cell_peak) > UINT8_C.reach:
            return f"its cell reaches {peak:.3g}, and the uint8 LSTM's {UINT8_C.reach:g}"
        if 0 < self.layer.cell_clip <= seen.cell_peak * 1.001:
            return "the uint8 LSTM has no cell clip"
        return None

    def output_storage(self, low: float, high: float, dtype: DType) -> Storage:
        """With a projection clip it is symmetric, since LiteRT's clip ignores the zero point."""
        clipped = bool(self.layer.projection and self.layer.projection_clip)
        return Storage.spanning(low, high, dtype, symmetric=clipped)

    def cell_storage(self, peak: float) -> Storage:
        reach = min(2.0 ** math.ceil(math.log2(max(peak, 1.0))), LARGEST_CELL)
        return Storage(INT16, Quantization(reach / 2**15))

    def prepared(self, seen: CellStatistics) -> Recurrent:
        return desaturated(self.layer, seen.rows)

    def in_integers(
        self,
        source: Storage,
        results: Sequence[Storage],
        moments: Moments | None,
        seen: CellStatistics,
    ) -> Recurrent:
        if source.dtype == UINT8:
            return _unsigned(self.layer, source, moments)
        _, state, cell = results
        return _signed(self.layer, source, state, self.cell_storage(cell.reach), moments, seen)

    def with_int8_weights(self, moments: Moments | None, input_too: bool) -> Recurrent:
        """LiteRT's hybrid kernel wants the peepholes and the projection in int8 too."""
        layer = super().with_int8_weights(moments if self.absorbs_offsets else None, input_too)
        gates = {
            name: gate.replace(peephole=gate.peephole and int8_matrix(gate.peephole))
            for name, gate in layer.gates.items()
        }
        projection = self.layer.projection
        projection = projection and projection.replace(weights=int8_matrix(projection.weights))
        return with_gates(layer, gates).replace(projection=projection)


def _extras(layer: Lstm) -> str:
    """What the layer has that only the int8 and float LSTMs can do."""
    parts = {
        "peephole": layer.forget_gate.peephole,
        "layer norm": layer.forget_gate.norm,
        "projection": layer.projection,
    }
    return " and no ".join(name for name, part in parts.items() if part)


def _signed(
    layer: Lstm,
    source: Storage,
    state: Storage,
    cell: Storage,
    moments: Moments | None,
    seen: CellStatistics,
) -> Lstm:
    """The int8 LSTM, or with an int16 source the 16x8 one."""
    layer = _uncoupled(layer) if source.dtype == INT16 else layer
    gates, normed = list(layer.gates.values()), layer.forget_gate.norm is not None
    inputs = np.stack([gate.input.real() for gate in gates])
    recurrents = np.stack([gate.recurrent.real() for gate in gates])
    biases = np.stack([gate.bias.real() for gate in gates])
    finest = finest_step(np.abs(biases).max(1), source)
    if normed:
        # Layer norm removes what all the cells share, and its bias comes too late to correct any.
        inputs, recurrents = (w - w.mean(1, keepdims=True) for w in (inputs, recurrents))
        moments = moments and moments.about_zero()
    rounded = round_weights(
        [Columns(inputs[None], 0.0 if normed else finest), Columns(recurrents[None])], moments
    )
    made = {}
    for i, (name, gate) in enumerate(layer.gates.items()):
        w, r = (
            Tensor.of(values[0, i], Quantization(steps[0, i]))
            for values, steps in zip(rounded.values, rounded.steps, strict=True)
        )
        bias = integer_bias(biases[i] + rounded.shift[0, i], w.scale, source)
        new = Gate(
            input=w, recurrent=r, bias=bias, peephole=gate.peephole and _int16(gate.peephole)
        )
        made[f"{name}_gate"] = _with_norm(new, gate, source, state, cell) if normed else new
    hidden = state
    if layer.projection:  # LiteRT gets a hidden zero point wrong, so there is none
        hidden = Storage.spanning(*seen.hidden.extremes, INT8, symmetric=True)
        layer = layer.replace(projection=_projection(layer.projection, hidden, seen.hidden_moments))
    scales = LstmScales(state=state.scale, cell=cell.scale, hidden=hidden.scale, output=state.scale)
    return layer.replace(**made, scales=scales, gate_clip=0.0)


def _unsigned(layer: Lstm, source: Storage, moments: Moments | None) -> Lstm:
    """The uint8 LSTM: all its weights share one scale."""
    layer = _uncoupled(layer)
    gates = layer.gates
    weights = np.vstack([np.hstack([g.input.real(), g.recurrent.real()]) for g in gates.values()])
    bias = np.concatenate([gate.bias.real() for gate in gates.values()])
    signed, stored_bias = per_tensor(weights, bias, source, moments)
    stored = (signed.array.astype(INT16) + 128).astype(UINT8)
    return Lstm.from_joined(
        Tensor.of(stored, Quantization(signed.scale, 128)),
        stored_bias,
        list(gates),
        time_major=layer.time_major,
        reverse=layer.reverse,
        hold_output=layer.hold_output,
        stateful=layer.stateful,
        variable_tensors=layer.variable_tensors,
    )


def _uncoupled(layer: Lstm) -> Lstm:
    """Give a CIFG layer an input gate of its own, using 1 - sigmoid(a) = sigmoid(-a)."""
    opposite = layer.forget_gate.map_parameters(lambda w: Tensor.of(-w.real()))
    return layer.replace(input_gate=layer.input_gate or opposite)


def _int16(vector: Tensor, least: float = 2**-10) -> Tensor:
    peak = max(float(np.abs(vector.real()).max()), least)
    return Storage.spanning(-peak, peak, INT16).constant(vector.real())


def _with_norm(new: Gate, old: Gate, source: Storage, state: Storage, cell: Storage) -> Gate:
    """Add the float gate's layer norm. The sum's scale holds the largest possible terms."""
    assert old.norm
    peaks: Array = np.abs(new.input.real()).sum(1) * source.reach
    peaks += np.abs(new.recurrent.real()).sum(1) * state.reach
    if new.peephole:
        peaks += np.abs(new.peephole.real()) * cell.reach
    # The bias is stored at 1/1024 of the weights' scale, and must fit beside their product.
    norm = _int16(old.norm, max(float(np.abs(old.bias.real()).max()) / 16, 2**-10))
    bias = Storage(INT32, Quantization(norm.scale / 1024)).constant(old.bias.real())
    return new.replace(norm=norm, bias=bias, scale=float(np.float32((peaks.max() or 1) / 32767)))


def _projection(projection: Projection, hidden: Storage, moments: Moments | None) -> Projection:
    weights = projection.weights.real()
    bias = projection.bias.real() if projection.bias else np.zeros(len(weights))
    matrix, stored_bias = per_tensor(weights, bias, hidden, moments)
    return Projection(weights=matrix, bias=stored_bias)
