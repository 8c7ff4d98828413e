"""Tests on random inputs that a replacement computes what the original layers do."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ... import reference
from ...errors import InputError
from ...graph import Array, Graph, Node, Tensor, binding, dims
from ..editing import ancestors

_SPREADS = (0.1, 2.0)  # of the inputs: gates that are nearly linear, and gates that saturate
_LARGEST = 2**26  # elements in a tensor; a match that needs more to check is not trusted
_TOLERANCE = 1e-4  # as a fraction of the largest value


def agree(
    producers: Mapping[Tensor, Node], leaves: Iterable[Tensor], pairs: Mapping[Tensor, Tensor]
) -> bool:
    """Whether the two tensors of each pair are equal as functions of the leaves."""
    results = (*pairs, *pairs.values())
    nodes = tuple(map(_in_float, ancestors(results, producers, leaves)))
    made = {y for node in nodes for y in node.outputs}
    read = dict.fromkeys(x for node in nodes for x in node.operands)
    inputs = tuple(x for x in read if x.data is None and x not in made)
    try:
        graph = binding.bind(Graph(inputs, nodes, results, ()), _small_lengths([*inputs, *made]))
        if any(math.prod(x.sizes) > _LARGEST for x in (*graph.inputs, *graph.producers)):
            return False
        random = np.random.default_rng(0)
        for spread in _SPREADS:
            given = {
                x: (spread * random.standard_normal(x.sizes)).astype(x.dtype) for x in graph.inputs
            }
            values = reference.run(graph, given)
            arrays = [values[y] for y in graph.outputs]
            if not all(map(_close, arrays[: len(pairs)], arrays[len(pairs) :])):
                return False
    except InputError:
        return False
    return True


def _in_float(node: Node) -> Node:
    """Dequantize a node's weights. With int8, splitting a product changes its input's rounding."""
    layer = node.layer.map_parameters(lambda weights: Tensor.of(weights.real()))
    return dataclasses.replace(node, layer=layer)


def _small_lengths(tensors: Sequence[Tensor]) -> dict[str, int]:
    """Return small values for the free axes, at which no tensor is empty."""
    sizes = {n for x in tensors for n in x.shape if isinstance(n, dims.Size)}
    names = {symbol.name for n in sizes for symbol in dims.symbols(n)}
    for power in range(1, 13):
        values = dict.fromkeys(names, 2**power)
        if all(dims.known(dims.substitute(n, values)) > 0 for n in sizes):
            break
    return values


def _close(a: Array, b: Array) -> bool:
    return bool(np.abs(a - b).max(initial=0) <= _TOLERANCE * np.abs(a).max(initial=0) + 1e-7)
