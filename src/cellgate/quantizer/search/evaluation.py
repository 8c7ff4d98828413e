"""Measures how far a quantized graph's outputs are from the float graph's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from ...errors import InputError
from ...graph import Graph, Tensor
from ...graph.tensor import FLOAT32
from ...session.watching import KernelCache
from ..calibrate.observer import Block, Observer, Values, flattened
from ..calibrate.samples import Samples
from ..calibrate.unpacking import Sample, shapes_of
from ..cells import recipe_of
from ..roles import channels, origins
from .fidelity import Errors, Fidelity

_KEPT_BYTES = 64 << 20  # of the float model's results
# Each trial plans every layer anew for each shape of input, which takes longer than running it.
# So a large model is measured on only a few shapes.
_PLANNED_LAYERS, _FEWEST_SHAPES = 1600, 8
_ROUGH_SHARE = 8  # a rough figure takes one in this many of the shapes and of the samples
_FEWEST_SAMPLES = 8


@dataclass(frozen=True)
class Trial:
    """A quantized version of the float graph."""

    graph: Graph
    new: Mapping[Tensor, Tensor]  # its counterpart of each float tensor that has changed
    added: Sequence[str] = ()  # layers that equalise channels, which the float graph lacks


class Evaluator:
    """Keeps the float graph's results on the samples, and compares trials with them."""

    def __init__(self, graph: Graph, samples: Samples, kernels: KernelCache) -> None:
        self.graph, self.samples, self._kernels = graph, samples, kernels
        self._judged = dict(_judged(graph, samples))
        shapes = max(_PLANNED_LAYERS // max(len(graph.nodes), 1), _FEWEST_SHAPES)
        chosen = (_first_shapes if samples.streaming else _commonest_shapes)(samples.kept, shapes)
        few = max(len(chosen) // _ROUGH_SHARE, _FEWEST_SAMPLES)
        self._few = min(few, len(_first_shapes(chosen, shapes // _ROUGH_SHARE)))

        observer, room = self.observer(graph, self._judged.values(), len(chosen)), _KEPT_BYTES
        self._exact: list[Block] = []
        for block in observer.blocks(chosen):
            self._exact.append(block._replace(state={}))
            room -= sum(y.nbytes for values in block.values.values() for y in values)
            if room < 0:
                break
        self._used = [sample for block in self._exact for sample in block.samples]

    @staticmethod
    def of(graph: Graph, samples: Samples, backend: str) -> Evaluator:
        return Evaluator(graph, samples, KernelCache(backend))

    def on(self, others: Samples) -> Evaluator:
        """An evaluator of the same model on samples that have not been read yet."""
        others.read()
        return Evaluator(self.graph, others, self._kernels)

    @property
    def sequences(self) -> int:
        """How many it measures on, counting each row of a batch and each chunk of a stream."""
        return sum(len(self.samples.rows(sample)) for sample in self._used)

    def observer(self, graph: Graph, watched: Iterable[Tensor], expected: int) -> Observer:
        return Observer(graph, watched, self.samples, self._kernels, expected)

    def observe(
        self, graph: Graph, watched: Iterable[Tensor], roughly: bool = False
    ) -> Iterator[dict[Tensor, Values]]:
        """Yield the watched tensors of any version of the model, always for the same blocks."""
        left = self._few if roughly else len(self._used)
        observer = self.observer(graph, watched, left)
        for block in self._exact:
            if left > 0:
                yield observer.run(block.samples[:left])
            left -= len(block.samples)

    def fidelity(self, trial: Trial, roughly: bool = False) -> dict[str, Fidelity]:
        """The fidelity of each output. A rough figure comes from a few of the samples."""
        totals = self.totals()
        self.add(totals, trial, roughly)
        return {name: errors.result() for name, errors in totals.items()}

    def totals(self, kind: type[Errors] = Errors) -> dict[str, Errors]:
        """Empty totals for each output, for `add`."""
        return {name: kind(self.graph, y) for name, y in self._judged.items()}

    def add(self, totals: Mapping[str, Errors], trial: Trial, roughly: bool = False) -> None:
        """Run the trial, and add its errors to the totals."""
        twins = {y: trial.new.get(y, y) for y in self._judged.values()}
        blocks = zip(self._exact, self.observe(trial.graph, twins.values(), roughly), strict=False)
        try:
            for exact, found in blocks:
                for name, y in self._judged.items():
                    if y in exact.values:
                        values = found[twins[y]]
                        wanted = exact.values[y][: len(values)]
                        totals[name].add(flattened(wanted), flattened(values))
        except InputError:  # rounding has led to 0 / 0 or a bad index, so this trial is lost
            for name, y in self._judged.items():
                totals[name].add(np.ones(channels(y)), np.full(channels(y), np.nan))


def _first_shapes(samples: Sequence[Sample], limit: int) -> list[Sample]:
    """The samples up to the first that would bring the number of shapes past the limit."""
    allowed = set(list(dict.fromkeys(map(shapes_of, samples)))[:limit])
    return list(takewhile(lambda sample: shapes_of(sample) in allowed, samples))


def _commonest_shapes(samples: Sequence[Sample], limit: int) -> list[Sample]:
    """The samples that have one of the commonest shapes, sorted by how common that is."""
    counts = Counter(map(shapes_of, samples)).most_common(limit)
    ranks = {shapes: rank for rank, (shapes, _) in enumerate(counts)}
    common = (sample for sample in samples if shapes_of(sample) in ranks)
    return sorted(common, key=lambda sample: ranks[shapes_of(sample)])


def _judged(graph: Graph, samples: Samples) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors to measure: each real output, or for a class index the scores behind it.

    State that is fed back shows in the other outputs, so it counts only if there are none.
    """
    outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
    shown = {
        name: y
        for name, y in outputs.items()
        if name not in samples.carry
        and not any(_is_cell_to_feed_back(graph, x) for x in origins(graph, y))
    }
    for name, y in (shown or outputs).items():
        scores = _scores(graph, y)
        for x in scores:
            yield name if len(scores) == 1 else f"{name} ({graph.producers[x].name})", x


def _is_cell_to_feed_back(graph: Graph, y: Tensor) -> bool:
    """Whether a tensor is the final cell state of a layer that is given its initial one."""
    maker = graph.producers.get(y)
    recipe = maker and recipe_of(maker)
    if not (maker and recipe and recipe.has_cell and y is maker.outputs[-1]):
        return False
    *_, first, _ = recipe.layer.operands(maker.inputs)
    return first is not None and first.data is None


def _scores(graph: Graph, y: Tensor) -> list[Tensor]:
    """The nearest real tensors that y is computed from, or y itself if it is real."""
    found, upstream = [], [y]
    for x in upstream:
        if x not in graph.producers:
            continue
        if x.dtype == FLOAT32 or x.quantization:
            found.append(x)
        else:
            upstream += [t for t in dict.fromkeys(graph.producers[x].operands) if t not in upstream]
    return found
