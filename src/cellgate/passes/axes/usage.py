"""Follows one axis of an input forward through a graph, to see what the layers do along it.

Unlike the solver, this takes free axes too, follows steps that a reshape merges with rows, and goes
on past a layer that cannot take another length. Streams use it to tell which axis is time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ...graph import Dim, Graph, Node, Size, Tensor, dims
from ...graph import layers as ly
from ..editing import Editor
from .axis_maps import ANY_BATCH, ANY_SEQUENCE, Axis, AxisMap, layer_maps
from .axis_placement import AxisPlacement
from .recurrences import Recurrence
from .solver import all_maps, body_maps

_WINDOWS = ly.Conv | ly.Pool
_KEEP_AXES = ly.Elementwise | ly.Convert | ly.OutputStage | ly.Dense | ly.LayerNorm | ly.Require
_READ_LENGTHS = ly.Range | ly.Lengths | ly.Choose
_WEIGHTS_ON_LAST_AXIS = ly.Dense | ly.Conv | ly.Recurrent | ly.LayerNorm


def main_input(inputs: Iterable[Tensor]) -> Tensor | None:
    """Return the first of the inputs with the most axes. `axis=` and `free=` refer to its axes."""
    return max(inputs, key=lambda x: x.rank, default=None)


def is_pointwise(layer: ly.Conv | ly.Pool, axis: int) -> bool:
    """Whether a window takes each position of this axis of its input by itself."""
    i = axis - 1
    return (layer.extents[i], layer.strides[i], layer.padding[i]) == (1, 1, (0, 0))


class AxisUsage:
    """The tensors that have an input's axis, and what the layers do along it."""

    def __init__(self, graph: Graph, x: Tensor, axis: int) -> None:
        self.graph, self.input, self.axis, self.length = graph, x, axis, x.shape[axis]
        self.positions = {x: axis}
        self.rows: dict[Tensor, Dim] = {x: 1}  # see `AxisPlacement.merged_rows`
        self.maps: dict[Node, AxisMap] = {}
        self.recurrent: list[Node] = []  # the layers that step along the axis
        self.blocked: list[Node] = []  # the layers that it cannot pass
        self.mixed = False  # whether any layer combines, moves or counts positions along it
        self.features = False  # whether weights have a column for each position
        self._editor = Editor(graph)
        for node in graph.nodes:
            if not self.positions.keys().isdisjoint(node.operands):
                self._follow(node)
        if self.is_free and axis:  # the first axis is the batch, whose rows a model may well count
            readers = (n.layer for n in graph.nodes if isinstance(n.layer, _READ_LENGTHS))
            self.mixed |= any(dims.symbols(self.length) & each.symbols() for each in readers)

    @property
    def is_free(self) -> bool:
        return isinstance(self.length, Size)

    @property
    def unrolled(self) -> bool:
        """Whether each of three or more fixed positions is sliced out by itself."""
        taken = defaultdict(set)
        for node, (position, *rest) in self.maps.items():
            if isinstance(node.layer, ly.Slice) and position is not None and rest == [None]:
                taken[node.operands[0].shape[position]].add(node.layer.starts[position])
        return not self.is_free and any(2 < len(starts) == n for n, starts in taken.items())

    def meets(self, other: AxisUsage) -> bool:
        """Whether this axis and that of another input are the same axis of some tensor."""
        if self.is_free != other.is_free:
            return False
        return (self.is_free and self.length == other.length) or any(
            (self.positions[x], self.rows[x]) == (other.positions[x], other.rows[x])
            for x in self.positions.keys() & other.positions.keys()
        )

    def _follow(self, node: Node) -> None:
        layer, x = node.layer, node.operands[0]
        position = self.positions.get(x)
        if position == x.rank - 1 and isinstance(layer, _WEIGHTS_ON_LAST_AXIS):
            self.features = True
            self._block(node)
        elif position is not None and isinstance(layer, ly.Reshape):
            self._reshape(node, position)
        elif position and isinstance(layer, _WINDOWS) and position < x.rank - 1:
            self.mixed |= not is_pointwise(layer, position)
            self._pass(node, (position, position), self.rows[x])
        elif isinstance(layer, ly.Concat) and self._is_padding(node, layer):
            self.mixed = True
            self._pass(node, (None, layer.axis, layer.axis), 1)
        else:
            self._by_maps(node)

    def _pass(self, node: Node, axis_map: AxisMap, rows: Dim) -> None:
        self.maps[node] = axis_map
        for y, position in zip(node.outputs, axis_map[len(node.operands) :], strict=True):
            if position is not None:
                self.positions[y], self.rows[y] = position, rows

    def _block(self, node: Node) -> None:
        self.mixed = True
        self.blocked.append(node)

    def _is_padding(self, node: Node, layer: ly.Concat) -> bool:
        """Whether a concatenation puts copies of one value before the steps."""
        if len(node.operands) != 2:
            return False
        before, x = node.operands
        along = self.positions.get(x) == layer.axis and self.rows[x] == 1
        return along and self._editor.fill(before) is not None

    def _reshape(self, node: Node, position: int) -> None:
        (x,), (y,) = node.operands, node.outputs
        found: tuple[int, Dim] | None
        if self.is_free:
            symbols = dims.symbols(self.length)
            found = next(((a, 1) for a, n in enumerate(y.shape) if dims.symbols(n) & symbols), None)
        else:
            outer = dims.product(x.shape[:position]) * self.rows[x]
            single = x.shape[position] // self.rows[x] == 1
            found = _single_step_in(self.graph, y, outer) if single else _steps_in(y, outer)
        if found:
            self._pass(node, (position, found[0]), found[1])
        else:
            self._block(node)

    def _by_maps(self, node: Node) -> None:
        """Take the layer's map that asks the fewest other tensors to have the axis."""
        given = [self.positions.get(x) for x in node.operands]

        def fitting(maps: Iterable[AxisMap]) -> list[AxisMap]:
            return [m for m in maps if all(p in (None, a) for p, a in zip(given, m, strict=False))]

        found = sorted(fitting(layer_maps(node, ANY_SEQUENCE)), key=lambda m: -m.count(None))
        found = found or fitting(body_maps(node, ANY_BATCH))
        if not found:
            self._block(node)
            return
        axis_map = found[0]
        if (recurrence := Recurrence.of(node)) and axis_map == recurrence.axis_map:
            self.recurrent.append(node)
        self.mixed = self.mixed or axis_map not in all_maps(node, ANY_BATCH)
        self._pass(node, axis_map, next(self.rows[x] for x in node.operands if x in self.rows))


