"""Loops in a list of steps, followed by a jump table, by the host, or by structured code.

A loop is a run of steps between two calls that have a `Branch`. Both write a flag to their first
argument, "going": an int32 that is nonzero if the body is to run (again).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack

from .memory import Step


def matching_branches(steps: Sequence[Step]) -> dict[int, int]:
    """For the position of each call that opens or closes a loop, the position of the other."""
    found: dict[int, int] = {}
    opened: list[int] = []
    for position, step in enumerate(steps):
        if step.call.branch and step.call.branch.opens:
            opened.append(position)
        elif step.call.branch:
            found[position] = first = opened.pop()
            found[first] = position
    return found


def running_order(steps: Sequence[Step], is_going: Callable[[Step], bool]) -> Iterator[int]:
    """The position of each step to run, for a host that launches kernels one at a time.

    `is_going` reads the flag of a step that has just been launched. It is needed only in loops that
    data ends, so the launches of other loops never wait for the device.
    """
    other, position = matching_branches(steps), 0
    made: dict[int, int] = {}  # trips so far, by the position of the opening call
    while position < len(steps):
        yield position
        if branch := steps[position].call.branch:
            first, last = sorted((position, other[position]))
            made[first] = 0 if branch.opens else made[first] + 1
            trips = branch.trips
            going = is_going(steps[position]) if trips is None else made[first] < trips
            position = first if going else last
        position += 1


def emit_steps(
    steps: Sequence[Step],
    call: Callable[[Step], None],
    while_going: Callable[[Step], AbstractContextManager[object]],
) -> None:
    """Write the steps as structured code. `while_going` writes a loop on an opening call's flag."""
    loops: list[ExitStack] = []
    for step in steps:
        call(step)
        if step.call.branch and step.call.branch.opens:
            loops.append(ExitStack())
            loops[-1].enter_context(while_going(step))
        elif step.call.branch:
            loops.pop().close()
