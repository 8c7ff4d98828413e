"""A recurrent layer on the CPU: the arguments of its kernel."""

from __future__ import annotations

import math

import numpy as np

from .....graph import Array, Node, dims
from .....graph.layers import Recurrent
from .....graph.recording import below, larger
from .....lowering.cells import lower
from .....lowering.int8_lstm import multiplier_kinds
from .....lowering.recurrence import Recurrence
from ....kernels.kernel import Argument, Call, Part, Scratch, StridedOperation
from ...llvm.frame import POLL_WORK
from ...runtime.work_split import LockstepCall, Partition, threads_for
from ..matmul.gemm_selection import Target, has_many_rows, rounded_to_float16, select_gemm
from ..matmul.packing import aligned_bytes, round_up
from .amx import FusedKernel, can_fuse
from .kernel import RecurrentKernel
from .schedule import Schedule, Scheduler, interleaved_rows, stage_span
from .slices import has_summary
from .triangular import TriangularKernel, band_width, pack_triangles

_CACHE_LINES = 128  # bytes in the pair of lines that a core fetches together


class RecurrentOperation(StridedOperation):
    def __init__(self, node: Node, target: Target, history: bool = False) -> None:
        """With `history`, the caller adds the kernel's arguments for that to each call."""
        layer, isa, threads = node.layer, target.isa, target.threads
        assert isinstance(layer, Recurrent)
        recurrence = lower(layer, node.operands[0])
        cell, matrices = recurrence.cell, (recurrence.input, *recurrence.matrices)
        if target.float16:
            matrices = tuple(map(rounded_to_float16, matrices))
        self.isa, self._threads, self.matrices = isa, threads, matrices
        batch, steps = layer.batch(node.operands[0]), layer.steps(node.operands[0])
        self.products = tuple(
            select_gemm(isa, matrix, many_rows=has_many_rows(batch, 1 if i else steps))
            for i, matrix in enumerate(matrices)
        )
        self._band = band = band_width(isa, recurrence)
        triangles: dict[str, Argument] = {}
        self.packed = [self.products[0].pack(matrices[0], isa.lanes)]
        if band:
            packed, offsets = pack_triangles(self.products[1], matrices[1], band)
            self.packed, triangles = [*self.packed, packed], {"band": band, "offsets": offsets}
        else:
            others = zip(self.products[1:], matrices[1:], strict=True)
            self.packed += [products.pack(matrix, isa.lanes) for products, matrix in others]
        self._targets = [len(m.parts) for m in matrices]
        real, valid = node.dtype.kind == "f", layer.operands(node.inputs)[-1]
        normed = has_summary(cell)
        self.scheduler = Scheduler(self.products, self.packed, layer.cells, normed, band > 0)
        span = math.gcd(band, stage_span(isa, real, band or layer.cells))
        span = math.gcd(band, self.scheduler.allow_slices(threads, span, real, self._targets))

        constants = dict(recurrence.constants)
        for name, tensor in zip(("y", *layer.state_names), node.outputs, strict=True):
            constants[f"({name} at rest)"] = np.array(tensor.zero_point, tensor.dtype)
        numbers = {name: value for name, value in constants.items() if value.ndim == 0}
        arrays = {name: value for name, value in constants.items() if value.ndim}
        self.kernel = (TriangularKernel if band else RecurrentKernel)(
            cell,
            layer.state_names,
            self.products,
            tuple((name, value.dtype) for name, value in numbers.items()),
            tuple((name, value.dtype) for name, value in arrays.items()),
            tuple(multiplier_kinds(recurrence).items()),
            span,
            (1, span) if normed else interleaved_rows(isa, real, layer.cells, span),
            valid.dtype if valid else None,
            ("state" if layer.hold_output else "zero") if valid else None,
            self.scheduler.granule > 0,
            history,
        )
        if can_fuse(cell, self.products):
            self.kernel = FusedKernel.of(self.kernel, self.packed)
        self.kernels = [self.kernel]

        words = b"".join(value.tobytes().ljust(8, b"\0") for value in numbers.values())
        places, self.record_bytes = self._record(recurrence)
        # An odd number of cache lines spreads the rows of input sums over the cache's sets.
        self._input_row = self.packed[0].columns | 16
        self.fixed: dict[str, Argument] = {
            "numbers": np.frombuffer(words, np.int64),
            "depth": layer.input_size,
            "record_bytes": self.record_bytes,
            "input_row": self._input_row,
            "granule": self.scheduler.granule,
            **dict.fromkeys(("thread", "upstream", "upstream threads"), 0),
            **places,
            **triangles,
            **{str(name): n for name, n in recurrence.widths.items()},
            **{f"constant {name}": _padded(value, span) for name, value in arrays.items()},
        }
        for i, packed in enumerate(self.packed):
            self.fixed[f"weights {i}"], self.fixed[f"panels {i}"] = packed.data, packed.panels

    def _record(self, recurrence: Recurrence) -> tuple[dict[str, int], int]:
        """Where each part of a row's record starts, and the bytes from one record to the next."""
        span, widths = self.kernel.span, recurrence.widths
        sizes = {
            f"at {name}": round_up(widths[vector.width], span) * vector.dtype.itemsize
            for name, vector in recurrence.cell.vectors.items()
        }
        for i in range(1, len(self.packed)):
            products, packed = self.products[i], self.packed[i]
            staged = products.row_bytes(round_up(packed.depth, span))
            sizes[f"staged {i}"] = staged if products.form.integer else 0
            sizes[f"sums {i}"] = 4 * (packed.columns + self._overrun(i))
        if self._band:
            sizes["lower"] = sizes["upper"] = sizes["sums 1"]
        places, end = {}, 0
        for name, size in sizes.items():
            places[name], end = end, end + round_up(size, self.isa.bytes)
        end |= self.isa.bytes  # an odd multiple spreads rows over the cache's sets
        return places, 2 * end if self._band else end

    def _overrun(self, product: int) -> int:
        """How many sums past the end of a product's row the last span of a stage may read."""
        return (self.kernel.span - self.isa.lanes) * self._targets[product]

    def calls_into(self, node: Node, target: Part) -> list[Call]:
        layer, x, (_, *ends) = node.layer, node.operands[0], node.outputs
        assert isinstance(layer, Recurrent)
        steps, batch = dims.known(layer.steps(x)), dims.known(layer.batch(x))
        alone = self.scheduler.alone(steps, batch)
        sizes, items = (alone.block, alone.block * alone.chunk), 1
        if self._threads > 1:
            sizes = self.scheduler.most_rows(steps, batch)
            items = threads_for(alone.time, self._threads)
        places = self._scratch(*sizes, layer)
        *starts, valid = layer.operands(node.inputs)
        args: dict[str, Argument] = {
            **self.fixed,
            **places,
            **self._arguments(alone),
            "x": x,
            "y": target,
            "valid": valid,
            "steps": steps,
            "batch": batch,
            "first": steps - 1 if layer.reverse else 0,
            "direction": -1 if layer.reverse else 1,
            "scratch": Scratch(items * places["item_bytes"]),
        }
        for name, width in (("x", layer.input_size), ("y", target.tensor.sizes[-1]), ("valid", 1)):
            strides = (batch * width, width) if layer.time_major else (width, steps * width)
            args[f"{name}_step"], args[f"{name}_row"] = strides
        for name, start, end in zip(layer.state_names, starts, ends, strict=True):
            args[f"{name} in"], args[f"{name} out"] = start, end

        def partition(threads: int, wavefront: int) -> Partition:
            plan = self.scheduler.schedule(steps, batch, threads, wavefront)
            lag = plan.time * plan.chunk // larger(steps, 1)
            lag = dims.select(below(plan.block, plan.share), plan.time, lag)
            used = -(-batch // plan.share) * plan.slices
            return Partition(self._arguments(plan), used, plan.time, lag)

        return [LockstepCall(self.kernel, args, 1, alone.time, partition=partition)]

    def _arguments(self, plan: Schedule) -> dict[str, int]:
        poll_every = larger(1, POLL_WORK // (plan.chunk * plan.block * self.scheduler.work))
        cuts = {name: getattr(plan, name) for name in ("share", "block", "chunk", "slices")}
        return cuts | {"poll_every": poll_every}

    def _scratch(self, block: int, rows: int, layer: Recurrent) -> dict[str, int]:
        """Where the parts of an item's scratch start, for a block and a chunk of so many rows."""
        staged_inputs = self.record_bytes * (block + isinstance(self.kernel, FusedKernel))
        input_sums = staged_inputs + rows * self.products[0].row_bytes(layer.input_size)
        end = input_sums + 4 * (rows * self._input_row + self._overrun(0))
        places = {"staged_inputs": staged_inputs, "input_sums": input_sums}
        if self.kernel.sliced:
            places["exchange"] = round_up(end, _CACHE_LINES)
            places["exchange_row"] = round_up(4 * max(layer.cells, layer.output_size), _CACHE_LINES)
            end = places["exchange"] + 2 * (len(self.packed) - 1) * block * places["exchange_row"]
        return places | {"item_bytes": round_up(end, self.isa.bytes)}


def _padded(values: Array, span: int) -> Array:
    padded = aligned_bytes(round_up(len(values), span) * values.itemsize).view(values.dtype)
    padded[: len(values)] = values
    return padded
