"""A recurrent layer as two launches: the input's product for all steps, then the steps."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from ....arithmetic.cell import Cell, Product
from ....arithmetic.functions import Activation
from ....arithmetic.primitives import Value
from ....graph import DType, Node
from ....graph.tensor import FLOAT16, INT32, INT64
from ....lowering.recurrence import Recurrence
from ...kernels.code import Buffer, Symbolic
from ...kernels.kernel import Argument, Call, Scratch
from ..kernels import sequence
from ..kernels.code import UINT32, element_type
from ..kernels.limits import Limits
from ..kernels.sequence import ConstantRow, Constants
from . import exchange, fallback, product_selection, schedule
from .fragments import OperandFormat, PackedFragments
from .operation import TunedOperation
from .paired import paired
from .persistent import PersistentKernel
from .ptx import NvidiaCode
from .tiled_product import Epilogue, Store

_BOUNDED = {"tanh", "sigmoid", "hard_sigmoid", "relu_n1_to_1", "softsign"}  # to [-1, 1]


class _ScalarConstants(ConstantRow):
    """The scalar constants, which are all that `Cell.input_term` may read, loaded once. The
    compiler drops the rest."""

    def __init__(self, code: NvidiaCode, constants: Constants, buffer: Buffer) -> None:
        super().__init__(code, constants, buffer, 0)
        self._loaded = {name: ConstantRow.constant(self, name) for name, _, _ in constants.fixed}

    def constant(self, name: str) -> Value:
        return self._loaded[name]

    def _absent(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("an input term depends on nothing but constants")

    input = product = get = set = add = _absent


@dataclass(frozen=True)
class InputTermEpilogue(Epilogue):
    """Stores what the gates keep of their input products, as [row, cell, 4 gates].

    The launch also clears the memory through which the persistent kernel's blocks exchange state.
    """

    cell: Cell
    constants: Constants
    sums: DType

    @functools.cached_property
    def dtype(self) -> DType:
        code = NvidiaCode(1)
        row = _ScalarConstants(code, self.constants, Buffer(code, "constants", INT32))
        dtype: DType = self.cell.input_term(
            row, self.cell.gates[0], code.literal(0, self.sums)
        ).dtype
        return dtype

    def signature(self) -> dict[str, DType | None]:
        return {"constants": INT32, "terms": self.dtype, "exchange": UINT32, "exchange_words": None}

    def before(self, code: NvidiaCode, args: Mapping[str, Any], item: Symbolic) -> None:
        first, stride = (item * code.width + code.thread) * 4, args["blocks"] * (4 * code.width)
        with code.unrolled(1, args["exchange_words"], first, stride) as i:
            code.line(f"*(global uint4 *){(args['exchange'] + i).text} = make_uint4(0);")

    def begin(self, code: NvidiaCode, args: Mapping[str, Any], column: Symbolic) -> Store:
        numbers, kind = (
            _ScalarConstants(code, self.constants, args["constants"]),
            element_type(self.dtype),
        )

        def store(row: Symbolic, results: Sequence[Symbolic]) -> None:
            gates = zip(self.cell.gates, results, strict=False)
            terms = [self.cell.input_term(numbers, *gate).text for gate in gates]
            place = (
                args["terms"] + code.cast(row, INT64) * code.cast(args["columns"], INT64) + column
            )
            four = ", ".join(f"({kind}){term}" for term in [*terms, *"000"][:4])
            code.line(f"*(global {kind}4 *){place.text} = make_{kind}4({four});")

        return store


def _can_overflow(recurrence: Recurrence) -> bool:
    """Whether a float state that starts within float16's range can leave it."""
    if recurrence.input.form.integer:
        return False
    # A custom cell names no activations, so nothing is known of it.
    activations = [x.name for x in vars(recurrence.cell).values() if isinstance(x, Activation)]
    if not activations or not _BOUNDED.issuperset(activations):
        return True
    reaches = (np.abs(m.weights).sum(-1) + np.abs(m.bias) for m in recurrence.matrices[1:])
    return any(reach.max() > np.finfo(FLOAT16).max for reach in reaches)


