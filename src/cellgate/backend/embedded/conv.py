"""Dense layers and convolutions whose sums are rescaled at once, and never stored."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...arithmetic.formula import Formula
from ...arithmetic.primitives import Value
from ...graph import DType, Node, Tensor
from ...graph.layers import Conv, Dense, Layer
from ...graph.tensor import INT16, INT64
from ...lowering import weighted
from ..kernels import constant_pool, requantization, windows
from ..kernels.code import Code, Span, Symbolic
from ..kernels.conv import ConvKernel, ConvOperation
from ..kernels.kernel import Argument, Call, Kernel, Operation, Scratch
from .code import PANEL, EmbeddedCode
from .product import RowProduct, Run, StagedRow, tiled_columns

_TILE = 16  # outputs whose sums wait on the stack
_FEW_OUTPUTS = 32  # so few products do not repay the staging of a row
_LONG_ROW = 512  # elements whose copy would take too much RAM


@dataclass(frozen=True, eq=False, kw_only=True)
class WithEpilogue(Layer):
    """A quantized dense or convolution layer that fusion must not split in two."""

    kind = "with epilogue"
    inner: Dense | Conv

    def outputs(self, x: Tensor) -> tuple[Tensor]:
        return self.inner.outputs(x)


def _unwrapped(node: Node) -> Node:
    wrapped = node.layer
    return (
        dataclasses.replace(node, layer=wrapped.inner)
        if isinstance(wrapped, WithEpilogue)
        else node
    )


@dataclass(frozen=True)
class Epilogue:
    """The formula from a layer's sums to its results."""

    formula: Formula  # with slots for its numbers
    vectors: tuple[DType, ...]  # the types of its per-channel arrays
    result: DType

    @staticmethod
    def of(node: Node) -> tuple[Epilogue, dict[str, Argument]]:
        """The epilogue of a node, and the constant arguments that `signature` names."""
        taken = constant_pool.ConstantPool()
        formula = taken.take(weighted.finish(node))
        vectors = {f"vector {i}": vector for i, vector in enumerate(taken.vectors)}
        epilogue = Epilogue(formula, tuple(vector.dtype for vector in taken.vectors), node.dtype)
        return epilogue, {**taken.buffers(), **vectors}

    def signature(self) -> dict[str, DType | None]:
        vectors = {f"vector {i}": dtype for i, dtype in enumerate(self.vectors)}
        return {"y": self.result, **vectors, **constant_pool.signature(self.formula)}

    def __call__(
        self, code: Code, args: Mapping[str, Any], span: Span, channel: Value, total: Symbolic
    ) -> Any:
        """The results for a span of outputs that starts at this channel."""
        vectors = [span.load(args[f"vector {i}"] + channel) for i in range(len(self.vectors))]
        wide = code.cast(total, INT64) if self.result == INT16 else total
        return constant_pool.loaded(code, args, self.formula, vectors)(code, wide)


