"""A session's backends, and how a graph is shared out between them."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import backend
from ..backend import Backend, Options, Plan
from ..errors import DeviceError, InputError, ModelError, UnsupportedError
from ..graph import Array, Graph, Node, Tensor
from ..graph.identity import Identities
from ..graph.layers import Choose, Layer, Planned, Recurrent, Require, Weighted
from . import arrays
from .placement import place


class Devices:
    """Owns the backends of one session, and the kernels and packed weights of its nodes."""

    def __init__(self, graph: Graph, names: Sequence[str], options: Options) -> None:
        if problems := list(graph.problems()):
            raise ModelError("\n".join(problems))
        available = _available(names, options)
        self.placement, reasons = place(graph, [type(b) for b in available.values()])
        if reasons:
            raise UnsupportedError("\n".join(reasons))
        used = [b for name, b in available.items() if name in self.placement.values()]
        self.backends = used or list(available.values())[:1]
        self.graph = self.optimized(graph)
        self.replays = len(self.backends) == 1 and self.backends[0].replays
        self._prepared: dict[tuple[str, Layer], Any] = {}
        self._shared: dict[Hashable, Any] = {}
        self._identities = Identities()

    def optimized(self, graph: Graph) -> Graph:
        return self.backends[0].optimize(graph) if len(self.backends) == 1 else graph

    def backend_of(self, node: Node) -> Backend:
        """Return the backend that runs a node. One that the session has added to the model, such as
        a conversion, goes to the first backend that supports it."""
        if len(self.backends) == 1:
            return self.backends[0]
        name = self.placement.get(node.name)
        preferred = sorted(self.backends, key=lambda b: b.name != name)
        return next((b for b in preferred if not any(b.unsupported(node))), preferred[0])

    def prepare(self, graph: Graph) -> dict[str, Any]:
        gone = Choose | Require if self.replays else Planned  # once the graph is bound
        nodes = [node for node in graph.nodes if not isinstance(node.layer, gone)]
        for node in nodes:
            if missing := [name for name, p in node.layer.parameters() if p.data is None]:
                raise ModelError(f"layer {node.name!r}: {', '.join(missing)} have no data")
            if (node.name, node.layer) not in self._prepared:
                self._prepared[node.name, node.layer] = self._prepare(node)
        return {node.name: self._prepared[node.name, node.layer] for node in nodes}

    def reuse(self, node: Node, prepared: Node) -> None:
        """Run a node with the kernels of another, which is prepared already."""
        self._prepared[node.name, node.layer] = self._prepared[prepared.name, prepared.layer]

    def _prepare(self, node: Node) -> Any:
        """Nodes with the same weights, such as the steps of an unrolled loop, pack them once."""
        layer, owner = node.layer, self.backend_of(node)
        if not isinstance(layer, Weighted | Recurrent):
            return owner.prepare(node)
        valid = layer.operands(node.inputs)[-1] if isinstance(layer, Recurrent) else None
        tensors = (node.operands[0], valid, *node.outputs)
        key = self._identities.key(layer), owner.name, *map(_description, tensors)
        if key not in self._shared:
            self._shared[key] = owner.prepare(node)
        return self._shared[key]

    def plan(self, graph: Graph, prepared: Mapping[str, Any]) -> Plan:
        if len(self.backends) == 1:
            return self.backends[0].plan(graph, prepared)
        segments = []
        for owner, run in itertools.groupby(graph.nodes, self.backend_of):
            part = _segment(graph, tuple(run))
            own = {n.name: prepared[n.name] for n in part.nodes if n.name in prepared}
            segments.append((part, owner.plan(part, own)))
        return _PartitionedPlan(graph, segments)

    def clean(self, value: Any, wanted: Tensor) -> Any:
        if type(value) is np.ndarray or not any(b.owns(value) for b in self.backends):
            return arrays.clean(value, wanted, unrounded=True)
        if len(self.backends) > 1:
            raise InputError(
                f"input {wanted.name!r} is on a device, but not every layer runs there"
            )
        value = self.adopted(value, wanted)
        if arrays.accepted_type(value.dtype, wanted) != value.dtype:
            raise InputError(
                f"input {wanted.name!r} is {value.dtype}, but needs to be {wanted.dtype}"
            )
        return value

    def adopted(self, array: Any, wanted: Tensor) -> Any:
        """Convert a device array, or a plan's result, to the form that plans take."""
        if type(array) is np.ndarray:
            return array
        return self.backends[0].adopt(array, lambda dtype: arrays.accepted_type(dtype, wanted))

    def to_host(self, array: Any) -> Array:
        return array.copy() if type(array) is np.ndarray else self.backends[0].to_host(array)


def _description(x: Tensor | None) -> Hashable:
    return x and (x.shape, x.dtype, x.quantization)


def _available(names: Sequence[str], options: Options) -> dict[str, Backend]:
    found, errors = {}, []
    for name in names:
        try:
            found[name] = backend.find(name)(options)
        except DeviceError as error:
            errors.append(str(error))
    if not found:
        raise DeviceError("\n".join(errors))
    return found


def _segment(graph: Graph, nodes: tuple[Node, ...]) -> Graph:
    made = [y for node in nodes for y in node.outputs]
    read = dict.fromkeys(x for node in nodes for x in node.operands if x.data is None)
    outputs = [
        y for y in made if y in graph.outputs or any(n not in nodes for n in graph.consumers[y])
    ]
    inputs = tuple(x for x in read if x not in made)
    return Graph(inputs, nodes, tuple(outputs), tuple(graph.producers[y].name for y in outputs))


@dataclass(frozen=True)
class _PartitionedPlan(Plan):
    """Runs a plan on each backend in turn, and passes NumPy arrays between them."""

    graph: Graph
    segments: list[tuple[Graph, Plan]]

    def run(self, arrays: Sequence[Array], kept: int) -> list[Array]:
        values = dict(zip(self.graph.inputs, arrays, strict=True))
        for part, plan in self.segments:
            values.update(
                zip(part.outputs, plan.run([values[x] for x in part.inputs], 0), strict=True)
            )
        return [np.array(values.get(y, y.data)) for y in self.graph.outputs]
