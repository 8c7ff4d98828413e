"""Function operators, which are read by expanding the body that the standard gives them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ...errors import ModelError
from ...graph import Tensor
from .protos import AttributeProto, FunctionProto, NodeProto
from .registry import Operand

FUNCTION_OPS = ("Attention", "CenterCropPad", "GeGLU", "RotaryEmbedding", "SwiGLU")


def definition(
    name: str,
    opset: int,
    inputs: Sequence[Operand | None],
    outputs: Sequence[str],
    attributes: Mapping[str, AttributeProto],
) -> FunctionProto:
    """The body for one node, which may depend on its attributes and on its inputs' types."""
    import onnx  # slow, and few models need it

    node = NodeProto(
        op_type=name,
        input=[f"x{i}" if x else "" for i, x in enumerate(inputs)],
        output=[f"y{i}" if y else "" for i, y in enumerate(outputs)],
    )
    for key, attribute in attributes.items():
        node.attribute.append(attribute)
        node.attribute[-1].name = key
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": min(opset, 2**31 - 1)}
    try:
        onnx.checker.check_node(node, context)
        schema: Any = onnx.defs.get_schema(name, context.opset_imports[""])
        if schema.has_context_dependent_function:
            types = list(map(_serialized_type, inputs))
            stored = schema.get_context_dependent_function(node.SerializeToString(), types)
            function: FunctionProto = FunctionProto.FromString(stored)
        else:
            function = schema.function_body
    except (onnx.checker.ValidationError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(str(error).partition("\n")[0]) from None
    if not function.node:
        raise ModelError("its attributes do not fit its inputs")
    defaults = (a.default_value for a in schema.attributes.values() if a.default_value.name)
    function.attribute_proto.extend(defaults)
    return function


def _serialized_type(x: Operand | None) -> bytes:
    from onnx import helper

    if not isinstance(x, Tensor):
        return b""
    shape = [n if isinstance(n, int) else None for n in x.shape]
    code = helper.np_dtype_to_tensor_dtype(x.dtype)
    return bytes(helper.make_tensor_type_proto(code, shape).SerializeToString())
