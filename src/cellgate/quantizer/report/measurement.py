"""Runs two versions of a model side by side."""

from __future__ import annotations

import dataclasses
import operator
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ...errors import InputError
from ...formats.tflite.write import writer
from ...graph import Array, Graph, Node, dims
from ...graph.layers import Conv, Convert, Dense, Recurrent
from ...reference.recurrent import by_step
from ...session.runner import Runner
from ...session.watching import KernelCache
from ..calibrate.observer import Observer, stacks
from ..calibrate.samples import Samples
from ..calibrate.unpacking import Sample
from ..cells import recipe_of
from ..progress import Track
from ..roles import is_passthrough
from .comparison import Comparison
from .differences import Tally
from .views import THROUGH_TANH, last_move, view_of

# Speed is the median of some rounds, each over as many of the samples as take about this long.
_ROUNDS, _ROUND_SECONDS = 7, 0.02


def compare(
    before: Graph, after: Graph, samples: Samples, backend: str, track: Track
) -> Comparison:
    after = _aligned(before, after)
    named = zip(before.output_names, before.outputs, after.outputs, strict=True)
    outputs = [
        Tally(before, name, "state" if name in samples.carry else "output", a, b)
        for name, a, b in named
    ]
    layers = [tally for pair in _pairs(before, after) for tally in _tallies(before, after, *pair)]
    _run(before, after, [*outputs, *layers], track(samples, "Comparing"), samples, backend)
    if missing := [tally.name for tally in outputs if not tally.count]:
        raise InputError(f"the two models give output {missing[0]!r} different shapes, or none")

    # An equalised tensor is measured a second time, in the units that the first pass has fitted.
    again = {
        tally: Tally(before, tally.name, tally.kind, tally.before, tally.after, units)
        for tally in layers
        if tally.kind in (Dense.kind, Conv.kind)
        and tally.before not in before.outputs
        and not tally.view
        and (units := tally.fitted_units())
    }
    if again:
        _run(before, after, list(again.values()), samples.kept, samples, backend)
    layers = [again.get(tally, tally) for tally in layers]
    return Comparison(
        samples.count,
        tuple(tally.result() for tally in outputs),
        tuple(tally.result() for tally in layers if tally.count),
        (_size(before), _size(after)),
        _seconds(before, after, samples, backend),
    )


def _aligned(before: Graph, after: Graph) -> Graph:
    """Inputs and outputs correspond by name where the names are the same, and else by position."""
    inputs = {x.name: x for x in after.inputs}
    if inputs.keys() == {x.name for x in before.inputs}:
        after = dataclasses.replace(after, inputs=tuple(inputs[x.name] for x in before.inputs))
    outputs = dict(zip(after.output_names, after.outputs, strict=True))
    if outputs.keys() == set(before.output_names):
        after = dataclasses.replace(after, outputs=tuple(outputs[n] for n in before.output_names))
    for side in ("inputs", "outputs"):
        first, second = ([x.shape for x in getattr(g, side)] for g in (before, after))
        if len(first) != len(second) or any(map(dims.shapes_differ, first, second)):
            raise InputError(f"the two models have different {side}: {first} and {second}")
    return dataclasses.replace(after, output_names=before.output_names)


def _pairs(before: Graph, after: Graph) -> list[tuple[Node, Node]]:
    """Match the layers by name, and the rest by order if both models have as many of a kind."""

    def computing(graph: Graph) -> dict[tuple[str, str], Node]:
        return {
            (node.kind, node.name): node
            for node in graph.nodes
            if (node.dtype.kind == "f" or node.outputs[0].quantization)
            and not (is_passthrough(node) or isinstance(node.layer, Convert))
        }

    first, second = computing(before), computing(after)
    twins = {node: second[key] for key, node in first.items() if key in second}
    for kind in {kind for kind, _ in first}:
        left = [node for key, node in first.items() if key[0] == kind and key not in second]
        right = [node for key, node in second.items() if key[0] == kind and key not in first]
        if len(left) == len(right):
            twins.update(zip(left, right, strict=True))
    return [(node, twins[node]) for node in first.values() if node in twins]


