"""How the lengths in a graph behave as the sequence grows."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator

from ...graph import Dim, Graph, Size, Tensor, dims
from ...graph.layers import Concat, Elementwise, Recurrent

# Formulas for lengths are full of limits that matter only to short sequences, so they are compared
# by their values at these lengths: a multiple of the usual strides, and then scattered ones.
_LONG = 720_720 * 1024
_SAMPLES = [_LONG, _LONG + 1, *(_LONG + pow(7, 11 + i, 1_000_003) for i in range(22))]


class TimeDims:
    """The symbols that stand for time: the given ones, and any that have to equal them."""

    def __init__(self, graph: Graph, symbols: Iterable[dims.Symbol]) -> None:
        self.symbols = set(symbols)
        batches = _symbols(
            node.layer.batch(node.operands[0])
            for node in graph.nodes
            if isinstance(node.layer, Recurrent)
        )
        groups = [group - (batches - self.symbols) for group in _equal_symbols(graph)]
        while more := [group for group in groups if group & self.symbols and group - self.symbols]:
            self.symbols.update(*more)
        self._values: dict[Dim, set[Dim]] = {}

    def constant(self, dim: Dim) -> Dim | None:
        """Return a length's value if it is the same for every long sequence, or else None."""
        if dim not in self._values:
            timed = dims.symbols(dim) & self.symbols
            self._values[dim] = {self._at(dim, n) for n in _SAMPLES} if timed else {dim}
        first, *others = self._values[dim]
        return None if others else first

    def grows(self, dim: Dim) -> bool:
        return self.constant(dim) is None

    def axes(self, x: Tensor) -> list[int]:
        """Return the axes of x that grow with the sequence."""
        return [axis for axis, n in enumerate(x.shape) if self.grows(n)]

    def simplified(self, size: Size) -> Dim:
        """Return the same length, without time in its formula if it does not depend on it."""
        value = self.constant(size)
        return size if value is None else value

    def equal(self, a: Dim, b: Dim) -> bool:
        """Whether two lengths that grow by one every so many steps are equal, also as a grows."""
        start = self._at(a, _LONG)
        jump = bisect.bisect(range(_LONG), False, key=lambda n: self._at(a, _LONG + n) != start)
        return all(self._at(a - b, n) == 0 for n in (*_SAMPLES, _LONG + jump - 1, _LONG + jump))

    def _at(self, dim: Dim, length: int) -> Dim:
        return dims.substitute(dim, {symbol.name: length for symbol in self.symbols})


def _symbols(lengths: Iterable[Dim]) -> set[dims.Symbol]:
    """Return the symbols on which the lengths depend. A formula may hold others, which cancel."""
    found = set()
    for n in set(lengths):
        symbols = dims.symbols(n)
        long = dict.fromkeys((symbol.name for symbol in symbols), _LONG)
        value = dims.substitute(n, long)
        found |= {s for s in symbols if dims.substitute(n, long | {s.name: 2 * _LONG}) != value}
    return found


def _equal_symbols(graph: Graph) -> Iterator[set[dims.Symbol]]:
    """Yield the symbols behind each set of lengths that a layer needs to be equal."""
    for node in graph.nodes:
        layer, shapes = node.layer, [x.shape for x in node.operands]
        if isinstance(layer, Elementwise | Concat):
            yield from map(_symbols, itertools.zip_longest(*map(reversed, shapes), fillvalue=1))
        elif isinstance(layer, Recurrent) and (valid := layer.operands(node.inputs)[-1]):
            yield from map(_symbols, zip(shapes[0], valid.shape * (valid.rank > 1), strict=False))
