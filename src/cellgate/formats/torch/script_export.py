"""Reads TorchScript through PyTorch's ONNX exporter, since a tracer cannot see inside it."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ... import passes
from ...errors import Error, UnsupportedError
from ...graph import Array, Graph, Shape, Size
from ...graph.scan import Scan
from ...ops.pytrees import tree_leaves
from ...passes.axes.request import BOTH, Request
from .. import onnx, trials
from .copies import constant
from .invocation import error_summary
from .script_symbolics import extended_exporter

_DynamicAxes = Mapping[str, Mapping[int, str]]  # the names of some axes, by input and position
_EXPORTED_MUTATIONS = {"append", "add_", "insert", "pop", "Delete", "_set_item"}


def read(module: torch.jit.ScriptModule, given: tuple[torch.Tensor, ...], free: Request) -> Graph:
    """The prepared graph, for an example of the module's arguments."""
    if dropped := _dropped_mutations(module.inlined_graph):
        raise UnsupportedError(
            f"{module.original_name} is TorchScript, and changes a list with "
            f"{', '.join(sorted(dropped))}, which PyTorch's exporter leaves out: build the list "
            "with append or insert, or stack it and change the tensor"
        )
    parameters = module.forward.schema.arguments[1:]  # type: ignore[attr-defined]
    names = [parameter.name for parameter in parameters[: len(given)]]

    def framework(arrays: Mapping[str, Array]) -> list[Array]:
        inputs = (torch.tensor(arrays[n]).to(x) for n, x in zip(names, given, strict=True))
        return [constant(y).array for y in tree_leaves(module(*inputs))]

    arrays = {name: constant(x).array for name, x in zip(names, given, strict=True)}

    def exported(dynamic_axes: _DynamicAxes) -> Graph:
        file = io.BytesIO()
        try:
            outputs = [f"output_{i}" for i, _ in enumerate(framework(arrays))]
            # The warnings are about an ONNX file that the user never sees.
            with warnings.catch_warnings(action="ignore"), extended_exporter():
                torch.onnx.export(
                    module,
                    given,
                    file,  # type: ignore[arg-type]
                    input_names=names,
                    output_names=outputs,
                    dynamic_axes=dynamic_axes,
                    dynamo=False,
                )
        except Exception as error:
            raise UnsupportedError(
                f"{module.original_name} is TorchScript, and cannot be read: pass the module that "
                f"it was made from ({error_summary(error)})"
            ) from error
        return onnx.read(onnx.parse(file.getvalue()), {})

    fixed = exported({})
    trials.check_agreement(passes.prepare(fixed, file=False), arrays, framework, integers=True)
    # An export with dynamic axes follows the module's own arithmetic on their lengths.
    for dynamic_axes, freed in _candidates(fixed, arrays, framework):
        with contextlib.suppress(Error):
            prepared = passes.prepare(exported(dynamic_axes), free, file=False)
            trials.check_freed(fixed, prepared, freed, arrays, framework)
            return prepared
    prepared = passes.prepare(fixed, free, file=False)
    trials.check_freed(fixed, prepared, free, arrays, framework)
    return prepared


def _candidates(
    fixed: Graph, example: Mapping[str, Array], framework: trials.Framework
) -> Iterator[tuple[_DynamicAxes, Request]]:
    """The sets of axes to try to export as dynamic, largest first, and what each set frees."""
    if fixed.measures or any(isinstance(node.layer, Scan) for node in fixed.nodes):
        yield _resizable_axes(example, framework), BOTH
    for request in (BOTH, frozenset({"batch"}), frozenset({"steps"})):
        try:
            inputs = passes.prepare(fixed, request, file=False).inputs
        except Error:
            continue
        yield {x.name: _free_axes(x.shape) for x in inputs}, request


def _dropped_mutations(block: Any) -> set[str]:
    """The list methods in a TorchScript block that the exporter leaves out without a warning."""
    found = set()
    for node in block.nodes():
        if "[](a!)" in node.schema():
            found.add(node.kind().removeprefix("aten::"))
        found.update(*map(_dropped_mutations, node.blocks()))
    return found - _EXPORTED_MUTATIONS


def _resizable_axes(
    example: Mapping[str, Array], framework: trials.Framework
) -> dict[str, dict[int, str]]:
    """The axes at which the module takes another length, alone or with the axes of equal length."""
    axes = [(name, axis) for name, x in example.items() for axis in range(x.ndim)]
    dynamic: dict[str, dict[int, str]] = {name: {} for name in example}
    for name, axis in axes:
        n = example[name].shape[axis]
        alike = {other: a for other, a in axes if example[other].shape[a] == n} | {name: axis}
        for group in ({name: axis}, alike) if axis not in dynamic[name] else ():
            longer = {x: example[x].take(range(n + 2), a, mode="wrap") for x, a in group.items()}
            with contextlib.suppress(Exception):
                framework({**example, **longer})
                for x, a in group.items():
                    dynamic[x][a] = f"{name}[{axis}]"
                break
    return dynamic


def _free_axes(shape: Shape) -> dict[int, str]:
    return {axis: repr(n) for axis, n in enumerate(shape) if isinstance(n, Size)}
