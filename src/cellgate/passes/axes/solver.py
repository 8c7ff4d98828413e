"""Finds where one axis lies in every tensor of a graph, as a constraint satisfaction problem.

An axis of length 1 can be taken for any other, so shapes alone do not tell. Each layer allows some
choices, arc consistency removes those that its neighbours rule out, and costs decide the rest.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ...graph import Dim, Graph, Node, Tensor
from ...graph.layers import MatMul, Reshape, Slice
from ...graph.scan import Scan
from .axis_maps import Axis, AxisMap, is_uniform, layer_maps, suits_constants
from .axis_placement import AxisPlacement


class Conflict(Exception):
    """The axis has no placement. The message is a clause that names the layer in its way."""


def solve(
    graph: Graph, axis: Axis, seed: Node | Tensor, maps: Collection[AxisMap]
) -> AxisPlacement:
    """Place an axis that passes a node or an input by one of these maps. Raises `Conflict`."""
    return _Solver(graph, axis, axis.length).solve(seed, maps)


def all_maps(node: Node, axis: Axis) -> list[AxisMap]:
    return [*layer_maps(node, axis), *body_maps(node, axis)]


def body_maps(node: Node, axis: Axis) -> dict[AxisMap, AxisPlacement]:
    """Return the maps that lead through a loop's body, as its batch does, and their placements."""
    found: dict[AxisMap, AxisPlacement] = {}
    if not isinstance(scan := node.layer, Scan) or scan.conditional:  # all rows would stop at once
        return found
    body, (starts, sequences, wholes) = scan.body, scan.groups(scan.body.inputs)
    stacked = [x in sequences for x in body.inputs]
    stacked += [i >= scan.carried for i in range(len(body.outputs))]
    for x in (*sequences[:1], *starts[:1], *wholes):
        for a, length in enumerate(x.shape):
            if isinstance(length, int) and length % axis.length and not axis.is_time:
                continue
            try:
                inner = _Solver(body, axis, length, scan.carried).solve(x, [(a,)])
            except Conflict:
                continue
            positions = [inner.of(y) for y in (*body.inputs, *body.outputs)]
            cropped = any(
                isinstance(each.layer, Slice) and each.layer.counts[i] != each.operands[0].shape[i]
                for each, i in inner.entries()
            )
            axis_map = tuple(
                min(own) + shift if own else None
                for own, shift in zip(positions, stacked, strict=True)
            )
            if not cropped and max(map(len, positions)) == 1 and suits_constants(node, axis_map):
                found.setdefault(axis_map, inner)
    return found


class _Choice(NamedTuple):
    """No map if the axis is absent, one as a rule, and two where attention compares steps."""

    maps: tuple[AxisMap, ...]
    positions: tuple[frozenset[int], ...]  # in each of the constraint's tensors


class _Constraint:
    """The choices that are still open for the tensors of a node, or for inputs and outputs."""

    def __init__(self, tensors: Sequence[Tensor], maps: Sequence[AxisMap], most: int = 1) -> None:
        self.tensors = tensors
        self.choices = [_Choice((), (frozenset(),) * len(tensors))]
        for count in range(1, most + 1):
            for chosen in itertools.combinations(maps, count):
                columns = zip(*chosen, strict=True)
                positions = [[a for a in column if a is not None] for column in columns]
                if all(len(set(own)) == len(own) for own in positions):
                    self.choices.append(_Choice(chosen, tuple(map(frozenset, positions))))


