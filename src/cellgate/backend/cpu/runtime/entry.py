"""The CPython function that runs a plan: it checks arrays, makes outputs and calls the kernels.

It is generated once and driven by a table, because the same work through `ctypes` would cost more
than a small model's arithmetic. `entry(given, state)` is what `Plan.shortcut` describes.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .... import limits
from ....graph import Array, Tensor
from ....graph.tensor import INT32, UINT8
from ...base import Shortcut
from ...kernels.code import Buffer, Symbolic, Variable
from ..llvm import compiler, frame, ir
from ..llvm.code import LlvmCode
from ..llvm.instruction_set import PORTABLE
from ..llvm.values import typed
from . import atomics, numpy_abi, thread_pool

# The table's header. The objects that it points at are kept alive by whoever made it.
_HEADER = (
    *("given", "state", "returned", "kept", "step_count"),  # counts
    *("records", "steps", "arguments", "tables"),  # the words at which the later parts start
    *("arena", "spare", "pool", "threads", "on_failure"),
    *("none", "ndarray", "tuple", "byte_type", "new_array", "same_type"),
)
# An array's record: then its lengths. It must begin with the first `_CHECKED` bytes of `_CONTROL`.
_TYPE, _RANK, _CONTROL, _CHECKED, _LENGTHS = range(5)
_RECORD_WORDS = _LENGTHS + limits.RANK
# A step: a `thread_pool.Job`, with the word at which its arguments start; then how many steps from
# this one on run at once, its work, and at either end of a loop the distance to the other end.
# There are two lists of them: for a run without the pool, and for one that holds it.
_JOBS = len(thread_pool.Job._fields)
_WORK, _JUMP, _STEP_WORDS = range(_JOBS + 1, _JOBS + 4)

ALIGNMENT = 64  # bytes; a table's "arena" includes this many for aligning its start

_METH_FASTCALL = 0x80
_PARAMETERS = ("self", "given", "state", "snapshot")  # of the function that does the work

_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def bound_to(
    words: Array, pointed_at: object, writer: Callable[[LlvmCode], Entry] | None = None
) -> Shortcut:
    """Make the Python function that runs one `table`, given as an int64 array."""
    thread_pool.start_workers(words.item(_HEADER.index("threads")))
    method = ctypes.addressof(_method(writer or Entry))
    function: Shortcut = _new_function(method, (words, pointed_at), None)
    return function


def table_of(shortcut: Any) -> tuple[int, dict[str, int]]:
    """The address and the header of the table that a result of `bound_to` runs."""
    words, _ = shortcut.__self__
    return words.ctypes.data, dict(zip(_HEADER, words[: len(_HEADER)].tolist(), strict=True))


@functools.cache
def _method(writer: Callable[[LlvmCode], Entry]) -> _MethodDef:
    address = compiler.function_address(PORTABLE, functools.partial(_define, writer))
    method = _MethodDef(b"run", address, _METH_FASTCALL, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(method))  # functions may outlive this module
    return method


@functools.cache
def python_words() -> dict[str, int]:
    """The header's words that are the same for every plan."""
    objects = {"none": None, "ndarray": np.ndarray, "tuple": tuple, "byte_type": UINT8}
    return {name: id(value) for name, value in objects.items()} | numpy_abi.checked()._asdict()


def new_spare() -> Array:
    """Holds a session's arena between calls. A call takes it by an atomic exchange, so that no two
    threads share it even without the GIL. An array of objects owns what it holds, or holds null."""
    return np.array([None], object)


def record(x: Tensor, control: int | None) -> list[int]:
    """Describe an input or output. An input that steers shapes must hold the value `control`."""
    checked = (0, 0) if control is None else (_signed(control), x.dtype.itemsize)
    return [id(x.dtype), x.rank, *checked, *x.sizes, *[0] * (limits.RANK - x.rank)]


def _signed(n: int) -> int:
    return n if n <= np.iinfo(np.int64).max else n - 2**64


def table(
    header: Mapping[str, int], records: list[int], steps: list[int], arguments: list[int]
) -> list[int]:
    """Lay out a plan's words, apart from the int32 tables that follow. They can be relocated."""
    starts = itertools.accumulate(map(len, (records, steps, arguments)), initial=len(_HEADER))
    header = {
        **header,
        **dict(zip(("records", "steps", "arguments", "tables"), starts, strict=True)),
    }
    return [*(header[name] for name in _HEADER), *records, *steps, *arguments]


