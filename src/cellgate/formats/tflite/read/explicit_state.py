"""Reads a subgraph as a pure function, with the state that LiteRT keeps as inputs and outputs."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping, Sequence

from ....graph import Array, Graph, rewrite
from ....passes import prepare
from ..file import schema
from ..file.decoded import File, variable_tensors
from .reader import translate


def read(
    file: File, number: int, shapes: Mapping[int, Sequence[int]]
) -> tuple[Graph, dict[str, Array]]:
    """A prepared graph, and the first value of each resource variable by name.

    The subgraph's own inputs and outputs are followed by its `variable_tensors`, and then by the
    resource variables. `shapes` replaces the shapes of some tensors, with -1 for any length.
    """
    subgraph = file.subgraph(number)
    tensors, state = list(subgraph.tensors), variable_tensors(subgraph)
    for index, shape in shapes.items():
        tensors[index] = dataclasses.replace(tensors[index], shape=shape, shape_signature=shape)
    subgraphs = list(file.model.subgraphs)
    subgraphs[number] = dataclasses.replace(
        subgraph,
        tensors=tensors,
        inputs=[*subgraph.inputs, *state],
        outputs=[*subgraph.outputs, *state],
    )
    edited = copy.copy(file)
    edited.model = dataclasses.replace(file.model, subgraphs=subgraphs)
    graph = translate(edited, {}, schema.Signature(subgraph=number))
    names = {v: f"resource {v.name}" for v in graph.variables}
    exposed = Graph(
        (*graph.inputs, *(v.read for v in names)),
        graph.nodes,
        graph.results,
        (*graph.output_names, *names.values()),
    )
    named = {v.read: dataclasses.replace(v.read, name=name) for v, name in names.items()}
    return prepare(rewrite(exposed, lambda *_: None, named)), {v.name: v.initial for v in names}
