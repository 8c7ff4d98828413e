"""What a graph shows about its lengths as a reader gives it, before the passes blur that."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...graph import Dim, Graph, Pin, Shape
from ...graph.layers import Elementwise, Slice


class Number(NamedTuple):
    """The size of a constant that is one number throughout, and the function that reads it."""

    value: float
    function: str


@dataclass(frozen=True)
class Evidence:
    pins: tuple[Pin, ...]
    numbers: dict[Number, list[str]]  # with the layers that read each; fusing hides them in weights

    @staticmethod
    def of(graph: Graph) -> Evidence:
        live, stepped = {*graph.inputs, *graph.producers}, set(_taken_one_by_one(graph))
        pins = {
            (pin.tensor, pin.axis): pin
            for pin in graph.pins
            if pin.tensor in live and (pin.tensor.shape, pin.axis) not in stepped
        }
        return Evidence(tuple(pins.values()), numbers_in(graph))

    def shown(self, graph: Graph) -> Graph:
        """With the pinned tensors as its last outputs, so that they can be found again."""
        outputs = (*graph.outputs, *(pin.tensor for pin in self.pins))
        names = (*graph.output_names, *[""] * len(self.pins))
        return dataclasses.replace(graph, outputs=outputs, output_names=names, pins=())

    def hidden(self, graph: Graph) -> Graph:
        """Undoes `shown`."""
        count = len(graph.outputs) - len(self.pins)
        outputs, names = graph.outputs[:count], graph.output_names[:count]
        return dataclasses.replace(graph, outputs=outputs, output_names=names).pruned()


def numbers_in(graph: Graph) -> dict[Number, list[str]]:
    found = defaultdict(list)
    for node in graph.nodes:
        if isinstance(layer := node.layer, Elementwise):
            for x in node.operands:
                if x.data is not None and x.data.size and (x.data == x.data.flat[0]).all():
                    value = (x.real() if x.quantization else x.data).flat[0]
                    found[Number(abs(float(value)), layer.function)].append(node.name)
    return found


def _taken_one_by_one(graph: Graph) -> Iterator[tuple[Shape, int]]:
    """Shapes and axes of which every element is taken by itself, as in an unrolled loop."""
    taken: set[tuple[Shape, int, Dim]] = {
        (node.operands[0].shape, axis, node.layer.starts[axis])
        for node in graph.nodes
        if isinstance(node.layer, Slice)
        for axis, count in enumerate(node.layer.counts)
        if count == 1 != node.operands[0].shape[axis]
    }
    counts = Counter((shape, axis) for shape, axis, _ in taken)
    return ((shape, axis) for (shape, axis), n in counts.items() if n == shape[axis])
