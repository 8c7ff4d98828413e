"""Worker threads that native code hands work to.

Each worker has a mailbox. The caller posts a job there, does its own part, and then waits for the
worker. If the worker has not begun by then, the caller takes the job back and does it, so a worker
that is asleep, preempted or lost in a fork costs nothing but its help.

A worker spins for about a millisecond after a job, and then sleeps on a lock. If it finds that
other threads want its core, it backs off for exponentially longer times. One run holds the pool at
a time, and a run that finds it taken uses only its own thread.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ....arithmetic.primitives import Value
from ....graph import Array
from ....graph.tensor import BOOL, UINT8
from ...kernels.code import Buffer, Symbolic
from ..llvm import compiler, frame
from ..llvm.code import LlvmCode
from ..llvm.instruction_set import PORTABLE
from ..llvm.values import typed
from . import atomics, system
from .spin_wait import SpinWait

MOST_THREADS = 64
# A mailbox has four parts that different threads write, each in a pair of cache lines of its own.
WORDS = 64
_STATE, _FUNCTION, _FRAME, _ARGS, _BEGIN, _END, _GRAIN, _ITEMS, _ASLEEP, _LOCK = range(10)
CLAIMED, DONE, PRESENT, STEPS = 16, 32, 33, 48  # 0 when a job starts; see `lockstep.py`
_OWNER, _NEXT_ITEM = 0, 8  # in the caller's mailbox, which gets no jobs
_IDLE, _POSTED, _TAKEN = range(3)
_IDLE_YIELDS = 5  # before a worker sleeps
_SHORTEST_BACKOFF, _LONGEST_BACKOFF = 200, 12_800  # microseconds
_GRAINS = 4  # the dynamic items are cut into this many runs for each thread


class Job(NamedTuple):
    """A kernel call on `threads` threads, numbered from `first_thread`. The caller is thread 0.

    The `static_items` come first and are split evenly, so that a thread gets the same ones in every
    run and finds their weights in its cache. The rest are dynamic: they go to whichever is free.
    """

    kernel: Any
    args: Any
    items: Any
    static_items: Any
    first_thread: Any
    threads: Any


def automatic_threads() -> int:
    """A thread for each usable core. Beyond eight, only physical cores count."""
    cores = system.usable_cores()
    physical = cores // 2 if system.has_hyperthreads() else cores
    return min(max(min(cores, 8), physical), MOST_THREADS)


def _new_mailboxes() -> Array:
    memory = np.zeros((MOST_THREADS + 1) * WORDS, np.int64)
    skip = -memory.ctypes.data % (8 * WORDS) // 8
    boxes = memory[skip : skip + MOST_THREADS * WORDS].reshape(MOST_THREADS, WORDS)
    # Workers outlive the interpreter's teardown.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(boxes))
    return boxes


_mailboxes = _new_mailboxes()
_starting = threading.Lock()


def _forget_workers() -> None:
    """A forked child has none of its parent's threads."""
    global _starting
    _starting = threading.Lock()
    _mailboxes.fill(0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)


def mailboxes() -> Array:
    """[MOST_THREADS, WORDS], at an address that never changes."""
    return _mailboxes


def start_workers(threads: int) -> None:
    """Start any of the first `threads - 1` workers that are missing. They never take the GIL."""
    if threads == 1 or _mailboxes.item(threads - 1, _LOCK):
        return
    allocate = ctypes.PYFUNCTYPE(ctypes.c_size_t)(("PyThread_allocate_lock", ctypes.pythonapi))
    prototype = ctypes.PYFUNCTYPE(ctypes.c_ulong, ctypes.c_size_t, ctypes.c_size_t)
    start, worker = prototype(("PyThread_start_new_thread", ctypes.pythonapi)), worker_address()
    with _starting:
        for box in _mailboxes[1:threads]:
            if not box[_LOCK]:
                box[_LOCK] = allocate()
                start(worker, box.ctypes.data)


@functools.cache
def worker_address() -> int:
    return compiler.function_address(PORTABLE, _define_worker)


def _define_worker(code: LlvmCode, name: str) -> None:
    with code.writer.function(name, ["ptr %box"], kind="external"):
        box, wait = Buffer(code, "%box", code.index_type), SpinWait(code)
        _acquire_lock(code, box)  # which is new, so that the next attempt blocks
        # These two are counted in yields.
        idle_since, resume_at = (code.variable(code.index(0)) for _ in range(2))
        backoff = code.variable(code.index(_SHORTEST_BACKOFF))
        with code.repeat(lambda: code.literal(True, BOOL)):
            with (
                code.when(wait.yields >= resume_at.get()),
                code.when(atomics.swap_if(code, box + _STATE, _POSTED, _TAKEN)),
            ):
                _run_posted(code, box)
                atomics.write(code, box + _STATE, _IDLE)
                idle_since.set(wait.yields)
            wait.spin()
            backoff.set(code.where(wait.quiet, _SHORTEST_BACKOFF, backoff.get()))
            with code.when(wait.contended):
                system.sleep(code, backoff.get())
                backoff.set(code.minimum(4 * backoff.get(), _LONGEST_BACKOFF))
                wait.retry()
                resume_at.set(wait.yields + 1)  # take no job until a yield shows a free core
                idle_since.set(resume_at.get())
            with code.when(wait.yields - idle_since.get() > _IDLE_YIELDS):
                _sleep_until_posted(code, box)
                idle_since.set(wait.yields)


