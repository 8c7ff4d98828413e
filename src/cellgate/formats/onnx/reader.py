"""The entry point: from an ONNX model to a graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ... import limits
from ...errors import ModelError, UnsupportedError
from ...graph import Graph, GraphBuilder, Tensor
from .. import squeezes
from ..external_data import ExternalData
from ..fixed_inputs import fixed_inputs
from ..squeezes import Shapes
from . import operators, tensors  # noqa: F401  (importing the operators fills the table)
from .builder import ModelContext, Namespace, OnnxBuilder, full_name, opset_of
from .function_ops import FUNCTION_OPS
from .fusions import DYNAMIC_CONV, NONZERO_SHAPE
from .protos import FunctionProto, GraphProto, ModelProto, NodeProto, text
from .registry import REGISTRY, only_tensors

OPERATORS: tuple[str, ...] = tuple(
    sorted({*REGISTRY, *FUNCTION_OPS} - {DYNAMIC_CONV, NONZERO_SHAPE})
)
_NEWEST_OPSET = 2**31 - 1  # for a model that names no version of the default domain


@np.errstate(all="ignore")  # a file's numbers may overflow, or be NaN
def read(
    model: ModelProto, fixed: Mapping[str, Any], external: ExternalData | None = None
) -> Graph:
    """The unprepared graph. `fixed` turns inputs into constants.

    Where a tensor's rank depends on a free length, there are two possible readings. The second is
    used if the first fails, or contradicts the ranks that the file declares for its outputs.
    """
    functions = {(full_name(f.domain, f.name), f.overload): f for f in model.functions}
    _check_nodes(model.graph, functions)
    shared = external or ExternalData(), functions, text(model.producer_name)
    first, second = ModelContext(*shared), ModelContext(*shared, other_ranks=True)
    try:
        graph = _translate(model, fixed, first)
    except (ModelError, UnsupportedError):
        if first.rank_guesses:
            with contextlib.suppress(ModelError, UnsupportedError):
                return _translate(model, fixed, second)
        raise
    if squeezes.ranks_matter(graph, first.rank_guesses) and not _ranks_agree(graph, model.graph):
        with contextlib.suppress(ModelError, UnsupportedError):
            other = _translate(model, fixed, second)
            return other if _ranks_agree(other, model.graph) else graph
    return graph


def _translate(
    model: ModelProto, fixed: Mapping[str, Any], context: ModelContext, shapes: Shapes | None = None
) -> Graph:
    """`shapes` replaces those that the inputs declare."""
    builder = OnnxBuilder(context, Namespace(opset_of(model.opset_import, _NEWEST_OPSET)))
    values = builder.run(model.graph, _inputs(builder, model.graph, fixed, shapes or {}))
    names = [text(y.name) for y in model.graph.output]
    graph = builder.graph(only_tensors(values, f"one of the outputs {names}"), names)

    def with_shapes(shapes: Shapes) -> Graph:
        return _translate(model, fixed, context.fresh_copy(), shapes)

    return squeezes.guarded(graph, builder.squeezed, squeezes.by_reading(with_shapes))


def _ranks_agree(graph: Graph, declared: GraphProto) -> bool:
    kinds = (y.type.tensor_type for y in declared.output)
    pairs = zip(graph.outputs, kinds, strict=True)
    return all(y.rank == len(kind.shape.dim) for y, kind in pairs if kind.HasField("shape"))


def _check_nodes(graph: GraphProto, functions: Mapping[tuple[str, str], FunctionProto]) -> None:
    """Name all the unsupported operators at once, and apply the size limits, before translating."""
    missing: set[str] = set()

    def count(nodes: Iterable[NodeProto], depth: int) -> int:
        if depth > limits.NESTING:
            raise ModelError(f"branches, loops and functions nest more than {limits.NESTING} deep")
        total = 0
        for node in nodes:
            name = full_name(node.domain, node.op_type)
            if (name, node.overload) in functions:
                total += called(name, node.overload, depth + 1)
            elif name not in REGISTRY and name not in FUNCTION_OPS:
                missing.add(name if name.isprintable() else repr(name))
            total += name != "Constant"
            total += sum(count(a.g.node, depth + 1) for a in node.attribute if a.HasField("g"))
            if total > limits.LAYERS:
                raise ModelError(f"the model has more than {limits.LAYERS:,} nodes, the limit")
        return total

    @functools.cache
    def called(name: str, overload: str, depth: int) -> int:
        return count(functions[name, overload].node, depth)

    count(graph.node, 0)
    if any(".nchwc." in name for name in missing):
        raise UnsupportedError(
            "ONNX Runtime has laid out this model's convolutions for one processor: load the file "
            "that it was made from, or save it at the level ORT_ENABLE_EXTENDED"
        )
    if missing:
        listed = ", ".join(sorted(missing))
        raise UnsupportedError(f"the model uses ONNX operators that are not supported: {listed}")


def _inputs(
    builder: OnnxBuilder, graph: GraphProto, fixed: Mapping[str, Any], shapes: Shapes
) -> dict[str, Tensor]:
    """Declare the model's inputs.

    One with an initializer is a constant, unless `fixed` replaces it.
    """
    defaults = {text(proto.name) for proto in graph.initializer} - fixed.keys()
    names = {text(value.name) for value in graph.input}
    declared = GraphBuilder()
    for value in graph.input:
        if (name := text(value.name)) not in defaults:
            axes, dtype = tensors.declared(value)
            # An axis and an input's value both become symbols, so their names must differ.
            axes = [f"{n} axis" if n in names else n for n in axes]
            axes = [f"{name}[{i}]" if n is None else n for i, n in enumerate(axes)]
            declared.input(name, shapes.get(name, axes), dtype)
    constants = fixed_inputs(declared.inputs, fixed)
    builder.inputs += [x for x in declared.inputs if x not in constants]
    codes = {text(value.name): value.type.tensor_type.elem_type for value in graph.input}
    for x, constant in constants.items():
        if tensors.source_type(codes[x.name]) == "float64":
            constants[x] = builder.literal(np.asarray(fixed[x.name], float).reshape(constant.sizes))
    return {
        x.name: constants.get(x) or builder.typed_input(x, tensors.source_type(codes[x.name]))
        for x in declared.inputs
    }
