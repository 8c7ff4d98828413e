"""One graph, ready for any input shapes, with a bounded cache of plans."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ..backend import Plan
from ..backend.base import Shortcut
from ..errors import InputError, OutOfMemoryError
from ..graph import DType, Graph, binding
from ..graph.stages import stages
from . import arrays
from .devices import Devices
from .planner import Planner, Shapes, decline
from .rounding import RoundingCheck, dithered

_PLANS, _PLANNED_LAYERS = 512, 40_000  # the most that a cache holds


class Program:
    """The graph's last `state` inputs and `kept` outputs belong to a stream, not to the user."""

    def __init__(self, graph: Graph, devices: Devices, state: int = 0, kept: int = 0) -> None:
        self.graph, self.devices, self.state, self.kept = graph, devices, state, kept
        self.inputs = graph.inputs[: len(graph.inputs) - state]
        # Where data decides lengths, earlier stages compute them. This program runs the last one.
        *earlier, (self._reads, graph) = stages(graph)
        self._earlier = [(stage.reads, Program(stage.graph, devices)) for stage in earlier]
        self.controls = binding.controls(graph)
        self._check_rounding = RoundingCheck(self.inputs)
        self.shortcut: Shortcut = decline  # of the plan that ran last
        # The caches hold no reference to self, so that dropping a session frees it at once.
        planner = functools.cache(functools.partial(Planner, graph, devices, state, kept))

        @functools.lru_cache(min(_PLANS, 8 + _PLANNED_LAYERS // (len(graph.nodes) + 1)))
        def planned(
            dtypes: tuple[DType, ...], shapes: Shapes, values: tuple[int, ...]
        ) -> tuple[Plan | None, Shortcut]:
            return planner(dtypes).find(shapes, values)

        planner(tuple(x.dtype for x in graph.inputs))
        self._planner, self._planned = planner, planned

    def clean(self, given: Any) -> list[Any]:
        """Put the user's inputs in order, and convert them to the arrays that plans take."""
        values = arrays.in_order(given, self.inputs)
        return [self.devices.clean(value, x) for value, x in zip(values, self.inputs, strict=True)]

    def run(self, values: Sequence[Any], state: list[Any]) -> list[Any]:
        """Run on the results of `clean`. Only on success does `state` become the new state."""
        try:
            values = self._check_rounding(values, functools.partial(self._trial, state))
            return self._run([*values, *state], state)
        except MemoryError as error:
            shapes = [list(x.shape) for x in values]
            raise OutOfMemoryError(f"there is not enough memory for inputs of {shapes}") from error

    @functools.cached_property
    def _dithered(self) -> Program:
        return Program(dithered(self.graph), self.devices, self.state, self.kept)

    def _trial(self, state: list[Any], values: list[Any], noisy: bool) -> list[Any]:
        """Run for the rounding check, and leave the state and the shortcut as they are."""
        copies, shortcut = list(map(self.devices.to_host, state)), self.shortcut
        outputs = (self._dithered if noisy else self)._run([*values, *copies], copies)
        self.shortcut = shortcut
        return list(map(self.devices.to_host, outputs))

    def layer_times(self, values: Sequence[Any]) -> dict[str, float] | None:
        """See `Plan.layer_times`. The values are clean NumPy arrays."""
        values = self._check_rounding(values, functools.partial(self._trial, []))
        dtypes, shapes = tuple(x.dtype for x in values), tuple(x.shape for x in values)
        control_values = [self._control(i, values[i]) for i in self.controls]
        return self._planner(dtypes).plan(shapes, control_values).layer_times(values)

    def shortcut_for(
        self, dtypes: tuple[DType, ...], shapes: Shapes, control_values: tuple[int, ...]
    ) -> Shortcut | None:
        """Return the shortcut for such inputs and state, unless Python has to check each call."""
        if self._earlier or any(x.rounded for x in self.inputs):
            return None
        _, shortcut = self._planned(dtypes, shapes, control_values)
        return None if shortcut is decline else shortcut

    def _run(self, values: list[Any], state: list[Any]) -> list[Any]:
        if self._earlier:
            values = self._after_earlier_stages(values)
        dtypes, shapes = tuple([x.dtype for x in values]), tuple([x.shape for x in values])
        control_values = tuple([self._control(i, values[i]) for i in self.controls])
        plan, shortcut = self._planned(dtypes, shapes, control_values)
        checked = self._earlier or self._check_rounding.sees_every_call
        self.shortcut, count = decline if checked else shortcut, len(values) - self.state
        if (outputs := shortcut(tuple(values[:count]), state)) is not None:
            return outputs
        plan = plan or self._planner(dtypes).plan(shapes, control_values)
        return plan.advance(values, state, self.kept)

    def _after_earlier_stages(self, values: list[Any]) -> list[Any]:
        """Run the earlier stages, and return the inputs of the last one."""
        known = dict(zip(self.graph.inputs, values, strict=True))
        for reads, stage in self._earlier:
            given = [*(known.get(x, x.data) for x in reads), *values]
            outputs = stage.shortcut(tuple(given), []) or stage._run(given, [])
            made = stage.graph.outputs
            known.update(zip(made, map(self.devices.adopted, outputs, made), strict=True))
        return [*(known.get(x, x.data) for x in self._reads), *values]

    def _control(self, position: int, array: Any) -> int:
        if array.size != 1:
            name = self.graph.inputs[position].name
            raise InputError(f"input {name!r} has shape {list(array.shape)}, but needs one element")
        return int(self.devices.to_host(array).item())