def _acquire_lock(code: LlvmCode, box: Buffer) -> None:
    code.call("PyThread_acquire_lock", np.int32, 1, code.load(box, _LOCK), "i32 1")


def _sleep_until_posted(code: LlvmCode, box: Buffer) -> None:
    """A job may arrive just as the flag is set. Then the worker and the caller both try to clear
    the flag, and the caller releases the lock only if it was the one that did."""
    atomics.write(code, box + _ASLEEP, 1)
    atomics.fence(code)
    cleared = code.variable(code.literal(False, BOOL))
    with code.when(atomics.read(code, box + _STATE) == _POSTED):
        cleared.set(atomics.swap_if(code, box + _ASLEEP, 1, 0))
    with code.when(~cleared.get()):
        _acquire_lock(code, box)


@contextmanager
def held(code: LlvmCode, address: Symbolic) -> Iterator[None]:
    """Hold the pool at this address around the body, if there is one and it is free."""
    code.store(code.frame, frame.POOL, 0)
    owner = code.pointer(address, code.index_type) + _OWNER
    with code.when(address != 0), code.when(atomics.swap_if(code, owner, 0, 1)):
        code.store(code.frame, frame.POOL, address)
    yield
    with code.when(code.load(code.frame, frame.POOL) != 0):
        atomics.write(code, owner, 0)


def mailbox(code: LlvmCode, thread: Value) -> Buffer:
    """A thread's mailbox, in the pool that this run holds."""
    pool = code.pointer(code.load(code.frame, frame.POOL), code.index_type)
    return code.advance(pool, thread * WORDS)


def run_jobs(code: LlvmCode, job: Callable[[Value], Job], count: Symbolic) -> None:
    """Run `job(0)` to `job(count - 1)` at the same time, on threads in rising order from 0.

    A job may wait for an earlier one, and only a job that runs by itself may have dynamic items.
    """
    own, last = job(0), job(count - 1)
    threads = last.first_thread + last.threads
    with code.when(threads == 1):
        code.invoke_at(own.kernel, [own.args, 0, own.items])
    with code.when(threads > 1):
        code.store(mailbox(code, 0), _NEXT_ITEM, own.static_items)
        with code.loop(threads) as thread:
            for word in (CLAIMED, DONE, PRESENT, STEPS):
                code.store(mailbox(code, thread), word, 0)
        with code.loop(count) as i:
            each = job(i)
            with code.loop(each.threads) as part:
                _post(code, each, part)
        atomics.fence(code)
        with code.loop(threads, 1) as thread:
            box = mailbox(code, thread)
            with code.when(atomics.swap_if(code, box + _ASLEEP, 1, 0)):
                code.writer.call("void", "PyThread_release_lock", typed(code.load(box, _LOCK)))
        wait = SpinWait(code)
        with code.loop(threads) as thread:
            box, mine = mailbox(code, thread), code.variable(thread == 0)
            with code.when(thread > 0):
                mine.set(atomics.swap_if(code, box + _STATE, _POSTED, _IDLE))
            with code.when(mine.get()):
                _run_posted(code, box)
            with code.repeat(lambda: ~mine.get() & (atomics.read(code, box + _STATE) != _IDLE)):
                wait.spin()


def _post(code: LlvmCode, job: Job, part: Symbolic) -> None:
    """Put the part of a job for one of its threads in that thread's mailbox."""
    dynamic, thread = job.items - job.static_items, job.first_thread + part
    words = {
        _FUNCTION: job.kernel,
        _FRAME: code.address(code.frame),
        _ARGS: code.address(job.args),
        _BEGIN: job.static_items * part // job.threads,
        _END: job.static_items * (part + 1) // job.threads,
        _GRAIN: (dynamic + (_GRAINS * job.threads - 1)) // (_GRAINS * job.threads),
        _ITEMS: job.items,
    }
    box = mailbox(code, thread)
    for word, value in words.items():
        code.store(box, word, value)
    with code.when(thread > 0):
        atomics.write(code, box + _STATE, _POSTED)


def _run_posted(code: LlvmCode, box: Buffer) -> None:
    """Run the static items in a mailbox, and then dynamic ones until none is left."""
    own, code.frame = code.frame, code.pointer(code.load(box, _FRAME), code.index_type)
    function, grain, items = (code.load(box, word) for word in (_FUNCTION, _GRAIN, _ITEMS))
    args = code.pointer(code.load(box, _ARGS), UINT8)
    begin, end = (code.variable(code.load(box, word)) for word in (_BEGIN, _END))
    with code.repeat(lambda: begin.get() < items):
        code.invoke_at(function, [args, begin.get(), end.get()])
        begin.set(items)
        with code.when(grain > 0):
            begin.set(atomics.fetch_add(code, mailbox(code, 0) + _NEXT_ITEM, grain))
            end.set(code.minimum(begin.get() + grain, items))
    code.frame = own
