"""Runs of ONNX nodes that mean one layer, and that the layers alone would no longer show."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import NodeProto


def fuse_dynamic_products(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Undoes how ONNX Runtime's `quantize_dynamic` spells out a product with integer weights:

        q, scale, zero = DynamicQuantizeLinear(x)
        y = Cast(MatMulInteger(q, w, zero, w_zero)) * (scale * w_scale)

    The last node becomes one that reads x itself; the others are left, perhaps unused.
    """
    if not any(node.op_type == "DynamicQuantizeLinear" for node in nodes):
        return list(nodes)
    makers = {name: node for node in nodes for name in node.output}
    return [new for node in nodes for new in _fused(node, makers) or [node]]


def _fused(node: NodeProto, makers: dict[str, NodeProto]) -> list[NodeProto] | None:
    def maker(name: str, inputs: int, *types: str) -> NodeProto | None:
        found = makers.get(name)
        return found if found and found.op_type in types and len(found.input) == inputs else None

    if node.op_type != "Mul" or len(node.input) != 2:
        return None
    cast, scales = maker(node.input[0], 1, "Cast"), maker(node.input[1], 2, "Mul")
    product = cast and maker(cast.input[0], 4, "MatMulInteger", "ConvInteger")
    quantize = product and maker(product.input[0], 1, "DynamicQuantizeLinear")
    if not (scales and product and quantize):
        return None
    if list(quantize.output) != [product.input[0], scales.input[0], product.input[2]]:
        return None
    x, weights = quantize.input[0], [product.input[1], scales.input[1], product.input[3]]
    if not all(isinstance(name, str) for name in (x, *weights, *node.output, product.name)):
        return None
    fused = NodeProto(name=product.name, output=node.output)
    if product.op_type == "MatMulInteger":
        fused.domain, fused.op_type = "com.microsoft", "DynamicQuantizeMatMul"
        fused.input.extend([x, *weights])
        return [fused]
    real = f"{weights[0]} dequantized"
    fused.op_type = "Conv"
    fused.input.extend([x, real])
    fused.attribute.extend(product.attribute)
    return [NodeProto(op_type="DequantizeLinear", input=weights, output=[real]), fused]
