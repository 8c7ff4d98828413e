"""The CPython functions that run a `BlockLoop`: many chunks in one call, without the GIL.

They check and allocate whole arrays as `entry` does, and then run a plan once for each block, with
the plan's inputs and outputs pointing into those arrays. Each thread that takes blocks has a
workspace in the arena: a frame for the plans, buffers for the state, and the plans' own arena.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ....errors import InputError
from ....graph import Array, Tensor
from ....graph.tensor import BOOL, INT32, UINT8
from ...base import BlockLoop, Shortcut
from ...kernels.code import Buffer, Symbolic
from ...kernels.memory import byte_size
from ..llvm import frame
from ..llvm.code import LlvmCode
from ..llvm.values import typed
from . import atomics, entry, thread_pool

# The words that take the place of a plan's arguments.
_PARAMETERS = (
    *("blocks", "rows", "longer"),  # the first "longer" blocks have one row more than "rows"
    *("short plan", "long plan"),  # the addresses of their tables
    *("workers", "workspace", "plan arena"),  # the last two are a size and an offset, in bytes
    *("inputs", "states", "slots"),  # how many the plans have; slots are all their arrays
    *("old bytes", "new bytes"),  # of one stream's state
)
_NEXT_BLOCK, _WORKSPACES = 0, 128  # offsets in the arena
_LINE, _PREFETCH_BYTES, _LARGE_STATE_BYTES = 64, 1024, 1 << 14
_BLOCK_WORK = 1000  # counted for each block besides its kernels, so that empty ones poll too


class _Slot(NamedTuple):
    """Where one input or output of the plans lies. These take the place of a plan's steps."""

    array: int  # which of the call's inputs and outputs; unused for the state of many streams
    row_bytes: int  # 0 for an input that all rows share
    buffer: int = 0  # for the state, an offset in the workspace
    source: int = 0  # for an input that is state, the slot of its new value


def native_loop(loop: BlockLoop, spare: Array) -> Shortcut:
    """`spare` is the session's `entry.new_spare()`."""
    rows, longer = divmod(loop.count, loop.blocks)
    plans = [entry.table_of(loop.shortcuts[n]) for n in (rows, rows + bool(longer))]
    (short_plan, header), (long_plan, _) = plans
    many_streams = loop.state_outputs is not None
    slots, plan_arena = _slots(loop, header["kept"], rows + 1 if many_streams else 1)
    workspace = plan_arena + _aligned(max(each["arena"] for _, each in plans))
    parameters = {"blocks": loop.blocks, "rows": rows, "longer": longer, "workers": loop.threads}
    parameters |= {"short plan": short_plan, "long plan": long_plan}
    parameters |= {"workspace": workspace, "plan arena": plan_arena}
    parameters |= {"inputs": len(loop.inputs), "states": len(loop.state), "slots": len(slots)}
    parameters["old bytes"] = sum(map(byte_size, loop.state))
    parameters["new bytes"] = sum(map(byte_size, loop.new_state))

    def whole(x: Tensor, stacked: bool = True) -> Tensor:
        return x.like((loop.count, *x.shape)) if stacked else x

    given, returned = [*map(whole, loop.inputs, loop.stacked)], [*map(whole, loop.outputs)]
    if loop.preallocated:
        given, returned = given + returned, []
    state = () if many_streams else loop.state
    arrays = (*given, *state, *returned, *state)
    records = [word for i, x in enumerate(arrays) for word in entry.record(x, loop.controls.get(i))]
    kept = loop.count if many_streams else len(state)
    threads = max(loop.threads, *(each["threads"] for _, each in plans))
    header |= {"given": len(given), "state": kept, "returned": len(returned), "kept": kept}
    header |= {"arena": entry.ALIGNMENT + _WORKSPACES + loop.threads * workspace}
    header |= {"pool": thread_pool.mailboxes().ctypes.data * (threads > 1), "threads": threads}
    header |= {"spare": id(spare), "on_failure": id(_refuse)}
    steps = [word for slot in slots for word in slot]
    words = entry.table(header, records, steps, [parameters[name] for name in _PARAMETERS])
    writer = _ManyStreams if many_streams else _OneStream
    return entry.bound_to(np.array(words, np.int64), (loop, arrays, spare), writer)


