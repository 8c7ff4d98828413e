"""One tile of a matrix product: a few rows by one or more panels, summed in registers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from .....arithmetic.primitives import Value
from .....graph import DType
from .....graph.tensor import FLOAT32, INT8, INT32, UINT8
from ....kernels.code import Buffer, Symbolic, Variable
from ...isa.x86 import X86Code
from ...llvm.code import LlvmCode
from ...llvm.processor import SIGN_MAGNITUDE
from .packing import (
    PAIR_GROUPS,
    PAIR_LIST,
    PAIR_QUAD_GROUPS,
    PAIR_WEIGHTS,
    ROW_NEGATIVES,
    ROW_SCALE,
    ROW_SUM,
    ROW_ZERO,
    Packing,
)
from .prefetching import Prefetcher


class Columns:
    """One vector of a panel's columns."""

    def __init__(self, code: LlvmCode, packing: Packing, panel: Buffer, number: Value) -> None:
        self._code, self._packing, self._panel = code, packing, panel
        self.first = number * packing.isa.lanes

    def weights(self, k: Symbolic) -> Buffer:
        """The address of these columns' weights for the group at depth k."""
        packing = self._packing
        body = self._code.view(self._panel + packing.header_bytes, packing.storage)
        place: Buffer = body + (self.first * packing.group + k * packing.panel_columns)
        return place

    def start(self) -> Symbolic:
        """The sums before any product is added."""
        code, form = self._code, self._packing.form
        if form.dynamic:
            return code.spread(code.literal(0, INT32), code.isa.lanes)
        return self._header("bias", form.result)

    def result(self, total: Symbolic, row: Buffer, depth: Symbolic) -> Symbolic:
        """The epilogue: correct a staged row's sums for zero points, and scale them to floats."""
        code, packing, form = self._code, self._packing, self._packing.form
        words = packing.row_words(code, row, depth) if packing.has_row_words else row
        if packing.operand == SIGN_MAGNITUDE:
            total = total - code.load(words, ROW_NEGATIVES)
        if form.offset_weights:
            total = total - self._header("zeros", INT32) * code.load(words, ROW_SUM)
        if form.dynamic:
            sums = self._header("sums", INT32)
            total -= sums if form.dynamic == "symmetric" else sums * code.load(words, ROW_ZERO)
            row_scale = code.load(code.view(words, FLOAT32), ROW_SCALE)
            scale = row_scale * self._header("scales", FLOAT32)
            total = code.fma(code.cast(total, FLOAT32), scale, self._header("bias", FLOAT32))
        return total

    def _header(self, name: str, dtype: DType) -> Symbolic:
        start = self._packing.header.index(name) * self._packing.panel_columns + self.first
        return self._code.load_vector(self._code.view(self._panel, dtype) + start, self._code.width)


