"""A model as one function at fixed shapes, from inputs and state to outputs and the next state."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .. import streaming
from ..errors import InputError
from ..graph import Array, DType, Graph, Tensor
from ..graph.scan import nested_nodes


@dataclass(frozen=True, eq=False)
class Stateful:
    graph: Graph  # its last inputs are the state, and its last outputs the next state
    initial: list[Array]  # the state after a reset
    warm_up: tuple[int, ...]  # see `streaming.Calls`

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The inputs that the caller passes."""
        return self.graph.inputs[: len(self.graph.inputs) - len(self.initial)]

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.graph.outputs[: len(self.graph.outputs) - len(self.initial)]

    @property
    def dtypes(self) -> set[DType]:
        """The types of all tensors that a layer reads or writes."""
        nodes = nested_nodes(self.graph.nodes)
        return {x.dtype for node in nodes for x in (*node.operands, *node.outputs)}


def as_function(calls: streaming.Calls) -> Stateful:
    graph = calls.graph
    for name, y in zip(graph.output_names, graph.outputs, strict=True):
        if y.size == 0:
            shapes = ", ".join(f"{x.name!r} {list(x.shape)}" for x in graph.inputs)
            raise InputError(f"output {name!r} would be empty for {shapes}: give larger shapes")
    explicit = streaming.with_explicit_state(calls.plan)
    initial = [np.full(s.read.sizes, s.first, s.read.dtype) for s in explicit.state]
    return Stateful(explicit.later, initial, calls.warm_up)