@dataclass(frozen=True)
class PackedConvKernel(Kernel):
    """An item is one position of the output. Its window is staged as a row, group by group."""

    product: RowProduct
    epilogue: Epilogue
    rank: int  # 0 for a dense layer
    padded: bool

    def signature(self) -> dict[str, DType | None]:
        product = self.product
        sizes = dict.fromkeys(("groups", "group inputs", "group outputs", "zero"))
        buffers = {"x": product.form.source, "row": product.operand, **product.signature()}
        return {**buffers, **self.epilogue.signature(), **sizes, **windows.signature(self.rank)}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, EmbeddedCode)
        product, outputs = self.product, args["group outputs"]
        tile = code.stack(product.sum_type, _TILE)
        with code.loop(args["groups"]) as group:
            row = self._stage(code, args, item, group)
            with code.loop(outputs, step=_TILE) as first:
                count = code.minimum(outputs - first, _TILE)
                column = group * ((outputs + (PANEL - 1)) & -PANEL) + first
                weights = args["weights"] + column * product.padded_depth
                product.multiply(code, row, weights, (count + (PANEL - 1)) // PANEL, tile)
                y = args["y"] + ((item * args["groups"] + group) * outputs + first)
                for span in code.spans(count):
                    total = product.result(code, row, span.load(tile), _reader(args, span, column))
                    span.store(y, self.epilogue(code, args, span, group * outputs + first, total))

    def _stage(
        self, code: EmbeddedCode, args: Mapping[str, Any], item: Symbolic, group: Symbolic
    ) -> StagedRow:
        product, inputs = self.product, args["group inputs"]
        if not self.rank:
            copy = None if product.in_place else args["row"]
            return product.stage_vector(code, args["x"] + item * inputs, copy)
        window = windows.Window.at(code, args, self.rank, item)
        if self.padded:
            with code.when(window.size * inputs < product.depth):
                for span in code.moving_spans(product.depth, product.operand):
                    span.store(args["row"], code.cast(args["zero"], product.operand))

        def runs() -> Iterator[Run]:
            with window.taps() as (tap, place):
                source = args["x"] + (place * args["groups"] + group) * inputs
                yield Run(source, tap * inputs, inputs)

        return product.stage(code, runs, args["row"])


def _reader(args: Mapping[str, Any], span: Span, column: Symbolic) -> Any:
    return lambda array: span.load(args[array] + column)


@dataclass(frozen=True)
class DirectConvKernel(ConvKernel):
    """The portable convolution, for depthwise layers and for sums that need 64 bits."""

    epilogue: Epilogue

    def signature(self) -> dict[str, DType | None]:
        return super().signature() | self.epilogue.signature()

    def finish(
        self, code: Code, args: Mapping[str, Any], span: Span, channel: Symbolic, total: Symbolic
    ) -> Any:
        return self.epilogue(code, args, span, channel, total)


class EmbeddedConvOperation(Operation):
    """A dense layer or a convolution."""

    def __init__(self, node: Node, core: type[EmbeddedCode]) -> None:
        node = _unwrapped(node)
        layer, matrix = node.layer, weighted.weights(node)
        groups = layer.groups if isinstance(layer, Conv) else 1
        outputs = matrix.weights.shape[1] // groups
        epilogue, self._args = Epilogue.of(node)
        self._direct: ConvOperation | None = None
        if (groups > 1 and outputs < PANEL) or not matrix.sums_fit():
            self._direct = ConvOperation(
                requantization.split(node, "")[0]
                if requantization.needs_requantization(node)
                else node
            )
            self.kernels = [DirectConvKernel(**vars(self._direct.kernels[0]), epilogue=epilogue)]
            return
        uncopied = outputs <= _FEW_OUTPUTS or matrix.weights.shape[-1] >= _LONG_ROW
        product = RowProduct.of(matrix, core, avoid_copy=isinstance(layer, Dense) and uncopied)
        padded = isinstance(layer, Conv) and any(pair != (0, 0) for pair in layer.padding)
        self.kernels = [PackedConvKernel(product, epilogue, windows.rank_of(node), padded)]
        columns = np.concatenate([tiled_columns([i], outputs, PANEL) for i in range(groups)])
        staged = not product.in_place or isinstance(layer, Conv)
        self._args |= product.pack(matrix, columns)
        self._args |= {
            "row": Scratch(product.row_bytes) if staged else None,
            "groups": groups,
            "group inputs": node.operands[0].sizes[-1] // groups,
            "group outputs": outputs,
            "zero": matrix.source_zero,
        }

    def calls(self, node: Node) -> list[Call]:
        node = _unwrapped(node)
        (x,), (y,), (kernel,) = node.operands, node.outputs, self.kernels
        if self._direct:
            (call,) = self._direct.calls(node)
            return [dataclasses.replace(call, kernel=kernel, args={**call.args, **self._args})]
        args = {**self._args, **windows.arguments(node), "x": x, "y": y}
        return [Call(kernel, args, math.prod(y.sizes[:-1]))]