class _Solver:
    def __init__(self, graph: Graph, axis: Axis, length: Dim, carried: int = 0) -> None:
        """The inputs have the axis at this `length`. A loop's body has `carried` values."""
        self._graph, self._axis, self._length = graph, axis, length
        self._failed: _Constraint | None = None  # the last that was left without a choice
        attention = axis.is_sequence and any(isinstance(n.layer, MatMul) for n in graph.nodes)
        self._nodes = {
            node: _Constraint(
                (*node.operands, *node.outputs),
                all_maps(node, axis),
                2 if attention and not isinstance(node.layer, Scan) else 1,
            )
            for node in graph.nodes
        }
        self._inputs = {x: self._optional(x) for x in graph.inputs}
        self._all = [*self._inputs.values(), *self._nodes.values(), *self._on_results(carried)]
        self._constraints: defaultdict[Tensor, list[_Constraint]] = defaultdict(list)
        self._domains: defaultdict[Tensor, set[frozenset[int]]] = defaultdict(set)
        for constraint in self._all:
            for i, x in enumerate(constraint.tensors):
                if x.data is None:  # the uses of a constant need not agree
                    self._constraints[x].append(constraint)
                    self._domains[x].update(choice.positions[i] for choice in constraint.choices)

    def _fitting(self, x: Tensor) -> list[int]:
        return [a for a, n in enumerate(x.shape) if n == self._length]

    def _optional(self, x: Tensor) -> _Constraint:
        """Allow a tensor to have the axis wherever its length fits, or not at all."""
        return _Constraint([x], [(a,) for a in self._fitting(x)])

    def _on_results(self, carried: int) -> list[_Constraint]:
        """Keep the batch unmerged in outputs, and the axis in its place in any state."""
        graph, is_time = self._graph, self._axis.is_time
        found = [] if is_time else [self._optional(y) for y in graph.outputs]
        for x, y in zip(graph.inputs[:carried], graph.outputs, strict=False):
            positions = self._fitting(x) if y.data is None else []  # a constant cannot grow
            found.append(_Constraint([x, y], [(a, a) for a in positions]))
        for v in graph.variables:
            by_row = not is_time and v.initial.shape == v.read.shape
            maps = [(a, a) for a in self._fitting(v.read) if by_row and is_uniform(v.initial, a)]
            found.append(_Constraint([v.read, v.written], maps))
        return found

    def solve(self, seed: Node | Tensor, maps: Collection[AxisMap]) -> AxisPlacement:
        first = self._nodes[seed] if isinstance(seed, Node) else self._inputs[seed]
        starts = [c for c in first.choices if len(c.maps) == 1 and c.maps[0] in maps]
        # Outwards from the seed first, so that a conflict shows at the layer that causes it.
        if not (
            self._narrow(first, starts, [first]) and self._narrow(first, first.choices, self._all)
        ):
            raise self._conflict()
        hints_kept = [
            self._narrow(constraint, (c for c in constraint.choices if _fits_origins(node, c)))
            for node, constraint in self._nodes.items()
        ]
        for x, constraint in self._inputs.items():
            # Vectors and unused inputs are more likely to be settings than to have a value a row.
            likely = not self._axis.is_time and x.rank > 1 and bool(self._graph.consumers[x])
            self._choose(
                constraint, sorted(constraint.choices, key=lambda c: bool(c.maps) != likely)
            )
        for node, constraint in self._nodes.items():
            self._choose(constraint, sorted(constraint.choices, key=lambda c: self._cost(node, c)))
        chosen = ((node, constraint.choices[0].maps) for node, constraint in self._nodes.items())
        positions = ((x, frozenset[int]().union(*own)) for x, own in self._domains.items())
        return AxisPlacement(
            self._graph,
            self._axis,
            {node: own for node, own in chosen if own},
            {x: own for x, own in positions if own},
            contradicts_origins=not all(hints_kept),
        )

    def _cost(self, node: Node, choice: _Choice) -> tuple[int, ...]:
        """Prefer an absent axis, and then one that a reshape neither merges nor moves."""
        if len(choice.maps) != 1 or not isinstance(node.layer, Reshape):
            return (len(choice.maps),)
        (x,), (y,), ((a,), (b,)) = node.operands, node.outputs, choice.positions
        return 1, y.shape[b] != self._axis.length, x.rank == y.rank and a != b

    def _choose(self, constraint: _Constraint, preferred: Sequence[_Choice]) -> None:
        """Commit to the first choice that is consistent. There is no backtracking."""
        if not any(self._narrow(constraint, [choice]) for choice in preferred):
            raise self._conflict()

    def _conflict(self) -> Conflict:
        names = (node.name for node, each in self._nodes.items() if each is self._failed)
        culprit = next((f"layer {name!r}" for name in names), "an input or output")
        noun = "steps" if self._axis.is_time else "rows"
        return Conflict(f"{culprit} is made for exactly this number of {noun}, or combines them")

    def _narrow(
        self, constraint: _Constraint, kept: Iterable[_Choice], also: Sequence[_Constraint] = ()
    ) -> bool:
        """Keep only these choices, and propagate that, revising the constraints `also` as well.

        Returns False, and changes nothing, if some constraint would be left without a choice.
        """
        old_choices = {constraint: constraint.choices}
        old_domains: dict[Tensor, set[frozenset[int]]] = {}
        constraint.choices = list(kept)
        if not also and constraint.choices == old_choices[constraint]:
            return True
        pending = dict.fromkeys([*also, constraint])
        while pending:
            constraint, _ = pending.popitem()
            old_choices.setdefault(constraint, constraint.choices)
            varying = [(i, x) for i, x in enumerate(constraint.tensors) if x.data is None]
            constraint.choices = [
                choice
                for choice in constraint.choices
                if all(choice.positions[i] in self._domains[x] for i, x in varying)
            ]
            if not constraint.choices:
                for changed, before in old_choices.items():
                    changed.choices = before
                self._domains.update(old_domains)
                self._failed = constraint
                return False
            for i, x in varying:
                domain = self._domains[x] & {choice.positions[i] for choice in constraint.choices}
                if domain != self._domains[x]:
                    old_domains.setdefault(x, self._domains[x])
                    self._domains[x] = domain
                    pending.update(dict.fromkeys(self._constraints[x]))
        return True


def _fits_origins(node: Node, choice: _Choice) -> bool:
    """Whether a choice agrees with what the source said about the axes of a reshape."""
    if not isinstance(node.layer, Reshape) or not (origins := node.layer.origins):
        return True
    return all(
        origins[b] == a or (origins[b] is None and a not in origins)
        for a, b in choice.maps
        if b is not None
    )
