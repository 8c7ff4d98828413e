"""Runs a whole recording through one stream. See `Stream.run_many`."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import InputError, needing_memory
from ..graph import Array
from .blocks import ConsecutiveChunks, even_slices
from .caches import remember
from .chunks import Chunks, blaming, stacked_outputs
from .stream_programs import StreamPrograms


@needing_memory("run the chunks")
def run_recording(programs: StreamPrograms, chunks: Chunks, state: list[Any]) -> list[Any]:
    """The stacked outputs. `state` is updated as the chunks run, even if a later one fails."""
    control_values = chunks.control_values(programs.later.controls)
    first: list[list[Array]] = []  # the outputs of the chunks that run before the state is steady
    before = None
    while True:
        start = state or programs.initial_state(chunks.shapes)
        shapes = tuple([x.shape for x in start or ()])
        if start is not None and control_values is not None and before in (None, shapes):
            key = chunks.shapes + shapes, chunks.stacked, control_values
            blocks = programs.blocks(ConsecutiveChunks, *key)
            if blocks and blocks.is_steady:
                if len(first) < chunks.count:
                    state[:] = start
                return _in_blocks(programs, blocks, chunks, state, first)
        if len(first) == chunks.count:
            return stacked_outputs(first) or [[] for _ in programs.plan.graph.outputs]
        before = shapes
        first.append(_run_one(programs, chunks, len(first), state))


def _run_one(programs: StreamPrograms, chunks: Chunks, index: int, state: list[Any]) -> list[Array]:
    try:
        outputs = programs.run(tuple(chunks[index]), state)
    except InputError:
        with blaming(f"chunk {index}"):
            raise
    return outputs


def _in_blocks(
    programs: StreamPrograms,
    blocks: ConsecutiveChunks,
    chunks: Chunks,
    state: list[Any],
    first: Sequence[Sequence[Array]],
) -> list[Any]:
    """Run the chunks after the `first`, and return the outputs of all."""
    if chunks.count and not first and chunks.are_clean(programs.later.inputs):
        loop = blocks.native(chunks.count, chunks.dtypes)
        with contextlib.suppress(InputError):  # the loop below finds the chunk that is to blame
            if loop and (outputs := loop(tuple(chunks.values), state)) is not None:
                if programs.can_repeat(chunks):
                    remember(programs.recording_loops, chunks.values[0].shape, loop)
                return outputs
    outputs = [np.empty((chunks.count, *y.sizes), y.dtype) for y in blocks.outputs]
    for part in even_slices(len(first), chunks.count, blocks.chunks_a_call):
        targets = [y[part] for y in outputs]
        with contextlib.suppress(InputError):  # running them one by one names the chunk
            if _run_part(blocks, chunks[part], part.stop - part.start, state, targets):
                continue
        for i in range(part.start, part.stop):
            for whole, y in zip(outputs, _run_one(programs, chunks, i, state), strict=True):
                whole[i] = y
    return [_with_first(whole, [row[i] for row in first]) for i, whole in enumerate(outputs)]


def _run_part(
    blocks: ConsecutiveChunks,
    given: list[Array],
    count: int,
    state: list[Any],
    targets: list[Array],
) -> bool:
    """Convert a few chunks and run them into `targets`. False if they have to run one by one."""
    values = blocks.single.clean(tuple(given))
    if blocks.run_natively(count, values, state, targets) is not None:
        return True
    if blocks.batch:
        for target, y in zip(targets, blocks.batch.run(values, state), strict=True):
            target[...] = y
    return bool(blocks.batch)


def _with_first(whole: Array, first: Sequence[Array]) -> Array | list[Array]:
    """One output of all the chunks, given that of the first few, which ran one by one."""
    if any(y.shape != whole.shape[1:] for y in first):
        return [*first, *whole[len(first) :]]
    for i, y in enumerate(first):
        whole[i] = y
    return whole