def _aligned(size: int) -> int:
    return size + -size % entry.ALIGNMENT


def _slots(loop: BlockLoop, kept: int, rows: int) -> tuple[list[_Slot], int]:
    """A slot for each array of plans with `kept` outputs of state, and where their arena starts.

    The buffers have room for the state of this many rows.
    """
    inputs, states, outputs = len(loop.inputs), len(loop.state), len(loop.outputs)
    sources = loop.state_outputs or range(outputs, outputs + states)
    first_output = inputs + states  # among the slots
    count = first_output + outputs + kept
    end = _aligned(8 * (frame.BASES + frame.ARRAYS + count))
    # The call's own arrays are in the order of `entry`.
    call_states = states if loop.state_outputs is None else loop.count
    call_state = inputs + outputs * loop.preallocated
    call_outputs = inputs + call_states * (not loop.preallocated)

    def buffered(array: int, x: Tensor, source: int = 0) -> _Slot:
        nonlocal end
        start, end = end, end + _aligned(rows * byte_size(x))
        return _Slot(array, byte_size(x), start, source)

    pairs = enumerate(zip(loop.inputs, loop.stacked, strict=True))
    slots = [_Slot(i, byte_size(x) * stacked) for i, (x, stacked) in pairs]
    slots += (
        buffered(call_state + i, x, first_output + source)
        for i, (x, source) in enumerate(zip(loop.state, sources, strict=True))
    )
    slots += (_Slot(call_outputs + i, byte_size(y)) for i, y in enumerate(loop.outputs))
    written = dict(zip(sources, loop.new_state, strict=True))
    slots += (buffered(first_output + i, written[i]) for i in range(outputs, outputs + kept))
    return slots, end


def _refuse(number: int) -> NoReturn:
    raise InputError("a layer refused a value in one of the chunks")


class _Block(NamedTuple):
    number: Symbolic
    first: Symbolic  # row
    rows: Symbolic


