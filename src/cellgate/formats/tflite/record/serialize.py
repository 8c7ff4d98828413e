"""Turns a graph into JSON values. Constants' data goes into the file's buffers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ....graph import Array, Graph, Size, Tensor, dims


def serialize(graph: Graph, store: Callable[[Array], int]) -> dict[str, Any]:
    """Tensors are numbered in order: the inputs, the variables, and then each node's outputs."""
    made = (y for node in graph.nodes for y in node.outputs)
    edges = (*graph.inputs, *(variable.read for variable in graph.variables), *made)
    numbers = {x: i for i, x in enumerate(edges)}

    def edge(x: Tensor | None) -> Any:
        return None if x is None else numbers[x] if x in numbers else plain(x)

    def kind_of(x: Tensor) -> dict[str, Any]:
        return {name: plain(getattr(x, name)) for name in ("shape", "dtype", "quantization")}

    def plain(value: Any) -> Any:
        match value:
            case Tensor():
                return kind_of(value) | {"buffer": store(value.array)}
            case Graph():
                return serialize(value, store)
            case Size():
                return {"sum": [[n, *map(factor, factors)] for factors, n in value.terms]}
            case np.dtype() | type():
                return np.dtype(value).name
            case np.generic():
                return plain(value.item())
            case float() if not math.isfinite(value):
                return repr(value)
            case tuple() | list():
                return list(map(plain, value))
            case _ if dataclasses.is_dataclass(value):
                return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
        return value

    def factor(part: Any) -> Any:
        if isinstance(part, dims.Symbol):
            return plain(part)
        return [part.function, plain(part.a), plain(part.b)]

    return {
        "inputs": [
            kind_of(x) | {"name": x.name} | ({"rounded": True} if x.rounded else {})
            for x in graph.inputs
        ],
        "variables": [
            {
                "name": variable.name,
                "read": kind_of(variable.read),
                "initial": plain(Tensor.exactly(variable.initial)),
                "written": edge(variable.written),
            }
            for variable in graph.variables
        ],
        "nodes": [
            {
                "name": node.name,
                "kind": node.kind,
                "layer": plain(node.layer),
                "inputs": list(map(edge, node.inputs)),
            }
            for node in graph.nodes
        ],
        "outputs": [
            {"name": name, "tensor": edge(y)}
            for name, y in zip(graph.output_names, graph.outputs, strict=True)
        ],
    }