class TunedRecurrent(TunedOperation):
    def __init__(
        self,
        recurrence: Recurrence,
        shape: schedule.LayerShape,
        inputs: OperandFormat,
        limits: Limits,
    ) -> None:
        self._shape, self._limits = shape, limits
        self._input = PackedFragments.pack(recurrence.input, inputs, scale_rows=True, spread=4)
        self._matrices = list(map(PackedFragments.pack, recurrence.matrices, shape.operands))
        self._constants, self._packed = Constants.pack(recurrence)
        self._numbers = tuple(
            (k, v.dtype, v.item()) for k, v in recurrence.constants.items() if not v.ndim
        )
        self._overflows = _can_overflow(recurrence)
        self._epilogue = InputTermEpilogue(shape.cell, self._constants, inputs.result)

    @staticmethod
    def of(recurrence: Recurrence, limits: Limits, float16: bool) -> TunedRecurrent | None:
        """None if the layer needs the portable schedule."""
        matrices = (recurrence.input, *recurrence.matrices)
        operands = [found for m in matrices if (found := OperandFormat.of(m, float16))]
        if len(operands) < len(matrices) or not isinstance(recurrence.cell.phases[0], Product):
            return None
        widths = recurrence.widths
        shape = schedule.LayerShape(
            recurrence.cell, widths["cells"], widths["outputs"], tuple(operands[1:])
        )
        if schedule.choose(shape, 1, limits) is None:
            return None
        return TunedRecurrent(recurrence, shape, operands[0], limits)

    def suits(self, node: Node) -> bool:
        steps, batch = sequence.extents(node)
        return super().suits(node) and steps > 0 and 4 * batch * self._shape.cells < 1 << 28

    def calls(self, node: Node) -> list[Call]:
        return self._calls(node, self._limits)

    def calls_beside(self, node: Node, other: TunedRecurrent, second: Node) -> list[Call] | None:
        """The calls of two layers that each get half of the chip, or None if that is no faster."""
        half, (_, batch) = self._limits.halved(), sequence.extents(node)
        alone = schedule.choose(self._shape, batch, self._limits)
        together = schedule.choose(self._shape, batch, half) if half.multiprocessors else None
        if not alone or not together or together.step_time > 2 * alone.step_time:
            return None
        if other._shape != self._shape or sequence.extents(second) != sequence.extents(node):
            return None
        return paired(self._calls(node, half), other._calls(second, half))

    def _calls(self, node: Node, limits: Limits) -> list[Call]:
        shape, epilogue, (_, batch) = self._shape, self._epilogue, sequence.extents(node)
        launch = schedule.choose(shape, batch, limits)
        assert launch, "what takes one row can take any number, one after the other"
        structure = epilogue.dtype, self._constants, self._numbers, sequence.valid_type(node)
        kernel = PersistentKernel(launch.schedule, *structure, limits.cooperative, self._overflows)
        words = launch.groups * exchange.group_words(launch.schedule)
        shared: dict[str, Argument] = {
            "constants": self._packed,
            "exchange": Scratch(4 * words) if words else None,
            "exchange_words": words,
        }
        own: dict[str, Argument] = {
            "groups": launch.groups,
            "group_rows": launch.rows,
            "max_polls": 0 if limits.cooperative else fallback.MAX_POLLS,
            "y_pitch": shape.outputs,
        }
        for number, matrix in enumerate(self._matrices):
            own |= matrix.args(f"{number} ")
        carried = {
            name: Scratch(batch * shape.width(vector.width) * vector.dtype.itemsize)
            for name, vector in shape.cell.vectors.items()
        }
        calls, columns = [], 4 * shape.cells
        for chunk in sequence.chunks(node, columns * epilogue.dtype.itemsize, carried, limits):
            rows, into = (
                product_selection.InputRows.of(chunk.rows, self._input.depth),
                {"terms": chunk.terms},
            )
            calls += [
                product_selection.multiply(
                    self._input, rows, columns, limits, epilogue, shared | into
                ),
                Call(kernel, shared | own | chunk.args, launch.groups * launch.schedule.blocks),
            ]
        return calls
