"""Which threads run each step of a plan. No result depends on it.

The choice comes from estimates of the work, never from timing, so every call of a plan runs the
same way. Conditions are computed as the numbers 0 and 1, not with `if`, so that one recording of
the planning serves all shapes (see `graph.recording`).
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ....graph.dims import select
from ....graph.recording import below, clamped, example, larger
from ...kernels.kernel import Call
from ...kernels.memory import Step

# Work and time are counted in vector instructions, of which a core does about 5,000 a microsecond.
FORK_WORK = 8_000  # the time that it takes to hand jobs to spinning workers and collect them
_PLAN_WORK = 100_000  # a plan with less than this is not worth waking the workers for
_THREAD_WORK, _FIRST_THREADS = 12_000, 8  # the least work for each of a step's first threads
_FURTHER_THREAD_WORK = 250_000  # and for each thread if there are more, whose caches may be far off
_BALANCED_WORK = 150_000  # with this much for each thread, half of the items are dealt dynamically


class Partition(NamedTuple):
    """One way to run a `LockstepCall`, with one item on each thread."""

    args: Mapping[str, int]  # the kernel's arguments that differ from those of the call
    items: int
    time: int  # an estimate
    lag: int  # the part of that time before the first outputs are ready


@dataclass(frozen=True, eq=False, kw_only=True)
class LockstepCall(Call):
    """A call whose items wait for each other. With its own arguments, it runs on one thread.

    `partition(threads, wavefront)` splits it between at most that many threads; `wavefront` is 1 if
    another layer reads its outputs while it runs, or it reads another's. The kernel's argument
    "thread" is the first of its threads. "upstream" and "upstream threads" are the first and the
    number of those that run the layer which it waits for.
    """

    partition: Callable[[int, int], Partition]


@dataclass(frozen=True)
class Assignment:
    """The threads of one step, as in `thread_pool.Job`."""

    items: int
    static_items: int
    first_thread: int = 0
    threads: int = 1
    jobs: int = 1  # how many steps run at the same time, counting this one
    args: Mapping[str, int] = field(default_factory=dict)  # those that differ from the step's


def threads_for(work: int, threads: int) -> int:
    """How many of these threads a step of this much work can keep busy."""
    first = clamped(work // _THREAD_WORK, 1, _FIRST_THREADS)
    return clamped(larger(first, work // _FURTHER_THREAD_WORK), 1, threads)


def assign_threads(steps: Sequence[Step], threads: int) -> tuple[list[Assignment], int]:
    """Return an assignment for each step, and the most threads that are in use at one time."""
    if threads == 1:
        return [on_one_thread(step) for step in steps], 1
    threaded = below(_PLAN_WORK, sum(step.call.work for step in steps))
    starts = [i for i, step in enumerate(steps) if not step.overlaps]
    found: list[Assignment] = []
    for start, stop in itertools.pairwise([*starts, len(steps)]):
        group = steps[start:stop]
        if isinstance(group[0].call, LockstepCall):
            found += _in_lockstep(group, threads, threaded)
        else:
            found += (_parallel_for(step.call, select(threaded, threads, 1)) for step in group)
    return found, functools.reduce(larger, (each.first_thread + each.threads for each in found), 1)


def on_one_thread(step: Step) -> Assignment:
    return Assignment(step.call.items, step.call.items)


def _parallel_for(call: Call, threads: int) -> Assignment:
    """Spread a call whose items are independent."""
    used = clamped(threads_for(call.work, threads), 1, call.items)
    balanced = below(used * _BALANCED_WORK, call.work)
    static = select(balanced, larger(call.items // (2 * used), 1) * used, call.items)
    return Assignment(call.items, clamped(static, 0, call.items), threads=used)


def _in_lockstep(steps: Sequence[Step], threads: int, threaded: int) -> list[Assignment]:
    """Run layers that may overlap either in turn on all the threads, or at once on a few each."""
    calls = [step.call for step in steps if isinstance(step.call, LockstepCall)]
    in_turn = [call.partition(select(threaded, threads, 1), 0) for call in calls]
    if len(calls) == 1:
        return [_assignment(in_turn[0], 0, 1, {})]
    wavefront = int(any(step.upstream for step in steps))
    counts = _thread_counts([example(call.work) for call in calls], threads)
    at_once = [call.partition(n, wavefront) for call, n in zip(calls, counts, strict=True)]
    time = functools.reduce(larger, (each.time for each in at_once)) + FORK_WORK
    time += sum(at_once[i - step.upstream].lag for i, step in enumerate(steps) if step.upstream)
    together = threaded * below(time, sum(each.time for each in in_turn))
    found: list[Assignment] = []
    for step, yes, no in zip(steps, at_once, in_turn, strict=True):
        args = {name: select(together, yes.args[name], no.args[name]) for name in no.args}
        chosen = no._replace(args=args, items=select(together, yes.items, no.items))
        first = together * (found[-1].first_thread + found[-1].threads) if found else 0
        waits = {}
        if step.upstream:
            source = found[-step.upstream]
            waits = {"upstream": source.first_thread, "upstream threads": together * source.items}
        found.append(_assignment(chosen, first, select(together, len(steps), 1), waits))
    return found


def _assignment(split: Partition, first: int, jobs: int, waits: Mapping[str, int]) -> Assignment:
    args = {**split.args, "thread": first, **waits}
    return Assignment(split.items, split.items, first, larger(split.items, 1), jobs, args)


def _thread_counts(works: Sequence[int], threads: int) -> list[int]:
    """Give each layer one thread, and each further one to the layer with the most work a thread."""
    counts = [1] * len(works)
    for _ in range(threads - len(works)):
        counts[max(range(len(works)), key=lambda i: works[i] / counts[i])] += 1
    return counts
