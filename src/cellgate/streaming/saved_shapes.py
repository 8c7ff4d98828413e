"""The one shape at which a saved file or an export runs."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..errors import InputError
from ..graph import Graph, Size, Tensor, binding, dims
from .stream_plan import batch_axis

Shape: TypeAlias = Sequence[int]
Shapes: TypeAlias = Mapping[str, Shape] | Sequence[Shape] | Shape | None


def sized(graph: Graph, shapes: Shapes) -> dict[str, int]:
    """A length for each free axis: as given or saved, else 1 for a batch, as exported, or 1."""
    axes = ((x, batch_axis(graph, x)) for x in graph.inputs)
    batches = {x.shape[axis] for x, axis in axes if axis is not None}
    free = (n for x in graph.inputs for n in x.shape if isinstance(n, Size))
    defaults = {repr(n): 1 if n in batches else dims.usual(n) or 1 for n in free}
    given = _by_input(graph.inputs, shapes)
    return defaults | dict(graph.calls.lengths) | binding.lengths(list(given), list(given.values()))


def _by_input(inputs: Sequence[Tensor], shapes: Any) -> dict[Tensor, tuple[int, ...]]:
    """Shapes come by name, or in the inputs' order; a lone one is the first input's."""
    named = {x.name: x for x in inputs}
    try:
        if not isinstance(shapes, Mapping):
            listed = [] if shapes is None else list(shapes)
            listed = [listed] if listed and np.isscalar(listed[0]) else listed
            shapes = dict(zip(list(named)[: len(listed)], listed, strict=True))
        lengths = {name: tuple(map(operator.index, shape)) for name, shape in shapes.items()}
    except (TypeError, ValueError):
        raise InputError(
            f"shapes needs whole numbers for the inputs {list(named)}, not {shapes}"
        ) from None
    for name, shape in lengths.items():
        if name not in named:
            raise InputError(f"shapes names {name!r}, but the model's inputs are {list(named)}")
        if min(shape, default=1) < 1:
            raise InputError(f"input {name!r} needs lengths from 1 up, not shape {list(shape)}")
    return {named[name]: shape for name, shape in lengths.items()}
