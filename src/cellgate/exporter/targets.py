"""What a model can be exported for."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..backend.cpu.isa import arm, x86
from ..backend.cpu.llvm.instruction_set import PORTABLE, InstructionSet
from ..backend.embedded import cortex_m
from ..backend.embedded.c_code import CCode
from ..backend.embedded.code import EmbeddedCode
from ..backend.embedded.operations import ALIGNMENT
from ..errors import InputError

_X86, _AARCH64 = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


@dataclass(frozen=True)
class Target:
    name: str
    isa: InstructionSet | None  # None for C source
    # The compiler's macros for what an object needs of a Cortex-M core, as preprocessor conditions.
    requirements: tuple[str, ...] = ()
    float_requirements: tuple[str, ...] = ()  # what a model with floats needs besides

    @property
    def core(self) -> type[EmbeddedCode] | None:
        """The code generator, if the target runs the kernels for microcontrollers."""
        if self.isa is None:
            return CCode
        return self.isa.code if isinstance(self.isa, cortex_m.CortexM) else None

    @property
    def alignment(self) -> int:
        """The alignment of the state and of every buffer in it, in bytes."""
        return self.isa.bytes if self.isa and not self.core else ALIGNMENT

    def for_float64(self) -> Target:
        """LLVM cannot compile vectors of float64 for Helium, so such a model gets scalar code."""
        if not isinstance(self.isa, cortex_m.CortexM) or self.core is not cortex_m.HeliumCode:
            return self
        return replace(self, isa=replace(self.isa, code=cortex_m.DspCode, bytes=cortex_m.M4.bytes))


_DSP, _ARMV8 = "defined(__ARM_FEATURE_DSP)", "__ARM_ARCH >= 8"
_FPU, _HELIUM = "defined(__ARM_FP)", "defined(__ARM_FEATURE_MVE)"

# A name without a suffix runs on every current processor of its kind.
_TARGETS = (
    Target("x86-64", replace(PORTABLE, triple=_X86, cpu="x86-64-v2")),
    *(Target(f"x86-64-{isa.name}", replace(isa, triple=_X86)) for isa in reversed(x86.SETS)),
    Target("aarch64", replace(arm.NEON, triple=_AARCH64)),
    Target("aarch64-dotprod", replace(arm.NEON_DOT, triple=_AARCH64)),
    Target("cortex-m4", cortex_m.M4, (_DSP,)),
    Target("cortex-m7", cortex_m.M7, (_DSP,)),
    Target("cortex-m33", cortex_m.M33, (_DSP, _ARMV8)),
    Target("cortex-m55", cortex_m.M55, (_DSP, _ARMV8)),
    Target("c", None),
)
TARGETS = {target.name: target for target in _TARGETS}
FLOAT_ABIS = ("hard", "softfp", "soft")


def find(name: str, float_abi: str) -> Target:
    """`float_abi` means what it does to a C compiler."""
    if name not in TARGETS:
        raise InputError(
            f"the target is {name!r}, but needs to be one of {', '.join(TARGETS)}. "
            "The target 'c' serves every other processor"
        )
    if float_abi not in FLOAT_ABIS:
        raise InputError(
            f"the float ABI is {float_abi!r}, but needs to be one of {', '.join(FLOAT_ABIS)}"
        )
    isa, requirements = TARGETS[name].isa, TARGETS[name].requirements
    if not isinstance(isa, cortex_m.CortexM):
        if isa and float_abi != "hard":
            raise InputError(f"{name} has only the hard float ABI: {float_abi} is for Cortex-M")
        return TARGETS[name]
    triple = isa.triple if float_abi == "hard" else isa.triple.removesuffix("hf")
    helium = isa.code is cortex_m.HeliumCode
    if float_abi != "soft":
        needs = (*requirements, _HELIUM if helium else _FPU)
        return Target(name, replace(isa, triple=triple), needs, (_FPU,) * helium)
    # Such firmware leaves the floating-point registers switched off, and Helium needs them. The
    # compiler's macros then cannot tell an M55 from an M33, so both get the same code.
    scalar = cortex_m.M33 if helium else isa
    triple = scalar.triple.removesuffix("hf")
    return Target(name, replace(scalar, triple=triple, without=("fpregs",)), requirements)
