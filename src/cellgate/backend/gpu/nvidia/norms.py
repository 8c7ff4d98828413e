"""Softmax and layer norm. A row gets a block of a size that suits it, or several if it is long."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ....arithmetic.norms import Each, NormRow
from ....arithmetic.reductions import Combine, neutral
from ....graph import DType, Node
from ....graph.tensor import INT64
from ...kernels import constant_pool
from ...kernels.accumulators import Accumulator
from ...kernels.code import Buffer, Symbolic
from ...kernels.kernel import Call, Scratch
from ...kernels.norms import NormKernel, NormOperation
from ..kernels.code import element_type
from ..kernels.limits import Limits
from ..kernels.product import ceil_div
from .elementwise import THREADS
from .operation import NvidiaKernel, TunedOperation, resized
from .ptx import NvidiaCode

_LONG = 1 << 14  # elements in a row that is worth a launch for each pass
_PART = 8 * THREADS  # the fewest elements of a long row that a block takes


@dataclass(frozen=True)
class SplitNormKernel(NvidiaKernel):
    """One pass over rows whose `parts` each have a block.

    A pass leaves the total of its own fold for each part, and combines those that earlier passes
    left. The pass after the last fold writes the results.
    """

    whole: NormKernel
    number: int

    def new_code(self, max_threads: int) -> NvidiaCode:
        return NvidiaCode(THREADS)

    def signature(self) -> dict[str, DType | None]:
        return self.whole.signature() | {
            "totals": INT64,
            **dict.fromkeys(("part", "parts", "blocks")),
        }

    def write(self, code: NvidiaCode, args: Mapping[str, Any], item: Symbolic) -> None:
        self.folds(code, args, item)

    def folds(self, code: NvidiaCode, args: Mapping[str, Any], item: Symbolic) -> int:
        """Writes the pass, and returns how many folds the formula has."""
        row, first = item // args["parts"], item % args["parts"] * args["part"]
        stop = code.minimum(first + args["part"], args["count"])
        x, y = args["x"] + row * args["count"], args["y"] + row * args["count"]
        done, replacements = 0, list[Each]()

        def element(i: Symbolic) -> Symbolic:
            return functools.reduce(lambda value, term: term(value), replacements, code.read(x, i))

        def fold(combine: Combine, dtype: DTypeLike, term: Each) -> Symbolic:
            nonlocal done
            number, done, dtype = done, done + 1, np.dtype(dtype)
            if number > self.number:  # the compiler drops whatever uses this
                return code.literal(neutral(combine, dtype), dtype)
            slots = args["totals"] + number * args["blocks"]
            totals = Buffer(code, f"((global {element_type(dtype)} *){slots.text})", dtype)
            total = Accumulator(code, combine, dtype)
            if number < self.number:
                with code.loop(args["parts"], code.thread, THREADS) as i:
                    total.add(code.read(totals, row * args["parts"] + i))
                return total.whole
            with code.unrolled(4, stop, first + code.thread, THREADS) as i:
                total.add(term(element(i)))
            code.write(totals, item, own := total.whole, code.thread == 0)
            return own

        def replace(term: Each) -> Symbolic:
            total = fold("sum", self.whole.dtype, term)
            replacements.append(term)
            return total

        formula = constant_pool.loaded(code, args, self.whole.formula)
        each = formula(code, NormRow(args["count"], fold, replace))
        if self.number == done:
            with code.unrolled(4, stop, first + code.thread, THREADS) as i:
                vectors = (
                    code.read(args[f"vector {n}"], i) for n in range(len(self.whole.vectors))
                )
                code.write(y, i, each(element(i), *vectors))
        return done


@functools.cache
def _count_folds(whole: NormKernel) -> int:
    kernel, code = SplitNormKernel(whole, 0), NvidiaCode(THREADS)
    args = {
        name: code.thread if dtype is None else Buffer(code, "unused", dtype)
        for name, dtype in kernel.signature().items()
    }
    return kernel.folds(code, args, code.thread)


class TunedNorm(TunedOperation):
    def __init__(self, node: Node, limits: Limits) -> None:
        self._rows, self._limits = NormOperation(node), limits

    def calls(self, node: Node) -> list[Call]:
        (call,), (*outer, count) = self._rows.calls(node), node.operands[0].sizes
        if count < _LONG or math.prod(outer) >= self._limits.multiprocessors:
            return [resized(call, count)]
        assert isinstance(call.kernel, NormKernel)
        parts = min(
            ceil_div(count, _PART), ceil_div(8 * self._limits.multiprocessors, max(call.items, 1))
        )
        blocks, folds = call.items * parts, _count_folds(call.kernel)
        sizes = {"part": ceil_div(count, parts), "parts": parts, "blocks": blocks}
        args = {**call.args, **sizes, "totals": Scratch(INT64.itemsize * folds * blocks)}
        return [Call(SplitNormKernel(call.kernel, n), args, blocks) for n in range(folds + 1)]
