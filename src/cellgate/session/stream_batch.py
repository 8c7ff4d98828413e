"""Advances many streams by one chunk each, as the rows of one batch."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backend.base import Shortcut
from ..errors import InputError, needing_memory
from ..graph import Array, Size, Tensor
from . import arrays
from .blocks import ParallelStreams, even_slices
from .caches import remember
from .chunks import Chunks, blaming, stacked_outputs
from .planner import Shapes
from .state_bytes import Layout, pack_rows
from .stream import Stream, StreamSource
from .stream_programs import StreamPrograms

_MOST_STREAMS = 2048  # in one native call, which keeps a few words for each on its stack
_REPEATS = 1024  # that are kept, for different numbers of streams
_NO_ARRAYS: list[Any] = []  # never changed: `Stream` unpacks its state into a new list


class _Group(NamedTuple):
    """Streams whose states have the same shapes."""

    members: Sequence[int]
    packed: list[bytes]
    layout: Layout | None  # None for new streams whose first state is computed from their input


class _Result(NamedTuple):
    outputs: list[Any]
    group: _Group  # with the new states
    loop: Shortcut | None = None  # if one native call ran all the streams


class _Repeat(NamedTuple):
    """How a call ran that left the layout of its streams' state as it was."""

    loop: Shortcut
    layout: Layout
    initial: bytes | None  # the state of a new stream, if it has this layout too
    shapes: Shapes  # in which the loop takes the inputs
    input_axis: int | None  # see `_as_rows`


def run_streams(session: StreamSource, streams: Sequence[Stream], inputs: Any) -> list[Any]:
    """See `Session.run_streams`."""
    streams = list(streams) if isinstance(streams, Iterable) else [streams]
    outputs = _repeated(session, streams, inputs)
    return _checked_run(session, streams, inputs) if outputs is None else outputs


def _repeated(session: StreamSource, streams: list[Stream], inputs: Any) -> list[Any] | None:
    """Run a call like an earlier one, with the fewest steps in Python. None if it is unlike any."""
    values = inputs if type(inputs) is tuple else (inputs,)
    try:
        programs, count = streams[0]._programs, len(streams)
        repeat = programs.batch_loops[count, *[v.shape for v in values]]
        loop, layout, initial, shapes, axis = repeat
        if streams[0]._session is not session or len(set(streams)) < count:
            return None
        if any(type(v) is not np.ndarray for v in values):
            return None
        packed: list[Any] = [
            s._packed if s._layout is layout else initial if _is_new(s, programs) else None
            for s in streams
        ]
        outputs = loop(tuple(map(np.ndarray.reshape, values, shapes)), packed)  # declines a None
    except (AttributeError, LookupError, InputError, MemoryError):  # the checked way explains
        return None
    if outputs is None:
        return None
    for stream, state in zip(streams, packed, strict=True):
        stream._packed, stream._layout, stream._state = state, layout, _NO_ARRAYS
    return _as_rows(programs, outputs, axis)


def _is_new(stream: Stream, programs: StreamPrograms) -> bool:
    return stream._programs is programs and stream._layout is None and not stream._state