class _Worker:
    """Writes the kernel whose items are the threads that take blocks."""

    def __init__(self, code: LlvmCode, table: Buffer, item: Symbolic) -> None:
        self.code, self.caller = code, code.frame
        self.table = entry.Table(code, code.address(table))
        words = self.table.part("arguments")
        self.sizes = {name: code.load(words, i) for i, name in enumerate(_PARAMETERS)}
        self.arena = code.load(self.caller + frame.BASES, frame.ARENA)
        self.workspace = self.arena + _WORKSPACES + item * self.sizes["workspace"]
        self.frame = code.pointer(self.workspace, code.index_type)
        self.addresses = self.frame + (frame.BASES + frame.ARRAYS)  # of the slots
        self.first_output = self.sizes["inputs"] + self.sizes["states"]
        self.first_kept = (
            self.table.header["given"] + self.table.header["returned"] + self.sizes["states"]
        )

    def emit(self) -> None:
        code, sizes = self.code, self.sizes
        for word in range(frame.BASES):
            code.store(self.frame, word, code.load(self.caller, word))
        with code.when(sizes["workers"] > 1):
            code.store(self.frame, frame.POOL, 0)
        counter = code.pointer(self.arena + _NEXT_BLOCK, code.index_type)
        number, unpolled = (code.variable(code.index(0)) for _ in range(2))

        def has_claimed_a_block() -> Symbolic:
            number.set(atomics.fetch_add(code, counter, code.index(1)))
            failure = atomics.read(code, self.caller + frame.FAILURE)
            return (number.get() < sizes["blocks"]) & (failure == 0)

        code.frame = self.frame
        with code.repeat(has_claimed_a_block):
            n = number.get()
            longer = n < sizes["longer"]
            first = n * sizes["rows"] + code.minimum(n, sizes["longer"])
            block = _Block(n, first, sizes["rows"] + code.index(longer))
            for i, slot in itertools.chain(
                self.slots(0, sizes["inputs"]), self.slots(self.first_output, self.first_kept)
            ):
                code.store(self.addresses, i, self.array(slot.array) + first * slot.row_bytes)
            self.place_state(block)
            plan = entry.Table(code, code.where(longer, sizes["long plan"], sizes["short plan"]))
            plan.run_steps(self.workspace + sizes["plan arena"], unpolled)
            self.save_state(block)
            with code.when(~frame.running(code)):
                failure = code.load(self.frame, frame.FAILURE)
                atomics.write(code, self.caller + frame.FAILURE, failure)
            unpolled.set(unpolled.get() + _BLOCK_WORK)
        code.frame = self.caller

    def slot(self, number: Symbolic | int) -> _Slot:
        words = self.table.part("steps") + number * len(_Slot._fields)
        return _Slot._make(self.code.load(words, i) for i in range(len(_Slot._fields)))

    def slots(self, start: Symbolic | int, stop: Symbolic) -> Iterator[tuple[Symbolic, _Slot]]:
        """Write a loop over some of the slots."""
        with self.code.loop(stop, start) as i:
            yield i, self.slot(i)

    def state_slots(self) -> Iterator[tuple[Symbolic, _Slot]]:
        return self.slots(self.sizes["inputs"], self.first_output)

    def array(self, number: Symbolic | int) -> Symbolic:
        """The address of one of the call's inputs or outputs."""
        return self.code.load(self.caller + (frame.BASES + frame.ARRAYS), number)

    def place_state(self, block: _Block) -> None:
        """Each block reads what the one before it wrote. They write to the call's new state and to
        the buffers by turns, in such an order that the last one writes to the new state."""
        code = self.code
        buffered = ((self.sizes["blocks"] - block.number) & 1) == 0
        for i, slot in self.state_slots():
            before = code.load(self.addresses, slot.source)
            code.store(
                self.addresses, i, code.where(block.number == 0, self.array(slot.array), before)
            )
            new = self.array(self.slot(slot.source).array)
            code.store(
                self.addresses, slot.source, code.where(buffered, self.workspace + slot.buffer, new)
            )

    def save_state(self, block: _Block) -> None:
        """The plans write the state of one stream where it belongs."""


class _StreamsWorker(_Worker):
    def place_state(self, block: _Block) -> None:
        """Gather each array of the state from the block's streams."""
        code, offset = self.code, self.code.variable(self.code.index(0))
        for i, slot in self.slots(self.first_kept, self.sizes["slots"]):
            code.store(self.addresses, i, self.workspace + slot.buffer)
        for i, slot in self.state_slots():
            code.store(self.addresses, i, rows := self.workspace + slot.buffer)
            with code.loop(block.rows) as row:
                own = self.array(self.table.header["given"] + block.first + row) + offset.get()
                _read_ahead(code, own, rows + row * slot.row_bytes, slot.row_bytes)
            offset.set(offset.get() + slot.row_bytes)

    def save_state(self, block: _Block) -> None:
        """Scatter each array of the new state to the block's streams."""
        code, header, offset = self.code, self.table.header, self.code.variable(self.code.index(0))
        first = header["given"] + header["state"] + header["returned"] + block.first
        for _, slot in self.state_slots():
            rows, size = code.load(self.addresses, slot.source), self.slot(slot.source).row_bytes
            with code.loop(block.rows) as row:
                own = self.array(first + row) + offset.get()
                _write_around_cache(code, rows + row * size, own, size)
            offset.set(offset.get() + size)
        atomics.fence(code)  # which orders non-temporal stores too