def joint_placement(graph: Graph, usages: Sequence[AxisUsage]) -> AxisPlacement:
    """Return the placement of fixed axes that meet, and so are the steps together."""
    maps = {node: axis_map for usage in usages for node, axis_map in usage.maps.items()}
    return AxisPlacement(
        graph,
        Axis("steps", dims.known(usages[0].length)),
        {node: (maps[node],) for node in graph.nodes if node in maps},
        {x: frozenset([a]) for usage in usages for x, a in usage.positions.items()},
        {x: rows for usage in usages for x, rows in usage.rows.items()},
    )


def _exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """Return a / b, if that is a whole number at any lengths."""
    quotient = a // b
    return quotient if quotient * b == a else None


def _steps_in(y: Tensor, outer: Dim) -> tuple[int, Dim] | None:
    """Find the steps in a reshape's output, given the number of rows that lie outside them.

    Returns their position, and how many of those rows share that axis.
    """
    for axis, n in enumerate(y.shape):
        if (rest := _exact_quotient(outer, n)) is None:
            return (axis, outer) if isinstance(_exact_quotient(n, outer), int) else None
        outer = rest
    return None


def _single_step_in(graph: Graph, y: Tensor, outer: Dim) -> tuple[int, Dim] | None:
    """As `_steps_in`. One step fits any unit axis, so the next layer with a time axis decides."""
    fitting = [a for a in range(y.rank) if dims.product(y.shape[: a + 1]) == outer]
    unit = [a for a in fitting if y.shape[a] == 1]
    if not fitting:
        return None
    axis = next((a for a in _time_axes_after(graph, y) if a in unit), (unit or fitting)[-1])
    return axis, y.shape[axis]


def _time_axes_after(graph: Graph, x: Tensor) -> Iterator[int]:
    """Yield the time axes of the recurrent layers and windows that read x, the nearest first."""
    pending, seen = [x], set()
    while pending:
        for node in graph.consumers[pending.pop(0)]:
            if isinstance(node.layer, ly.Recurrent):
                yield int(not node.layer.time_major)
            elif isinstance(node.layer, _WINDOWS):
                yield 1
            elif isinstance(node.layer, _KEEP_AXES) and node not in seen:
                seen.add(node)
                pending += (y for y in node.outputs if y.rank == x.rank)