class Table:
    """A plan's table, as generated code reads it."""

    def __init__(self, code: LlvmCode, address: Symbolic) -> None:
        self.code, self.words = code, code.pointer(address, code.index_type)
        self.header = {name: code.load(self.words, i) for i, name in enumerate(_HEADER)}

    def part(self, name: str) -> Buffer:
        return self.words + self.header[name]

    def run_steps(self, arena: Symbolic, unpolled: Variable) -> Symbolic:
        """Call the kernels on the frame's arrays, and return the number of steps that were begun.

        `unpolled` counts the work since Python last had a chance to handle signals.
        """
        code, bases = self.code, self.code.frame + frame.BASES
        code.store(bases, frame.ABSOLUTE, 0)
        code.store(bases, frame.TABLES, code.address(self.part("tables")))
        code.store(bases, frame.ARENA, arena)
        done = code.variable(code.index(0))
        with code.repeat(lambda: (done.get() < self.header["step_count"]) & frame.running(code)):
            step = self._step(done.get())
            jobs, work, jump = (code.load(step, word) for word in (_JOBS, _WORK, _JUMP))
            thread_pool.run_jobs(code, lambda i: self._job(done.get() + i), jobs)
            with code.when(jump != 0):  # past a loop that is not going, or back into one that is
                (going,) = frame.unpack(code, self._job(done.get()).args, {"going": INT32})
                done.set(done.get() + code.where((code.load(going) != 0) == (jump < 0), jump, 0))
            unpolled.set(unpolled.get() + work)
            with code.when(unpolled.get() > frame.POLL_WORK):
                unpolled.set(0)
                code.invoke("poll", [])
            done.set(done.get() + jobs)
        return done.get()

    def _step(self, number: Symbolic) -> Buffer:
        code = self.code
        skipped = code.where(code.load(code.frame, frame.POOL) != 0, self.header["step_count"], 0)
        return code.advance(self.part("steps"), (skipped + number) * _STEP_WORDS)

    def _job(self, number: Symbolic) -> thread_pool.Job:
        kernel, start, *rest = (self.code.load(self._step(number), i) for i in range(_JOBS))
        return thread_pool.Job(kernel, self.code.view(self.part("arguments") + start, UINT8), *rest)


