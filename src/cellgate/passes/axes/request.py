"""The `free=` argument: the user's word that a model works the same at other sizes."""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal, TypeAlias

from ...errors import InputError, UnsupportedError

AxisName: TypeAlias = Literal["steps", "batch"]
Free: TypeAlias = AxisName | Literal["both"] | Collection[AxisName] | None
Request: TypeAlias = frozenset[str]

NOTHING: Request = frozenset()
BOTH: Request = frozenset({"steps", "batch"})


def requested(free: Free) -> Request:
    """Check a user's argument, and return the axes that it names."""
    names = [free] if isinstance(free, str) else [] if free is None else free
    if not isinstance(names, Collection) or any(n not in (*BOTH, "both") for n in names):
        raise InputError(f"free is {free!r}, but needs to be 'steps', 'batch' or both")
    return BOTH if "both" in names else frozenset(names)


def refusal(axis: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"free={axis!r} cannot be granted: {reason}. Leave it out to run at the original size, or "
        "change the source so that the axis is dynamic"
    )
