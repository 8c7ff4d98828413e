"""Fuses the patterns of ONNX nodes that could no longer be recognised once they are layers."""

from __future__ import annotations

from collections.abc import Sequence

from .protos import AttributeProto, NodeProto

DYNAMIC_CONV = "cellgate.DynamicQuantizeConv"  # no file has this operator
NONZERO_SHAPE = "cellgate.NonZeroShape"  # no file has this one either
_FUSED = {"MatMulInteger": "com.microsoft.DynamicQuantizeMatMul", "ConvInteger": DYNAMIC_CONV}


class _Producers(dict[str, NodeProto]):
    """The node that produces each tensor, by the tensor's name."""

    def of(self, name: str, inputs: int, *types: str) -> NodeProto | None:
        """The producer of a tensor, if it has one of these types and this many inputs."""
        found = self.get(name)
        return found if found and found.op_type in types and len(found.input) == inputs else None


def fuse_dynamic_products(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Undoes how ONNX Runtime's `quantize_dynamic` spells out a product with integer weights:

        q, scale, zero = DynamicQuantizeLinear(x)
        y = Cast(MatMulInteger(q, w, zero, w_zero)) * (scale * w_scale)

    Older versions add `Cast(Floor(bias / (scale * w_scale)))` to the integers.
    The last node becomes one that reads x itself; the others are left, perhaps unused.
    """
    if not any(node.op_type == "DynamicQuantizeLinear" for node in nodes):
        return list(nodes)
    producers = _Producers((name, node) for node in nodes for name in node.output)
    return [_fused(node, producers) or node for node in nodes]


def _fused(node: NodeProto, producers: _Producers) -> NodeProto | None:
    if node.op_type == "MatMulIntegerToFloat" and len(node.input) >= 5:
        return _of_shared_input(node, producers)
    if node.op_type != "Mul" or len(node.input) != 2:
        return None
    cast, scales = producers.of(node.input[0], 1, "Cast"), producers.of(node.input[1], 2, "Mul")
    if not (cast and scales):
        return None
    sums, bias = cast.input[0], []
    if add := producers.of(sums, 2, "Add"):
        if (real := _real_bias(add.input[1], scales, producers)) is None:
            return None
        sums, bias = add.input[0], [real]
    product = producers.of(sums, 4, *_FUSED)
    quantize = product and producers.of(product.input[0], 1, "DynamicQuantizeLinear")
    if not (product and quantize):
        return None
    if list(quantize.output) != [product.input[0], scales.input[0], product.input[2]]:
        return None
    x, weights = quantize.input[0], [product.input[1], scales.input[1], product.input[3]]
    return _node(product.op_type, product, [x, *weights, *bias], node)


def _of_shared_input(node: NodeProto, producers: _Producers) -> NodeProto | None:
    """Fuse the form that ONNX Runtime's optimizer leaves where several products share an input."""
    integers, weights, scale, weight_scale, zero, *rest = node.input
    quantize = producers.of(integers, 1, "DynamicQuantizeLinear")
    if not quantize or list(quantize.output) != [integers, scale, zero]:
        return None
    return _node("MatMulInteger", node, [*quantize.input, weights, weight_scale, *rest], node)


def _node(kind: str, product: NodeProto, inputs: list[str], last: NodeProto) -> NodeProto | None:
    if not all(isinstance(name, str) for name in (*inputs, *last.output, product.name)):
        return None  # not UTF-8, which protobuf reads but does not write
    domain, _, name = _FUSED[kind].rpartition(".")
    return NodeProto(
        name=product.name,
        domain=domain,
        op_type=name,
        input=inputs,
        output=last.output,
        attribute=product.attribute,
    )


def _real_bias(name: str, scales: NodeProto, producers: _Producers) -> str | None:
    """The name of the float bias that an integer bias was quantized from, at these scales."""
    reshape = producers.of(name, 2, "Reshape")
    cast = producers.of(reshape.input[0] if reshape else name, 1, "Cast")
    floor = cast and producers.of(cast.input[0], 1, "Floor")
    divide = floor and producers.of(floor.input[0], 2, "Div")
    step = divide and producers.of(divide.input[1], 2, "Mul")
    return divide.input[0] if divide and step and step.input == scales.input else None


def fuse_nonzero_counts(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Replace the `Shape` or `Size` of a `NonZero` by a node that counts the nonzero elements.

    The shape of a `NonZero` depends on data, but a model that only counts needs no such tensor.
    PyTorch puts a `Transpose` between the two.
    """
    if not any(node.op_type == "NonZero" for node in nodes):
        return list(nodes)
    producers = _Producers((name, node) for node in nodes for name in node.output)
    return [_fused_count(node, producers) or node for node in nodes]


def _fused_count(node: NodeProto, producers: _Producers) -> NodeProto | None:
    if node.op_type not in ("Shape", "Size") or len(node.input) != 1:
        return None
    turn = producers.of(node.input[0], 1, "Transpose")
    nonzero = producers.of((turn or node).input[0], 1, "NonZero")
    if not nonzero or not all(isinstance(n, str) for n in (*nonzero.input, *node.output)):
        return None
    flags = {
        "transposed": bool(turn and all(list(a.ints) != [0, 1] for a in turn.attribute)),
        "size": node.op_type == "Size",
    }
    own = (
        AttributeProto(name=name, type=AttributeProto.INT, i=int(on)) for name, on in flags.items()
    )
    domain, _, name = NONZERO_SHAPE.rpartition(".")
    return NodeProto(
        domain=domain,
        op_type=name,
        input=nonzero.input,
        output=node.output,
        attribute=[*node.attribute, *own],
    )
