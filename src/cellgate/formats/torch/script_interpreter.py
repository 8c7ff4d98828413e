"""Interprets TorchScript in Python, so that the tracer sees its calls and its attribute writes.

This unrolls the loops, so it is the second choice after `script_export`. It serves the modules that
the ONNX exporter refuses or gets wrong, such as those with state.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ...errors import UnsupportedError
from ...ops.pytrees import tree_leaves
from .copies import inference_copy

_DTYPES = (  # by their numbers in TorchScript
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32),
    *(torch.float64, torch.complex32, torch.complex64, torch.complex128, torch.bool),
)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# The Python functions for operators, whatever their operands are.
_GENERIC_OPS: dict[str, Callable[..., Any]] = {
    "ListConstruct": lambda *items: list(items),
    "TupleConstruct": lambda *items: items,
    "Uninitialized": lambda: None,
    **dict.fromkeys(("unchecked_cast", "ListUnpack", "TupleUnpack", "NumToTensor"), lambda x: x),
    **dict.fromkeys(("TupleIndex", "__getitem__"), operator.getitem),
    **dict.fromkeys(("format", "warn", "Print"), lambda *_: ""),
    **{name: operator.attrgetter(name) for name in ("dtype", "device", "layout", "is_nested")},
    "data": lambda x: x,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__not__": operator.not_,
    "__contains__": operator.contains,
    "_set_item": operator.setitem,
    "__range_length": lambda start, stop, step: len(range(start, stop, step)),
    "__derive_index": lambda index, start, step: start + index * step,
    **{n: getattr(list, n) for n in ("append", "extend", "insert", "pop", "reverse", "clear")},
    "len": lambda x: x.size(0) if torch.is_tensor(x) else len(x),
    "list": list,
    "size": lambda x, *axis: x.size(*axis) if axis else list(x.size()),
    "dim": lambda x: x.dim(),
    "numel": lambda x: x.numel(),
    "Int": lambda x: x if isinstance(x, torch.SymInt) else int(x),
    "Float": float,
    "Bool": bool,
}
# The Python functions for operators none of whose operands is declared as a tensor.
_SCALAR_OPS: dict[str, Callable[..., Any]] = {
    **{n: getattr(operator, n) for n in (*_COMPARISONS, "add", "sub", "mul", "neg", "floordiv")},
    "add_": operator.iadd,
    "div": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "__and__": operator.and_,
    "__or__": operator.or_,
    "min": min,
    "max": max,
    "slice": lambda items, *run: items[slice(*run)],
}


class Interpreted(nn.Module):
    """An ordinary module that shares the attributes of a scripted one."""

    def __init__(self, scripted: Any) -> None:
        super().__init__()
        for name, value in _attributes(scripted):
            if isinstance(value, torch._C.ScriptModule):
                self._modules[name] = Interpreted(getattr(scripted, name))
            else:
                vars(self)[name] = value

    def forward(self, *args: Any) -> Any:
        return self.program(self, *args)  # type: ignore[operator]


def interpreted(module: Any, example: Sequence[Any]) -> tuple[nn.Module, inspect.BoundArguments]:
    """A module that computes as the scripted one does, and the example as its arguments."""
    graph, (_, *parameters) = module.inlined_graph, module.forward.schema.arguments
    defaults = [parameter.default_value for parameter in parameters[len(example) :]]
    plain = Interpreted(module)
    vars(plain)["program"] = lambda *args: _run_block(graph, [*args, *defaults], {})[0]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = [inspect.Parameter(p.name, kind) for p in parameters[: len(example)]]
    return plain, inspect.Signature(names).bind(*example)


def writes_attributes(module: Any, example: Sequence[torch.Tensor]) -> bool:
    """Whether a scripted module assigns to an attribute, or changes one in place."""
    if module.inlined_graph.findAllNodes("prim::SetAttr"):
        return True
    module = inference_copy(module)

    def versions() -> list[int]:
        held = tree_leaves([value for part in module.modules() for _, value in _attributes(part)])
        return [x._version if torch.is_tensor(x) else -1 for x in held]

    before = versions()
    with (
        torch.no_grad(),
        contextlib.suppress(RuntimeError, torch.jit.Error),
    ):  # reported when traced
        module(*(x.clone() for x in example))
    return versions() != before


def _attributes(scripted: Any) -> Iterator[tuple[str, Any]]:
    found = torch._C._jit_debug_module_iterators(scripted._c)  # type: ignore[attr-defined]
    yield from found["named_attributes"]


def _run_block(block: Any, arguments: Sequence[Any], values: dict[int, Any]) -> list[Any]:
    values.update(zip((x.unique() for x in block.inputs()), arguments, strict=True))
    for node in block.nodes():
        outputs, kind = list(node.outputs()), node.kind().partition("::")[2]
        result = _run_node(node, kind, [values[x.unique()] for x in node.inputs()], values)
        several = len(outputs) != 1 or kind in ("If", "Loop", "ListUnpack", "TupleUnpack")
        results = result if several and outputs else [result]
        values.update(zip((y.unique() for y in outputs), results, strict=False))
    return [values[y.unique()] for y in block.outputs()]


def _run_node(node: Any, kind: str, inputs: list[Any], values: dict[int, Any]) -> Any:
    match kind:
        case "Constant":
            return node.output().toIValue()
        case "GetAttr":
            return getattr(inputs[0], node.s("name"))
        case "SetAttr":
            return vars(inputs[0]).update({node.s("name"): inputs[1]})
        case "RaiseException":
            raise UnsupportedError(f"its TorchScript raises an error {inputs[0]}")
        case "If":
            return _run_block(list(node.blocks())[not inputs[0]], [], values)
        case "Loop":
            (trips, going, *carried), (body,) = inputs, node.blocks()
            for trip in range(trips):
                if not going:
                    break
                going, *carried = _run_block(body, [trip, *carried], values)
            return carried
        case "ConstantChunk":
            return inputs[0].chunk(node.i("chunks"), node.i("dim"))
    if kind in _GENERIC_OPS:
        return _GENERIC_OPS[kind](*inputs)
    if kind in _SCALAR_OPS and not any(
        isinstance(x.type(), torch.TensorType) for x in node.inputs()
    ):
        return _SCALAR_OPS[kind](*inputs)
    if not node.kind().startswith("aten::"):
        raise UnsupportedError(f"its TorchScript uses {node.kind()}")
    return _aten(node.schema(), inputs)


def _aten(schema: str, inputs: Sequence[Any]) -> Any:
    """Call an ATen operator as a torch.export program would, without trailing defaults."""
    function, args, options = _overload(schema), [], {}
    parameters = function._schema.arguments
    for parameter, value in zip(parameters, inputs, strict=True):
        if "ScalarType" in str(parameter.real_type) and type(value) is int:
            value = _DTYPES[value]
        if parameter.kwarg_only and not _is_default(parameter, value):
            options[parameter.name] = value
        elif not parameter.kwarg_only:
            args.append(value)
        if torch.is_tensor(value) and "Tensor" not in str(parameter.type):
            function = _overload(schema).overloadpacket  # a number became a state tensor
    while args and _is_default(parameters[len(args) - 1], args[-1]):
        args.pop()
    return function(*args, **options)


@functools.cache
def _overload(schema: str) -> Any:
    name, _, overload = schema.removeprefix("aten::").partition("(")[0].partition(".")
    return getattr(getattr(torch.ops.aten, name), overload or "default")


def _is_default(parameter: Any, value: Any) -> bool:
    plain = isinstance(value, bool | int | float | str | None)
    return plain and parameter.has_default_value() and value == parameter.default_value
