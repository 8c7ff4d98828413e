"""Rebuilds a graph so that an axis, once it has been placed, takes any length."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from ...graph import Dim, Graph, GraphBuilder, Node, Tensor, compose, dims, rewrite
from ...graph.layers import Broadcast, Conv, Layer, Pool, Reshape, Slice
from ...graph.scan import Scan
from ..editing import Editor, with_unique_names
from ..rules.shapes import with_axis
from .axis_maps import AxisMap, is_uniform, scan_map
from .axis_placement import AxisPlacement
from .slices import resized_slice
from .solver import body_maps


def freed(placement: AxisPlacement, *, keep_padding: bool = False) -> Graph:
    """Return the graph with a symbol for each length that the axis has in its sources.

    "Same" padding is worked out again for the new length, unless `keep_padding` is set.
    """
    graph, symbols, sources = placement.graph, dict[Dim, Dim](), {}
    for x in graph.sources:
        for a in placement.of(x):
            n = symbols.setdefault(x.shape[a], dims.free(f"{x.name}[{a}]", x.sizes[a]))
            sources[x] = dataclasses.replace(x, shape=with_axis(x.shape, a, n))
    variables = tuple(
        dataclasses.replace(v, initial=v.initial.take([0], min(placement.of(v.read))))
        if v.read in sources
        else v
        for v in graph.variables
    )
    placement = dataclasses.replace(
        placement, graph=dataclasses.replace(graph, variables=variables)
    )
    return _Resizer(placement, symbols[placement.axis.length], keep_padding).rebuilt(sources)


@dataclasses.dataclass(frozen=True)
class _Resizer:
    placement: AxisPlacement
    length: Dim  # takes the place of the axis's own
    keep_padding: bool

    def rebuilt(self, sources: Mapping[Tensor, Tensor]) -> Graph:
        return rewrite(self.placement.graph, self._rule, sources, Editor())

    def _rule(
        self, b: GraphBuilder, node: Node, inputs: tuple[Tensor | None, ...]
    ) -> Sequence[Tensor]:
        layer, operands = node.layer, list(filter(None, inputs))
        for axis_map in self.placement.maps.get(node, ()):
            source, target = axis_map[0], axis_map[-1]
            having = [(i, a) for i, a in enumerate(axis_map[: len(operands)]) if a is not None]
            following = [(i, a) for i, a in having if self.placement.of(node.operands[i])]
            n = next((operands[i].shape[a] for i, a in following), self.length)
            if isinstance(layer, Broadcast | Reshape) and target is not None:
                length = self._output_length(node, source, target, n)
                layer = layer.replace(shape=with_axis(layer.shape, target, length))
                if source is not None and self._is_transpose(node, source, target):
                    return [_transposed(b, operands[0], layer, source, target)]
                continue
            for i, a in having:
                if (i, a) not in following:
                    operands[i] = _repeated(b, operands[i], a, n)
            layer = self._resized(node, layer, operands, axis_map, n)
        given = iter(operands)
        return b.add(layer, *(x and next(given) for x in inputs), name=node.name)

    def _output_length(self, node: Node, source: int | None, target: int, n: Dim) -> Dim:
        """Return the new length on axis `target` of a reshape or broadcast whose input has n."""
        placement, (x,), (y,) = self.placement, node.operands, node.outputs
        if not placement.axis.is_time or source is None:
            return y.shape[target] // placement.axis.length * self.length
        rows, new_rows = placement.rows(x), placement.rows(y)
        steps, new_steps = x.shape[source] // rows, y.shape[target] // new_rows
        return new_rows * (n // rows if steps == new_steps else n // rows * new_steps // steps)

    def _is_transpose(self, node: Node, source: int, target: int) -> bool:
        """Whether a reshape moves the axis past others, which it can do only at length 1."""
        (x,), (y,), rows = node.operands, node.outputs, self.placement.rows
        before, after = dims.product(x.shape[:source]), dims.product(y.shape[:target])
        return isinstance(node.layer, Reshape) and before * rows(x) != after * rows(y)

    def _resized(
        self, node: Node, layer: Layer, operands: Sequence[Tensor], axis_map: AxisMap, n: Dim
    ) -> Layer:
        """Return the layer for new operands, in which the axis has length n."""
        position = axis_map[0]
        if isinstance(layer, Scan):
            if axis_map == scan_map(node, layer):
                return layer.replace(steps=n)
            inner = body_maps(node, self.placement.axis)[axis_map]
            sources = dict(zip(layer.body.inputs, layer.seen_by_body(operands), strict=True))
            body = dataclasses.replace(self, placement=inner).rebuilt(sources)
            return layer.replace(body=with_unique_names(body))
        if isinstance(layer, Slice) and position is not None:
            return resized_slice(layer, position, node.operands[0].shape[position], n)
        if isinstance(layer, Conv | Pool) and position:
            if layer.padding_rule != "same" or self.keep_padding:
                return layer
            padding, i = list(layer.padding), position - 1
            window = layer.extents[i], layer.strides[i], layer.dilations[i]
            padding[i] = compose.same_padding(n, *window)
            return layer.replace(padding=padding)
        return layer


def _repeated(b: GraphBuilder, x: Tensor, axis: int, n: Dim) -> Tensor:
    """Give length n to an operand that is the same all along the axis."""
    shape = with_axis(x.shape, axis, n)
    for a in range(x.rank):  # shrink every uniform axis, since another may be freed next
        if a == axis or (x.data is not None and is_uniform(x.data, a)):
            x = compose.take_run(b, x, a, 0, 1)
    return compose.broadcast_to(b, x, shape)


def _transposed(
    b: GraphBuilder, x: Tensor, layer: Broadcast | Reshape, source: int, target: int
) -> Tensor:
    """Reshape each row or step by itself, and move the axis from `source` to `target`."""
    rest = (*layer.shape[:target], *layer.shape[target + 1 :])
    rows = compose.reshape(b, compose.move_axis(b, x, source, 0), (layer.shape[target], *rest))
    return compose.move_axis(b, rows, 0, target)
