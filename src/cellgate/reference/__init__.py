"""Evaluates any layer with NumPy: the reference backend, and what constant folding uses."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from ..graph import Array, Graph, Node, Tensor, binding
from ..graph.layers import Recurrent
from ..graph.scan import Scan
from ..graph.stages import stages
from . import loops, recurrent, stateless


def evaluate(node: Node, arrays: Sequence[Array | None]) -> list[Array]:
    """The outputs of a node without free axes. They may be views of the inputs."""
    with np.errstate(all="ignore"):
        if isinstance(node.layer, Recurrent):
            return recurrent.run(node, arrays)
        present = [array for array in arrays if array is not None]
        if isinstance(node.layer, Scan):
            return loops.run(node, present, run)
        return stateless.run(node, present)


def run(graph: Graph, given: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
    """Every tensor of a bound graph, constants included, from the values of its inputs."""
    values = dict(given)
    constants = (*(x for node in graph.nodes for x in node.operands), *graph.results)
    values |= {x: x.data for x in constants if x.data is not None}
    for node in graph.nodes:
        outputs = evaluate(node, [None if x is None else values[x] for x in node.inputs])
        values.update(zip(node.outputs, outputs, strict=True))
    return values


def outputs(graph: Graph, arrays: Mapping[str, Array]) -> list[Array]:
    """The outputs of a first call, for arrays by input name. The graph may have free axes."""
    bound, values = first_call(graph, [arrays[x.name].astype(x.dtype) for x in graph.inputs])
    return [values[y] for y in bound.outputs]


def first_call(graph: Graph, inputs: Sequence[Array]) -> tuple[Graph, dict[Tensor, Array]]:
    """Run a graph from its initial state. Returns it bound to the inputs, and all its tensors."""
    known = dict(zip(graph.inputs, inputs, strict=True))
    nodes, values = list[Node](), dict[Tensor, Array]()
    for reads, stage in stages(graph):
        given = [*(known[x] if x.data is None else x.data for x in reads), *inputs]
        bound = binding.bind_to_arrays(stage, given)
        starts = {v.read: np.broadcast_to(v.initial, v.read.sizes) for v in bound.variables}
        values |= run(bound, starts | dict(zip(bound.inputs, given, strict=True)))
        known.update(zip(stage.outputs, (values[y] for y in bound.outputs), strict=True))
        nodes += bound.nodes
    return dataclasses.replace(bound, nodes=tuple(nodes)), values
