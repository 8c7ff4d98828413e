"""The layer that runs a graph in a loop."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from .. import limits
from . import dims
from .dims import Dim, Size
from .graph import Graph, Node
from .layers import Layer
from .layers.base import expect, expect_alike
from .tensor import BOOL, Tensor

T = TypeVar("T")


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan(Layer):
    """Runs `body` once a step, like ONNX's operator of this name.

    The inputs are `carried` initial values, then `sequences` tensors whose first axis is the
    step, then tensors that every step sees whole. The body takes the same, with one step of each
    sequence (without that axis). It returns the new carried values and then any per-step results.
    The outputs are the last carried values, and those results stacked on a new first axis.

    A `conditional` loop is a `while`: its first carried value is a bool, and the loop ends as soon
    as that is false. `steps` is then a limit, and it is an error if the value is still true after
    that many. The rows of the stacked results that no step reached are undefined.
    """

    kind = "scan"
    arity = (1, math.inf)
    body: Graph
    steps: Dim
    carried: int
    sequences: int
    conditional: bool = False

    @property
    def state_names(self) -> tuple[str, ...]:
        """The names of the carried values. Recurrent kernels know the first state as "h"."""
        return ("h", *(f"state{i}" for i in range(1, self.carried)))[: self.carried]

    def groups(self, inputs: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """The loop's or the body's inputs as (carried values, sequences, the rest)."""
        stop = self.carried + self.sequences
        return inputs[: self.carried], inputs[self.carried : stop], inputs[stop:]

    def seen_by_body(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """New tensors that describe what one step gets of these inputs."""
        starts, sequences, wholes = self.groups(inputs)
        return [
            *(x.like(x.shape) for x in starts),
            *(x.like(x.shape[1:]) for x in sequences),
            *(x.like(x.shape) for x in wholes),
        ]

    def problems(self, *inputs: Tensor) -> Iterator[str]:
        body, (starts, sequences, _) = self.body, self.groups(inputs)
        if (
            (len(starts), len(sequences)) != (self.carried, self.sequences)
            or len(inputs) != len(body.inputs)
            or not 0 < len(body.outputs) >= self.carried >= self.conditional
            or body.variables
            or body.measures
        ):
            yield "the inputs do not fit the loop's body"
            return
        if isinstance(self.steps, int) and not 0 <= self.steps <= limits.ELEMENTS:
            yield f"a loop cannot make {self.steps:,} steps"
        for x in sequences:
            yield from expect("a sequence", x, (self.steps, *x.shape[1:]))
        for x, read in zip(self.seen_by_body(inputs), body.inputs, strict=True):
            yield from expect("an input", x, read.shape)
            yield from expect_alike(x, read)
        for start, end in zip(starts, body.outputs, strict=False):
            yield from expect("the state after a step", end, start.shape)
            yield from expect_alike(start, end)
        if self.conditional and (starts[0].dtype != BOOL or starts[0].size != 1):
            yield "the loop's condition needs to be a single bool"

    def outputs(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = self.body.outputs[self.carried :]
        return (
            *(x.like(x.shape) for x in inputs[: self.carried]),
            *(y.like((self.steps, *y.shape)) for y in results),
        )

    def map_dims(self, function: Callable[[Size], Dim]) -> Self:
        def mapped(n: Dim) -> Dim:
            return function(n) if isinstance(n, dims.Size) else n

        def resized(x: Tensor) -> Tensor:
            shape = tuple(map(mapped, x.shape))
            return x if shape == x.shape else dataclasses.replace(x, shape=shape)

        changed = self._with_body(resized, lambda layer: layer.map_dims(function))
        steps = mapped(self.steps)
        return changed if steps == self.steps else changed.replace(steps=steps)

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        for node in self.body.nodes:
            yield from ((f"{node.name}.{name}", x) for name, x in node.layer.parameters())

    def map_parameters(self, function: Callable[[Tensor], Tensor]) -> Self:
        return self._with_body(lambda x: x, lambda layer: layer.map_parameters(function))

    def _with_body(
        self, map_tensor: Callable[[Tensor], Tensor], map_layer: Callable[[Layer], Layer]
    ) -> Self:
        """This loop with its body's tensors and layers replaced, unchecked; itself if none is."""
        body = self.body
        new = {x: map_tensor(x) for x in (*body.inputs, *body.producers)}
        layers = [map_layer(node.layer) for node in body.nodes]
        if list(new.values()) == list(new) and layers == [node.layer for node in body.nodes]:
            return self

        def renewed(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
            return tuple(new.get(x, x) for x in tensors)

        nodes = tuple(
            Node(n.name, layer, tuple(x and new.get(x, x) for x in n.inputs), renewed(n.outputs))
            for n, layer in zip(body.nodes, layers, strict=True)
        )
        return self.replace(
            body=Graph(renewed(body.inputs), nodes, renewed(body.outputs), body.output_names)
        )


def nested_nodes(nodes: Sequence[Node]) -> Iterator[Node]:
    """These nodes, each loop followed by the nodes of its body."""
    for node in nodes:
        yield node
        if isinstance(node.layer, Scan):
            yield from nested_nodes(node.layer.body.nodes)
