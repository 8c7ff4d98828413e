"""Layers joined by tensors. A graph is flat and immutable, and its nodes are in running order."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..errors import InputError
from .layers import Layer, Measure, Recurrent
from .tensor import FLOAT64, WIDE_INTEGERS, Array, DType, Tensor


@dataclass(frozen=True, eq=False)
class Node:
    """A layer at its place in a graph. An optional input that is left out is None."""

    name: str  # unique in its graph
    layer: Layer
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]

    @property
    def kind(self) -> str:
        return self.layer.kind

    @property
    def dtype(self) -> DType:
        return self.outputs[0].dtype

    @cached_property
    def operands(self) -> tuple[Tensor, ...]:
        """The inputs that are present."""
        return tuple(x for x in self.inputs if x is not None)

    def __repr__(self) -> str:
        return f"<{self.kind} layer {self.name!r}: {self.dtype} {list(self.outputs[0].shape)}>"

    def problems(self) -> list[str]:
        found = input_problems(self.layer, self.inputs)
        return labelled(self.name, found or output_problems(self.outputs))


def input_problems(layer: Layer, inputs: Sequence[Tensor | None]) -> list[str]:
    fewest, most = layer.arity
    absent = None in inputs and (inputs[0] is None or not isinstance(layer, Recurrent))
    if absent or not fewest <= len(inputs) <= most:
        return [f"a {layer.kind} layer cannot take {sum(x is not None for x in inputs)} inputs"]
    return list(dict.fromkeys(layer.problems(*inputs)))


def output_problems(outputs: Iterable[Tensor]) -> list[str]:
    return [f"the output {problem}" for y in outputs for problem in y.problems()]


def labelled(name: str, problems: Iterable[str]) -> list[str]:
    return [f"layer {name!r}: {problem}" for problem in problems]


@dataclass(frozen=True, eq=False)
class Variable:
    """State outside any recurrent layer: `read` is `initial`, or in a stream the last `written`."""

    name: str
    read: Tensor  # made by no node, like an input
    written: Tensor
    initial: Array


@dataclass(frozen=True, eq=False)
class Specialization:
    """An axis on which the layers match the source only at its present length, as with `[:10]`."""

    tensor: Tensor
    axis: int
    reason: str


@dataclass(frozen=True)
class CallDefaults:
    """What is known about how a model is called, from its reader, `save` or `quantize`."""

    lengths: tuple[tuple[str, int], ...] = ()  # of the free axes, by name
    stateful: bool | None = None
    axis: int | None = None  # the time axis of the main input
    traced: bool = False  # from code, which may do anything at other lengths of a fixed axis
    no_stream: str = ""  # why the source's state could not be read, if it has such state

    def __post_init__(self) -> None:
        if not isinstance(self.stateful, bool | None):
            raise InputError(f"stateful is {self.stateful!r}, but needs to be True, False or None")
        if self.axis is not None and type(self.axis) is not int:
            raise InputError(f"axis is {self.axis!r}, but needs to be an int")


@dataclass(frozen=True, eq=False)
class Graph:
    """A tensor is an input, a variable's `read`, a constant (it has data) or one node's output.

    Inputs go by their tensors' names. Each axis of an input is an int or a bare `dims.free`.
    """

    inputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Tensor, ...]
    output_names: tuple[str, ...]
    variables: tuple[Variable, ...] = ()
    specializations: tuple[Specialization, ...] = ()  # a reader's; the passes drop them
    calls: CallDefaults = CallDefaults()  # a rewritten graph does not inherit them
    # Pairs of a node's name and the path of the framework's module that made it; nor these.
    scopes: tuple[tuple[str, str], ...] = ()

    @cached_property
    def producers(self) -> dict[Tensor, Node]:
        return {y: node for node in self.nodes for y in node.outputs}

    @cached_property
    def consumers(self) -> defaultdict[Tensor, list[Node]]:
        """The nodes that read a tensor, once for each time that they do."""
        found = defaultdict(list)
        for node in self.nodes:
            for x in node.operands:
                found[x].append(node)
        return found

    def only_consumer(self, x: Tensor) -> Node | None:
        """The node that reads x once, if nothing else needs x, not even as a result."""
        readers = self.consumers[x]
        return readers[0] if len(readers) == 1 and x not in self.results else None

    @cached_property
    def measures(self) -> tuple[Node, ...]:
        """The nodes that take a length from data."""
        return tuple(node for node in self.nodes if isinstance(node.layer, Measure))

    @property
    def sources(self) -> tuple[Tensor, ...]:
        """What no node makes: the inputs, then what variables read as."""
        return (*self.inputs, *(variable.read for variable in self.variables))

    @property
    def results(self) -> tuple[Tensor, ...]:
        """Everything that must be computed: the outputs, then what variables are set to."""
        return (*self.outputs, *(variable.written for variable in self.variables))

    @property
    def rounded_types(self) -> set[DType]:
        """The types whose conversion to float32 may lose digits that the source keeps."""
        integers = any(x.rounded and x.dtype.kind != "f" for x in self.inputs)
        return {FLOAT64, *(WIDE_INTEGERS if integers else ())}

    def problems(self) -> Iterator[str]:
        for x in self.inputs:
            yield from (f"input {x.name!r} {problem}" for problem in x.problems())
        for node in self.nodes:
            yield from node.problems()

    def called(self, **defaults: Any) -> Graph:
        """The graph with these fields of `calls` set, but for those that are None."""
        given = {name: value for name, value in defaults.items() if value is not None}
        return dataclasses.replace(self, calls=dataclasses.replace(self.calls, **given))

    def pruned(self) -> Graph:
        """Without the nodes that no result needs."""
        needed, unused = set(self.results), list(self.measures)
        while True:
            kept = []
            for node in reversed(self.nodes):
                if not needed.isdisjoint(node.outputs):
                    needed.update(node.operands)
                    kept.append(node)
            used = {s for node in kept for s in node.layer.symbols()} if unused else set()
            if not (wanted := [node for node in unused if node.layer.symbols() <= used]):
                return dataclasses.replace(self, nodes=tuple(reversed(kept)))
            needed.update(node.outputs[0] for node in wanted)
            unused = [node for node in unused if node not in wanted]
