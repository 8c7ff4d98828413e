"""An integer recurrent layer as standard operators, and the constants that those compute with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arithmetic import micro
from ..arithmetic.cell import Product
from ..arithmetic.decomposed import (
    CLAMPING,
    SQUASHING,
    DecomposedCell,
    DecomposedGru,
    DecomposedLstm,
    DecomposedRnn,
)
from ..arithmetic.fixed_point import quantize_multiplier
from ..arithmetic.functions import Activation
from ..errors import ModelError
from ..graph import Array, Quantization, Tensor
from ..graph.layers import Bounds, Dense, Gru, Lstm, Recurrent
from ..graph.tensor import INT16
from . import weighted
from .conversions import levels
from .matrix import Matrix, matrix
from .pointwise import squash_constants
from .recurrence import Recurrence, multiplier_constants, widths

Q15 = Tensor((), INT16, Quantization(2**-15))
# The multipliers from a product's sums to its gate's scale lie in this interval.
LEAST_MULTIPLIER, LARGEST_MULTIPLIER = 2.0**-17, 1 - 2.0**-15


@dataclass(frozen=True, eq=False)
class Decomposition:
    """A layer's operators, by the names that its cell uses. Tensors only describe scales."""

    cell: DecomposedCell
    products: dict[str, Dense]
    activations: dict[str, tuple[Activation, Tensor]]  # with their inputs
    clamps: dict[str, tuple[Bounds, Tensor]]  # likewise
    conversions: dict[str, tuple[Tensor, Tensor]]  # from and to


def decompose(layer: Recurrent, x: Tensor) -> Decomposition:
    """The operators of one step, which both `lower` and the .tflite writer start from."""
    states = layer.states(x.like((1, layer.input_size)))
    h, last = states[0], states[-1]
    products, activations, clamps = {}, {}, {}
    for name, gate in layer.gates.items():
        total = Tensor((), INT16, Quantization(gate.scale or 0))
        parts = {
            "input": (gate.input, gate.bias),
            "recurrent": (gate.recurrent, layer.recurrent_biases.get(name)),
        }
        for role, (weights, bias) in parts.items():
            products[f"{name}.{role}"] = Dense(
                weights=weights, bias=bias, output=total.quantization
            )
        activations[name] = layer.activation_of(name), total
        if layer.gate_clip:
            clamps[f"{name}.clip"] = (-layer.gate_clip, layer.gate_clip), total

    def result_of(name: str) -> Tensor:
        function, source = activations[name]
        return Q15 if function.name in SQUASHING else source

    kind: type[DecomposedCell]
    options: dict[str, Any]
    if isinstance(layer, Lstm):
        activations["c"] = layer.output_activation or layer.activation, last
        if layer.cell_clip:
            clamps["c.clip"] = (-layer.cell_clip, layer.cell_clip), last
        conversions = {"added": (result_of("cell"), last), "h": (result_of("c"), h)}
        options = {"output_activation": activations["c"][0].name, "cell_clip": layer.cell_clip > 0}
        kind = DecomposedLstm
    elif isinstance(layer, Gru):
        conversions = {"added": (result_of("candidate"), last), "h": (last, h)}
        kind, options = DecomposedGru, {"reset_after": layer.candidate_bias is not None}
    else:
        kind, options, conversions = DecomposedRnn, {}, {"h": (result_of("candidate"), h)}
    clamps |= {n: (CLAMPING[f.name], t) for n, (f, t) in activations.items() if f.name in CLAMPING}
    conversions = {
        name: (a, b)
        for name, (a, b) in conversions.items()
        if (a.dtype, a.quantization) != (b.dtype, b.quantization)
    }
    cell = kind(
        dtype=x.dtype.name,
        activation=layer.activation.name,
        gate_activation=layer.gate_activation.name,
        gate_clip=layer.gate_clip > 0,
        requantized=tuple(conversions),
        **options,
    )
    return Decomposition(cell, products, activations, clamps, conversions)


def hard_sigmoid_levels(function: Activation) -> tuple[int, int]:
    """The slope and the offset in Q0.15."""
    slope, offset = (min(round(n * 2**15), 2**15 - 1) for n in (function.alpha, function.beta))
    return slope, offset


def lower(layer: Recurrent, x: Tensor) -> Recurrence:
    steps, h = decompose(layer, x), layer.states(x.like((1, layer.input_size)))[0]
    numbers: dict[str, Any] = {}
    for name, (function, source) in steps.activations.items():
        if function.name == "hard_sigmoid":
            numbers[f"{name}.slope"], numbers[f"{name}.offset"] = hard_sigmoid_levels(function)
            numbers |= multiplier_constants(name, source.scale)
        elif function.name in SQUASHING:
            found = squash_constants(function.name, source.scale)
            numbers[f"{name}.multiplier"], numbers[f"{name}.shift"] = found
    for name, (bounds, source) in steps.clamps.items():
        _, numbers[f"{name}.low"], numbers[f"{name}.high"], _ = levels(source, bounds)
    for name, (source, target) in steps.conversions.items():
        if source.scale >= target.scale * 2**14:
            raise ModelError(f"the scales give {name} a multiplier past 2**14")
        numbers |= multiplier_constants(name, source.scale / target.scale)
        numbers[f"{name}.zero"], numbers[f"{name}.low"], numbers[f"{name}.high"], _ = levels(target)
    for name, product in steps.products.items():
        numbers[name] = _mantissas(name, product, x if name.endswith(".input") else h)
    constants = {name: np.asarray(value, np.int32) for name, value in numbers.items()}

    def stacked(source: Tensor, role: str, gates: Sequence[str]) -> Matrix:
        products = [steps.products[f"{gate}.{role}"] for gate in gates]
        weights, biases = [p.weights for p in products], [p.bias for p in products]
        made = matrix(source.dtype, weights, biases, source_zero=source.zero_point)
        if max(made.largest()) >= 2**31:
            raise ModelError(f"the {role} weights are so large that their sums could pass int32")
        return made

    phases = (phase for phase in steps.cell.phases if isinstance(phase, Product))
    return Recurrence(
        steps.cell,
        widths(layer),
        stacked(x, "input", steps.cell.gates),
        tuple(stacked(h, "recurrent", phase.targets) for phase in phases),
        constants | {"sigmoid": micro.TABLE},
    )


def _mantissas(name: str, product: Dense, source: Tensor) -> Array:
    """For each cell, the multiplier in Q0.31. As in the runtimes, it has 15 significant bits."""
    reals = weighted.real_multipliers(product, Tensor((), INT16, source.quantization))
    if not LEAST_MULTIPLIER <= min(reals) <= max(reals) <= LARGEST_MULTIPLIER:
        raise ModelError(f"the scales give {name} a multiplier outside [2**-17, 1)")
    mantissas, _, shifts = np.array([quantize_multiplier(real) for real in reals]).T
    rounded = np.minimum((mantissas + 2**15) >> 16, 2**15 - 1)
    return np.array(np.broadcast_to(rounded << (16 - shifts), product.weights.sizes[:1]))
