"""Gives each real tensor a storage, once it is known which layers are in integers.

Tensors that are copied into one another share a scale, and so do a recurrent layer's states
before and after. State therefore goes round a stream without ever being rounded twice.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

from ...graph import DType, Graph, Node, Tensor
from ...graph.layers import Concat, Pool
from ...graph.tensor import FLOAT32, INT8, INT16
from ..calibrate import ranges
from ..calibrate.calibration import Statistics
from ..calibrate.ranges import Use
from ..cells import DEFAULT_C, UINT8_C, UINT8_H, recipe_of
from ..memo import Memo
from ..roles import (
    channels,
    dequantizes,
    float_operands,
    function_of,
    has_one_scale,
    is_embedding,
    is_passthrough,
    origins,
    quantizes,
)
from ..statistics import Spread
from ..storage import HEADROOM, REAL, Content, Storage


@dataclass(frozen=True)
class Precision:
    """The type of each layer, by name, and the limits that tuning has set on ranges."""

    integer: Set[str]  # the layers that compute in integers
    uint8: Set[str]  # those among them that are uint8
    int16: Set[str]  # and int16; the rest are int8
    cell_limit: float  # the widest range that a cell state is given
    input_share: float | None  # of its range, to which an int8 recurrent layer's input is clipped

    def dtype_of(self, node: Node) -> DType:
        """The signed type that an integer layer computes in."""
        return INT16 if node.name in self.int16 else INT8


class Assignment:
    """Decides in three steps: what each tensor holds, which tensors share a scale, and that scale.

    `loops` pairs each tensor that a stream feeds back with the one that it feeds.
    """

    def __init__(
        self,
        graph: Graph,
        statistics: Statistics,
        precision: Precision,
        loops: Mapping[Tensor, Tensor],
        memo: Memo,
    ) -> None:
        self._graph, self._statistics, self._memo = graph, statistics, memo
        self._precision, self._integer = precision, precision.integer
        self._recipes = {
            node: recipe
            for node in graph.nodes
            if node.name in precision.integer and (recipe := recipe_of(node))
        }
        self._contents = self._find_contents()
        self._groups: dict[Tensor, list[Tensor]] = {}
        for a, b in (*self._links(), *loops.items()):
            if self._contents.get(a) == self._contents.get(b) != Content.FLOATS:
                self._join(a, b)
        self._recurrent = defaultdict(list)  # the integer ones, by a tensor that they read or write
        for node in self._recipes:
            for x in (node.operands[0], *node.outputs):
                self._recurrent[x].append(node)
        self._shown = {x for y in graph.outputs for x in origins(graph, y)}
        self._storages: dict[tuple[tuple[Tensor, ...], Content], Storage] = {}

    def storage(self, x: Tensor) -> Storage:
        """How the tensor is best kept. A layer with a fixed output scale may differ."""
        content = self._contents.get(x) or Content.FLOATS
        return REAL if content == Content.FLOATS else self._chosen(self._group(x), content)

    def holds_cells(self, x: Tensor) -> bool:
        return self._contents.get(x) == Content.CELLS

    def as_values(self, x: Tensor, node: Node) -> Storage:
        """The storage in which a tensor enters an integer layer, however it is kept before."""
        content = self._values(node)
        kept = self._contents.get(x) == content
        return self._chosen(self._group(x) if kept else (x,), content).signed()

    def _values(self, node: Node) -> Content:
        return Content.WIDE if node.name in self._precision.int16 else Content.VALUES

    def _ports(self, node: Node) -> list[Content]:
        """What an integer layer's outputs hold. A recurrent layer's inputs hold the same."""
        values, recipe = self._values(node), self._recipes.get(node)
        return [values, *recipe.state_contents(values)] if recipe else [values] * len(node.outputs)

    def _find_contents(self) -> dict[Tensor, Content | None]:
        """A tensor holds what its producer makes. An input or constant holds what readers want."""
        graph = self._graph
        wanted: dict[Tensor, Content | None] = {}
        for node in reversed(graph.nodes):
            for x, content in self._wishes(node, wanted):
                wanted[x] = _common([wanted.get(x), content])
        found: dict[Tensor, Content | None] = {
            x: wanted.get(x) if x in self._statistics.spreads else Content.FLOATS
            for x in graph.sources
        }
        for node in graph.nodes:
            made = [Content.FLOATS] * len(node.outputs)
            if node.name in self._integer:
                made = self._ports(node)
            elif dequantizes(node):
                made[0] = Content.WIDE if node.operands[0].dtype == INT16 else Content.VALUES
            elif is_passthrough(node):
                given = _common(found.get(x) for x in float_operands(node))
                made[0] = given or wanted.get(node.outputs[0]) or Content.FLOATS
            for y, content in zip(node.outputs, made, strict=True):
                usable = y.dtype == FLOAT32 and (y in self._statistics.spreads)
                found[y] = content if usable else Content.FLOATS
        return found

    def _wishes(
        self, node: Node, wanted: Mapping[Tensor, Content | None]
    ) -> Iterator[tuple[Tensor, Content | None]]:
        """Yield what a layer would like each input to hold, given what its readers want."""
        for position, x in enumerate(node.inputs):
            if x is None:
                continue
            if is_passthrough(node):
                yield x, wanted.get(node.outputs[0])
            elif node.name not in self._integer and not quantizes(node):
                yield x, Content.FLOATS
            else:
                ports = self._ports(node)
                yield x, ports[position if position < len(ports) else 0]

    def _links(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the pairs of tensors that are to share a scale."""
        for node in self._graph.nodes:
            integer, y = node.name in self._integer, node.outputs[0]
            if node in self._recipes:
                yield y, node.outputs[1]
                states = zip(node.inputs[1:], node.outputs[1:], strict=False)
                yield from ((before, after) for before, after in states if before)
            elif is_passthrough(node) or (integer and has_one_scale(node)):
                operands = [x for x in float_operands(node) if x.data is None]
                hub = y if y.dtype == FLOAT32 else next(iter(operands), y)
                yield from ((x, hub) for x in operands if not self._dwarfed(x, node))

    def _dwarfed(self, x: Tensor, node: Node) -> bool:
        """A small part of a concatenation keeps its own finer scale until it is joined."""
        spreads = self._statistics.spreads
        values = self._contents.get(x) in (Content.VALUES, Content.WIDE)
        if not isinstance(node.layer, Concat) or not values:
            return False
        (low, high), (bottom, top) = (
            spreads.get(t, spreads[x]).extremes for t in (x, *node.outputs)
        )
        return high - low < (top - bottom) / 2

    def _group(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(self._groups.get(x, [x]))

    def _join(self, a: Tensor, b: Tensor) -> None:
        first, second = (self._groups.setdefault(x, [x]) for x in (a, b))
        if first is not second:
            first += second
            self._groups.update(dict.fromkeys(second, first))

    def _chosen(self, group: tuple[Tensor, ...], content: Content) -> Storage:
        if (group, content) not in self._storages:
            makers = [node for x in group for node in self._recurrent[x] if x in node.outputs]
            if content == Content.CELLS:
                storage = self._for_cells(makers)
            else:
                storage = self._for_values(
                    group, makers, INT16 if content == Content.WIDE else INT8
                )
            self._storages[group, content] = storage
        return self._storages[group, content]

    def _for_cells(self, makers: Sequence[Node]) -> Storage:
        """The storage of a cell state that these integer recurrent layers write."""
        if any(node.name in self._precision.uint8 for node in makers):
            return UINT8_C
        if not makers:
            return DEFAULT_C
        limit, seen = self._precision.cell_limit, self._statistics.cells
        peak = max(self._recipes[node].cell_peak(seen[node.name], limit) for node in makers)
        return self._recipes[makers[0]].cell_storage(peak)

    def _for_values(
        self, group: tuple[Tensor, ...], makers: Sequence[Node], dtype: DType
    ) -> Storage:
        """The storage of a group, of which the integer recurrent layers `makers` write some."""
        uses = [use for x in group for use in self._uses(x)]
        low, high = ranges.hull(*(use.spread.extremes for use in uses))
        within_one, share = max(-low, high) <= 1, self._precision.input_share
        users = {node.name for x in group for node in self._recurrent[x]}
        if dtype == INT8 and within_one and users & self._precision.uint8:
            return UINT8_H
        if dtype == INT16:
            low, high = low * HEADROOM, high * HEADROOM
        elif share and users and not makers and self._may_clip(group):
            low, high = low * share, high * share
        else:
            key = group, *((r.spread.extremes, bool(r.response), r.output) for r in uses)
            low, high = self._memo.get(key, ranges.best_range, uses)

        recipes = [self._recipes[node] for node in makers]
        if any(self._statistics.cells[node.name].resting for node in makers):
            low, high = ranges.hull((low, high), (-1, 1))
        if recipes and within_one and all(recipe.has_bounded_output for recipe in recipes):
            low, high = max(low, -1), min(high, 1)
        plain = Storage.spanning(low, high, dtype)
        special = (recipe.output_storage(low, high, dtype) for recipe in recipes)
        return next((storage for storage in special if storage != plain), plain)

    def _may_clip(self, group: tuple[Tensor, ...]) -> bool:
        """Whether only recurrent layers see it, and the samples can show all that it holds."""
        graph = self._graph
        makers = filter(None, map(graph.producers.get, group))
        readers = (node for x in group for node in graph.consumers[x])
        return (
            set(group).isdisjoint(graph.results)
            and not any(map(is_embedding, makers))
            and all(is_passthrough(node) or recipe_of(node) for node in readers)
        )

    def _uses(self, x: Tensor) -> Iterator[Use]:
        """What each consumer needs of the tensor. Values that are never read may be clipped."""
        graph, spread = self._graph, self._statistics.spreads.get(x)
        if spread is None or not spread.finite:
            return
        maker = graph.producers.get(x)
        if maker and is_embedding(maker):  # rows that no sample looks up count too
            table = maker.operands[0]
            yield Use(Spread.between(table.array.min(), table.array.max()))
            return
        if x in graph.results or (maker and recipe_of(maker)):
            yield Use(spread, output=x in graph.results)
        if maker and maker in self._recipes:  # a state that is given passes through this scale
            yield Use(Spread.between(*self._statistics.cells[maker.name].start))
        for node in graph.consumers[x]:
            if function_of(node) == "sigmoid" and node.outputs[0] in self._shown:
                yield ranges.either_way(spread)
            moved = is_passthrough(node) and self._group(node.outputs[0]) == self._group(x)
            if recipe_of(node) and x is not node.inputs[0]:
                yield Use(Spread.between(*spread.extremes))  # one step is not worth a margin
            elif function_of(node) == "hard_swish":  # which is 0 from -3 down
                yield Use(spread.floored(-3))
            elif not moved or (isinstance(node.layer, Pool) and node.layer.function == "mean"):
                whole_rows = channels(x) > 1 or node.kind != "softmax"
                yield Use(spread, ranges.response_of(node) if whole_rows else None)


def _common(contents: Iterable[Content | None]) -> Content | None:
    """What a tensor has to be to hold all of these. None stands for no preference."""
    found = {content for content in contents if content}
    if found == {Content.VALUES, Content.WIDE}:
        return Content.WIDE
    return Content.FLOATS if len(found) > 1 else next(iter(found), None)
