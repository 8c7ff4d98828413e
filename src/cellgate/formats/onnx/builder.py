"""Translates an ONNX graph, with its branches, loop bodies and functions, node by node."""

from __future__ import annotations

import contextlib
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ... import limits
from ...errors import FileError, ModelError, UnsupportedError
from ...graph import Array, Dim, Quantization, Tensor
from ...graph.dims import known
from ...graph.layers import Layer, Movement, Planned, Pool, Reshape, Slice, Transpose, Weighted
from ...ops.builders.fractions import FractionBuilder
from ...passes.axes.usage import main_input
from ..external_data import ExternalData
from . import tensors
from .exporter_quirks import intended_attributes
from .function_ops import FUNCTION_OPS, definition
from .fusions import fuse_dynamic_products, fuse_nonzero_counts
from .protos import AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto, text
from .registry import REGISTRY, Operand

_DEFAULT_DOMAINS = ("", "ai.onnx")
_MOST_NODES = 4 * limits.LAYERS  # constants and shape arithmetic are nodes too


def full_name(domain: str, name: str) -> str:
    return text(name) if domain in _DEFAULT_DOMAINS else f"{text(domain)}.{text(name)}"


def opset_of(imports: Iterable[OperatorSetIdProto], default: int) -> int:
    return max((i.version for i in imports if i.domain in _DEFAULT_DOMAINS), default=default)


@dataclass
class ModelContext:
    """What the builders of one file share."""

    external: ExternalData
    functions: dict[tuple[str, str], FunctionProto]  # by full name and overload
    producer: str  # the name of the exporter
    # Where a rank depends on a length there are two readings, and this selects the second.
    other_ranks: bool = False
    rank_guesses: list[Tensor] = field(default_factory=list)
    nodes: int = 0  # translated so far
    depth: int = 0
    # For each result of a QuantizeLinear: its quantization, and the equal quantized tensor.
    quantized: dict[Tensor, tuple[Quantization, Tensor]] = field(default_factory=dict)
    # The scales of the constants that were dequantized, by their number of elements.
    weight_scales: defaultdict[int, list[Array]] = field(default_factory=lambda: defaultdict(list))

    def fresh_copy(self) -> ModelContext:
        """A context for another translation of the same file."""
        return ModelContext(self.external, self.functions, self.producer)

    def expect(self, nodes: int) -> None:
        """Refuse a model that this many more nodes would take past the limit.

        The error is a `FileError`, because loops and branches catch the other kinds to try a
        fallback.
        """
        if self.nodes + nodes > _MOST_NODES:
            raise FileError(f"the model unrolls to more than {_MOST_NODES:,} nodes, the limit")


@dataclass(frozen=True)
class Namespace:
    """What the nodes of one graph or function can refer to."""

    opset: int
    values: ChainMap[str, Operand] = field(default_factory=ChainMap)
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # of a function's call


