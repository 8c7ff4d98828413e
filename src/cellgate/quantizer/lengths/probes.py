"""Makes inputs of other lengths from the samples, by cropping them and joining them end to end."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence, Set

import numpy as np

from ...errors import InputError
from ...graph import Array, Graph, Tensor, binding, dims
from ...graph.layers import Recurrent
from ..calibrate.samples import Samples
from ..calibrate.unpacking import Sample, shapes_of
from ..roles import is_embedding
from .growth import axis_names

_LONG = 4096  # steps; a cell that has held so far is taken to hold for ever
_LEAST_RATIO = 32  # of the longest probe to the longest sample, memory permitting
_NEAR_RATIOS = (1.25, 1.5)  # to the samples' lengths; the farther probes are powers of two
_ELEMENTS = 1 << 23  # in all the tensors of one probe, or of a set of them
_FEWEST, _MOST = 2, 32  # probes of one length
_SOURCES = 1024  # rows of the samples that probes are made of


class ProbedAxis:
    """A free axis, and any others that are as long as it in every sample."""

    def __init__(self, graph: Graph, samples: Samples, name: str, mixed: Set[str]) -> None:
        """`mixed` are all the axes along which the model mixes values. The others are a batch."""
        self.name, self._graph, self._samples, self._inputs = name, graph, samples, samples.inputs
        seen = [self._lengths(sample) for sample in samples.kept]
        self.shortest, self.longest = min(n[name] for n in seen), max(n[name] for n in seen)
        tied = {other for other in seen[0] if all(n[other] == n[name] for n in seen)}
        self.names = tied if self.longest > 1 else {name}
        batches = {repr(x.shape[0]) for x in self._inputs if x.shape} | {
            repr(node.layer.batch(node.operands[0]))
            for node in graph.nodes
            if isinstance(node.layer, Recurrent)
        }
        batch = min(batches & seen[0].keys() - mixed, default=None)
        self.names -= {batch}
        rows = (row for sample in samples.kept for row in self._rows(sample, batch))
        self._sources = list(itertools.islice(rows, _SOURCES))
        self._counts = [self._holds_lengths(i) for i in range(len(self._inputs))]

    @property
    def label(self) -> str:
        x = next(x for x in self._inputs if self.name in map(repr, x.shape))
        return f"axis {list(map(repr, x.shape)).index(self.name)} of input {x.name!r}"

    def shorter(self) -> list[int]:
        """The lengths to try below the samples', from the nearest to the farthest."""
        ratios = (*_NEAR_RATIOS, *(2**i for i in range(1, self.shortest.bit_length() + 1)))
        lengths = {math.ceil(self.shortest / ratio) for ratio in ratios} - {self.shortest}
        return [n for n in sorted(lengths, reverse=True) if self._elements(n)]

    def longer(self) -> list[int]:
        """The lengths to try above the samples', from the nearest to the farthest."""
        most = max(_LONG // self.longest, _LEAST_RATIO)
        ratios = (*_NEAR_RATIOS, *(2**i for i in range(1, (most - 1).bit_length() + 1)))
        lengths = sorted({int(self.longest * ratio) for ratio in ratios} - {self.longest})
        sizes = {n: size for n in lengths if (size := self._elements(n))}
        return [n for n, size in sizes.items() if size <= _ELEMENTS or n <= 2 * self.longest]

    def probes(self, length: int) -> list[Sample]:
        """Inputs with the axis at this length. Few will do if each gives many rows of output."""
        by_step = all(self.names & axis_names(y.shape) for y in self._graph.outputs)
        wanted = min(_MOST * self.longest // length if by_step else _MOST, _MOST)
        count = max(min(wanted, _ELEMENTS // self._elements(length)), _FEWEST)
        stride = max(len(self._sources) // count, 1)
        starts = range(0, len(self._sources), stride)
        return [self._resized(first, length) for first in starts[:count]]

    def _lengths(self, sample: Sample) -> dict[str, int]:
        return binding.lengths(self._inputs, shapes_of(sample))

    def _elements(self, length: int) -> int:
        """The size of all tensors at this length, or 0 if the float model does not take it."""
        known = dict(self._samples.bindings(self._sources[0])) | dict.fromkeys(self.names, length)
        free = axis_names(n for x in self._graph.sources for n in x.shape)
        try:
            bound = binding.bind(self._graph, dict.fromkeys(free, 1) | known)
        except InputError:
            return 0
        sizes = [dims.bounds(x.size)[0] for x in (*bound.inputs, *bound.producers)]
        return sum(sizes) if all(y.size for y in bound.outputs) else 0

    def _rows(self, sample: Sample, batch: str | None) -> Iterator[Sample]:
        """Yield each row of a sample, as a batch of one."""

        def cut(x: Tensor, array: Array, row: slice) -> Array:
            return array[tuple(row if repr(n) == batch else slice(None) for n in x.shape)]

        for i in range(self._lengths(sample)[batch] if batch else 1):
            pairs = zip(self._inputs, sample, strict=True)
            yield tuple(cut(x, array, slice(i, i + 1)) for x, array in pairs)

    def _holds_lengths(self, i: int) -> bool:
        """Whether an input says how much of each row is valid, and so has to grow with the axis."""
        x = self._inputs[i]
        if x.dtype.kind not in "iu" or x.quantization or self.names & axis_names(x.shape):
            return False
        fit = all(
            0 <= s[i].min() <= s[i].max() <= self._lengths(s)[self.name] for s in self._sources
        )
        return fit and not any(map(is_embedding, self._graph.consumers[x]))

    def _resized(self, first: int, length: int) -> Sample:
        """Join the rows from the `first` on, and crop them to this length."""
        base = self._sources[first]
        own = self._lengths(base)

        def fits(sample: Sample) -> bool:
            return all(n == own[k] for k, n in self._lengths(sample).items() if k not in self.names)

        parts, total = [], 0
        for part in filter(fits, itertools.cycle(self._sources[first:] + self._sources[:first])):
            parts.append(part)
            if (total := total + self._lengths(part)[self.name]) >= length:
                break
        arrays = []
        for i, x in enumerate(self._inputs):
            if self._counts[i]:
                scaled = np.ceil(base[i] * (length / own[self.name]))
                arrays.append(np.asarray(np.minimum(scaled, length), x.dtype))
            else:
                axes = [axis for axis, n in enumerate(x.shape) if repr(n) in self.names]
                arrays.append(_joined([part[i] for part in parts], axes, length))
        return tuple(arrays)


def _joined(arrays: Sequence[Array], axes: Sequence[int], length: int) -> Array:
    """An input with the axis twice, such as an attention mask, repeats its first array."""
    joined = np.concatenate(arrays, axes[0]) if len(axes) == 1 else arrays[0]
    for axis in axes:
        joined = joined.take(np.arange(length), axis, mode="wrap")
    return joined
