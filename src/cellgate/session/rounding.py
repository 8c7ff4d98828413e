"""Rounds the inputs of a float64 model, and refuses those that float32 is too coarse for.

`PrecisionBuilder` keeps float64 for the arithmetic that is seen to need it. A matrix product or a
norm may need it too, but only for some data, so that is measured here: the model runs a second
time with noise of one float32 step wherever it rounds. Only data that is large, or that varies
little around its level, is measured. So are integer inputs that the model casts to float64.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from ..graph import Array, Graph, GraphBuilder, Node, Tensor, rewrite
from ..graph.layers import Convert, Elementwise
from ..graph.tensor import FLOAT32, FLOAT64

# Runs the graph, or with True its `dithered` form, and leaves a stream's state as it is.
Trial = Callable[[list[Any], bool], list[Array]]

_SMALL = 8.0  # normalized data stays below this
_FLAT = 1024.0  # level over range; up to this, rounding errs by under 1e-4 of the range
_EXACT = 2.0**24  # float32 holds every integer up to this
_PRIME = 251  # an integer's remainder by this picks the sign of its noise
_LARGEST_STEP, _ENOUGH = 4096, 32  # elements
_TOLERANCE = 2e-4  # of the largest output, for a whole step; rounding errs by half a step at most
_STEP, _FREQUENCY = (
    2.0**-23,
    1e15,
)  # a sine gives the noise its sign, so that equal values stay equal


class RoundingCheck:
    """Measures again whenever an input is twice as large, or twice as flat, as any before it."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._inputs = {i: x for i, x in enumerate(inputs) if x.rounded}
        self._safe = dict.fromkeys(self._inputs, (_SMALL, _FLAT))
        self._passed = dict.fromkeys(self._inputs, 0)
        self._previous: dict[int, Array] = {}
        # A plan takes these inputs unrounded, so its shortcut would pass the check by.
        self.sees_every_call = any(x.dtype != FLOAT32 for x in self._inputs.values())

    def __call__(self, values: Sequence[Any], trial: Trial) -> Sequence[Any]:
        """The values in the types of the graph's inputs."""
        if not self._inputs:
            return values
        given = {i: values[i] for i in self._inputs if type(values[i]) is np.ndarray}
        rounded = list(values)
        with np.errstate(all="ignore"):
            for i, x in given.items():
                rounded[i] = x.astype(self._inputs[i].dtype, copy=False)
            for i, x in given.items():
                if x.size and (x.dtype == FLOAT64 or x.dtype.kind in "iu"):
                    self._check(i, x.astype(FLOAT64, copy=False), rounded, trial)
        return rounded

    def _check(self, i: int, x: Array, rounded: list[Any], trial: Trial) -> None:
        # One step of a stream has no range by itself, so it is seen beside the step before.
        previous = self._previous.get(i, x)
        seen = np.concatenate([x, previous]) if x.ndim and previous.shape == x.shape else x
        self._previous[i] = x.copy() if x.size <= _LARGEST_STEP else np.empty(())
        peak, flatness = np.fmax.reduce(np.abs(x), None), _flatness(x) or _flatness(seen)
        safe_peak, safe_flatness = self._safe[i]
        if not (peak > safe_peak or flatness > safe_flatness):
            return
        moved, in_graph = list(rounded), self._inputs[i].dtype != FLOAT32
        if not in_graph:
            moved[i] = (x + x * (_STEP * np.sign(np.sin(x * _FREQUENCY)))).astype(FLOAT32)
        if any(map(_differ, trial(rounded, False), trial(moved, in_graph))):
            kind = "float64" if self._inputs[i].dtype.kind == "f" else "cast to float64"
            raise InputError(
                f"input {self._inputs[i].name!r} is {kind} with values up to {peak:.3g}, where "
                f"float32 has steps of {np.spacing(np.float32(peak)):.3g}, which are too "
                "coarse for this model: subtract an offset from the values first. Products, "
                "norms and recurrent layers are computed in float32"
            )
        # The noise of a few values can cancel, so a harmless level is trusted only after several.
        self._passed[i] += x.size
        if self._passed[i] >= _ENOUGH:
            self._safe[i], self._passed[i] = (
                (max(safe_peak, 2 * peak), max(safe_flatness, 2 * flatness)),
                0,
            )


def dithered(graph: Graph) -> Graph:
    """The graph with noise of one float32 step wherever it rounds what its source does not."""
    rounded = graph.rounded_types

    def rule(b: GraphBuilder, node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor] | None:
        x = inputs[0] if isinstance(node.layer, Convert) else None
        if x is None or x.dtype not in rounded or node.outputs[0].dtype != FLOAT32:
            return None

        def apply(function: str, *operands: Tensor) -> Tensor:
            return b.one(Elementwise(function=function), *operands, name=f"{node.name} noise")

        def converted(values: Tensor) -> Tensor:
            return b.one(node.layer, values, name=node.name)

        def noisy(values: Tensor, phase: Tensor) -> Tensor:
            step = Tensor.exactly(np.array(_STEP, values.dtype))
            share = apply("multiply", apply("sign", apply("sin", phase)), step)
            return apply("add", values, apply("multiply", values, share))

        if x.dtype == FLOAT64:
            return [converted(noisy(x, apply("multiply", x, Tensor.exactly(_FREQUENCY))))]
        # Integers need no float64 here, which a GPU would lack.
        y, digits = converted(x), apply("remainder", x, Tensor.of(np.array(_PRIME, x.dtype)))
        phase = apply("multiply", converted(digits), converted(digits))
        inexact = apply("greater", apply("abs", y), Tensor.of(_EXACT))
        return [apply("where", inexact, noisy(y, phase), y)]

    return rewrite(graph, rule)


def _flatness(x: Array) -> float:
    """The largest level over range of any channel that varies, with channels first or last."""
    found = 0.0
    for kept in {1, x.ndim - 1} if x.ndim > 2 else {x.ndim - 1 or -1, -1}:
        others = tuple(axis for axis in range(x.ndim) if axis != kept)
        high, low = np.fmax.reduce(x, others), np.fmin.reduce(x, others)
        found = np.fmax.reduce(np.abs(high) / (high - low), None, initial=found, where=high > low)
    return float(found)


def _differ(a: Array, b: Array) -> bool:
    if a.shape != b.shape:
        return True
    finite = np.isfinite(a)
    a, b = a[finite].astype(float), b[finite].astype(float)
    return bool(np.abs(a - b).max(initial=0) > _TOLERANCE * np.abs(a).max(initial=0))