class OnnxBuilder(FractionBuilder):
    """The builder that translations add layers to. It also knows the current node and opset."""

    def __init__(self, context: ModelContext, namespace: Namespace) -> None:
        super().__init__()
        self.context, self.namespace = context, namespace
        self.output_count = 0  # the current node's outputs, up to its last named one
        self._label = ""

    @property
    def opset(self) -> int:
        return self.namespace.opset

    def inner(self) -> OnnxBuilder:
        """A builder for the body of a loop, which cannot see this one's tensors yet."""
        return OnnxBuilder(
            self.context, Namespace(self.opset, attributes=self.namespace.attributes)
        )

    def add(self, layer: Layer, *inputs: Tensor | None, name: str = "") -> tuple[Tensor, ...]:
        """Add a layer.

        One that computes is named after its ONNX node; a reshape or a move is not.
        """
        glue = isinstance(layer, Movement | Reshape | Planned)
        kept = glue or (name and isinstance(layer, Weighted))
        name = name if kept else self._label or name
        outputs = super().add(layer, *inputs, name=name)
        if commutes_with_quantization(layer) and inputs[0] in self.context.quantized:
            scale, twin = self.context.quantized[inputs[0]]
            self.context.quantized[outputs[0]] = scale, super().add(layer, twin, name=name)[0]
        return outputs

    def constant(self, x: Tensor, role: str) -> Array:
        """The data of a tensor that has to be known at load time. `role` names it in the error."""
        if x.data is None:
            raise self._unknown(x, role)
        return x.data

    def dims(self, x: Tensor, role: str) -> list[Dim]:
        """The elements of a tensor that sets a shape."""
        if x.dtype.kind == "f" or (x.data is not None and x.data.size > limits.LAYERS):
            raise ModelError(f"{role} cannot be {x.dtype} {list(x.shape)}")
        values = self.shape_values(x)
        if values is None:
            raise self._unknown(x, role)
        return list(values.flat)

    def dim(self, x: Tensor, role: str) -> Dim:
        if x.size != 1:
            raise ModelError(f"{role} has shape {list(x.shape)}, but needs one element")
        return self.dims(x, role)[0]

    def ints(self, x: Tensor, role: str) -> list[int]:
        self.constant(x, role)
        return list(map(known, self.dims(x, role)))

    def integer(self, x: Tensor, role: str) -> int:
        self.constant(x, role)
        return known(self.dim(x, role))

    def scalar(self, x: Tensor, role: str) -> float:
        if x.size != 1:
            raise ModelError(f"{role} has shape {list(x.shape)}, but needs one element")
        self.constant(x, role)
        value: float = (self.twin(x) if self.is_float64(x) else x).array.item()
        return value

    def _unknown(self, x: Tensor, role: str) -> UnsupportedError:
        """The error for a tensor that depends on data, with a way to make it constant."""
        seen, waiting = {x}, [x]
        while waiting:
            node = self.producers.get(waiting.pop())
            waiting += (new := set(node.operands) - seen if node else set())
            seen |= new
        names = [y.name for y in self.inputs if y in seen and y.name]
        if not names:
            return UnsupportedError(f"{role} must be known when the model is loaded")
        if main_input(self.inputs) in seen:  # fixing that input is no use
            return UnsupportedError(
                f"{role} must be known when the model is loaded, but is computed from the data of "
                f"{names}; export the model with that value as a constant or as an input of its own"
            )
        example = ", ".join(f"{name!r}: ..." for name in names)
        return UnsupportedError(
            f"{role} must be known when the model is loaded, but depends on the data of {names}; "
            f"if that never changes, load the model with fixed={{{example}}}"
        )

    def run(self, graph: GraphProto, inputs: Mapping[str, Operand]) -> list[Operand]:
        """Translate a graph, which sees the tensors around it, and return its outputs."""
        if graph.sparse_initializer:
            raise UnsupportedError("sparse initializers are not supported")
        own: dict[str, Operand] = {
            text(proto.name): tensors.constant(self, proto, self.context.external)
            for proto in graph.initializer
        }
        namespace = Namespace(
            self.opset,
            self.namespace.values.new_child({**own, **inputs}),
            self.namespace.attributes,
        )
        return self._walk(namespace, graph.node, [y.name for y in graph.output])

    def _call(
        self,
        function: FunctionProto,
        inputs: Sequence[Operand | None],
        attributes: Mapping[str, AttributeProto],
        outputs: Sequence[str],
    ) -> list[Operand | None]:
        """Translate the body of a function, which sees only its arguments."""
        pairs = list(zip(function.input, inputs, strict=False))
        absent = set(function.input) - {name for name, value in pairs if value is not None}
        namespace = Namespace(
            opset_of(function.opset_import, self.opset),
            ChainMap({text(name): value for name, value in pairs if value is not None}),
            {**{text(a.name): a for a in function.attribute_proto}, **attributes},
        )
        wanted = [own for own, name in zip(function.output, outputs, strict=False) if name]
        values = dict(
            zip(wanted, self._walk(namespace, function.node, wanted, absent), strict=True)
        )
        return list(map(values.get, function.output))

    def _walk(
        self,
        namespace: Namespace,
        nodes: Sequence[NodeProto],
        outputs: Sequence[str],
        absent: Iterable[str] = (),
    ) -> list[Operand]:
        left_out = {"", *absent}
        with self.inside(namespace):
            for node in _live_nodes(fuse_nonzero_counts(fuse_dynamic_products(nodes)), outputs):
                self._translate(node, left_out)
            return [self._value(name) for name in outputs]

    @contextlib.contextmanager
    def inside(self, namespace: Namespace) -> Iterator[None]:
        if self.context.depth > limits.NESTING:
            raise ModelError(f"graphs that attributes pass on nest more than {limits.NESTING} deep")
        around = self.namespace, self.output_count, self._label
        self.namespace, self.context.depth = namespace, self.context.depth + 1
        try:
            yield
        finally:
            self.namespace, self.output_count, self._label = around
            self.context.depth -= 1

    def _value(self, name: str) -> Operand:
        if (value := self.namespace.values.get(text(name))) is None:
            raise ModelError(f"nothing before it gives the tensor {name!r}")
        return value

    def _translate(self, node: NodeProto, left_out: set[str]) -> None:
        self.context.expect(1)
        self.context.nodes += 1
        name = full_name(node.domain, node.op_type)
        names = list(map(text, node.output))
        self.output_count = max((i + 1 for i, output in enumerate(names) if output), default=0)
        self._label = text(node.name)
        try:
            inputs = [None if x in left_out else self._value(x) for x in node.input]
            attributes = self._attributes(node)
            if inputs and isinstance(inputs[0], Tensor):
                attributes = intended_attributes(
                    self, self.context.producer, node, inputs[0], attributes
                )
            function = self.context.functions.get((name, node.overload))
            if not function and name in FUNCTION_OPS:
                function = definition(name, self.opset, inputs, names, attributes)
            if function:
                results: Sequence[Operand | None] = self._call(function, inputs, attributes, names)
            elif translator := REGISTRY.get(name):
                results = translator(self, inputs, **translator.options(attributes))
            else:
                raise UnsupportedError("the operator is not supported")
            if len(results) < self.output_count:
                raise UnsupportedError(f"output {len(results) + 1} is not supported")
        except (ModelError, UnsupportedError) as error:
            reason = str(error).replace(f"layer {self._label!r}: ", "")
            raise type(error)(f"{name} node {self._label or names[0]!r}: {reason}") from None
        self.namespace.values.update((n, y) for n, y in zip(names, results, strict=False) if y)

    def _attributes(self, node: NodeProto) -> dict[str, AttributeProto]:
        given = self.namespace.attributes
        return {
            text(a.name): given[a.ref_attr_name] if a.ref_attr_name else a
            for a in node.attribute
            if not a.ref_attr_name or a.ref_attr_name in given
        }


def commutes_with_quantization(layer: Layer) -> bool:
    """Whether quantizing before the layer gives the same as quantizing after it."""
    maximum = isinstance(layer, Pool) and layer.function == "max"
    return maximum or isinstance(layer, Reshape | Transpose | Slice)


def names_read(graph: GraphProto) -> set[str]:
    """The names of all the tensors that a branch or a loop body reads, including its own."""
    return {y.name for y in graph.output}.union(*map(_inputs_of, graph.node))


def _inputs_of(node: NodeProto) -> set[str]:
    inner = (names_read(a.g) for a in node.attribute if a.type == AttributeProto.GRAPH)
    return set(node.input).union(*inner) - {""}


def _live_nodes(nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[NodeProto]:
    """The nodes that these outputs depend on."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            wanted |= _inputs_of(node)
            kept.append(node)
    return kept[::-1]