class Entry:
    """Writes the function. Python objects are handled as their addresses."""

    def __init__(self, code: LlvmCode) -> None:
        self.code = code
        words = self.python("PyTuple_GetItem", Symbolic(code, "%self", code.index_type), 0)
        self.table = Table(code, self.data(words))
        self.header = self.table.header
        self.input_count = self.header["given"] + self.header["state"]
        self.output_count = self.header["returned"] + self.header["kept"]
        size = typed(self.input_count + self.output_count + (frame.BASES + frame.ARRAYS))
        code.writer.do(f"%frame = alloca i64, {size}")
        self.objects = Buffer(code, code.writer.value(f"alloca i64, {size}"), code.index_type)
        self.bases = code.frame + frame.BASES

    def python(self, name: str, *args: Any, result: Any = np.int64) -> Symbolic:
        return self.code.call(name, result, 1, *map(self.code.index, args))

    def python_void(self, name: str, *args: Any) -> None:
        self.code.writer.call("void", name, *(typed(self.code.index(x)) for x in args))

    def numpy(self, name: str, result: Any, *args: Symbolic) -> Symbolic:
        function = self.code.pointer(self.header[name], UINT8).text
        instruction = (
            f"call {ir.type_name(np.dtype(result))} {function}({', '.join(map(typed, args))})"
        )
        return self.code.emit(instruction, np.dtype(result))

    def words(self, address: Symbolic) -> Buffer:
        return self.code.pointer(address, self.code.index_type)

    def record(self, number: Symbolic) -> Buffer:
        return self.table.part("records") + number * _RECORD_WORDS

    def field(self, obj: Symbolic, word: int) -> Symbolic:
        return self.code.load(self.words(obj), word)

    def int_field(self, obj: Symbolic, word: int) -> Symbolic:
        return self.code.index(self.code.load(self.code.view(self.words(obj) + word, INT32)))

    def data(self, array: Symbolic) -> Symbolic:
        return self.field(array, numpy_abi.DATA)

    def decline_if(self, condition: Symbolic) -> None:
        with self.code.when(condition):
            self.python_void("Py_IncRef", self.header["none"])
            self.code.leave(typed(self.header["none"]))

    def new_array(self, dtype: Symbolic, rank: Symbolic, lengths: Buffer) -> Symbolic:
        """Allocate an array. Without memory the result is null, and an exception is set."""
        code, null = self.code, self.code.index(0)
        self.python_void("Py_IncRef", dtype)
        head = self.header["ndarray"], dtype, code.cast(rank, INT32), code.address(lengths)
        return self.numpy("new_array", np.int64, *head, null, null, code.cast(0, INT32), null)

    def collect_inputs(self, given: Symbolic, state: Symbolic) -> None:
        code, header = self.code, self.header
        self.decline_if(self.python("PyTuple_Size", state) != header["state"])
        several = self.field(given, numpy_abi.TYPE) == header["tuple"]
        with code.when(several):
            self.decline_if(self.python("PyTuple_Size", given) != header["given"])
            with code.loop(header["given"]) as i:
                code.store(self.objects, i, self.python("PyTuple_GetItem", given, i))
        with code.when(~several):
            self.decline_if(header["given"] != 1)
            code.store(self.objects, 0, given)
        with code.loop(header["state"]) as i:
            code.store(self.objects, header["given"] + i, self.python("PyTuple_GetItem", state, i))
        with code.loop(self.input_count) as i:
            self.take_input(i, code.load(self.objects, i))

    def take_input(self, number: Symbolic, array: Symbolic) -> None:
        """Decline unless the array fits its record, and put its address in the frame."""
        code, wanted = self.code, self.record(number)
        self.decline_if(self.field(array, numpy_abi.TYPE) != self.header["ndarray"])
        flags = self.int_field(array, numpy_abi.FLAGS) & numpy_abi.ROW_MAJOR_AND_ALIGNED
        self.decline_if(flags != numpy_abi.ROW_MAJOR_AND_ALIGNED)
        self.decline_if(self.int_field(array, numpy_abi.RANK) != code.load(wanted, _RANK))
        with code.loop(code.load(wanted, _RANK)) as axis:
            length = code.load(self.words(self.field(array, numpy_abi.DIMENSIONS)), axis)
            self.decline_if(length != code.load(wanted + _LENGTHS, axis))
        types = self.field(array, numpy_abi.DTYPE), code.load(wanted, _TYPE)
        with code.when(types[0] != types[1]):
            self.decline_if(self.numpy("same_type", UINT8, *types) == 0)
        with code.loop(code.load(wanted, _CHECKED)) as i:
            found = code.load(code.pointer(self.data(array), UINT8), i)
            self.decline_if(found != code.load(code.view(wanted + _CONTROL, UINT8), i))
        code.store(self.bases, number + frame.ARRAYS, self.data(array))

    def make_outputs(self) -> Symbolic:
        """Allocate every output, and return the list of them."""
        code = self.code
        outputs = self.python("PyList_New", self.output_count)
        self.give_up_if(outputs == 0, outputs)
        with code.loop(self.output_count) as i:
            self.add_output(outputs, i)
        return outputs

    def add_output(self, outputs: Symbolic, number: Symbolic) -> None:
        """Allocate one output, and put it in the list and its address in the frame."""
        code, wanted = self.code, self.record(self.input_count + number)
        dtype, rank = code.load(wanted, _TYPE), code.load(wanted, _RANK)
        array = self.new_array(dtype, rank, wanted + _LENGTHS)
        self.give_up_if(array == 0, outputs)
        self.python("PyList_SetItem", outputs, number, array, result=INT32)
        code.store(self.bases, self.input_count + number + frame.ARRAYS, self.data(array))

    def give_up_if(self, condition: Symbolic, outputs: Symbolic) -> None:
        with self.code.when(condition):
            self.python_void("Py_DecRef", outputs)
            self.code.leave("i64 0")

    def swap_spare(self, arena: Symbolic) -> Symbolic:
        """Put an owned reference, or null, in the session's slot, and take over what was there."""
        return atomics.exchange(self.code, self.words(self.data(self.header["spare"])), arena)

    def take_arena(self, outputs: Symbolic) -> Symbolic:
        """Take the session's arena if it is free and large enough, or else allocate one."""
        code, header = self.code, self.header
        arena, size = code.variable(self.swap_spare(code.index(0))), code.variable(code.index(-1))
        with code.when((arena.get() != 0) & (arena.get() != header["none"])):
            size.set(self.field(self.field(arena.get(), numpy_abi.DIMENSIONS), 0))
        with code.when(size.get() < header["arena"]):
            self.python_void("Py_DecRef", arena.get())
            length = code.stack(code.index_type, 1)
            code.store(length, 0, header["arena"])
            arena.set(self.new_array(header["byte_type"], code.index(1), length))
            self.give_up_if(arena.get() == 0, outputs)
        return arena.get()

    def run_without_gil(self, arena: Symbolic) -> Symbolic:
        """Run the kernels in this arena, and return the number of steps that were begun."""
        code = self.code
        code.store(code.frame, frame.FAILURE, 0)
        code.store(code.frame, frame.THREAD, self.thread())
        code.store(code.frame, frame.POLL, code.address_of("poll"))
        start = (self.data(arena) + (ALIGNMENT - 1)) & -ALIGNMENT
        code.store(code.frame, frame.THREAD_STATE, self.python("PyEval_SaveThread"))
        with thread_pool.held(code, self.header["pool"]):
            steps = self.run_kernels(start)
        self.python_void("PyEval_RestoreThread", code.load(code.frame, frame.THREAD_STATE))
        return steps

    def run_kernels(self, arena: Symbolic) -> Symbolic:
        return self.table.run_steps(arena, self.code.variable(self.code.index(0)))

    def thread(self) -> Symbolic:
        return self.code.index(
            self.python("PyThread_get_thread_ident", result=np.dtype(ctypes.c_ulong))
        )

    def define_poll(self) -> None:
        code = self.code
        with code.function("poll", {}):
            running = frame.running(code)
            with code.when(running & (self.thread() == code.load(code.frame, frame.THREAD))):
                self.python_void("PyEval_RestoreThread", code.load(code.frame, frame.THREAD_STATE))
                with code.when(self.python("PyErr_CheckSignals", result=INT32) != 0):
                    code.store(code.frame, frame.FAILURE, frame.INTERRUPTED)
                self.python("PyEval_SaveThread")

    def finish(self, outputs: Symbolic, state: Symbolic, steps: Symbolic) -> None:
        code, header = self.code, self.header
        failure = code.load(code.frame, frame.FAILURE)
        with code.when((failure != 0) & (self.python("PyErr_Occurred") == 0)):
            number = self.python("PyLong_FromSsize_t", (steps - 1) * frame.INTERRUPTED + failure)
            self.python("PyObject_CallOneArg", header["on_failure"], number)  # raises
            self.python_void("Py_DecRef", number)
        self.give_up_if(failure != 0, outputs)
        with code.when(header["kept"] != 0):
            tail = header["returned"], self.output_count
            kept = self.python("PyList_GetSlice", outputs, *tail)
            self.give_up_if(kept == 0, outputs)
            self.python("PyList_SetSlice", state, 0, header["state"], kept, result=INT32)
            self.python_void("Py_DecRef", kept)
            self.python("PyList_SetSlice", outputs, *tail, 0, result=INT32)
        code.writer.do(f"ret {typed(outputs)}")


