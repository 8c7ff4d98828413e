"""Which instruction set this machine runs."""

from __future__ import annotations

import functools
import os
from dataclasses import replace

import llvmlite.binding as llvm

from ....errors import DeviceError
from ..llvm.instruction_set import PORTABLE, InstructionSet
from . import x86

VARIABLE = "CELLGATE_ISA"


@functools.cache
def instruction_sets() -> tuple[InstructionSet, ...]:
    """The instruction sets that this processor has, best first."""
    if PORTABLE.architecture == "aarch64":
        from . import arm

        return (*arm.host_sets(), PORTABLE)
    if PORTABLE.architecture != "x86_64":
        return (PORTABLE,)
    present = llvm.get_host_cpu_features()
    sets: tuple[InstructionSet, ...] = x86.SETS
    if present.get("amx-int8"):
        from . import amx

        sets = (amx.AMX, *sets) if amx.permitted() else sets
    core = llvm.get_host_cpu_name()
    if not core.startswith("znver"):  # AMD's cores convert in other units
        sets = tuple(replace(isa, slow_halves=True) for isa in sets)
    elif core == "znver4":  # 28 billion weights a second in 512 bits, and 47 billion in 256
        sets = tuple(replace(isa, split_halves=isa.bytes == 64) for isa in sets)
    return (*(isa for isa in sets if all(present.get(f) for f in isa.features)), PORTABLE)


def chosen() -> InstructionSet:
    """The best instruction set, unless the environment variable names another."""
    available = {isa.name: isa for isa in instruction_sets()}
    name = os.environ.get(VARIABLE) or next(iter(available))
    if name not in available:
        raise DeviceError(f"{VARIABLE} is {name!r}, but this processor has {', '.join(available)}")
    return available[name]
