"""Finds the plan for a new input shape.

Planning in Python takes milliseconds. A *recipe* is a recording of that planning, which native code
replays for other shapes in microseconds, so the planner tries its recipes first.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from ..backend import Plan
from ..backend.base import Recipe, Shortcut
from ..graph import DType, Graph, binding
from ..graph.layers import Planned
from ..graph.recording import Tape
from ..graph.scan import Scan
from . import boundary
from .devices import Devices

Shapes: TypeAlias = tuple[tuple[int, ...], ...]

_FOLDED_BYTES = 1 << 17  # of constants that one plan computes from lengths
_RECIPES, _RECIPE_LAYERS = 32, 20_000  # the most that are kept
# Recording takes as long as planning twice, and each replay saves one planning. So recordings are
# rate-limited by a token bucket, which starts full. Each new shape adds tokens, more if it replays.
_RECORDING_COST, _MOST_TOKENS, _PLANNED, _REPLAYED = 32, 512, 1, 16


def decline(given: Any, state: list[Any]) -> None:
    """A shortcut that accepts no call, for plans that have none."""


class Planner:
    """Plans one graph for inputs of fixed types. The last `state` inputs and `kept` outputs are a
    stream's. Threads may share a planner: a race can only lose a recipe, or some tokens."""

    def __init__(
        self, graph: Graph, devices: Devices, state: int, kept: int, dtypes: Sequence[DType]
    ) -> None:
        self._graph = boundary.with_float_inputs(graph, dtypes)
        self._devices, self._state, self._kept = devices, state, kept
        self._prepared, self._controls = devices.prepare(self._graph), binding.controls(graph)
        self._ranks = [x.rank for x in graph.inputs]
        self._recipes: list[Recipe] = []  # the last one used comes first
        self._most_recipes = min(_RECIPES, 4 + _RECIPE_LAYERS // (len(graph.nodes) + 1))
        self._tokens = 0  # nothing is recorded for the first shape, which is often the only one

    def find(self, shapes: Shapes, values: tuple[int, ...]) -> tuple[Plan | None, Shortcut]:
        """Return the plan and its shortcut for these shapes and values of the control inputs.

        A replayed recipe gives only the shortcut.
        """
        if self._devices.replays and list(map(len, shapes)) == self._ranks:
            numbers = sum(shapes, values)
            if shortcut := self._replayed(numbers) or self._recorded(numbers):
                return None, shortcut
        plan = self.plan(shapes, values)
        self._tokens = self._tokens + _PLANNED if self._recipes else _MOST_TOKENS
        return plan, plan.shortcut(self._state, self._kept, self._by_position(values)) or decline

    def plan(self, shapes: Shapes, values: Sequence[int]) -> Plan:
        graph, devices = self._graph, self._devices
        known = binding.lengths(graph.inputs, shapes)
        known |= {graph.inputs[i].name: n for i, n in self._by_position(values).items()}
        if not known and not any(isinstance(n.layer, Planned | Scan) for n in graph.nodes):
            bound = graph  # it has no free length, and was checked when the session was made
        elif devices.replays:  # a constant that was computed from lengths would not replay
            bound = binding.bind(graph, known, constants=False)
        else:
            from ..passes.folding import FoldingBuilder  # a start on the CPU needs no passes

            bound = binding.bind(graph, known, FoldingBuilder(_FOLDED_BYTES))
        return devices.plan(bound, self._prepared)

    def _by_position(self, values: Iterable[int]) -> dict[int, int]:
        return dict(zip(self._controls, values, strict=True))

    def _replayed(self, numbers: Sequence[int]) -> Shortcut | None:
        recipes = self._recipes
        for i, recipe in enumerate(recipes):
            if shortcut := recipe(numbers):
                if i:
                    self._recipes = [recipe, *recipes[:i], *recipes[i + 1 :]]
                self._tokens = min(self._tokens + _REPLAYED, _MOST_TOKENS)
                return shortcut
        return None

    def _recorded(self, numbers: Sequence[int]) -> Shortcut | None:
        """`numbers` are the controls' values, and then the lengths of all the inputs' axes."""
        if self._tokens < _RECORDING_COST:
            return None
        tape = Tape(numbers)
        rest = iter(tape.inputs)
        values, *shapes = (
            tuple(itertools.islice(rest, n)) for n in (len(self._controls), *self._ranks)
        )
        plan = self.plan(tuple(shapes), values)
        self._tokens -= _RECORDING_COST
        try:
            recipe = plan.recipe(tape, self._state, self._kept, self._by_position(values))
        except OverflowError:  # Python's integers have no such limit
            return None
        self._recipes = [recipe, *self._recipes[: self._most_recipes - 1]]
        return recipe(numbers)
