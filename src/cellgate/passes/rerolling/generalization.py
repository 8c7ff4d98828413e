"""One graph for any length, from graphs that differ only in numbers that follow the length."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...graph import Dim, Graph, GraphBuilder, Node, Size, Tensor, compose, dims
from ...graph.identity import Identities
from ...graph.layers import Convert, Lengths, Range
from ...graph.layers.base import Parameters


def generalized(graphs: Sequence[Graph], length: Size, values: Sequence[int]) -> Graph:
    """Merge graphs that were traced at these values of the length, some odd and some even.

    Raises `UnsupportedError`, with the reason as a clause, if they differ in any other way.
    """
    return _Merger(length, values).graph(graphs)


class _Merger:
    """Each method takes the versions of one thing, from all the graphs, and merges them."""

    def __init__(self, length: Size, values: Sequence[int]) -> None:
        self.name, self.values = repr(length), values
        self.lengths: dict[Dim, None] = {length: None}  # those met so far, the latest last
        self.identities, self.layer = Identities(), ""

    def graph(self, graphs: Sequence[Graph]) -> Graph:
        first, b = graphs[0], GraphBuilder()
        if len({(len(g.inputs), len(g.outputs), *(n.kind for n in g.nodes)) for g in graphs}) > 1:
            raise UnsupportedError("its steps are not all alike, so they do not form a loop")
        new: dict[tuple[Tensor, ...], Tensor] = {}
        for versions in zip(*(graph.inputs for graph in graphs), strict=True):
            shape = self.option([x.shape for x in versions])
            b.inputs.append(new.setdefault(versions, dataclasses.replace(versions[0], shape=shape)))

        def tensor(versions: tuple[Any, ...]) -> Tensor:
            return new.get(versions) or self.constant(b, versions)

        nodes: tuple[Node, ...]
        for nodes in zip(*(graph.nodes for graph in graphs), strict=True):
            self.layer = nodes[0].name
            if len({len(node.inputs) for node in nodes}) > 1:
                raise self.varying()
            inputs = [x[0] and tensor(x) for x in zip(*(n.inputs for n in nodes), strict=True)]
            for n in (n for x in inputs if x for n in x.shape if isinstance(n, Size)):
                self.lengths[n] = self.lengths.pop(n, None)
            outputs = b.add(self.option([n.layer for n in nodes]), *inputs, name=nodes[0].name)
            new.update(zip(zip(*(n.outputs for n in nodes), strict=True), outputs, strict=True))
        results = map(tensor, zip(*(graph.outputs for graph in graphs), strict=True))
        return b.graph(list(results), first.output_names)

    def varying(self) -> UnsupportedError:
        return UnsupportedError(f"layer {self.layer!r} changes with the number of steps")

    def option(self, versions: Sequence[Any]) -> Any:
        first = versions[0]
        if all(isinstance(value, int | Size) for value in versions):
            return self.formula(versions)
        if len(set(map(type, versions))) > 1:
            raise self.varying()
        if isinstance(first, Graph):
            return self.graph(versions)
        if isinstance(first, Parameters):
            if len(set(map(self.identities.key, versions))) == 1:
                return first
            options = {name: self.option([vars(v)[name] for v in versions]) for name in vars(first)}
            return first.replace(**options)
        if isinstance(first, tuple) and len(set(map(len, versions))) == 1:
            return tuple(map(self.option, zip(*versions, strict=True)))
        distinct = map(self.identities.tensor, versions) if isinstance(first, Tensor) else versions
        if len(set(distinct)) > 1:
            raise self.varying()
        return first

    def formula(self, versions: Sequence[Dim]) -> Dim:
        """Fit a multiple of a length that has been met, plus a number."""
        if len(set(versions)) == 1:
            return versions[0]
        for length in reversed(self.lengths):
            at = [dims.substitute(length, {self.name: n}) for n in self.values]
            if at[0] == at[1]:
                continue
            factor = (versions[1] - versions[0]) // (at[1] - at[0])
            offset = versions[0] - factor * at[0]
            if all(factor * n + offset == version for n, version in zip(at, versions, strict=True)):
                return factor * length + offset
        raise self.varying()

    def constant(self, b: GraphBuilder, versions: Sequence[Tensor]) -> Tensor:
        """Merge constants that are equal, filled with one number, a range, or a length."""
        first, arrays = versions[0], [x.data for x in versions if x.data is not None]
        if len(arrays) < len(versions):
            raise self.varying()
        if len(set(map(self.identities.tensor, versions))) == 1:
            return first
        shape = self.option([x.shape for x in versions])
        if len(filling := np.unique(np.concatenate([a.ravel() for a in arrays]))) == 1:
            return compose.broadcast_to(b, Tensor.of(filling[0]), shape)
        if all(np.array_equal(a.ravel(), np.arange(a.size)) for a in arrays):
            x = b.one(Range(dtype=first.dtype, count=dims.product(shape)))
        elif all(a.size == 1 and float(a.item()).is_integer() for a in arrays):
            number = self.formula([int(a.item()) for a in arrays])
            x = b.one(Lengths(dtype=np.dtype("int64"), values=(number,)))
            x = b.one(Convert(dtype=first.dtype), x)
        else:
            raise self.varying()
        return compose.reshape(b, x, shape)
