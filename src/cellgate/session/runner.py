"""The base of `Session`, which runs a bare graph and makes its streams."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..backend import Options
from ..backend.kernels.placeholder_shapes import placeholder_shape
from ..errors import InputError, needing_memory
from ..graph import Graph
from ..graph.layers import Match
from ..graph.variants import from_the_start
from . import boundary
from .devices import Devices
from .placement import matching, preference
from .program import Program

if TYPE_CHECKING:
    from .stream import Stream
    from .stream_programs import StreamPrograms

_NO_STATE: list[Any] = []


class Runner:
    """A graph that is placed on its backends and prepared, ready to run."""

    _watched = 0

    @needing_memory("prepare the model")
    def __init__(
        self,
        graph: Graph,
        *,
        backend: str | Sequence[str] | None = None,
        device: str | int | None = None,
        threads: int | None = None,
        raw: bool = False,
        match: Match = None,
        float16: bool = False,
    ) -> None:
        if threads is not None and (not isinstance(threads, int | np.integer) or threads < 1):
            raise InputError(f"threads is {threads!r}, but needs to be a whole number from 1 up")
        self._graph = matching(graph, match)
        options = Options(device, threads and int(threads), float16, _chunk_test(self._graph))
        self._devices = self._new_devices(preference(backend, match), options)
        self._raw = raw
        whole = from_the_start(self._devices.graph)
        self._program = Program(whole if raw else boundary.with_float_outputs(whole), self._devices)
        self._streams: dict[Hashable, StreamPrograms] = {}

    def _new_devices(self, names: Sequence[str], options: Options) -> Devices:
        return Devices(self._graph, names, options)

    @property
    def placement(self) -> dict[str, str]:
        """The name of each layer's backend, by the layer's name."""
        return dict(self._devices.placement)

    def run(self, inputs: Any) -> list[Any]:
        """The outputs, from the initial state. Several inputs come as a tuple, or by name."""
        program = self._program
        try:
            outputs = program.shortcut(inputs, _NO_STATE)
        except MemoryError:  # the checked way tries again, and explains
            outputs = None
        if outputs is not None:
            return outputs
        return program.run(program.clean(inputs), _NO_STATE)

    def stream(self, carry: Mapping[str, str] | None = None, *, axis: int | None = None) -> Stream:
        """A new stream, which runs the model chunk by chunk.

        Args:
            carry: maps the name of an output to the input that it feeds in the next call.
            axis: the time axis of the input with the most axes, where the model leaves it unclear.
        """
        from .. import streaming  # not needed for a first result
        from .stream import Stream
        from .stream_programs import StreamPrograms

        carry = streaming.checked_carry(carry)
        key = (tuple(carry.items()), repr(axis))
        if key not in self._streams:
            devices = self._devices
            plan = streaming.plan(self._graph, carry, axis, watched=self._watched)
            graph = devices.graph if plan.graph is self._graph else devices.optimized(plan.graph)
            self._streams[key] = StreamPrograms(plan, axis, devices, self._raw, graph)
        return Stream(self._streams[key], self)

    def run_streams(self, streams: Sequence[Stream], inputs: Any) -> list[Any]:
        """Advance each of this session's `streams` by one chunk, as one batch.

        Each input and output has one row for each stream on its batch axis, and each row has the
        bits that `run` would give. Inputs may instead hold whole chunks on a new first axis, as for
        `Stream.run_many`, and then the outputs do too. A call that fails changes no state.
        """
        from .stream_batch import run_streams

        return run_streams(self, streams, inputs)


def _chunk_test(graph: Graph) -> Callable[[str, int], bool]:
    """Return `Options.may_be_chunked` for a model. One with state to carry is made for chunks."""
    given, returned = (
        {placeholder_shape(x) for x in side if x.dtype.kind == "f"}
        for side in (graph.inputs, graph.outputs)
    )
    if graph.variables or (len(given) > 1 and given & returned):
        return Options.may_be_chunked

    @functools.cache
    def axes() -> set[tuple[str, int]]:
        from .. import streaming  # few models need it for a first result

        return streaming.chunked_axes(graph)

    return lambda name, axis: (name, axis) in axes()


def layer_times(runner: Runner, inputs: Any) -> dict[str, float] | None:
    """Seconds by layer in one run, by the device's clock. None on a backend without one.

    Layers that share a launch are timed together, under the name of one of them.
    """
    return runner._program.layer_times(runner._program.clean(inputs))
