"""Float softmax and layer norm, with a kernel each for short, ordinary and very long rows."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import DTypeLike

from ....arithmetic.norms import Each, NormRow
from ....arithmetic.reductions import Combine
from ....graph import DType, Node
from ....graph.layers import Softmax
from ....graph.recording import clamped
from ....graph.tensor import FLOAT32
from ...kernels import constant_pool
from ...kernels.accumulators import Accumulator, accumulator_for, is_long
from ...kernels.code import Buffer, Code, Symbolic
from ...kernels.kernel import Call, Scratch
from ...kernels.norms import NormKernel, NormOperation
from ..llvm.code import LlvmCode
from ..llvm.instruction_set import InstructionSet
from ..runtime.lockstep import Lockstep
from ..runtime.work_split import LockstepCall, Partition, threads_for

_VECTORS = 4  # at once, so that one chain of instructions hides the latency of another
_BLOCK = 4096  # elements of a long row that are folded by themselves
_LONG = 4 * _BLOCK
_FOLDS = 3  # at most, in any formula


@dataclass(frozen=True)
class RowKernel(NormKernel):
    """An item is one row."""

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, LlvmCode)
        _Passes(self, code, args, item).emit()


class _Passes:
    def __init__(
        self, kernel: NormKernel, code: LlvmCode, args: Mapping[str, Any], row: Symbolic
    ) -> None:
        self.kernel, self.code, self.args, self.count = kernel, code, args, args["count"]
        self.x, self.y = (args[name] + row * self.count for name in "xy")

    def emit(self) -> None:
        code, args = self.code, self.args
        formula = constant_pool.loaded(code, args, self.kernel.formula)
        each = formula(code, NormRow(self.count, self.fold, self.replace))
        vectors = [args[f"vector {i}"] for i in range(len(self.kernel.vectors))]
        for start, count in self.parts():
            for span in code.wide_spans(count, _VECTORS):
                span.store(
                    self.y + start, each(*(span.load(v + start) for v in (self.x, *vectors)))
                )

    def parts(self) -> Iterator[tuple[Any, Symbolic]]:
        """The start and length of each part of the row that this thread does in a pass."""
        yield 0, self.count

    def fold(self, combine: Combine, dtype: DTypeLike, term: Each, keep: bool = False) -> Symbolic:
        return self.fold_part(0, self.count, combine, term, keep)

    def replace(self, term: Each) -> Symbolic:
        total = self.fold("sum", FLOAT32, term, keep=True)
        self.x = self.y
        return total

    def fold_part(
        self, start: Any, count: Symbolic, combine: Combine, term: Each, keep: bool
    ) -> Symbolic:
        """A sum first adds up the vectors of each span. An extreme is the same in any order."""
        code, chains = self.code, 1 if combine == "sum" else 2
        totals = [accumulator_for(code, combine, FLOAT32, self.kernel.long) for _ in range(chains)]
        for span in code.wide_spans(count, _VECTORS):
            value = term(span.load(self.x + start))
            if keep:
                span.store(self.y + start, value)
            pieces = code.split(value, code.width)
            if combine == "sum":
                pieces = [functools.reduce(operator.add, pieces)]
            for i, piece in enumerate(pieces):
                totals[i % len(totals)].add(piece, span if value.width == code.width else None)
        for other in totals[1:]:
            totals[0].add(other.lanes)
        return totals[0].whole


@dataclass(frozen=True)
class LongRowKernel(NormKernel):
    """An item is one of the `slices` of each of a `share` of the rows.

    Each pass is a turn in lockstep, and leaves a result for each block of the row in scratch.
    Every thread then combines those in order, so the sums do not depend on the slices.
    """

    def signature(self) -> dict[str, DType | None]:
        sizes = dict.fromkeys(("rows", "share", "slices", "thread"))
        return super().signature() | {"partial": FLOAT32, **sizes}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, LlvmCode)
        slices = args["slices"]
        group, own = item // slices, item % slices
        lockstep = Lockstep(code, args["thread"] + group * slices, slices, own)
        first = group * args["share"]
        with code.loop(code.minimum(first + args["share"], args["rows"]), first) as row:
            _BlockPasses(self, code, args, row, lockstep).emit()


class _BlockPasses(_Passes):
    def __init__(
        self,
        kernel: NormKernel,
        code: LlvmCode,
        args: Mapping[str, Any],
        row: Symbolic,
        lockstep: Lockstep,
    ) -> None:
        super().__init__(kernel, code, args, row)
        self.lockstep, self.blocks = lockstep, (self.count + (_BLOCK - 1)) // _BLOCK
        self.partials = iter(
            [args["partial"] + (row * _FOLDS + i) * self.blocks for i in range(_FOLDS)]
        )

    def parts(self) -> Iterator[tuple[Any, Symbolic]]:
        with self.lockstep.turn() as number:
            first, stop = ((number + i) * self.blocks // self.args["slices"] for i in (0, 1))
            with self.code.loop(stop * _BLOCK, first * _BLOCK, _BLOCK) as start:
                yield start, self.code.minimum(self.count - start, _BLOCK)

    def fold(self, combine: Combine, dtype: DTypeLike, term: Each, keep: bool = False) -> Symbolic:
        code, partial = self.code, next(self.partials)
        for start, count in self.parts():
            code.store(partial, start // _BLOCK, self.fold_part(start, count, combine, term, keep))
        total = Accumulator(code, combine, FLOAT32)
        for span in code.spans(self.blocks):
            total.add(span.load(partial), span)
        return total.whole


@dataclass(frozen=True)
class ShortRowKernel(NormKernel):
    """Lanes are rows, which are shorter than two vectors. An item is a vector of rows."""

    def signature(self) -> dict[str, DType | None]:
        return super().signature() | {"rows": None}

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, LlvmCode)
        count, lanes = args["count"], code.width
        # Lanes past the last row do that row again.
        rows = [code.minimum(item * lanes + i, args["rows"] - 1) * count for i in range(lanes)]
        columns = code.stack(FLOAT32, 2 * lanes * lanes)

        def each_column() -> Iterator[tuple[Symbolic, Buffer]]:
            with code.loop(count) as j:
                yield j, columns + j * lanes

        def fold(combine: Combine, dtype: DTypeLike, term: Each, keep: bool = False) -> Symbolic:
            total = Accumulator(code, combine, FLOAT32)
            for _, column in each_column():
                total.add(value := term(code.load_vector(column, lanes)))
                if keep:
                    code.store_vector(column, value)
            return total.lanes

        for j, column in each_column():
            value = code.spread(code.literal(0, FLOAT32), lanes)
            for i, row in enumerate(rows):
                value = code.with_lane(value, i, code.load(args["x"] + row, j))
            code.store_vector(column, value)
        row = NormRow(count, fold, lambda term: fold("sum", FLOAT32, term, keep=True))
        each = constant_pool.loaded(code, args, self.formula)(code, row)
        for j, column in each_column():
            value = each(code.load_vector(column, lanes))
            for i, start in enumerate(rows):
                code.store(args["y"] + start, j, code.lane(value, i))


class FloatNormOperation(NormOperation):
    def __init__(self, node: Node, isa: InstructionSet) -> None:
        super().__init__(node)
        length, softmax = node.operands[0].shape[-1], isinstance(node.layer, Softmax)
        kind: type[NormKernel] = RowKernel
        if length >= _LONG if isinstance(length, int) else not softmax:
            kind = LongRowKernel
        elif softmax and isinstance(length, int) and length < 2 * isa.lanes:
            kind = ShortRowKernel
        long = kind is RowKernel and is_long(length, isa.lanes)  # the other kinds add few in a row
        kernel = replace(kind(**vars(self.kernels[0])), long=long)
        self.kernels, self._lanes = (kernel,), isa.lanes

    def calls(self, node: Node) -> list[Call]:
        (call,), (kernel,) = super().calls(node), self.kernels
        rows, count = call.items, node.operands[0].sizes[-1]
        if isinstance(kernel, RowKernel):
            return [call]
        args = {**call.args, "rows": rows}
        if isinstance(kernel, ShortRowKernel):
            return [Call(kernel, args, -(-rows // self._lanes), call.work)]

        def partition(threads: int, wavefront: int) -> Partition:
            threads = threads_for(call.work, threads)
            share = -(-rows // threads)
            groups = -(-rows // share)
            slices = clamped(threads // groups, 1, count // _BLOCK)
            return Partition({"share": share, "slices": slices}, groups * slices, call.work, 0)

        partial = Scratch(4 * _FOLDS * rows * -(-count // _BLOCK))
        args |= {"partial": partial, "share": rows, "slices": 1, "thread": 0}
        return [LockstepCall(kernel, args, 1, call.work, partition=partition)]
