"""Runs many chunks of one shape in blocks: consecutive chunks of a stream, or one of each stream.

A block is as many chunks as keep their intermediate results in the cache. It runs as one batch,
through a graph from `streaming.batching`, or chunk by chunk where a batch would gain nothing. A
backend that has a `BlockLoop` runs all the blocks in one native call.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

from ..backend.base import BlockLoop, Shortcut
from ..errors import ModelError, UnsupportedError
from ..graph import Array, DType, Graph, Node, Tensor, binding
from ..graph.layers import MatMul, Recurrent, Weighted
from ..graph.scan import Scan
from ..passes.folding import FoldingBuilder
from ..streaming import batching
from . import boundary
from .batch_kernels import prepared_for_batches
from .caches import remember
from .planner import Shapes
from .program import Program

_SHORTEST_BLOCK, _LONGEST_BLOCK = 24, 1024
_CACHED_WEIGHTS, _SHORTEST_UNCACHED_BLOCK = 1 << 20, 96  # more weights need longer blocks to repay
_MOST_BLOCK_BYTES = 1 << 23  # of the largest tensor of a block
_LARGE_CHUNK_BYTES = 1 << 15  # of its largest tensor; even the shortest block then leaves the cache
_FULL_SPEED_ROWS = 48  # from here on, more rows do not speed up a matrix product on the CPU
_FEWEST_BATCHED = 3  # consecutive chunks; fewer run faster one by one
_FEWEST_ROWS_A_THREAD = 8  # with fewer, threads share each layer, so as to read its weights once
_LEAST_WORK_A_THREAD = 400_000  # multiplies, which take as long as waking a thread
_LOOPS = 1024  # that are kept, for different numbers of chunks


class Blocks(ABC):
    """Runs chunks for one set of shapes of the inputs and the state, and of control values."""

    _block_bytes: ClassVar[int]  # of the largest tensor of a block

    def __init__(
        self,
        single: Program,
        chunk: Graph,
        stacked: tuple[bool, ...],
        control_values: tuple[int, ...],
        raw: bool,
    ) -> None:
        """`single` runs one chunk, and `chunk` is its graph, bound but not yet optimized."""
        self.single, self.stacked = single, stacked
        self._chunk, self._control_values, self._raw = chunk, control_values, raw
        self._devices, self._loops = single.devices, dict[Any, Shortcut | None]()
        self.inputs, self.state = chunk.inputs[: len(stacked)], chunk.inputs[len(stacked) :]
        shown = chunk if raw else boundary.with_float_outputs(chunk, single.kept)
        returned = len(chunk.outputs) - single.kept
        self.outputs, self.new_state = shown.outputs[:returned], chunk.outputs[returned:]
        tensors = (*chunk.inputs, *chunk.producers)
        self._largest = max(max(math.prod(x.sizes) * x.dtype.itemsize for x in tensors), 1)
        cached = sum(map(_weights, chunk.nodes)) <= _CACHED_WEIGHTS
        least = _SHORTEST_BLOCK if cached or self._is_large else _SHORTEST_UNCACHED_BLOCK
        most = max(min(_MOST_BLOCK_BYTES // self._largest, _LONGEST_BLOCK), 1)
        self.block = min(max(self._block_bytes // self._largest, least), most)

    @property
    def _is_large(self) -> bool:
        return self._largest >= _LARGE_CHUNK_BYTES

    @classmethod
    def fitting(
        cls,
        single: Program,
        step: Graph,
        raw: bool,
        shapes: Shapes,
        stacked: tuple[bool, ...],
        control_values: tuple[int, ...],
    ) -> Self | None:
        """Bind `step` to these shapes. Returns None if data decides the shapes of its outputs."""
        if step.measures:  # lengths that come from data
            return None
        known = binding.lengths(step.inputs, shapes)
        known |= {
            step.inputs[i].name: n for i, n in zip(single.controls, control_values, strict=True)
        }
        return cls(
            single, binding.bind(step, known, FoldingBuilder()), stacked, control_values, raw
        )

    @functools.cached_property
    def batch(self) -> Program | None:
        """The program for a block, which is compiled when it is first needed, if there is one."""
        try:
            graph = self._batch_graph()
            if graph is None:
                return None
            kept = len(graph.outputs) - len(self.outputs)
            graph = prepared_for_batches(graph, self.single)
            if graph is None:
                return None
            graph = graph if self._raw else boundary.with_float_outputs(graph, kept)
            return Program(graph, self._devices, len(self.state), kept)
        except (ModelError, UnsupportedError):  # such as one axis more than a tensor may have
            return None

    def native(
        self, count: int, dtypes: tuple[DType, ...], preallocated: bool = False
    ) -> Shortcut | None:
        """The backend's loop over this many chunks, whose inputs have these types."""
        key = count, dtypes, preallocated
        loop = self._loops.get(key)
        if loop is None and self._devices.replays:
            loop = self._new_loop(*key)
            remember(self._loops, key, loop, _LOOPS)
        return loop

    def run_natively(
        self,
        count: int,
        values: Sequence[Array],
        state: list[Any],
        targets: Sequence[Array] | None = None,
    ) -> list[Array] | None:
        """The outputs, or an empty list if they go into `targets`. None if there is no loop."""
        loop = self.native(count, tuple([x.dtype for x in values]), targets is not None)
        return loop((*values, *(targets or ())), state) if loop else None

    def _new_loop(
        self, count: int, dtypes: tuple[DType, ...], preallocated: bool
    ) -> Shortcut | None:
        inputs = [Tensor(x.shape, dtype) for x, dtype in zip(self.inputs, dtypes, strict=True)]
        loop = BlockLoop(
            count=count,
            blocks=count,
            shortcuts={},
            inputs=inputs,
            outputs=self.outputs,
            state=self.state,
            new_state=self.new_state,
            stacked=self.stacked,
            controls=dict(zip(self.single.controls, self._control_values, strict=True)),
            preallocated=preallocated,
        )
        batch, loop = self._scheduled(loop)
        dtypes += tuple(x.dtype for x in self.state)
        shortcuts = {}
        for rows in {count // loop.blocks, -(-count // loop.blocks)}:
            tensors = zip((*inputs, *self.state), self._batch_axes, strict=True)
            shapes = tuple((rows,) * (each and bool(batch)) + x.sizes for x, each in tensors)
            program, control_values = (batch, ()) if batch else (self.single, self._control_values)
            if not (shortcut := program.shortcut_for(dtypes, shapes, control_values)):
                return None
            shortcuts[rows] = shortcut
        return self._devices.backends[0].block_loop(dataclasses.replace(loop, shortcuts=shortcuts))

    @property
    @abstractmethod
    def _batch_axes(self) -> tuple[bool, ...]:
        """Whether each input of `batch`, the state included, has a first axis of chunks."""

    @abstractmethod
    def _batch_graph(self) -> Graph | None: ...

    @abstractmethod
    def _scheduled(self, loop: BlockLoop) -> tuple[Program | None, BlockLoop]:
        """`batch` and the loop cut into blocks, or None and the loop with a chunk in each."""


class ConsecutiveChunks(Blocks):
    """Runs chunks of one stream, and passes the state from each to the next."""

    _block_bytes = 1 << 17  # long enough for each recurrent matrix to be read into the cache rarely

    @functools.cached_property
    def is_steady(self) -> bool:
        """Whether the state keeps its shapes. A window's context grows during the first chunks."""
        return [x.sizes for x in self.state] == [y.sizes for y in self.new_state]

    @property
    def chunks_a_call(self) -> int:
        """How many chunks make one native call, where Python first has to convert the inputs."""
        return self.block if self.batch else max(self._block_bytes // self._largest, 1)

    @property
    def _batch_axes(self) -> tuple[bool, ...]:
        return self.stacked + (False,) * len(self.state)

    def _batch_graph(self) -> Graph | None:
        kinds = Weighted | MatMul | Recurrent | Scan
        products = [n.outputs[0] for n in self._chunk.nodes if isinstance(n.layer, kinds)]
        rows = [math.prod(y.sizes[:-1]) for y in products]
        at_full_speed = min(rows) >= _FULL_SPEED_ROWS if rows else self._is_large
        if at_full_speed and self._devices.replays:  # joining chunks would only add copies
            return None
        return batching.over_chunks(self._chunk, self.stacked, len(self.state))

    def _scheduled(self, loop: BlockLoop) -> tuple[Program | None, BlockLoop]:
        if loop.count < _FEWEST_BATCHED or not self.batch:
            return None, loop
        return self.batch, dataclasses.replace(loop, blocks=-(-loop.count // self.block))


class ParallelStreams(Blocks):
    """Runs one chunk of each of many streams, whose states are rows of the batch."""

    _block_bytes = 1 << 15

    @functools.cached_property
    def state_outputs(self) -> list[int]:
        """Which output of `batch` each array of the new state is. An output that the caller gets
        too, as a carried one, is not computed a second time."""
        found = list(self.outputs)
        for y in self.new_state:
            found += [y] * (y not in found)
        return [found.index(y) for y in self.new_state]

    @property
    def _batch_axes(self) -> tuple[bool, ...]:
        return self.stacked + (True,) * len(self.state)

    def _batch_graph(self) -> Graph:
        chunk, returned = self._chunk, len(self.outputs)
        extra = {n: returned + i for i, n in enumerate(self.state_outputs) if n >= returned}
        chosen = [*range(returned), *extra.values()]
        distinct = dataclasses.replace(
            chunk,
            outputs=tuple(chunk.outputs[i] for i in chosen),
            output_names=tuple(chunk.output_names[i] for i in chosen),
        )
        return batching.over_streams(distinct, self._batch_axes)

    def _scheduled(self, loop: BlockLoop) -> tuple[Program | None, BlockLoop]:
        count, returned = loop.count, len(self.outputs)
        threads = getattr(self._devices.backends[0], "threads", 1)
        if count < threads * _FEWEST_ROWS_A_THREAD:
            threads = 1
        threads = max(min(threads, count * self._work // _LEAST_WORK_A_THREAD), 1)
        loop = dataclasses.replace(loop, threads=threads)
        if count == 1 or not self.batch:
            outputs = range(returned, returned + len(self.state))
            return None, dataclasses.replace(loop, state_outputs=outputs)
        blocks = min(-(-count // (self.block * threads)) * threads, count)
        return self.batch, dataclasses.replace(
            loop, blocks=blocks, state_outputs=self.state_outputs
        )

    @functools.cached_property
    def _work(self) -> int:
        """Roughly how many multiplies a chunk takes. Any other operation counts as several."""
        return sum(
            math.prod(y.sizes[:-1]) * _weights(node) + 8 * math.prod(y.sizes)
            for node in self._chunk.nodes
            for y in node.outputs[:1]
        )


def even_slices(start: int, stop: int, longest: int) -> Iterator[slice]:
    """As few slices as there can be, of nearly equal lengths."""
    count = -((start - stop) // longest)
    edges = (start + (stop - start) * i // max(count, 1) for i in range(count + 1))
    return itertools.starmap(slice, itertools.pairwise(edges))


def _weights(node: Node) -> int:
    return sum(math.prod(w.sizes) for _, w in node.layer.parameters())
