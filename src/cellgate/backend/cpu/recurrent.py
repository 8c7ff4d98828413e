"""A recurrent layer on the CPU: its packed constants, and its schedule for each input shape."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from ...arithmetic.cell import Summary
from ...arithmetic.lanes import Multiplier, is_short
from ...graph import Array, Node, dims
from ...graph.layers import Recurrent
from ...lowering.int8_lstm import operand_bounds
from ...lowering.lstm import lower
from ...lowering.recurrence import Recurrence
from ..kernels.kernel import Argument, Call, Operation, Scratch
from .frame import POLL_WORK
from .isa import InstructionSet
from .product import THREAD_WORK, Products, aligned_bytes, round_up
from .recurrent_kernel import RecurrentKernel

_SHARED_CACHE_WORK = 4  # instructions in the time that one vector takes from the shared cache
_SHARED_WORK = 1800  # the least part of a product that pays for two threads to meet twice


@dataclass(frozen=True)
class Schedule:
    """See `recurrent_kernel`. No result depends on it."""

    share: int  # rows of an item
    block: int
    chunk: int
    ways: int = 1  # threads that share each product within a step
    input_ways: int = 1  # and each product of a chunk's inputs
    lead: int = 0  # 1 if another thread multiplies the inputs


class RecurrentOperation(Operation):
    def __init__(self, node: Node, isa: InstructionSet, threads: int = 1) -> None:
        layer = node.layer
        assert isinstance(layer, Recurrent)
        recurrence = lower(layer, node.operands[0])
        cell, widths, matrices = (
            recurrence.cell,
            recurrence.widths,
            (recurrence.input, *recurrence.matrices),
        )
        self.isa, self.threads = isa, threads
        self.products = [Products(isa, matrix.form) for matrix in matrices]
        self.packed = [
            products.pack(matrix, round_up(matrix.weights.shape[1], isa.lanes))
            for products, matrix in zip(self.products, matrices, strict=True)
        ]
        real = cell.vectors["h"].dtype.kind == "f"
        self.span = span = _span(isa, real, layer.cells)

        at_rest = zip(("y", *layer.state_names), node.outputs, strict=True)
        constants = recurrence.constants | {
            f"({n} at rest)": np.array(t.zero_point, t.dtype) for n, t in at_rest
        }
        numbers = {name: value for name, value in constants.items() if value.ndim == 0}
        arrays = {name: value for name, value in constants.items() if value.ndim}
        valid = layer.operands(node.inputs)[-1]
        apart = any(isinstance(phase, Summary) for phase in cell.phases)
        self.kernel = RecurrentKernel(
            cell,
            layer.state_names,
            tuple(matrix.form for matrix in matrices),
            tuple((name, value.dtype) for name, value in numbers.items()),
            tuple((name, value.dtype) for name, value in arrays.items()),
            _short_multipliers(recurrence),
            span,
            (1, span) if apart else _abreast(isa, real, layer.cells),
            valid.dtype if valid else None,
            ("state" if layer.hold_output else "zero") if valid else None,
        )
        self.kernels = [self.kernel]

        words = b"".join(value.tobytes().ljust(8, b"\0") for value in numbers.values())
        self.fixed: dict[str, Argument] = {
            "numbers": np.frombuffer(words, np.int64),
            "depth": layer.input_size,
        }
        self.fixed |= {str(name): n for name, n in widths.items()}
        self.fixed |= {f"constant {name}": _padded(value, span) for name, value in arrays.items()}
        parts = {
            f"at {name}": round_up(widths[v.width], span) * v.dtype.itemsize
            for name, v in cell.vectors.items()
        }
        for i, (products, packed) in enumerate(zip(self.products, self.packed, strict=True)):
            self.fixed |= {
                f"weights {i}": packed.data,
                f"stride {i}": packed.stride,
                f"panels {i}": packed.panels,
            }
            if i:
                parts[f"staged {i}"] = (
                    products.row_bytes(round_up(packed.depth, span)) * products.form.integer
                )
                parts[f"sums {i}"] = 4 * (packed.columns + span)
        self.record = 0
        for name, size in parts.items():
            self.fixed[name] = self.record
            self.record += round_up(size, isa.bytes)
        self.record |= isa.bytes  # an odd multiple keeps the rows out of each other's cache sets

    def schedule(self, steps: int, batch: int) -> Schedule:
        threads = max(1, min(self.threads, steps * batch * sum(self._work) // THREAD_WORK))
        by_rows = batch > 1 and self._rows_split_better(batch, threads)
        share = -(-batch // threads) if by_rows else batch
        block = -(-share // -(-share // self.isa.block_rows))
        chunk = max(1, min(self.isa.block_rows // block, steps))
        if by_rows or threads == 1:
            return Schedule(share, block, chunk)

        def ways(product: int, rows: int) -> int:
            packed = self.packed[product]
            parts = self.products[product].work(rows, packed) // _SHARED_WORK
            return max(1, min(threads, packed.panels, parts))

        short = 2 * self.isa.tile_rows
        if ways(1, block) == 1 and steps > 3 * short and self._work[0] * short > 4 * _SHARED_WORK:
            return Schedule(share, block, short, lead=1)
        return Schedule(share, block, chunk, ways(1, block), ways(0, block * chunk // 4))

    def _rows_split_better(self, batch: int, threads: int) -> bool:
        """Threads that split the batch never wait for each other, but each reads all the weights.
        Threads that split the products leave the stages, and the fetching of sums, to one."""
        size = sum(packed.data.size for packed in self.packed[1:])
        if size <= self.isa.cache_bytes * 3 // 4:
            return True
        inputs, recurrence = self._work
        share, reading = -(-batch // threads), _SHARED_CACHE_WORK * size // self.isa.bytes
        by_rows = share * inputs + max(share * recurrence, reading)
        return by_rows <= batch * ((inputs + recurrence) // threads + 2 * self._stage_work)

    @property
    def _stage_work(self) -> int:
        return 30 * self.packed[1].columns // self.isa.lanes

    @functools.cached_property
    def _work(self) -> tuple[int, int]:
        """Of one row and step: on its input, and on the rest."""
        first, *rest = (
            p.work(1, packed) for p, packed in zip(self.products, self.packed, strict=True)
        )
        return first, sum(rest) + self._stage_work

    def calls(self, node: Node) -> list[Call]:
        layer, x, (y, *ends) = node.layer, node.operands[0], node.outputs
        assert isinstance(layer, Recurrent)
        steps, batch = dims.known(layer.steps(x)), dims.known(layer.batch(x))
        plan, work = self.schedule(steps, batch), sum(self._work)
        items, rows = -(-batch // plan.share), plan.chunk * plan.block
        staged_inputs = self.record * plan.block
        input_sums = staged_inputs + rows * self.products[0].row_bytes(layer.input_size)
        item_bytes = round_up(
            input_sums + 4 * ((1 + plan.lead) * rows * self.packed[0].columns + self.span),
            self.isa.bytes,
        )
        *starts, valid = layer.operands(node.inputs)
        args = (
            self.fixed
            | vars(plan)
            | {
                "x": x,
                "y": y,
                "valid": valid,
                "steps": steps,
                "batch": batch,
                "first": steps - 1 if layer.reverse else 0,
                "direction": -1 if layer.reverse else 1,
                "poll_every": max(1, POLL_WORK // (rows * work)),
                "scratch": Scratch(items * item_bytes),
                "item_bytes": item_bytes,
                "record_bytes": self.record,
                "staged_inputs": staged_inputs,
                "input_sums": input_sums,
            }
        )
        for name, width in (("x", layer.input_size), ("y", layer.output_size), ("valid", 1)):
            strides = (batch * width, width) if layer.time_major else (width, steps * width)
            args[f"{name}_step"], args[f"{name}_row"] = strides
        for name, start, end in zip(layer.state_names, starts, ends, strict=True):
            args[f"{name} in"], args[f"{name} out"] = start, end
        return [
            Call(
                self.kernel,
                args,
                items,
                steps * batch * work,
                max(plan.ways - 1, plan.input_ways - 1, plan.lead),
            )
        ]


def _short_multipliers(recurrence: Recurrence) -> tuple[str, ...]:
    """All of the products' multipliers or none, so that layers share kernels."""
    bounds = operand_bounds(recurrence)
    for name, largest in bounds.items():
        parts = (int(recurrence.constants[f"{name}.{part}"]) for part in Multiplier._fields)
        if not is_short(Multiplier(*parts), largest):
            return ()
    return tuple(bounds)


def _span(isa: InstructionSet, real: bool, cells: int) -> int:
    """Each turn of a stage's loop waits out the equations' latency once, which costs about as
    much as one more vector of cells."""
    vector = isa.lanes if real or isa.bytes < 16 else 2 * isa.lanes
    spans = (vector * count for count in range(1, isa.stage_vectors + 1))
    return min(spans, key=lambda span: -(-cells // span) * (span + vector))


def _abreast(isa: InstructionSet, real: bool, cells: int) -> tuple[int, int]:
    """Rows too short to hide that latency go through a stage side by side."""
    room, span = isa.stage_vectors * isa.lanes * (1 if real else 2), round_up(cells, isa.lanes)
    span = span if span == isa.lanes else _span(isa, real, cells)
    return (
        4 if room >= 4 * span else 2 if room >= 2 * span else 1
    ) if isa.stage_vectors > 1 else 1, span


def _padded(values: Array, span: int) -> Array:
    padded = aligned_bytes(round_up(len(values), span) * values.itemsize).view(values.dtype)
    padded[: len(values)] = values
    return padded
