"""Measures how far a quantized graph's outputs are from the float graph's."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ..graph import Array, Graph, Tensor
from ..graph.tensor import FLOAT32
from .samples import Samples
from .watching import Watcher

_KEPT_BYTES = 64 << 20  # of the float model's results


def decibels(signal: float, noise: float) -> float:
    """The ratio of two powers. A noise that is not finite drowns any signal."""
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if 0 < signal / noise < math.inf else -math.inf


def power(values: Array) -> float:
    flat = values.astype(np.float64).ravel()
    return float(flat @ flat)


@dataclass(frozen=True)
class Trial:
    """A quantized graph, and its counterpart of each tensor of the float one that has changed."""

    graph: Graph
    new: Mapping[Tensor, Tensor]


class Judge:
    """Holds the float graph's results on the kept samples."""

    def __init__(self, graph: Graph, samples: Samples, backend: str) -> None:
        self._samples, self._backend = samples, backend
        self._judged = dict(_judged(graph, samples))
        watcher, room = Watcher(graph, self._judged.values(), samples, backend), _KEPT_BYTES
        self._exact: list[dict[Tensor, Array]] = []
        for sample in samples.kept:
            self._exact.append(watcher(sample))
            if (room := room - sum(y.nbytes for y in self._exact[-1].values())) < 0:
                break

    def __len__(self) -> int:
        return len(self._exact)

    def snr(self, trial: Trial, count: int | None = None) -> dict[str, float]:
        """In dB for each output, on the first `count` samples."""
        twins = {y: trial.new.get(y, y) for y in self._judged.values()}
        watcher = Watcher(trial.graph, twins.values(), self._samples, self._backend)
        signal, noise = dict.fromkeys(twins, 0.0), dict.fromkeys(twins, 0.0)
        for sample, exact in zip(self._samples.kept, self._exact[:count], strict=False):
            found = watcher(sample)
            for y, values in exact.items():
                signal[y] += power(values)
                noise[y] += power(found[twins[y]] - values)
        return {name: decibels(signal[y], noise[y]) for name, y in self._judged.items()}


def _judged(graph: Graph, samples: Samples) -> Iterator[tuple[str, Tensor]]:
    """The real outputs, and for one such as a class index the scores that decide it.

    State that is fed back shows in the other outputs, so it counts only if there are none.
    """
    outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
    shown = {name: y for name, y in outputs.items() if name not in samples.carry} or outputs
    for name, y in shown.items():
        scores = _scores(graph, y)
        for x in scores:
            yield name if len(scores) == 1 else f"{name} ({graph.producers[x].name})", x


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
