"""One graph, ready for any input shapes, with a bounded cache of plans."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ..backend import Plan
from ..errors import InputError, OutOfMemoryError
from ..graph import DType, Graph, binding
from ..passes.folding import FoldingBuilder
from . import arrays, boundary
from .devices import Devices

Shortcut: TypeAlias = Callable[[Any, list[Any]], list[Any] | None]
_PLANS, _PLANNED_LAYERS = 512, 40_000  # the most that a cache holds
_FOLDED_BYTES = 1 << 17  # of constants that one plan computes from lengths


def _decline(given: Any, state: list[Any]) -> None:
    return None


class Program:
    """The graph's last `state` inputs and `kept` outputs belong to a stream, not to the user."""

    def __init__(self, graph: Graph, devices: Devices, state: int = 0, kept: int = 0) -> None:
        self.graph, self.devices, self.state, self.kept = graph, devices, state, kept
        self.inputs = graph.inputs[: len(graph.inputs) - state]
        self.controls = binding.controls(graph)
        self.shortcut: Shortcut = _decline  # of the plan that ran last
        self._start_caches()

    def _start_caches(self) -> None:
        # These hold no reference to self, so that dropping a session frees it at once.
        graph, devices, controls = self.graph, self.devices, self.controls
        state, kept = self.state, self.kept

        @functools.cache
        def typed(dtypes: tuple[DType, ...]) -> tuple[Graph, dict[str, Any]]:
            variant = boundary.with_float_inputs(graph, dtypes)
            return variant, devices.prepare(variant)

        @functools.lru_cache(min(_PLANS, 8 + _PLANNED_LAYERS // (len(graph.nodes) + 1)))
        def planned(
            dtypes: tuple[DType, ...], shapes: tuple[tuple[int, ...], ...], values: tuple[int, ...]
        ) -> tuple[Plan, Shortcut]:
            variant, prepared = typed(dtypes)
            known = binding.lengths(variant.inputs, shapes)
            steering = dict(zip(controls, values, strict=True))
            known |= {graph.inputs[i].name: n for i, n in steering.items()}
            bound = binding.bind(variant, known, FoldingBuilder(_FOLDED_BYTES))
            plan = devices.plan(bound, prepared)
            return plan, plan.shortcut(state, kept, steering) or _decline

        typed(tuple(x.dtype for x in graph.inputs))
        self._planned = planned

    def clean(self, given: Any) -> list[Any]:
        """The user's inputs, in order and as plans need them."""
        values = arrays.in_order(given, self.inputs)
        return [self.devices.clean(value, x) for value, x in zip(values, self.inputs, strict=True)]

    def run(self, values: Sequence[Any], state: list[Any]) -> list[Any]:
        """The user's outputs from clean inputs. Only on success does `state` become the new one."""
        try:
            return self._run([*values, *state], state)
        except MemoryError as error:
            shapes = [list(x.shape) for x in values]
            raise OutOfMemoryError(f"there is not enough memory for inputs of {shapes}") from error

    def _run(self, values: list[Any], state: list[Any]) -> list[Any]:
        plan, shortcut = self._planned(
            tuple([x.dtype for x in values]),
            tuple([x.shape for x in values]),
            tuple([self._control(i, values[i]) for i in self.controls]),
        )
        self.shortcut, count = shortcut, len(self.inputs)
        if (outputs := shortcut(tuple(values[:count]), state)) is not None:
            return outputs
        return plan.advance(values, state, self.kept)

    def _control(self, position: int, array: Any) -> int:
        if array.size != 1:
            name = self.graph.inputs[position].name
            raise InputError(f"input {name!r} has shape {list(array.shape)}, but needs one element")
        return int(self.devices.to_host(array).item())