class Tile:
    """The sums of some rows and panels. Each vector of sums may be kept in several parts.

    It takes these `vectors` of each panel, by their numbers, or else all of them.
    """

    def __init__(
        self,
        code: LlvmCode,
        packing: Packing,
        rows: Sequence[Buffer],
        panels: Sequence[Buffer],
        vectors: Sequence[Value] = (),
    ) -> None:
        self.code, self.packing, self.panels = code, packing, panels
        self.rows = [code.view(row, packing.operand) for row in rows]
        self.vectors = [
            Columns(code, packing, panel, v)
            for panel in panels
            for v in vectors or range(packing.isa.tile_vectors)
        ]
        starts = (vector.start() for vector in self.vectors)
        # With more rows, the multiplies hide the time of widening float16.
        split = packing.half and packing.isa.split_halves and len(rows) <= 2
        self._part_lanes = code.width // (2 if split else 1)
        parts = [
            code.open_sums(start) if packing.form.integer else code.split(start, self._part_lanes)
            for start in starts
        ]
        # Paired panels add to the int32 sums so seldom that int16 ones deserve the registers more.
        count, numbers = len(rows) * len(parts), itertools.count()
        spare = packing.isa.registers - count - 4
        crowded = packing.paired and spare < count

        def variable(first: Symbolic) -> Variable:
            spilled = crowded and next(numbers) >= spare // 2
            return code.variable_in_memory(first) if spilled else code.variable(first)

        self.sums = [[list(map(variable, vector)) for vector in parts] for _ in rows]

    def add(self, k: Symbolic, element: Symbolic) -> None:
        """Add the products of the group at depth k, which starts at this element of each row."""
        if self.packing.form.integer:
            self._add_integers(k, element)
        else:
            self._add_floats(k, element)

    def _add_floats(self, k: Symbolic, element: Symbolic) -> None:
        code, lanes = self.code, self._part_lanes
        load = code.load_halves if self.packing.half else code.load_vector
        places = (v.weights(k) + i for v in self.vectors for i in range(0, code.width, lanes))
        weights = (load(place, lanes) for place in places)
        elements = (code.spread(code.load(row + element), lanes) for row in self.rows)
        sums = [[part for parts in vectors for part in parts] for vectors in self.sums]
        if len(self.panels) > 1:  # here it is the rows that fit in registers
            kept = list(elements)
            for w, totals in zip(weights, zip(*sums, strict=True), strict=True):
                for x, total in zip(kept, totals, strict=True):
                    total.set(code.fma(x, w, total.get()))
        else:
            kept = list(weights)
            for x, row_totals in zip(elements, sums, strict=True):
                for w, total in zip(kept, row_totals, strict=True):
                    total.set(code.fma(x, w, total.get()))

    def _add_integers(self, k: Symbolic, element: Symbolic) -> None:
        code, packing = self.code, self.packing

        def load(vector: Columns) -> Symbolic:
            return code.load_weights(vector.weights(k), packing.operand)

        # Sign-magnitude rows leave no registers for the weights, so each row reads them again.
        kept = None if packing.operand == SIGN_MAGNITUDE else list(map(load, self.vectors))
        for row, sums in zip(self.rows, self.sums, strict=True):
            group = code.load_group(row + element)
            for parts, w in zip(sums, kept or map(load, self.vectors), strict=True):
                new = code.add_products([part.get() for part in parts], group, w)
                for part, value in zip(parts, new, strict=True):
                    part.set(value)

    def add_pairs(
        self, element: Callable[[Symbolic], Symbolic], prefetcher: Prefetcher | None
    ) -> None:
        """Add all the products of a paired panel. `element` finds a depth's place in a row."""
        code, (panel,) = self.code, self.panels
        head = code.view(panel + self.packing.header_bytes, INT32)
        listed, body = code.view(head + PAIR_LIST, "uint16"), panel + code.load(head, PAIR_WEIGHTS)
        quads, stop = (code.load(head, word) for word in (PAIR_QUAD_GROUPS, PAIR_GROUPS))
        size = self.packing.panel_columns * self.packing.group
        for count, first, last in ((4, 0, quads), (2, quads, stop)):
            with code.loop(last, first, count) as i:
                starts = [element(code.index(code.load(listed + i, j))) for j in range(count)]
                self._add_in_int16(starts, code.view(body + i * size, INT8), prefetcher)

    def _add_in_int16(
        self, starts: Sequence[Symbolic], weights: Buffer, prefetcher: Prefetcher | None
    ) -> None:
        """Sum the products of these groups in int16, and only then add them to the sums."""
        code, vectors, packing = self.code, range(len(self.vectors)), self.packing
        assert isinstance(code, X86Code)
        partial: dict[tuple[int, int], Symbolic] = {}
        for j, start in enumerate(starts):
            if prefetcher and 2 * j == len(starts):  # at either end, it makes LLVM spill sums
                prefetcher.fetch(j)
            places = (
                weights + (j * packing.panel_columns + v.first) * packing.group
                for v in self.vectors
            )
            loaded = [code.load_weights(place, UINT8) for place in places]
            for i, row in enumerate(self.rows):
                group = code.load_group(row + start)
                for v in vectors:
                    product = code.byte_products(group, loaded[v])
                    partial[i, v] = code.fenced(partial[i, v] + product) if j else product
        for (i, v), value in partial.items():
            (total,) = self.sums[i][v]
            total.set(code.add_neighbours(total.get(), value))

    def results(self, depth: Symbolic) -> list[list[Symbolic]]:
        """The finished vectors, as a list for each row."""
        code, found = self.code, []
        for row, sums in zip(self.rows, self.sums, strict=True):
            parts = ([part.get() for part in vector] for vector in sums)
            totals = map(code.close_sums if self.packing.form.integer else code.join, parts)
            pairs = zip(self.vectors, totals, strict=True)
            found.append([vector.result(total, row, depth) for vector, total in pairs])
        return found
