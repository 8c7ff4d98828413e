"""Maps each tensor of the long call to its counterpart in the graph of one chunk."""

from __future__ import annotations

from dataclasses import replace

from ...graph import Dim, Graph, Tensor
from ...passes.editing import Editor
from .contexts import Chunk, ContextBuilder
from .refusals import LOOKS_AHEAD, NEEDS_ALL, cannot_stream
from .time_dims import TimeDims


class Scope:
    """What has been converted so far. Its methods take the tensors of the long call."""

    def __init__(self, graph: Graph, time: TimeDims, winograd: bool) -> None:
        self.time, self.winograd = time, winograd
        self.old, self.builder = Editor(graph), ContextBuilder(graph)
        self.chunks: dict[Tensor, Chunk] = {}  # for each tensor that has a time axis
        self.summaries: set[Tensor] = set()  # made from a last step, a final state or a reduction
        self.by_length: dict[Dim, Chunk] = {}  # for a length in the long call, a chunk of that axis
        self._timeless: dict[Tensor, Tensor] = {}
        self._padded: dict[Tensor, Chunk] = {}

    def new(self, x: Tensor) -> Tensor:
        """Return the counterpart of x, without any pending padding."""
        return self.chunks[x].x if x in self.chunks else self._timeless.get(x, x)

    def record(self, old: Tensor, new: Chunk | Tensor) -> None:
        if isinstance(new, Tensor):
            self._timeless[old] = new
            return
        self.chunks[old] = new
        if (new.pad_before, new.pad_after) == (0, 0):
            self.by_length.setdefault(old.shape[new.axis], new)

    def time_axis(self, x: Tensor, name: str) -> int:
        """Return the one axis of x that grows, or else refuse the layer of this name."""
        if len(axes := self.time.axes(x)) != 1:
            raise cannot_stream(name, NEEDS_ALL)
        return axes[0]

    def padded(self, x: Tensor) -> Chunk:
        """Return the chunk of x with its cropping, and its padding at the start, carried out."""
        if x not in self._padded:
            chunk, producer = self.chunks[x], self.old.producers.get(x)
            y = self.builder.slide(producer.name, chunk).x if producer else chunk.x
            self._padded[x] = replace(chunk, x=y, pad_before=0, pad_after=max(chunk.pad_after, 0))
        return self._padded[x]

    def exact(self, x: Tensor) -> Chunk:
        """Return the steps of x as the long call has them. Raises if they depend on later ones."""
        if (chunk := self.padded(x)).pad_after:
            raise cannot_stream(chunk.looks_ahead, LOOKS_AHEAD)
        return chunk