def _tallies(before: Graph, after: Graph, own: Node, twin: Node) -> Iterator[Tally]:
    """Yield what to compare for a pair of layers: their results, and any cell states."""
    recipe, seen = recipe_of(own), last_move(before, own)
    ends = own.outputs[0], twin.outputs[0]
    moved = next((n for n in after.nodes if (n.kind, n.name) == (seen.kind, seen.name)), None)
    if moved and seen is not own and not recipe:
        ends = seen.outputs[0], moved.outputs[0]
    view = None if recipe else view_of(before, ends[0])
    yield Tally(before, own.name, own.kind, *ends, view=view)
    if recipe and recipe.has_cell:
        view = THROUGH_TANH if recipe.has_squashed_cell else None
        yield Tally(before, own.name, "last cell", own.outputs[-1], twin.outputs[-1], view=view)


def _run(
    before: Graph,
    after: Graph,
    tallies: Sequence[Tally],
    given: Iterable[Sample],
    samples: Samples,
    backend: str,
) -> None:
    """Run both models on the `given` samples, and add to each tally."""
    kernels, expected = KernelCache(backend), operator.length_hint(samples)
    first = Observer(before, (tally.before for tally in tallies), samples, kernels, expected)
    second = Observer(after, (tally.after for tally in tallies), samples, kernels, expected)
    elapsed = dict.fromkeys(tallies, 0)
    for block in first.blocks(given):
        others = second.run(block.samples)
        for tally in tallies:
            if tally.before not in block.values or tally.after not in others:
                continue
            for exact, found in stacks(block.values[tally.before], others[tally.after]):
                if exact.size != found.size or not exact.size:
                    continue
                maker = before.producers.get(tally.before)
                if maker and isinstance(maker.layer, Recurrent) and tally.kind == maker.kind:
                    twin = after.producers[tally.after]
                    exact = _by_step(maker, exact, samples.streaming)
                    found = _by_step(twin, found, samples.streaming).reshape(exact.shape)
                    tally.drift.add(elapsed[tally], exact, found)
                    elapsed[tally] += len(exact) * samples.streaming
                tally.add(exact, found)


def _by_step(node: Node, outputs: Array, streaming: bool) -> Array:
    """A layer's outputs for several samples as [steps in the order taken, batch, width].

    The chunks of a stream are further steps, and other samples are further rows of the batch.
    """
    layer = node.layer
    assert isinstance(layer, Recurrent)
    each = [by_step(layer, y)[:: -1 if layer.reverse else 1] for y in outputs]
    return np.concatenate(each, 0 if streaming else 1)


def _size(graph: Graph) -> int:
    """The bytes of the model's .tflite file."""
    fits = not writer.objections(graph, "litert")
    return len(writer.write(graph, "litert" if fits else "cellgate", None))


def _seconds(before: Graph, after: Graph, samples: Samples, backend: str) -> tuple[float, float]:
    """Each model's time for one sample. They take turns, so a busy machine slows both alike."""
    runners = [Runner(graph, backend=backend) for graph in (before, after)]
    calls = [samples.caller(r).run for r in runners]
    chosen = samples.kept[:32]

    def timed(which: int, repeats: int) -> float:
        call, start = calls[which], time.perf_counter()
        for sample in chosen * repeats:
            call(sample)
        return (time.perf_counter() - start) / (len(chosen) * repeats)

    timed(0, 1), timed(1, 1)  # each new shape needs a plan
    wanted = max(int(_ROUND_SECONDS / timed(0, 1)), 1)
    chosen = chosen[:wanted]
    rounds = [[timed(i, wanted // len(chosen)) for i in (0, 1)] for _ in range(_ROUNDS)]
    first, second = map(statistics.median, zip(*rounds, strict=True))
    return first, second