@needing_memory("run the streams")
def _checked_run(session: StreamSource, streams: list[Stream], inputs: Any) -> list[Any]:
    programs = _shared_programs(session, streams)
    wanted = programs.later.inputs
    values = list(map(_cleaned, arrays.in_order(inputs, wanted), wanted))
    axes = [
        _input_axis(x, programs.input_batch_axes[x.name], v, len(streams))
        for x, v in zip(wanted, values, strict=True)
    ]
    stacked = [v if a is None else _as_chunks(v, a) for v, a in zip(values, axes, strict=True)]
    chunks = Chunks(stacked, wanted, "streams")
    if chunks.count != len(streams):
        i = chunks.stacked.index(True)
        raise InputError(
            f"there are {len(streams)} streams, but {chunks.count} rows of input: "
            f"{wanted[i].name!r} has shape {list(values[i].shape)} and rows on axis {axes[i] or 0}"
        )

    groups = _grouped(programs, streams, chunks)
    results = [_advanced(programs, chunks, group) for group in groups]
    if len(groups) == 1:
        outputs = results[0].outputs
    else:
        rows = {
            i: [y[row] for y in found]
            for found, group, _ in results
            for row, i in enumerate(group.members)
        }
        outputs = stacked_outputs([rows[i] for i in range(len(streams))])
    input_axis = next((axis for axis in axes if axis is not None), None)
    outputs = _as_rows(programs, outputs, input_axis)
    loop, layout = results[0].loop, groups[0].layout
    only_reshaped = all(
        a is None or set(v.shape[:a]) <= {1} for v, a in zip(values, axes, strict=True)
    )
    steady = layout is results[0].group.layout
    if loop and layout and steady and only_reshaped and programs.can_repeat(chunks):
        key = chunks.count, *[v.shape for v in values]
        initial, own = programs.packed_initial_state(chunks.shapes)
        shapes = tuple([v.shape for v in stacked])
        repeat = _Repeat(loop, layout, initial if own is layout else None, shapes, input_axis)
        remember(programs.batch_loops, key, repeat, _REPEATS)
    for _, (members, packed, layout), _ in results:
        advanced = streams if len(groups) == 1 else [streams[i] for i in members]
        for stream, state in zip(advanced, packed, strict=True):
            stream._packed, stream._layout, stream._state = state, layout, _NO_ARRAYS
    return outputs


def _shared_programs(session: StreamSource, streams: Sequence[Stream]) -> StreamPrograms:
    """Raises `InputError` unless these are distinct streams of this session, all of one kind."""
    with contextlib.suppress(AttributeError):
        alike = len({stream._programs for stream in streams}) == 1
        if alike and streams[0]._session is session and len(set(streams)) == len(streams):
            return streams[0]._programs
    seen: dict[Stream, int] = {}
    for i, stream in enumerate(streams):
        if type(stream) is not Stream or stream._session is not session:
            raise InputError(f"stream {i} is not one of this session's streams")
        if stream._programs is not streams[0]._programs:
            raise InputError(f"stream {i} has another carry or axis than stream 0")
        if seen.setdefault(stream, i) != i:
            raise InputError(f"stream {i} is stream {seen[stream]} again")
    raise InputError("there are no streams to run")


