"""The user's samples: checked, read once, and fed to any version of the model."""

from __future__ import annotations

import operator
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..errors import InputError
from ..graph import Array, Graph, Size, Tensor, binding, dims
from ..graph.layers import Recurrent
from ..session import arrays
from ..session.carrying import checked_carry

Sample: TypeAlias = tuple[Array, ...]

# How much is kept for measuring. Statistics are taken from every sample, however many.
_KEPT_BYTES = 16 << 20
_KEPT_SAMPLES = 4096


class Stacks(list[Array]):
    """Arrays that each hold several samples, for samples of more than one shape."""


class Samples:
    """Iterate once to read them all. Afterwards `kept` holds them, or a bounded share of them.

    With `carry` or `stateful` they are the chunks of a stream, and the share is its beginning.
    `stateful=None` means so if the model has state variables.
    """

    def __init__(
        self, graph: Graph, given: Any, carry: Mapping[str, str] | None, stateful: bool | None
    ) -> None:
        self.carry = dict(checked_carry(carry))
        self.streaming = bool(carry) or bool(graph.variables if stateful is None else stateful)
        self.inputs = [x for x in graph.inputs if x.name not in self.carry.values()]
        self.count = 0
        self.varied = False  # whether any input has had more than one value
        self.kept: list[Sample] = []
        self._given = _one_by_one(graph, given, self.inputs, self.streaming)

    def __length_hint__(self) -> int:
        return operator.length_hint(self._given)

    def __iter__(self) -> Iterator[Sample]:
        room, chance = _KEPT_BYTES, random.Random(0)
        for index, given in enumerate(self._given):
            try:
                sample = self._clean(given)
            except InputError as error:
                raise InputError(f"sample {index}: {error}") from None
            if any(array.size == 0 for array in sample):
                continue
            self.count += 1
            if room > 0 and len(self.kept) < _KEPT_SAMPLES:
                room -= sum(array.nbytes for array in sample)
                self.kept.append(sample)
            elif not self.streaming and (slot := chance.randrange(self.count)) < len(self.kept):
                self.kept[slot] = sample
            pairs = zip(sample, self.kept[0], strict=True)
            self.varied = self.varied or any((a != first.flat[0]).any() for a, first in pairs)
            yield sample
        if not self.count:
            raise InputError("the samples are empty: give some inputs like those in real use")
        if not self.streaming:
            chance.shuffle(self.kept)  # so that the first few stand for all

    def read(self) -> None:
        for _ in self:
            pass

    def _clean(self, given: Any) -> Sample:
        values = zip(arrays.in_order(given, self.inputs), self.inputs, strict=True)
        # A generator may fill the same buffer again, hence the copy.
        sample = tuple(arrays.clean(value, x).copy() for value, x in values)
        binding.lengths(self.inputs, [array.shape for array in sample])
        for array, x in zip(sample, self.inputs, strict=True):
            if not np.isfinite(array).all():
                raise InputError(f"input {x.name!r} has values that are not finite (NaN or inf)")
        return sample


def _one_by_one(
    graph: Graph, given: Any, inputs: Sequence[Tensor], streaming: bool
) -> Iterable[Any]:
    """Besides an iterable of samples: one array of them all, or a mapping of such arrays."""
    if isinstance(given, Stacks):
        return [
            sample for stack in given for sample in _one_by_one(graph, stack, inputs, streaming)
        ]
    if isinstance(given, np.ndarray) and given.dtype == object and given.ndim == 1:
        return list(given)  # which is how NumPy holds samples of different lengths
    if hasattr(given, "__array__") or isinstance(given, Mapping):
        values = zip(arrays.in_order(given, inputs), inputs, strict=True)
        whole = {x: arrays.clean(value, x) for value, x in values}
        columns = _rows(graph, whole, streaming) or [_split(a, x) for x, a in whole.items()]
        counts = {len(column) for column in columns} - {1} or {1}
        if len(counts) > 1:
            found = ", ".join(f"{x.name!r} {len(c)}" for x, c in zip(inputs, columns, strict=True))
            raise InputError(f"the inputs have different numbers of samples: {found}")
        (count,) = counts
        return list(zip(*(c * count if len(c) == 1 else c for c in columns), strict=True))
    if not isinstance(given, Iterable) or isinstance(given, str | bytes):
        raise InputError(f"samples need to be an iterable of inputs, not {type(given).__name__}")
    return given


def _rows(graph: Graph, whole: Mapping[Tensor, Array], streaming: bool) -> list[list[Array]]:
    """Arrays that would do as one large batch, cut into batches of one; else nothing.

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
