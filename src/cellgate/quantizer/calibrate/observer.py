"""Runs a graph on samples and returns any of its tensors, as an observer does in PyTorch.

Calibration, scoring and `compare` all run samples through here, in *blocks* of consecutive samples.
Their work in Python is then paid once for each block, and a block of a stream's chunks can be one
call of `run_many`. The size of a block is bounded, so memory stays flat however many samples come.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ...graph import Array, Graph, Tensor, dims
from ...graph.layers import Choose
from ...session.runner import Runner
from ...session.stream import Stream
from ...session.watching import KernelCache, WatchingRunner
from .samples import Bindings, Samples
from .unpacking import Sample

# A tensor's value for each sample of a block. `run_many` stacks them if they have one shape.
Values: TypeAlias = Array | Sequence[Array]

_BLOCK_BYTES = 16 << 20  # of samples and their results
_ARRAY_BYTES = 128  # that an array takes besides its elements
_BLOCK_GROWTH = 8  # a block is at most this many times as long as the one before
# `run_many` first builds a graph of its own, and then saves time on every chunk. These are rough
# costs in microseconds. Only their ratios matter, and the results never depend on them.
_BUILDING_PER_LAYER, _SAVED_PER_LAYER, _SAVED_PER_OUTPUT = 700.0, 0.2, 1.5


class Block(NamedTuple):
    samples: Sequence[Sample]
    values: Mapping[Tensor, Values]
    state: Mapping[str, Array]  # of the stream before the block; empty before its first chunk


class Observer:
    """Runs one block after another, and returns the `watched` tensors, dequantized.

    A tensor in a branch that the samples do not take is neither computed nor returned. `expected`
    is the number of samples that are to come, if the caller knows it.
    """

    def __init__(
        self,
        graph: Graph,
        watched: Iterable[Tensor],
        samples: Samples,
        kernels: KernelCache,
        expected: int,
    ) -> None:
        self._graph, self._samples, self._kernels = graph, samples, kernels
        self._watched = tuple(dict.fromkeys(watched))
        self._has_branches = any(isinstance(node.layer, Choose) for node in graph.nodes)
        self._live = functools.lru_cache(256)(functools.partial(_live, graph, self._watched))
        self._runners: dict[tuple[Tensor, ...], Runner | Stream] = {}
        self._last: Runner | Stream | None = None
        self._expected, self._count = expected, 0
        self._sample_bytes = 0  # of the last sample and all its results, carried state included

    def blocks(self, samples: Iterable[Sample]) -> Iterator[Block]:
        """Divide the samples into blocks, and run each.

        The samples of a block have the same shapes and take the same branches. The first block of
        such a run is one sample, and each block shows how many the next has room for.
        """
        for _, alike in itertools.groupby(samples, self._samples.bindings):
            count = 1
            while block := list(itertools.islice(alike, count)):
                state, values = self._state, self.run(block)
                yield Block(block, values, state)
                count = max(min(count * _BLOCK_GROWTH, _BLOCK_BYTES // self._sample_bytes), 1)

    def run(self, block: Sequence[Sample]) -> dict[Tensor, Values]:
        """Run a block that `blocks` has made, perhaps for another version of the model."""
        watched = self._watched
        if self._has_branches:
            watched = self._live(self._samples.bindings(block[0]))
        runner = self._runner_for(watched)
        self._count += len(block)
        values: Iterable[Values]
        if isinstance(runner, Stream) and len(block) > 1 and self._run_many_pays:
            values = runner.run_many(tuple(map(np.array, zip(*block, strict=True))))
            last = [each[-1] for each in values]
        else:
            results = []
            for sample in block:
                last = runner.run(sample)
                results.append(last[: len(watched)])
            values = zip(*results, strict=True)
        self._sample_bytes = sum(array.nbytes + _ARRAY_BYTES for array in (*block[-1], *last))
        return dict(zip(watched, values, strict=False))

    @property
    def _run_many_pays(self) -> bool:
        layers = len(self._graph.nodes)
        saved = _SAVED_PER_LAYER * layers + _SAVED_PER_OUTPUT * len(self._watched)
        return max(self._expected, self._count) * saved >= _BUILDING_PER_LAYER * layers

    @property
    def _state(self) -> dict[str, Array]:
        return self._last.state if isinstance(self._last, Stream) else {}

    def _runner_for(self, watched: tuple[Tensor, ...]) -> Runner | Stream:
        """Each set of branches has its own runner. A stream's state moves from one to the next."""
        if watched not in self._runners:
            names = (f"watched {i}" for i in range(len(watched)))
            graph = dataclasses.replace(
                self._graph,
                outputs=(*watched, *self._graph.outputs),
                output_names=(*names, *self._graph.output_names),
            )
            runner = WatchingRunner(graph, len(watched), self._kernels)
            self._runners[watched] = self._samples.caller(runner)
        found = self._runners[watched]
        if found is not self._last and isinstance(found, Stream):
            found.state = self._state
        self._last = found
        return found


def flattened(values: Values) -> Array:
    """All the elements of a block's values, in order, as one vector."""
    if isinstance(values, np.ndarray):
        return values.ravel()
    return np.concatenate(values, None) if len(values) > 1 else values[0].ravel()


def stacks(*tensors: Values) -> Iterator[tuple[Array, ...]]:
    """Yield an array for each tensor, with the samples on a new first axis.

    That happens once, unless shapes differ within the block, as they may after a stride along time.
    Then it happens once for each sample.
    """
    if all(isinstance(v, np.ndarray) or len({x.shape for x in v}) == 1 for v in tensors):
        yield tuple(map(np.asarray, tensors))
    else:
        yield from (tuple(x[None] for x in sample) for sample in zip(*tensors, strict=True))


def _live(graph: Graph, watched: tuple[Tensor, ...], bindings: Bindings) -> tuple[Tensor, ...]:
    """The watched tensors that are certain to be computed for a sample with these bindings."""
    needed = {*graph.results, *graph.inputs}
    for node in reversed(graph.nodes):
        if needed.isdisjoint(node.outputs):
            continue
        needed.update(node.outputs)
        if not isinstance(node.layer, Choose):
            needed.update(node.operands)
        elif isinstance(taken := dims.substitute(node.layer.condition, dict(bindings)), int):
            needed.add(node.operands[0 if taken else 1])
    return tuple(x for x in watched if x in needed)
