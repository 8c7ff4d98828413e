"""Rewrites a float graph with some of its layers in integers, and conversions between."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ...graph import Graph, GraphBuilder, Node, Quantization, Tensor, Variable
from ...graph.layers import Layer, MatMul, Recurrent, Weighted
from ...graph.tensor import FLOAT32, INT8, INT16
from ..calibrate.calibration import Statistics
from ..cells import UINT8_H, Recipe, recipe_of
from ..memo import Memo
from ..operator_support import fixed_output
from ..roles import (
    casts_integers,
    dequantizes,
    float_operands,
    has_one_scale,
    is_passthrough,
    quantizes,
    state_pairs,
)
from ..storage import REAL, Storage
from .assignment import Assignment, Precision
from .products import integer_product


class Conversion:
    """`graph` is the result, and `new` maps each tensor of the float graph to its counterpart."""

    def __init__(
        self,
        graph: Graph,
        statistics: Statistics,
        precision: Precision,
        carry: Mapping[str, str],
        memo: Memo,
    ) -> None:
        self._statistics, self._precision, self._memo = statistics, precision, memo
        self._integer, loops = precision.integer, dict(state_pairs(graph, carry))
        self._assignment = Assignment(graph, statistics, precision, loops, memo)
        self._builder = builder = GraphBuilder()
        self._converted: dict[tuple[Tensor, Storage], Tensor] = {}
        self.new = {x: self._source(x) for x in graph.sources}
        builder.inputs += [self.new[x] for x in graph.inputs]
        for node in graph.nodes:
            self.new.update(zip(node.outputs, self._added(node), strict=True))
        builder.variables += map(self._variable, graph.variables)
        fed = {x.name: Storage.of(self.new[x]) for x in graph.inputs}
        outputs = [
            self._stored(y, fed[carry[name]]) if name in carry else self.new.get(y, y)
            for name, y in zip(graph.output_names, graph.outputs, strict=True)
        ]
        self.graph = builder.graph(outputs, graph.output_names)

    def _variable(self, old: Variable) -> Variable:
        read = self.new[old.read]
        storage = Storage.of(read)
        initial = old.initial if read is old.read else storage.constant(old.initial).array
        return Variable(old.name, read, self._stored(old.written, storage), initial)

    def _source(self, x: Tensor) -> Tensor:
        storage = self._assignment.storage(x)
        if storage == REAL:
            return x
        return Tensor(x.shape, storage.dtype, storage.quantization, name=x.name)

    def _stored(self, old: Tensor, storage: Storage) -> Tensor:
        """The old tensor's values in the new graph, kept as `storage`."""
        x = self.new.get(old, old)
        if Storage.of(x) == storage:
            return x
        if x.data is not None:
            return storage.constant(x.real(), x.name)
        if (x, storage) not in self._converted:
            maker = self._builder.producers.get(x)
            name = f"{maker.name if maker else x.name} as {storage.dtype}"
            source = maker.operands[0] if maker and maker.operands and casts_integers(maker) else x
            self._converted[x, storage] = self._builder.one(storage.converter, source, name=name)
        return self._converted[x, storage]

    def _values(self, old: Tensor, node: Node) -> Tensor:
        """The tensor in the type that the node computes in, at any scale."""
        x, dtype = self.new.get(old, old), self._precision.dtype_of(node)
        if x.data is not None:
            return self._stored(old, Storage.holding(x.array, dtype))
        present = Storage.of(x).signed()
        if (present.dtype, dtype) == (INT8, INT16):
            present = present.widened()
        usable = present.dtype == dtype and not self._assignment.holds_cells(old)
        return self._stored(old, present if usable else self._assignment.as_values(old, node))

    def _added(self, node: Node) -> Sequence[Tensor]:
        """Add the node's counterpart to the new graph, and return its outputs."""
        if dequantizes(node):  # each reader converts to what it needs
            return [self.new.get(x, x) for x in node.operands]
        if node.name in self._integer and (recipe := recipe_of(node)):
            return self._recurrent(node, recipe)
        layer, operands = self._rewritten(node)
        outputs = self._builder.add(layer, *operands, name=node.name)
        if isinstance(layer, MatMul) and node.name in self._integer:  # which gives int32 sums
            converter = self._assignment.storage(node.outputs[0]).signed().converter
            return self._builder.add(converter, *outputs, name=f"{node.name} as int8")
        return outputs

    def _rewritten(self, node: Node) -> tuple[Layer, Sequence[Tensor | None]]:
        """The new layer and its inputs, for any node but an integer recurrent one."""
        layer, y = node.layer, node.outputs[0]

        def operands(change: Callable[[Tensor], Tensor]) -> list[Tensor | None]:
            return [
                x and (change(x) if x.dtype == FLOAT32 else self.new.get(x, x)) for x in node.inputs
            ]

        if quantizes(node):
            x = self.new.get(node.operands[0], node.operands[0])
            return layer if x.dtype == FLOAT32 else Storage.of(y).converter, [x]
        if not is_passthrough(node) and node.name not in self._integer:
            return layer, operands(lambda x: self._stored(x, REAL))
        if has_one_scale(node):
            storage = self._one_scale(node)
            if node.kind == "elementwise" and y.dtype == FLOAT32:
                layer = layer.replace(output=storage.quantization)
            return layer, operands(lambda x: self._stored(x, storage))
        given = operands(lambda x: self._values(x, node))
        if isinstance(layer, MatMul):
            return layer, given
        if isinstance(layer, Weighted):
            assert given[0]
            source, moments = Storage.of(given[0]), self._statistics.moments.get(node.name)
            key = node.name, layer, source
            layer = self._memo.get(key, integer_product, layer, source, moments)
        fixed = fixed_output(node, self._precision.dtype_of(node))
        output = (fixed or self._assignment.storage(y).signed()).quantization
        return self._memo.get((layer, output), _with_output, layer, output), given

    def _one_scale(self, node: Node) -> Storage:
        """The storage of a layer whose operands and result share one.

        It is what the operands have already, if they agree and no constant needs more room.
        """
        y, operands = node.outputs[0], float_operands(node)
        varying = [x for x in operands if x.data is None]
        present = {Storage.of(self.new[x]) for x in varying}
        if is_passthrough(node) and len(present) == 1:
            (storage,) = present
            if storage == REAL or len(varying) == len(operands):
                return storage
        if y.dtype == FLOAT32:
            storage = self._assignment.storage(y)
            return storage if is_passthrough(node) else self._assignment.as_values(y, node)
        return self._assignment.as_values(varying[0], node) if varying else REAL

    def _recurrent(self, node: Node, recipe: Recipe) -> Sequence[Tensor]:
        moments, seen = self._statistics.moments.get(node.name), self._statistics.cells[node.name]
        results: tuple[Storage, ...]
        if node.name in self._precision.uint8:
            x, results = self._stored(node.operands[0], UINT8_H), ()
        else:
            x = self._values(node.operands[0], node)
            results = tuple(self._assignment.storage(y).signed() for y in node.outputs)
        source = Storage.of(x)
        key, make = (node.name, node.layer, source, results), type(recipe).in_integers
        layer: Recurrent = self._memo.get(key, make, recipe, source, results, moments, seen)
        # The integer layer may have rounded copies of h before the float layer's own states.
        *given, valid = recipe.layer.operands(node.inputs)
        kept = [Storage.of(state) for state in layer.outputs(x)[1:]]
        copies, own = kept[: -len(given)], kept[-len(given) :]
        starts = [
            old and self._stored(old, storage) for old, storage in zip(given, own, strict=True)
        ]
        starts[:0] = [starts[0] and self._stored(starts[0], storage) for storage in copies]
        inputs = (x, *starts, valid and self.new.get(valid, valid))
        used = max(i for i, each in enumerate(inputs) if each) + 1
        y, *ends = self._builder.add(layer, *inputs[:used], name=node.name)
        return [y, *ends[len(copies) :]]


def _with_output(layer: Layer, output: Quantization | None) -> Layer:
    return layer.replace(output=output)
