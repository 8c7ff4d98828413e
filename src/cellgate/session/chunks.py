"""Inputs and outputs with a first axis of chunks, as `run_many` and `run_streams` have them."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from ..graph import Array, Tensor
from . import arrays


class Chunks:
    """The user's inputs. Each has a first axis of `count` chunks, or is the same for them all."""

    def __init__(self, values: Sequence[Array], inputs: Sequence[Tensor], what: str) -> None:
        """`what` is the word for the chunks in an error."""
        self.values, self.dtypes = values, tuple([v.dtype for v in values])
        pairs = list(zip(values, inputs, strict=True))
        self.stacked = tuple([v.ndim == x.rank + 1 for v, x in pairs])
        self.shapes = tuple([v.shape[v.ndim == x.rank + 1 :] for v, x in pairs])  # of one chunk
        counts = {x.name: len(v) for v, x in pairs if v.ndim == x.rank + 1}
        if not counts:
            shapes = ", ".join(f"{x.name!r} {list(v.shape)}" for v, x in pairs)
            raise InputError(f"no input has the {what} on a first axis of their own: {shapes}")
        self.count, *others = set(counts.values())
        if others:
            raise InputError(f"the inputs have different numbers of {what}: {counts}")

    def __getitem__(self, index: Any) -> list[Array]:
        pairs = zip(self.values, self.stacked, strict=True)
        return [v[index, ...] if each else v for v, each in pairs]

    def selected(self, indices: Sequence[int]) -> Chunks:
        """A copy of some of the chunks."""
        part = copy.copy(self)
        part.values, part.count = self[indices], len(indices)
        return part

    def are_clean(self, inputs: Sequence[Tensor]) -> bool:
        """Whether kernels can read all the arrays as they are."""
        return all(map(arrays.is_clean, self.values, inputs))

    def control_values(self, controls: Sequence[int]) -> tuple[int, ...] | None:
        """The values of the inputs that choose shapes or branches, if all chunks agree on them."""
        found = [
            x.ravel() if x.size == 1 else np.unique(x) for x in (self.values[i] for i in controls)
        ]
        return tuple([int(x[0]) for x in found]) if all(len(x) == 1 for x in found) else None


def stacked_outputs(rows: Sequence[Sequence[Array]]) -> list[Any]:
    """From the outputs of single chunks. Those that differ in shape stay a list of arrays."""
    return [
        np.stack(column) if len({y.shape for y in column}) == 1 else list(column)
        for column in zip(*rows, strict=True)
    ]


@contextlib.contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Says in an error which chunk or stream it came from."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{culprit}: {error}") from None
