"""Division by a number that is known when a plan is made, as a multiplication and a shift."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ....graph import DType
from ...kernels.code import Symbolic
from .ptx import NvidiaCode


def signature(name: str) -> dict[str, DType | None]:
    return dict.fromkeys((name, f"{name} multiplier", f"{name} shift"))


def arguments(name: str, divisor: int) -> dict[str, int]:
    """Granlund and Montgomery's magic numbers. The multiplier's 33rd bit is implied."""
    shift = (max(divisor, 1) - 1).bit_length()
    multiplier = (1 << 32 + shift) // max(divisor, 1) + 1 - (1 << 32)
    return {name: divisor, f"{name} multiplier": multiplier, f"{name} shift": shift}


def divmod_by(
    code: NvidiaCode, args: Mapping[str, Any], x: Symbolic, name: str
) -> tuple[Symbolic, Symbolic]:
    """The quotient and the remainder of an index below 2**31."""
    high = f"mul_hi((uint){x.text}, (uint){args[f'{name} multiplier'].text})"
    quotient = code.define(f"({high} + {x.text}) >> {args[f'{name} shift'].text}", x.dtype, x)
    return quotient, x - quotient * args[name]