def _copy(code: LlvmCode, source: Any, target: Any, size: Any) -> None:
    """Copy bytes from one address to another."""
    places = (f"ptr {code.pointer(code.index(x), UINT8).text}" for x in (target, source))
    rest = code.index(size), code.literal(False, BOOL)
    code.writer.call("void", "llvm.memcpy.p0.p0.i64", *places, *map(typed, rest))


def _read_ahead(code: LlvmCode, source: Symbolic, target: Any, size: Any) -> None:
    """`_copy` from a stream's state, which has often left the cache since its last call."""
    x, y, whole = code.pointer(source, UINT8), code.pointer(target, UINT8), size & -_LINE
    with code.loop(whole, step=_LINE) as i:
        code.prefetch(x + (i + _PREFETCH_BYTES))
        code.store_vector(y + i, code.load_vector(x + i, _LINE))
    _copy(code, source + whole, target + whole, size - whole)


def _write_around_cache(code: LlvmCode, source: Any, target: Symbolic, size: Any) -> None:
    """`_copy`, which writes a large state with non-temporal stores instead of reading it first."""
    start = code.where(size < _LARGE_STATE_BYTES, size, -target & (_LINE - 1))
    stop = start + ((size - start) & -_LINE)
    _copy(code, source, target, start)
    with code.loop(stop, start, _LINE) as i:
        line, place = (
            code.load_vector(code.pointer(source + i, UINT8), _LINE),
            code.pointer(target + i, UINT8),
        )
        code.writer.do(
            f"store {typed(line)}, ptr {place.text}, align {_LINE}, !nontemporal !{{i32 1}}"
        )
    _copy(code, source + stop, target + stop, size - stop)


class _OneStream(entry.Entry):
    worker = _Worker

    def parameter(self, name: str) -> Symbolic:
        return self.code.load(self.table.part("arguments"), _PARAMETERS.index(name))

    def run_kernels(self, arena: Symbolic) -> Symbolic:
        code = self.code
        with (
            code.function("work", frame.CALL_SIGNATURE) as call,
            code.loop(call["end"], call["begin"]) as item,
        ):
            self.worker(code, call["args"], item).emit()
        code.store(self.bases, frame.ARENA, arena)
        code.store(code.pointer(arena + _NEXT_BLOCK, code.index_type), 0, 0)
        has_pool = code.load(code.frame, frame.POOL) != 0
        ways, table = code.where(has_pool, self.parameter("workers"), 1), self.table.words
        job = thread_pool.Job(code.address_of("work"), table, ways, ways, code.index(0), ways)
        thread_pool.run_jobs(code, lambda _: job, code.index(1))
        return code.index(1)


class _ManyStreams(_OneStream):
    """Its state is a `bytes` object for each stream, which has no record in the table."""

    worker = _StreamsWorker

    def record(self, number: Symbolic) -> Buffer:
        skipped = self.code.where(number < self.header["given"], 0, self.header["state"])
        return super().record(number - skipped)

    def take_input(self, number: Symbolic, array: Symbolic) -> None:
        code, is_state = self.code, number >= self.header["given"]
        with code.when(~is_state):
            super().take_input(number, array)
        with code.when(is_state):
            size = self.python("PyBytes_Size", array)
            with code.when(size != self.parameter("old bytes")):
                self.python_void("PyErr_Clear")  # in case it is not bytes at all
            self.decline_if(size != self.parameter("old bytes"))
            code.store(self.bases, number + frame.ARRAYS, self.python("PyBytes_AsString", array))

    def add_output(self, outputs: Symbolic, number: Symbolic) -> None:
        code, is_state = self.code, number >= self.header["returned"]
        with code.when(~is_state):
            super().add_output(outputs, number)
        with code.when(is_state):
            new = self.python("PyBytes_FromStringAndSize", 0, self.parameter("new bytes"))
            self.give_up_if(new == 0, outputs)
            self.python("PyList_SetItem", outputs, number, new, result=INT32)
            place = self.input_count + number + frame.ARRAYS
            code.store(self.bases, place, self.python("PyBytes_AsString", new))
