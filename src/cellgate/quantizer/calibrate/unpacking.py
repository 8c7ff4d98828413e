"""Takes single samples out of the many forms in which people keep their data."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ...errors import InputError
from ...graph import Array, Graph, Size, Tensor, dims
from ...graph.layers import Recurrent
from ...session import arrays
from ...streaming import batch_axis

Sample: TypeAlias = tuple[Array, ...]  # one array for each input that is not carried


def shapes_of(sample: Sample) -> tuple[tuple[int, ...], ...]:
    return tuple(array.shape for array in sample)


class Stacks(list[Array]):
    """Arrays that each hold several samples, for samples of more than one shape."""


def one_by_one(
    graph: Graph, given: Any, inputs: Sequence[Tensor], streaming: bool
) -> Iterable[Any]:
    """The user's `samples` as an iterable of items for `as_samples`.

    They may be such an iterable already, an array of all samples for each input, or a generator
    function, which is what TensorFlow's converter takes as a representative data set.
    """
    if isinstance(given, Stacks):
        return [sample for stack in given for sample in one_by_one(graph, stack, inputs, streaming)]
    if isinstance(given, np.ndarray) and given.dtype == object and given.ndim == 1:
        return list(given)  # which is how NumPy holds samples of different lengths
    several = isinstance(given, tuple | list) and len(given) == len(inputs) > 1
    if _is_array(given) or isinstance(given, Mapping) or (several and all(map(_is_array, given))):
        return unstacked(graph, _by_input(given, inputs), streaming)
    if inspect.isgeneratorfunction(given):
        given = given()
    # A PyTorch data set has only the older way of being iterable.
    iterable = isinstance(given, Iterable) or hasattr(given, "__getitem__")
    if not iterable or isinstance(given, str | bytes):
        raise InputError(f"samples need to be an iterable of inputs, not {type(given).__name__}")
    samples: Iterable[Any] = given
    return samples


def as_samples(graph: Graph, given: Any, inputs: Sequence[Tensor], streaming: bool) -> list[Sample]:
    """The samples in one item, which may have labels, lack the batch axis, or be a larger batch."""
    whole = {x: _batched(graph, x, array) for x, array in _by_input(given, inputs).items()}
    fit = not any(dims.shapes_differ(x.shape, array.shape) for x, array in whole.items())
    if fit or streaming or any(x.rank != array.ndim for x, array in whole.items()):
        return [tuple(whole.values())]
    return unstacked(graph, whole, streaming)


def unstacked(graph: Graph, whole: Mapping[Tensor, Array], streaming: bool) -> list[Sample]:
    """Split arrays that hold many samples. An array that holds only one goes with each of them."""
    columns = _rows(graph, whole, streaming) or [_split(a, x) for x, a in whole.items()]
    counts = {len(column) for column in columns} - {1} or {1}
    if len(counts) > 1:
        found = ", ".join(f"{x.name!r} {len(c)}" for x, c in zip(whole, columns, strict=True))
        raise InputError(f"the inputs have different numbers of samples: {found}")
    (count,) = counts
    return list(zip(*(c * count if len(c) == 1 else c for c in columns), strict=True))


def _is_array(given: Any) -> bool:
    return hasattr(given, "__array__")


def _by_input(given: Any, inputs: Sequence[Tensor]) -> dict[Tensor, Array]:
    values = zip(inputs, arrays.in_order(_without_labels(given, inputs), inputs), strict=True)
    return {x: arrays.clean(value, x) for x, value in values}


def _without_labels(given: Any, inputs: Sequence[Tensor]) -> Any:
    """Training data comes as (inputs, labels), (*inputs, labels), or a dict with further keys."""
    if isinstance(given, Mapping):
        named = all(x.name in given for x in inputs)
        return {x.name: given[x.name] for x in inputs} if named else given
    if not isinstance(given, tuple | list) or len(given) < 2 or not inputs:
        return given
    first = given[0]
    if isinstance(first, Mapping):
        return _without_labels(first, inputs)
    if isinstance(first, tuple | list) and len(first) == len(inputs) > 1:
        return tuple(first) if all(map(_is_array, first)) else given
    if not _is_array(first) or len(given) <= len(inputs):
        return given
    # Arrays of one shape that each lack an axis are the rows of one input.
    shapes = {getattr(item, "shape", None) for item in given}
    rows = isinstance(given, list) and len(shapes) == 1 and np.ndim(first) < inputs[0].rank
    return given if rows else tuple(given[: len(inputs)])


def _batched(graph: Graph, x: Tensor, array: Array) -> Array:
    """Add a batch axis of length 1, if that is all that the array lacks."""
    if array.ndim != x.rank - 1:
        return array
    batch = np.expand_dims(array, batch_axis(graph, x) or 0)
    return array if dims.shapes_differ(x.shape, batch.shape) else batch


def _rows(graph: Graph, whole: Mapping[Tensor, Array], streaming: bool) -> list[list[Array]]:
    """Cut arrays that the model would take as one large batch into batches of one, if it would.

    A first axis of steps is cut only for a stream, which joins them again.
    """
    first = next((x.shape[0] for x in whole if x.shape), 0)
    if not isinstance(first, Size) or any(x.rank != array.ndim for x, array in whole.items()):
        return []
    steps = (n.layer.steps(n.operands[0]) for n in graph.nodes if isinstance(n.layer, Recurrent))
    if not streaming and any(first.symbol in dims.symbols(n) for n in steps):
        return []
    columns = []
    for x, array in whole.items():
        if first in x.shape:
            axis = x.shape.index(first)
            columns.append([np.expand_dims(row, axis) for row in np.moveaxis(array, axis, 0)])
        elif any(isinstance(n, Size) for n in x.shape):  # which may be the batch by another name
            return []
        else:
            columns.append([array])
    return columns


def _split(array: Array, x: Tensor) -> list[Array]:
    """Samples lie along an extra first axis, or along the input's own if its length is fixed."""
    if array.ndim == x.rank + 1:
        return list(array)
    batch = x.shape[0] if x.rank == array.ndim > 0 else None
    if isinstance(batch, int) and batch and len(array) % batch == 0:
        return list(array.reshape(len(array) // batch, batch, *array.shape[1:]))
    return [array]