def _define(writer: Callable[[LlvmCode], Entry], code: LlvmCode, name: str) -> None:
    words = {part: Symbolic(code, f"%{part}", code.index_type) for part in _PARAMETERS}
    with code.writer.function("run", list(map(typed, words.values())), "i64"):
        entry = writer(code)
        entry.define_poll()
        entry.collect_inputs(words["given"], words["snapshot"])
        outputs = entry.make_outputs()
        arena = entry.take_arena(outputs)
        steps = entry.run_without_gil(arena)
        entry.python_void("Py_DecRef", entry.swap_spare(arena))
        entry.finish(outputs, words["state"], steps)
    with code.writer.function(name, ["i64 %self", "ptr %args", "i64 %count"], "i64", "external"):
        with code.when(Symbolic(code, "%count", code.index_type) != 2):
            code.call("PyErr_BadArgument", INT32, 1)
            code.leave("i64 0")
        given, state = (code.load(Buffer(code, "%args", code.index_type), i) for i in (0, 1))
        # Another thread may replace a stream's state meanwhile, so the run holds a copy of it.
        snapshot = code.call("PyList_AsTuple", np.int64, 1, state)
        with code.when(snapshot == 0):
            code.leave("i64 0")
        result = code.call("run", np.int64, 1, words["self"], given, state, snapshot)
        code.writer.call("void", "Py_DecRef", typed(snapshot))
        code.writer.do(f"ret {typed(result)}")
