"""Reads TorchScript through PyTorch's ONNX exporter, since a tracer cannot see inside it."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from ... import passes
from ...errors import Error, InputError, UnsupportedError
from ...graph import Array, Graph, Shape, Size
from ...graph.scan import Scan
from ...ops.pytrees import tree_leaves
from ...passes.axes.request import BOTH, Request
from .. import onnx, trials
from .copies import constant
from .invocation import error_summary
from .script_symbolics import extended_exporter


def read(module: torch.jit.ScriptModule, example: Any, free: Request) -> Graph:
    """The prepared graph. `example` is a tuple of tensors, or the only one."""
    given = tuple(example) if isinstance(example, tuple | list) else (example,)
    if not all(map(torch.is_tensor, given)):
        raise InputError("the example for a TorchScript module needs to be a tuple of tensors")
    parameters = module.forward.schema.arguments[1:]  # type: ignore[attr-defined]
    names = [parameter.name for parameter in parameters[: len(given)]]

    def framework(arrays: Mapping[str, Array]) -> list[Array]:
        inputs = (torch.tensor(arrays[n]).to(x) for n, x in zip(names, given, strict=True))
        return [constant(y).array for y in tree_leaves(module(*inputs))]

    arrays = {name: constant(x).array for name, x in zip(names, given, strict=True)}

    def exported(dynamic: Mapping[str, Mapping[int, str]]) -> Graph:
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
                    dynamic_axes=dynamic,
                    dynamo=False,
                )
        except Exception as error:
            raise UnsupportedError(
                f"{module.original_name} is TorchScript, and cannot be read: pass the module that "
                f"it was made from ({error_summary(error)})"
            ) from error
        return onnx.read(onnx.parse(file.getvalue()), {})

    fixed = exported({})
    # An export with dynamic axes follows the module's own arithmetic on their lengths.
    if fixed.measures or any(isinstance(node.layer, Scan) for node in fixed.nodes):
        with contextlib.suppress(Error):
            prepared = passes.prepare(
                exported(_resizable_axes(arrays, framework)), free, file=False
            )
            trials.check_freed(fixed, prepared, BOTH, arrays, framework)
            return prepared
    for axes in (BOTH, frozenset({"batch"}), frozenset({"steps"})):
        with contextlib.suppress(Error):
            found = passes.prepare(fixed, axes, file=False).inputs
            dynamic = {x.name: dict(_dynamic_axes(x.shape)) for x in found}
            prepared = passes.prepare(exported(dynamic), free, file=False)
            trials.check_freed(fixed, prepared, axes, arrays, framework)
            return prepared
    prepared = passes.prepare(fixed, free, file=False)
    trials.check_freed(fixed, prepared, free, arrays, framework)
    return prepared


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


def _dynamic_axes(shape: Shape) -> list[tuple[int, str]]:
    return [(axis, repr(n)) for axis, n in enumerate(shape) if isinstance(n, Size)]
