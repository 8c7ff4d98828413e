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
from ..calibrate.observer import Block, Observer, Values, flattened
from ..calibrate.samples import Samples
from ..calibrate.unpacking import Sample
from ..cells import recipe_of
from ..operator_support import channels, origins
from ..storage import Content
from .fidelity import Errors, Fidelity

_KEPT_BYTES = 64 << 20  # of the float model's results
# Each trial plans every layer anew for each shape of input, which takes longer than running it.
_PLANNED_LAYERS = 1600
_FEWEST = 8


@dataclass(frozen=True)
class Trial:
    """A quantized graph, and its counterpart of each tensor of the float one that has changed."""

    graph: Graph
    new: Mapping[Tensor, Tensor]
    added: Sequence[str] = ()  # layers that even out channels, which the float graph lacks


class Evaluator:
    """Compares quantized graphs with the float graph's results on the kept samples."""

    def __init__(self, graph: Graph, samples: Samples, backend: str) -> None:
        self.graph, self.samples, self._backend = graph, samples, backend
        self._judged = dict(_judged(graph, samples))
        shapes = max(_PLANNED_LAYERS // max(len(graph.nodes), 1), _FEWEST)
        chosen = _of_few_shapes(samples.kept, shapes, samples.streaming)
        observer, room = self.observer(graph, self._judged.values(), len(chosen)), _KEPT_BYTES
        self._exact: list[Block] = []
        for block in observer.blocks(chosen):
            self._exact.append(block._replace(state={}))
            room -= sum(y.nbytes for values in block.values.values() for y in values)
            if room < 0:
                break
        self.chosen = [sample for block in self._exact for sample in block.samples]
        # How many of the samples give a rough figure.
        few = _of_few_shapes(chosen, shapes // _FEWEST, in_order=True)
        self.few = min(len(few), max(len(chosen) // _FEWEST, _FEWEST))

    @property
    def sequences(self) -> int:
        """How many the samples hold, counting each row of a batch and each chunk of a stream."""
        return sum(len(self.samples.rows(sample)) for sample in self.chosen)

    def on(self, others: Samples) -> Evaluator:
        others.read()
        return Evaluator(self.graph, others, self._backend)

    def observer(self, graph: Graph, watched: Iterable[Tensor], expected: int) -> Observer:
        return Observer(graph, watched, self.samples, self._backend, expected)

    def observe(
        self, graph: Graph, watched: Iterable[Tensor], roughly: bool = False
    ) -> Iterator[dict[Tensor, Values]]:
        """Yield the watched tensors of any version of the model, always for the same blocks."""
        left = self.few if roughly else len(self.chosen)
        observer = self.observer(graph, watched, left)
        for block in self._exact:
            if left > 0:
                yield observer.run(block.samples[:left])
            left -= len(block.samples)

    def __call__(self, trial: Trial, roughly: bool = False) -> dict[str, Fidelity]:
        """The fidelity of each output. A rough figure comes from a few of the samples."""
        totals = self.totals()
        self.add(totals, trial, roughly)
        return {name: errors.result() for name, errors in totals.items()}

    def totals(self, kind: type[Errors] = Errors) -> dict[str, Errors]:
        return {name: kind(self.graph, y) for name, y in self._judged.items()}

    def add(self, totals: Mapping[str, Errors], trial: Trial, roughly: bool = False) -> None:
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


def _of_few_shapes(samples: Sequence[Sample], limit: int, in_order: bool) -> list[Sample]:
    """The first samples that have that many shapes, or else those of the commonest shapes."""
    shaped = [(tuple(array.shape for array in sample), sample) for sample in samples]
    counts = Counter(shape for shape, _ in shaped)
    if in_order:
        allowed = set(list(counts)[:limit])
        return [sample for _, sample in takewhile(lambda pair: pair[0] in allowed, shaped)]
    ranks = {shape: rank for rank, (shape, _) in enumerate(counts.most_common(limit))}
    common = [(ranks[shape], sample) for shape, sample in shaped if shape in ranks]
    return [sample for _, sample in sorted(common, key=lambda pair: pair[0])]


def _judged(graph: Graph, samples: Samples) -> Iterator[tuple[str, Tensor]]:
    """The real outputs, and for one such as a class index the scores that decide it.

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
    """Whether it is the last cell of an LSTM that is given its first."""
    maker = graph.producers.get(y)
    recipe = maker and recipe_of(maker)
    if not (maker and recipe and Content.CELLS in recipe.state_contents(Content.VALUES)):
        return False
    first = recipe.layer.operands(maker.inputs)[1] if y is maker.outputs[2] else None
    return first is not None and first.data is None


def _scores(graph: Graph, y: Tensor) -> list[Tensor]:
    found, upstream = [], [y]
    for x in upstream:
        if x not in graph.producers:
            continue
        if x.dtype == FLOAT32 or x.quantization:
            found.append(x)
        else:
            upstream += [t for t in dict.fromkeys(graph.producers[x].operands) if t not in upstream]
    return found
