"""What the OpenCL and CUDA backends share: everything up to the list of launches."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...graph import Graph, Node
from ...graph.layers import Reshape
from ..base import Options, Plan, Shortcut
from ..kernels.backend import KernelBackend
from ..kernels.memory import MemoryPlan
from .kernels.limits import Limits
from .operations import Operations, Prepared
from .planning import lay_out


class GpuBackend(KernelBackend):
    def __init__(self, options: Options, device_name: str, limits: Limits) -> None:
        super().__init__(options)
        self._device_name = device_name
        self._operations = Operations(limits, options.float16)

    @property
    def description(self) -> str:
        tuned = self._operations.limits.tuned_shared_bytes
        return f"{self._device_name}, {'tensor cores' if tuned else 'portable kernels'}"

    def prepare(self, node: Node) -> Prepared | None:
        return None if isinstance(node.layer, Reshape) else self._operations.prepare(node)


class GpuPlan(Plan):
    """Starts with the tuned kernels, where the device has them, and can switch to the portable
    ones."""

    def __init__(self, graph: Graph, prepared: Mapping[str, Any], operations: Operations) -> None:
        self._graph, self._prepared, self._operations = graph, prepared, operations
        self._portable = not operations.limits.tuned_shared_bytes
        self._layout = self._lay_out()

    def _lay_out(self) -> MemoryPlan:
        return lay_out(self._graph, self._prepared, self._operations, self._portable)

    def _fall_back(self, reason: str) -> None:
        message = f"using the slower, portable GPU kernels in place of the tuned ones: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._portable = True
        self._layout = self._lay_out()

    def _shortcut(self, state: int, kept: int, ready: Callable[[Any], Any]) -> Shortcut:
        """`ready` gives an array as `run` takes it, or None if it needs a conversion."""
        wanted = [(x.sizes, x.dtype) for x in self._graph.inputs]

        def run(given: Any, carried: list[Any]) -> list[Any] | None:
            values: Sequence[Any] = given if type(given) is tuple else (given,)
            arrays = [*map(ready, values), *carried]
            found = [None if x is None else (x.shape, x.dtype) for x in arrays]
            if len(carried) != state or found != wanted:
                return None
            return self.advance(arrays, carried, kept)

        return run
