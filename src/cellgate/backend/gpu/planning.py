"""From a bound graph to launches. With tuned kernels, neighbouring layers share a launch:

- an elementwise layer runs in the epilogue of the product before it, or within the reduction
  after it;
- slices and transposes in a row are one copy, and so are those that lead into a concatenation;
- two recurrent layers that do not need each other, such as two directions, run side by side;
- a recurrent layer reads its state where that lies, and writes straight into a concatenation.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...graph import Graph, Node, Tensor
from ...graph.layers import Concat, Recurrent, Reshape, Slice
from ...graph.layers.movement import Movement, View, Viewing, row_major
from ...graph.scan import Scan
from ...lowering.fused import Fused
from ...lowering.pointwise import Pointwise
from ..kernels import loop_nest, memory
from ..kernels.copies import copy
from ..kernels.fusion import fuse
from ..kernels.kernel import Argument, Call, Operation, Part
from .nvidia.dense_conv import TunedProduct
from .nvidia.elementwise import TunedElementwise, strided_copy
from .nvidia.operation import has_small_indices
from .nvidia.recurrent import TunedRecurrent
from .nvidia.reductions import TunedReduction
from .operations import ALIGNMENT, Operations, Prepared


def lay_out(
    graph: Graph, prepared: Mapping[str, Prepared | None], operations: Operations, portable: bool
) -> memory.MemoryPlan:
    if portable:
        chosen = {n.name: each.portable() for n in graph.nodes if (each := prepared.get(n.name))}
        return memory.lay_out(graph, chosen, copy, ALIGNMENT)
    fusion = _Fusion(*_fused_again(graph, prepared, operations))
    return memory.lay_out(fusion.fused(), fusion.calls, copy, ALIGNMENT)


def _fused_again(
    graph: Graph, prepared: Mapping[str, Prepared | None], operations: Operations
) -> tuple[Graph, dict[Node, Operation]]:
    """Some elementwise layers could not be joined while their lengths were unknown."""
    known = set(graph.nodes)
    loose = sum(isinstance(node.layer, Pointwise) for node in known)
    if loose > 1 and not any(isinstance(node.layer, Scan) for node in known):
        graph = fuse(graph)
    chosen = {}
    for node in (node for node in graph.nodes if not isinstance(node.layer, Reshape)):
        each = prepared[node.name] if node in known else operations.prepare(node)
        assert each
        chosen[node] = each.choose(node)
    return graph, chosen


def _is_vector(x: Tensor, length: int) -> bool:
    """Whether it is a constant with an element for each column."""
    return x.data is not None and x.sizes[-1:] == (length,) and x.data.size == length


def _long_axes(x: Tensor) -> list[int]:
    return [n for n in x.sizes if n != 1]


@dataclass(frozen=True)
class _FixedCalls(Operation):
    listed: list[Call]

    def calls(self, node: Node) -> list[Call]:
        return self.listed


class _Fusion:
    def __init__(self, graph: Graph, operations: Mapping[Node, Operation]) -> None:
        self._graph, self._operations = graph, operations
        self.calls = {node.name: operation for node, operation in operations.items()}
        self._absorbed: set[Node] = set()  # into an earlier node
        self._targets: dict[Tensor, tuple[Part, int]] = {}  # with the pitch of the tensor's rows
        for node in graph.nodes:
            if isinstance(node.layer, Concat):
                self._concatenate_in_place(node, node.layer.axis)

    def fused(self) -> Graph:
        """The graph after fusion. A fused node has the calls of both its layers in `self.calls`."""
        nodes: list[Node] = []
        absorbed = self._absorbed
        for position, node in enumerate(self._graph.nodes):
            if node in absorbed:
                continue
            operation, partner = self._operations.get(node), None
            if not all(map(memory.byte_size, node.outputs)):
                pass
            elif isinstance(operation, TunedProduct):
                node, partner = self._with_epilogue(node, operation)
            elif isinstance(operation, TunedRecurrent):
                later = [n for n in self._graph.nodes[position + 1 :] if n not in absorbed]
                node, partner = self._recurrent(node, operation, later)
            elif isinstance(operation, TunedReduction):
                node = self._with_prologue(node, operation)
            elif isinstance(operation, TunedElementwise) and isinstance(
                node.layer, Viewing | Concat
            ):
                node = self._through_views(node)
            nodes.append(node)
            absorbed.update([partner] if partner else [])
        return dataclasses.replace(self._graph, nodes=tuple(nodes)).pruned()

    def _with_epilogue(self, node: Node, operation: TunedProduct) -> tuple[Node, Node | None]:
        (y,) = node.outputs
        reader = self._graph.only_consumer(y)
        if (
            reader is None
            or not isinstance(reader.layer, Fused)
            or not isinstance(follower := self._operations[reader], TunedElementwise)
            or any(reader.layer.views)
            or reader.operands[0] is not y
            or not all(_is_vector(x, y.sizes[-1]) for x in reader.operands[1:])
            or [result.sizes for result in reader.outputs] != [y.sizes]
        ):
            return node, None
        self.calls[node.name] = _FixedCalls(operation.calls(node, *follower.calls(reader)))
        return dataclasses.replace(node, outputs=reader.outputs), reader

    def _with_prologue(self, node: Node, operation: TunedReduction) -> Node:
        (x,) = node.operands
        maker = self._graph.producers.get(x)
        if (
            maker is None
            or maker in self._absorbed
            or not isinstance(maker.layer, Fused)
            or not isinstance(before := self._operations[maker], TunedElementwise)
            or maker.outputs != (x,)
            or self._graph.only_consumer(x) is not node
        ):
            return node
        self.calls[node.name] = _FixedCalls(operation.calls(node, *before.calls(maker)))
        return dataclasses.replace(node, inputs=maker.inputs)

    def _through_views(self, node: Node) -> Node:
        """Copies each operand from its origin, unless a recurrent layer has put it in place."""
        assert isinstance(node.layer, Movement)
        (y,), calls, inputs = node.outputs, [], []
        for move in node.layer.moves(y.sizes, *(x.sizes for x in node.operands)):
            x = node.operands[move.input]
            origin, view = self._origin(x, node)
            if isinstance(node.layer, Viewing):
                _, view = node.layer.view(x.sizes, view)
            inputs.append(origin)
            if self._made_for(x, node)[0] not in self._targets:
                calls.append(strided_copy(move.extents, (origin, view), (y, move.target)))
        self.calls[node.name] = _FixedCalls(calls)
        return dataclasses.replace(node, inputs=tuple(inputs))

    def _origin(self, x: Tensor, reader: Node) -> tuple[Tensor, View]:
        """Where x can be read, without making the views that only this reader needs."""
        maker, itself = self._graph.producers.get(x), (x, View(0, row_major(x.sizes)))
        if (
            not maker
            or not isinstance(maker.layer, Viewing)
            or self._graph.only_consumer(x) is not reader
        ):
            return itself
        (before,) = maker.operands
        if isinstance(maker.layer, Reshape) and _long_axes(before) != _long_axes(x):
            return itself
        origin, view = self._origin(before, maker)
        if not has_small_indices(origin):
            return itself
        return origin, maker.layer.view(before.sizes, view)[1]

    def _concatenate_in_place(self, node: Node, axis: int) -> None:
        (whole,) = node.outputs
        if not memory.byte_size(whole) or not isinstance(self._operations[node], TunedElementwise):
            return
        outer, pitch = math.prod(whole.sizes[:axis]), math.prod(whole.sizes[axis:])
        start = 0
        for part in node.operands:
            width, (y, maker) = math.prod(part.sizes[axis:]), self._made_for(part, node)
            if maker and outer == 1:
                self._targets[y] = Part(whole, start), y.sizes[-1]
            elif maker and y is maker.outputs[0] and y.sizes[-1] == width:
                self._targets[y] = Part(whole, start), pitch
            start += width

    def _made_for(self, x: Tensor, reader: Node) -> tuple[Tensor, Node | None]:
        """The output that x reshapes, and its tuned recurrent layer if nothing else reads it."""
        while self._graph.only_consumer(x) is reader and (maker := self._graph.producers.get(x)):
            if not isinstance(maker.layer, Reshape):
                return x, maker if isinstance(self._operations[maker], TunedRecurrent) else None
            x, reader = maker.operands[0], maker
        return x, None

    def _source(self, x: Tensor) -> Part:
        """Where a tensor's elements lie, seen through reshapes and contiguous slices."""
        maker = self._graph.producers.get(x)
        if maker is None or not isinstance(maker.layer, Reshape | Slice):
            return Part(x, 0)
        whole, skipped = maker.operands[0], 0
        if isinstance(maker.layer, Slice):
            shape, view = maker.layer.view(whole.sizes, View(0, row_major(whole.sizes)))
            if [axis.strides for axis in loop_nest.coalesced(shape, [view.strides])] != [(1,)]:
                return Part(x, 0)
            skipped = view.offset
        source = self._source(whole)
        return Part(source.tensor, source.offset + skipped)

    def _read(self, node: Node) -> list[Tensor]:
        """What a recurrent layer's launches read."""
        x, *others = node.operands
        return [x, *(self._source(other).tensor for other in others)]

    def _recurrent(
        self, node: Node, operation: TunedRecurrent, later: Sequence[Node]
    ) -> tuple[Node, Node | None]:
        both, calls = [node], None
        if second := next((n for n in later if isinstance(n.layer, Recurrent)), None):
            between = (node, *later[: later.index(second)])
            unready = {y for each in between for y in each.outputs}
            other = self._operations[second]
            if isinstance(other, TunedRecurrent) and unready.isdisjoint(self._read(second)):
                calls = operation.calls_beside(node, other, second)
                both += [second] if calls else []
        sources = {x: self._source(x) for each in both for x in each.operands[1:]}
        listed = [self._in_place(call, sources) for call in calls or operation.calls(node)]
        self.calls[node.name] = _FixedCalls(listed)
        inputs = tuple(x for each in both for x in self._read(each))
        outputs = tuple(y for each in both for y in each.outputs)
        return Node(node.name, node.layer, inputs, outputs), second if calls else None

    def _in_place(self, call: Call, sources: Mapping[Tensor, Part]) -> Call:
        args: dict[str, Argument] = dict(call.args)
        for name, x in call.args.items():
            if isinstance(x, Tensor) and x in self._targets:
                args[name], pitch = self._targets[x]
                if f"{name}_pitch" in args:
                    args[f"{name}_pitch"] = pitch
            elif isinstance(x, Tensor) and x in sources:
                args[name] = sources[x]
        return dataclasses.replace(call, args=args)
