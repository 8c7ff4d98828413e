"""From an ONNX file to a graph."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from ...errors import UnsupportedError
from ...graph import Graph, GraphBuilder, Tensor
from ..shapes import fixed_inputs
from . import operators, tensors  # noqa: F401  (importing the operators fills the table)
from .definitions import DEFINED
from .file import parse, text
from .scope import Frame, Scope, Source, all_nodes, full_name, opset_of
from .table import TABLE

OPERATORS: tuple[str, ...] = tuple(sorted((*TABLE, *DEFINED)))


def read(data: bytes, fixed: Mapping[str, Any], folder: Path | None) -> Graph:
    """`fixed` turns inputs into constants. External data is read from `folder` alone."""
    model = parse(data)
    opset = opset_of(model.opset_import, onnx.defs.onnx_opset_version())
    functions = {(full_name(f.domain, f.name), f.overload): f for f in model.functions}
    _check_operators(model, functions)
    scope = Scope(Source(folder, functions), Frame(opset))
    values = scope.run(model.graph, _inputs(scope, model.graph, fixed))
    names = [text(y.name) for y in model.graph.output]
    outputs = [y for y in values if isinstance(y, Tensor)]
    if len(outputs) != len(values):
        raise UnsupportedError(f"one of the outputs {names} is a sequence, not a tensor")
    return scope.graph(outputs, names)


def _check_operators(
    model: onnx.ModelProto, functions: Mapping[tuple[str, str], onnx.FunctionProto]
) -> None:
    """Names at once all the operators that are missing."""
    bodies = (model.graph.node, *(function.node for function in functions.values()))
    used = {(full_name(n.domain, n.op_type), n.overload) for b in bodies for n in all_nodes(b)}
    if missing := sorted({name for name, _ in used - functions.keys()} - set(OPERATORS)):
        listed = ", ".join(name if name.isprintable() else repr(name) for name in missing)
        raise UnsupportedError(f"the model uses ONNX operators that are not supported: {listed}")


def _inputs(scope: Scope, graph: onnx.GraphProto, fixed: Mapping[str, Any]) -> dict[str, Tensor]:
    """An input that has an initializer is a constant, which `fixed` can still replace."""
    defaults = {text(proto.name) for proto in graph.initializer} - fixed.keys()
    names = {text(value.name) for value in graph.input}
    declared = GraphBuilder()
    for value in graph.input:
        if text(value.name) not in defaults:
            axes, dtype = tensors.declared(value)
            # Axes and the values of inputs are symbols alike, so their names must differ.
            axes = [f"{n} axis" if n in names else n for n in axes]
            declared.input(text(value.name), axes, dtype)
    constants = fixed_inputs(declared.inputs, fixed)
    scope.inputs += [x for x in declared.inputs if x not in constants]
    return {x.name: constants.get(x, x) for x in declared.inputs}
