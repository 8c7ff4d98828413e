"""Softmax and layer norm, which reduce each row and then normalize it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...arithmetic.formula import Formula
from ...arithmetic.norms import Each, NormRow
from ...arithmetic.reductions import Combine
from ...graph import DType, Node
from ...lowering import norms
from . import constant_pool
from .accumulators import accumulator_for, is_long
from .code import Code, Symbolic
from .kernel import Argument, Call, Kernel, Operation


@dataclass(frozen=True)
class NormKernel(Kernel):
    """An item is one row."""

    formula: Formula
    dtype: DType
    vectors: tuple[DType, ...]
    long: bool  # see `accumulators.is_long`

    def signature(self) -> dict[str, DType | None]:
        vectors = {f"vector {i}": dtype for i, dtype in enumerate(self.vectors)}
        buffers = {"x": self.dtype, "y": self.dtype, **vectors}
        return {**buffers, "count": None, **constant_pool.signature(self.formula)}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        count = args["count"]
        x, y = args["x"] + item * count, args["y"] + item * count

        def fold(combine: Combine, dtype: DTypeLike, term: Each) -> Symbolic:
            total = accumulator_for(code, combine, np.dtype(dtype), self.long)
            for span in code.spans(count):
                total.add(term(span.load(x)), span)
            return total.whole

        def replace(term: Each) -> Symbolic:
            nonlocal x
            total = accumulator_for(code, "sum", self.dtype, self.long)
            for span in code.spans(count):
                span.store(y, value := term(span.load(x)))
                total.add(value, span)
            x = y
            return total.whole

        each = constant_pool.loaded(code, args, self.formula)(code, NormRow(count, fold, replace))
        for span in code.spans(count):
            vectors = (span.load(args[f"vector {i}"]) for i in range(len(self.vectors)))
            span.store(y, each(span.load(x), *vectors))


class NormOperation(Operation):
    def __init__(self, node: Node) -> None:
        (formula, vectors), taken = norms.lower(node), constant_pool.ConstantPool()
        dtypes, long = tuple(v.dtype for v in vectors), is_long(node.operands[0].shape[-1])
        self.kernels = (NormKernel(taken.take(formula), node.dtype, dtypes, long),)
        self._constants = taken.buffers() | {f"vector {i}": v for i, v in enumerate(vectors)}

    def calls(self, node: Node) -> list[Call]:
        (x,), (y,) = node.operands, node.outputs
        args: dict[str, Argument] = {"x": x, "y": y, "count": x.sizes[-1], **self._constants}
        return [Call(self.kernels[0], args, math.prod(x.sizes[:-1]), 2 * math.prod(x.sizes))]
