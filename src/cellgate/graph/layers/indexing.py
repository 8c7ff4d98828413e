"""Layers whose positions come from data. An index outside its axis is an `InputError`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from .. import dims
from ..dims import Dim
from ..tensor import INT32, INT64, Tensor
from .base import Layer, expect, expect_alike, expect_axes


@dataclass(frozen=True, eq=False, kw_only=True)
class Gather(Layer):
    """(data, indices): `numpy.take`, within each of the first `batch_axes`. Also embeddings.

    With `from_end`, a negative index counts from the end; without, it is an error.
    """

    kind = "gather"
    arity = (2, 2)
    axis: int = 0
    batch_axes: int = 0
    from_end: bool = True

    def problems(self, data: Tensor, indices: Tensor) -> Iterator[str]:
        yield from expect_axes(data, self.axis)
        yield from expect("indices", indices, dtypes=(INT32, INT64))
        n = self.batch_axes
        if not 0 <= n <= self.axis or dims.shapes_differ(data.shape[:n], indices.shape[:n]):
            yield f"shapes {list(data.shape)} and {list(indices.shape)} share no {n} batch axes"

    def outputs(self, data: Tensor, indices: Tensor) -> tuple[Tensor]:
        before, after = data.shape[: self.axis], data.shape[self.axis + 1 :]
        return (data.like(before + indices.shape[self.batch_axes :] + after),)


@dataclass(frozen=True, eq=False, kw_only=True)
class GatherElements(Layer):
    """(data, indices): `numpy.take_along_axis`. The other axes have equal lengths."""

    kind = "gather_elements"
    arity = (2, 2)
    axis: int

    def problems(self, data: Tensor, indices: Tensor) -> Iterator[str]:
        yield from _expect_along(data, indices, self.axis)

    def outputs(self, data: Tensor, indices: Tensor) -> tuple[Tensor]:
        return (data.like(indices.shape),)


@dataclass(frozen=True, eq=False, kw_only=True)
class ScatterElements(Layer):
    """(data, indices, updates): `numpy.put_along_axis` on a copy. The last write wins."""

    kind = "scatter_elements"
    arity = (3, 3)
    axis: int

    def problems(self, data: Tensor, indices: Tensor, updates: Tensor) -> Iterator[str]:
        yield from _expect_along(data, indices, self.axis)
        yield from expect("updates", updates, indices.shape)
        yield from expect_alike(data, updates)

    def outputs(self, data: Tensor, indices: Tensor, updates: Tensor) -> tuple[Tensor]:
        return (data.like(data.shape),)


@dataclass(frozen=True, eq=False, kw_only=True)
class TopK(Layer):
    """The `count` largest or smallest along an axis, in order, and their int64 indices.

    Equal values keep their order.
    """

    kind = "top_k"
    axis: int
    count: Dim
    largest: bool = True

    def problems(self, x: Tensor) -> Iterator[str]:
        if wrong := list(expect_axes(x, self.axis)):
            yield from wrong
        elif dims.less(x.shape[self.axis], self.count) == 1:
            yield f"cannot take {self.count} of {x.shape[self.axis]} elements"

    def outputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        shape = (*x.shape[: self.axis], self.count, *x.shape[self.axis + 1 :])
        return x.like(shape), Tensor(shape, INT64)


def _expect_along(data: Tensor, indices: Tensor, axis: int) -> Iterator[str]:
    yield from expect_axes(data, axis)
    shape = data.shape[:axis] + indices.shape[axis : axis + 1] + data.shape[axis + 1 :]
    yield from expect("indices", indices, shape, (INT32, INT64))
    if indices.rank != data.rank:
        yield f"indices have {indices.rank} axes, but need {data.rank}"