def _cleaned(value: Any, wanted: Tensor) -> Array:
    """A list may hold a row for each stream, and then an error names the odd one."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], np.ndarray):
        shapes = [np.shape(row) for row in value]
        usual = max(set(shapes), key=shapes.count)
        for i in (i for i, shape in enumerate(shapes) if shape != usual):
            raise InputError(
                f"stream {i}: input {wanted.name!r} has shape {list(shapes[i])}, "
                f"but the other rows have {list(usual)}"
            )
    return arrays.clean(value, wanted, unrounded=True)


def _input_axis(x: Tensor, batch: int | None, value: Array, count: int) -> int | None:
    """The axis that has a row for each stream. None for whole chunks, or one value for all."""
    if value.ndim != x.rank or not x.rank:
        return None
    if batch is not None:
        return batch
    fitting = [a for a, n in enumerate(x.shape) if (n == 1 or (a == 0 and isinstance(n, Size)))]
    return next((a for a in fitting if value.shape[a] == count), None)


def _as_chunks(value: Array, axis: int) -> Array:
    rows = value if axis == 0 else np.ascontiguousarray(np.moveaxis(value, axis, 0))
    return rows.reshape(len(rows), *value.shape[:axis], 1, *value.shape[axis + 1 :])


def _as_rows(programs: StreamPrograms, outputs: list[Any], input_axis: int | None) -> list[Any]:
    """The outputs in the form of the inputs: as rows, if those had the streams on a batch axis."""
    if input_axis is None:
        return outputs
    pairs = zip(outputs, programs.output_batch_axes, strict=True)
    return [_output_rows(y, axis, input_axis) for y, axis in pairs]


def _output_rows(chunks: Any, axis: int | None, input_axis: int) -> Any:
    """One output with the streams on its batch axis. If it has none, they stay on a first one."""
    shape = chunks[0].shape
    if axis is None:
        axis = next((a for a in (input_axis, *range(len(shape))) if shape[a : a + 1] == (1,)), None)
    if axis is None or shape[axis] != 1:
        return chunks
    if isinstance(chunks, list):
        return [y.squeeze(axis) for y in chunks]
    rows = chunks.squeeze(axis + 1)
    return rows.transpose(*range(1, axis + 1), 0, *range(axis + 1, rows.ndim)) if axis else rows


def _grouped(programs: StreamPrograms, streams: Sequence[Stream], chunks: Chunks) -> list[_Group]:
    """The streams by the shapes of their states. Usually they are all in one group."""
    packed = [stream._packed for stream in streams]
    layouts = [stream._layout for stream in streams]
    if None in layouts:
        for i in [i for i, layout in enumerate(layouts) if layout is None]:
            if state := streams[i]._state:
                packed[i], layouts[i] = programs.packed(state)
            else:
                packed[i], layouts[i] = programs.packed_initial_state(chunks.shapes)
    if layouts.count(layouts[0]) == len(layouts):
        return [_Group(range(len(streams)), packed, layouts[0])]
    groups: defaultdict[Layout | None, list[int]] = defaultdict(list)
    for i, layout in enumerate(layouts):
        groups[layout].append(i)
    return [_Group(own, [packed[i] for i in own], layout) for layout, own in groups.items()]


def _advanced(programs: StreamPrograms, chunks: Chunks, group: _Group) -> _Result:
    """Run one group. This changes no stream."""
    members, packed, layout = group
    control_values = chunks.control_values(programs.later.controls)
    with contextlib.suppress(InputError):  # running them one by one names the stream
        if layout and control_values is not None:
            shapes = chunks.shapes + layout.shapes
            blocks = programs.blocks(ParallelStreams, shapes, chunks.stacked, control_values)
            given = chunks if len(members) == chunks.count else chunks.selected(members)
            if blocks and (found := _in_blocks(blocks, given, packed, layout)):
                after = programs.layout(tuple([y.sizes for y in blocks.new_state]))
                whole = given is chunks and chunks.count <= _MOST_STREAMS
                loop = blocks.native(chunks.count, chunks.dtypes) if whole else None
                return _Result(found[0], _Group(members, found[1], after), loop)
    rows, states = [], []
    for i, own in zip(members, packed, strict=True):
        state = [row[0, ...] for row in layout.unpack([own])] if layout else []
        with blaming(f"stream {i}"):
            rows.append(programs.run(tuple(chunks[i]), state))
        states.append(programs.packed(state))
    return _Result(stacked_outputs(rows), _Group(members, [own for own, _ in states], states[0][1]))


def _in_blocks(
    blocks: ParallelStreams, chunks: Chunks, packed: list[bytes], layout: Layout
) -> tuple[list[Array], list[bytes]] | None:
    """The outputs and the new states; None if the streams have to run one by one."""
    count = chunks.count
    if count <= _MOST_STREAMS:
        states = packed.copy()
        if (found := blocks.run_natively(count, chunks.values, states)) is not None:
            return found, states
    outputs, after = [np.empty((count, *y.sizes), y.dtype) for y in blocks.outputs], []
    for part in even_slices(0, count, _MOST_STREAMS):
        values, states, targets = chunks[part], packed[part], [y[part] for y in outputs]
        if blocks.run_natively(len(states), values, states, targets) is None:
            if not blocks.batch:
                return None
            kept = layout.unpack(states)
            results = blocks.batch.run(values, kept) + kept
            for target, y in zip(targets, results, strict=False):
                target[...] = y
            states = pack_rows([results[i] for i in blocks.state_outputs], len(states))
        after += states
    return outputs, after
