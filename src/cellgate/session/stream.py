"""Streams, which hold the state between calls. Models and sessions have none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from ..errors import InputError
from ..graph import Array, binding
from . import arrays
from .chunks import Chunks
from .state_bytes import Layout
from .stream_chunks import run_recording
from .stream_programs import StreamPrograms


class StreamSource(Protocol):
    """A session."""

    def stream(
        self, carry: Mapping[str, str] | None = None, *, axis: int | None = None
    ) -> Stream: ...


class Stream:
    """Runs a model chunk by chunk. Use each stream from one thread at a time."""

    # The state is a list of arrays, or after `run_streams` packed bytes with their layout.
    __slots__ = ("__weakref__", "_later", "_layout", "_packed", "_programs", "_session", "_state")
    _state: list[Any]
    _layout: Layout | None
    _packed: bytes

    def __init__(self, programs: StreamPrograms, session: StreamSource) -> None:
        self._programs, self._later, self._session = programs, programs.later, session
        self.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        programs = self._programs
        return _new_stream, (self._session, programs.plan.carry, programs.axis), self.state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.state = state

    def run(self, inputs: Any) -> list[Any]:
        """As `Session.run`, without the carried inputs. A call that fails changes no state."""
        try:
            if (outputs := self._later.shortcut(inputs, self._state)) is not None:
                return outputs
        except MemoryError:  # the checked way tries again, and explains
            pass
        return self._programs.run(inputs, self._arrays())

    def run_many(self, chunks: Any) -> list[Any]:
        """Run many chunks in native code, with the bits of calling `run` on each.

        Inputs and outputs have the chunks on a new first axis. An input without that axis, such as
        a sample rate, goes with every chunk. An output whose chunks differ in length, as after an
        unpadded window, is a list of arrays. A call that fails changes no state.
        """
        first = chunks[0] if type(chunks) is tuple and chunks else chunks
        loop = type(first) is np.ndarray and self._programs.recording_loops.get(first.shape)
        try:
            if loop and (outputs := loop(chunks, self._state)) is not None:
                return outputs
        except (InputError, MemoryError):  # the checked way tries again, and explains
            pass
        inputs = self._later.inputs
        # Arrays are converted a few chunks at a time, since they may be views or mapped files.
        values = [
            value if type(value) is np.ndarray else arrays.as_array(value, x.name)
            for value, x in zip(arrays.in_order(chunks, inputs), inputs, strict=True)
        ]
        state = list(self._arrays())
        outputs = run_recording(self._programs, Chunks(values, inputs, "chunks"), state)
        self._state = state
        return outputs

    def _arrays(self) -> list[Any]:
        """The state as a list of arrays, which it stays from now on."""
        if self._layout:
            self._state = [row[0, ...] for row in self._layout.unpack([self._packed])]
            self._layout, self._packed = None, b""
        return self._state

    def reset(self) -> None:
        """Go back to the initial state. The next chunk may have another batch size."""
        self._state, self._layout, self._packed = [], None, b""

    @property
    def state(self) -> dict[str, Array]:
        """A copy of the state by name, as the model stores it. Empty until the first chunk."""
        names = (x.name for x in self._programs.state)
        return dict(zip(names, map(self._programs.devices.to_host, self._arrays()), strict=False))

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        wanted = self._programs.state
        if not isinstance(state, Mapping) or (state and state.keys() != {x.name for x in wanted}):
            raise InputError(f"a stream's state is a dict with the keys {[x.name for x in wanted]}")
        values = []
        if state:
            given = arrays.in_order(state, wanted)
            values = [arrays.clean(value, x).copy() for value, x in zip(given, wanted, strict=True)]
            binding.lengths(wanted, [value.shape for value in values])
        self._state, self._layout, self._packed = values, None, b""


def _new_stream(session: StreamSource, carry: Mapping[str, str], axis: int | None) -> Stream:
    return session.stream(carry, axis=axis)
