"""The entry point: from a graph to a .tflite file that the target runtime runs correctly."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from .... import streaming
from ....errors import InputError, ModelError, UnsupportedError
from ....graph import Graph, Node, Tensor, binding
from ....graph.graph import labelled
from ....graph.layers import Gather, Movement, Recurrent, Reshape
from ....graph.tensor import FLOAT64, INT32, INT64
from ....lowering.lstm_faults import starts_wrong
from ....streaming.saved_shapes import Shapes, sized
from ..file import flatbuffer, schema
from ..record import metadata
from . import elementwise, movement, products, recurrent, reductions, state, while_loop
from .emitter import Emitter, PendingOperator, PendingSubgraph
from .file_builder import CONTROL_DEPENDENCIES_KEY, FileBuilder
from .operator_support import RUNTIMES, Target

_LISTED = 4  # the most layers that a refusal names for one reason
_WRITERS = {
    **recurrent.WRITERS,
    **products.WRITERS,
    **elementwise.WRITERS,
    **reductions.WRITERS,
    **movement.WRITERS,
    **while_loop.WRITERS,
}

# Metadata that runtimes act on. It is about one file's operators, and must not go into another.
_RESERVED_KEYS = {
    *(metadata.KEY, "min_runtime_version", "reduced_precision_support", "keep_stablehlo_constant"),
    *(CONTROL_DEPENDENCIES_KEY, "OfflineMemoryAllocation", "TFLITE_METADATA"),
}


def write(
    graph: Graph,
    target: Target = "litert",
    shapes: Shapes = None,
    strings: Mapping[str, str] | None = None,
) -> bytes:
    """The bytes of the file.

    `shapes` gives the inputs' shapes, and `sized` chooses those that it leaves out. `strings` goes
    into the file's metadata.
    """
    graph = dataclasses.replace(graph, nodes=tuple(map(_with_zero_point_state, graph.nodes)))
    file = _GraphWriter(graph, target, shapes)
    if file.objections and target != "cellgate":
        reasons = "".join(f"\n  {objection}" for objection in _grouped_reasons(file.objections))
        if any(x.dtype == FLOAT64 for node in graph.nodes for x in node.operands):
            reasons += "\ncompute the float64 part before the model, or make the model float32"
        raise UnsupportedError(
            f"the model cannot be saved for {RUNTIMES[target]}:{reasons}\n"
            'target="cellgate" saves any model, for cellgate to load'
        )
    builder = FileBuilder()
    signature = file.assemble(builder)
    for key, text in (strings or {}).items():
        if key not in _RESERVED_KEYS:
            builder.metadata.append(schema.Named(key, builder.buffer(text.encode())))
    return _sealed(graph, builder, signature)


def _grouped_reasons(objections: Sequence[str]) -> Iterator[str]:
    """One line for each reason, however many layers it holds for."""
    groups = defaultdict(list)
    for objection in objections:
        groups[objection.partition("': ")[2] or objection].append(objection)
    for first, *others in groups.values():
        if len(others) < _LISTED:
            yield from (first, *others)
        else:
            yield f"{first}; so for {len(others)} more layers"


def _sealed(graph: Graph, builder: FileBuilder, signature: schema.Signature) -> bytes:
    """Add the record of the graph, encode the file and fill in its checksum."""
    content = metadata.content(graph, builder.buffer)
    builder.metadata.append(schema.Named(metadata.KEY, builder.buffer(content)))
    if sum(len(buffer.data) for buffer in builder.buffers) > 2**31 - 2**26:
        raise UnsupportedError("the weights do not fit in the 2 GiB that a .tflite file can hold")
    data = flatbuffer.encode(builder.model(metadata.DESCRIPTION, signature), schema.IDENTIFIER)
    metadata.seal(data, data.find(content))
    return bytes(data)


def _with_zero_point_state(node: Node) -> Node:
    """In the files that we write, LiteRT starts a uint8 state at its zero point and not at 0."""
    if not starts_wrong(node):
        return node
    return dataclasses.replace(node, layer=node.layer.replace(litert_starts_at_0=False))


def objections(graph: Graph, target: Target = "litert", shapes: Shapes = None) -> list[str]:
    """Every reason why `write` would refuse the graph.

    One about a layer starts `layer 'name': `.
    """
    return [] if target == "cellgate" else _GraphWriter(graph, target, shapes).objections


def _holds_only_indices(graph: Graph, x: Tensor) -> bool:
    """Whether an input is used only as indices or lengths, which always fit in int32."""
    return x not in graph.results and all(
        isinstance(node.layer, Gather | Recurrent) and node.inputs[0] is not x
        for node in graph.consumers[x]
    )


class _GraphWriter:
    """Emits each node.

    A node that the target cannot run gets an objection and a custom operator.
    """

    def __init__(self, graph: Graph, target: Target, shapes: Shapes) -> None:
        if target not in RUNTIMES:
            raise InputError(f"target is {target!r}, but needs to be one of {', '.join(RUNTIMES)}")
        if problems := list(graph.problems()):
            raise ModelError("\n".join(problems))
        self.objections: list[str] = []
        bound = self._at_fixed_shapes(graph, shapes)
        self.graph = graph = bound or graph
        self.main = Emitter(target, _WRITERS if bound else {})
        results = set(graph.results)
        self.main.unread = {y for y in graph.producers if not graph.consumers[y]} - results
        self.values = {  # what stands for each tensor in the file; Micro cannot index by int64
            x: Tensor(x.shape, INT32, name=x.name)
            for x in graph.inputs
            if target == "micro" and x.dtype == INT64 and _holds_only_indices(graph, x)
        }
        stores, start = {}, self.main.inner()
        for v in graph.variables:
            stores[v], self.values[v.read] = state.read(self.main, start, v)
        for node in graph.nodes if bound or target == "cellgate" else ():
            self._node(node)
        for variable, store in stores.items():
            written = self._result(variable.written, f"variable {variable.name!r}")
            state.write(self.main, store, written)
        self.outputs: list[Tensor] = []
        for name, y in zip(graph.output_names, graph.outputs, strict=True):
            self.outputs.append(self._as_output(self._result(y, f"output {name!r}")))

    def _at_fixed_shapes(self, graph: Graph, shapes: Shapes) -> Graph | None:
        lengths = sized(graph, shapes)
        if steering := [graph.inputs[i].name for i in binding.controls(graph)]:
            self.objections += [
                f"input {name!r} chooses shapes or branches; give its value with load(fixed=...)"
                for name in steering
            ]
            return None
        try:
            return streaming.fixed_calls(graph, lengths, chosen=shapes is not None).graph
        except UnsupportedError as error:
            self.objections.append(str(error))
            return None
        except InputError as error:
            if shapes is not None:
                raise
            self.objections.append(f"{error}; give the inputs' shapes with shapes=")
            return None

    def _node(self, node: Node) -> None:
        w, mark = self.main, len(self.main.operators)
        inputs = tuple(x and self.values.get(x, x) for x in node.inputs)
        try:
            # Micro's indices are int32, so a layer that moves them gets a new output type.
            narrowed = any(
                x and y and x.dtype != y.dtype for x, y in zip(inputs, node.inputs, strict=True)
            )
            moves = isinstance(node.layer, Movement | Reshape)
            if (narrowed and moves) or all(x is None or x.data is not None for x in inputs):
                made = w.add(node.layer, *inputs)
            else:
                made = w.translate(dataclasses.replace(node, inputs=inputs))
        except (UnsupportedError, ModelError) as error:
            self.objections += labelled(node.name, [str(error)])
            w.operators[mark:] = [PendingOperator(f"cellgate.{node.kind}", inputs, node.outputs)]
            made = node.outputs
            for x in inputs:
                self._emit_custom_producer(x, mark)
        self.values.update(zip(node.outputs, made, strict=True))

    def _emit_custom_producer(self, x: Tensor | None, position: int) -> None:
        """Give x a custom operator, if it was left for its consumer's operator to compute."""
        w = self.main
        if x in w.unavailable:
            del w.unavailable[x]
            node = w.producers[x]
            w.operators.insert(position, PendingOperator(f"cellgate.{node.kind}", node.inputs, [x]))

    def _result(self, y: Tensor, label: str) -> Tensor:
        y = self.values.get(y, y)
        try:
            self.main.check(y)
        except UnsupportedError as error:
            self.objections.append(f"{label}: {error}")
            self._emit_custom_producer(y, len(self.main.operators))
        return y

    def _as_output(self, y: Tensor) -> Tensor:
        """A tensor that can take an output's name: y, or a copy if y has another role."""
        if y.data is None and y not in (*self.graph.inputs, *self.outputs):
            return y
        shape = Tensor.of([n if isinstance(n, int) else -1 for n in y.shape]).array.astype(INT32)
        self.main.operators.append(
            PendingOperator("RESHAPE", [y, Tensor.of(shape)], [y.like(y.shape)])
        )
        return self.main.operators[-1].outputs[0]

    def assemble(self, builder: FileBuilder) -> schema.Signature:
        inputs = [self.values.get(x, x) for x in self.graph.inputs]
        output_names = self.graph.output_names
        names = {
            y: node.name for node in self.graph.nodes if (y := self.values.get(node.outputs[0]))
        }
        names |= {x: x.name for x in inputs} | dict(zip(self.outputs, output_names, strict=True))
        index = builder.subgraph("main", PendingSubgraph(self.main, inputs, self.outputs), names)
        main = builder.subgraphs[index]
        return schema.Signature(
            list(map(schema.Named, (x.name for x in inputs), main.inputs)),
            list(map(schema.Named, output_names, main.outputs)),
            schema.DEFAULT_SIGNATURE,
        )
