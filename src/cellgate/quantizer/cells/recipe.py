"""What the quantizer asks about a recurrent layer, and the answers that most cells share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np

from ...arithmetic.functions import Activation
from ...graph import Array, DType, Quantization, Tensor
from ...graph.layers import Gate, Recurrent
from ..config import Scheme
from ..rounding import Columns, Rounded, round_weights
from ..statistics import CellStatistics, Moments, Spread
from ..storage import Content, Storage

R = TypeVar("R", bound=Recurrent)
_WITHIN_ONE = ("tanh", "sigmoid", "hard_sigmoid", "relu_n1_to_1", "softsign")


class RoundedGate(NamedTuple):
    """A gate's int8 weights, and what to add to its biases to cancel their mean error."""

    input: Tensor
    recurrent: Tensor
    shift: Array
    recurrent_shift: Array


class Recipe(ABC):
    """Describes one float layer, and makes its integer forms."""

    row_scales: ClassVar[bool] = True  # each row of weights has a scale, and not each matrix
    has_cell: ClassVar[bool] = False  # its last state is a cell state, which is not its output

    def __init__(self, layer: Recurrent) -> None:
        self.layer = layer

    @property
    def input_weights(self) -> Array:
        """[gates, cells, inputs]"""
        return np.stack([gate.input.real() for gate in self.layer.gates.values()])

    @property
    def dynamic_row_scales(self) -> bool:
        """As `row_scales`, in dynamic quantization."""
        return True

    @abstractmethod
    def objection(self, scheme: Scheme) -> str | None:
        """Why the layer has no full-integer form in this scheme."""

    def uint8_objection(self, source: Spread, seen: CellStatistics) -> str | None:
        """Why the layer has no uint8 form."""
        return "only an LSTM with sigmoid and tanh has a uint8 form"

    @abstractmethod
    def state_contents(self, output: Content) -> tuple[Content, ...]:
        """How each of the float layer's states is kept, given how its output is."""

    @property
    def has_bounded_output(self) -> bool:
        """Whether h stays within ±1 if it starts there."""
        return within_one(self.layer.activation)

    @property
    def absorbs_offsets(self) -> bool:
        """Whether the biases can make up for a constant that is added to the input."""
        return True

    @property
    def has_squashed_cell(self) -> bool:
        """Whether it has a cell state that is only seen through tanh, and so may be clipped."""
        return False

    def before_projection(self) -> Recurrent | None:
        """If h is projected, a layer from x and h side by side to the value before that."""
        return None

    def output_storage(self, low: float, high: float, dtype: DType) -> Storage:
        """The storage of an h that has to span this interval."""
        return Storage.spanning(low, high, dtype)

    def cell_peak(self, seen: CellStatistics, limit: float) -> float:
        """If it `has_cell`, the magnitude to hold. `limit` applies only to a squashed cell."""
        raise NotImplementedError

    def cell_storage(self, peak: float) -> Storage:
        """If it `has_cell`, the storage for a cell state of this magnitude."""
        raise NotImplementedError

    def prepared(self, seen: CellStatistics) -> Recurrent:
        """A float layer that computes nearly the same, and that loses less in integers."""
        return self.layer

    @abstractmethod
    def in_integers(
        self,
        source: Storage,
        results: Sequence[Storage],
        moments: Moments | None,
        seen: CellStatistics,
    ) -> Recurrent:
        """The full-integer layer, given the storage of x, and of y and each state in `results`.

        `moments` are those of x and h side by side. The new layer's last states are the float
        layer's, and it may have a rounded copy of h before them.
        """

    def with_int8_weights(self, moments: Moments | None, input_too: bool) -> Recurrent:
        """The layer for dynamic quantization. Unless `input_too`, its input weights stay float."""
        layer, gates = self.layer, {}
        rounded = self._rounded(moments, by_row=self.dynamic_row_scales, joint=input_too)
        for name, gate in layer.gates.items():
            w, r, shift, recurrent_shift = rounded[name]
            if not input_too:
                w, shift = gate.input, np.zeros_like(shift)
            if not layer.recurrent_biases.get(name):
                shift = shift + recurrent_shift
            gates[name] = gate.replace(input=w, recurrent=r, bias=gate.bias.real() + shift)
        biases = {
            f"{name}_bias": bias.real() + rounded[name].recurrent_shift
            for name, bias in layer.recurrent_biases.items()
            if bias
        }
        return with_gates(layer, gates).replace(**biases)

    @property
    def _reset_gates(self) -> tuple[str, ...]:
        """The gates in which the recurrent product is not simply added to the input's."""
        return ()

    def _rounded(
        self,
        moments: Moments | None,
        finest: Mapping[str, tuple[Array, Array]] | None = None,
        *,
        by_row: bool = True,
        joint: bool = True,
    ) -> dict[str, RoundedGate]:
        """Round the weights of every gate.

        `finest` has, for each gate, the least scales of its input and its recurrent weights. With
        `joint`, an error in one product is made up for in the other, wherever the two are added.
        """
        layer, found = self.layer, {}
        count = layer.cells if by_row else 1  # of scales in a matrix

        def part(names: Sequence[str], side: int) -> Columns:
            gates = [layer.gates[name] for name in names]
            weights = np.stack([(gate.input, gate.recurrent)[side].real() for gate in gates])
            least = np.concatenate([finest[name][side] for name in names]) if finest else 0.0
            return Columns(weights.reshape(1, len(names) * count, -1, weights.shape[-1]), least)

        def matrix(rounded: Rounded, part: int, gate: int) -> Tensor:
            rows = slice(gate * count, (gate + 1) * count)
            values = rounded.values[part][0, rows].reshape(layer.cells, -1)
            return Tensor.of(values, Quantization(tuple(rounded.steps[part][0, rows].tolist())))

        if added := [name for name in layer.gates if joint and name not in self._reset_gates]:
            both = round_weights([part(added, 0), part(added, 1)], moments)
            for i, shift in enumerate(both.shift.reshape(len(added), -1)):
                found[added[i]] = RoundedGate(
                    matrix(both, 0, i), matrix(both, 1, i), shift, 0 * shift
                )
        columns = np.split(np.arange(layer.input_size + layer.output_size), [layer.input_size])
        for name in [name for name in layer.gates if name not in added]:
            of_x, of_h = (moments and moments.taken(own) for own in columns)
            if of_h and name in self._reset_gates and not layer.recurrent_biases.get(name):
                of_h = of_h.about_zero()  # no bias can take up the mean
            w, r = round_weights([part([name], 0)], of_x), round_weights([part([name], 1)], of_h)
            found[name] = RoundedGate(
                matrix(w, 0, 0), matrix(r, 0, 0), w.shift.ravel(), r.shift.ravel()
            )
        return found


def within_one(function: Activation) -> bool:
    """Whether an activation's results lie within ±1."""
    return function.name in _WITHIN_ONE


def with_gates(layer: R, gates: Mapping[str, Gate]) -> R:
    return layer.replace(**{f"{name}_gate": gate for name, gate in gates.items()})
