"""A kernel as the text of a program, in OpenCL C or CUDA C++. This needs no device."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...kernels.code import Buffer, Code, Symbolic
from ...kernels.kernel import Kernel
from .code import GpuCode, element_type, variable_type
from .dialects import Dialect

THREADS = 64  # the default size of a thread block


@dataclass(frozen=True)
class LaunchTraits:
    """What a runtime has to know to launch a kernel."""

    cooperative: bool = False  # its blocks wait for each other, so all must run at once
    cluster: int = 1  # blocks that write to each other's shared memory
    resident: int = 0  # blocks that should fit one multiprocessor, if that limits their registers
    overflows: bool = False  # ordinary inputs may make it ask for the fallback
    awaits: bool = False  # it calls `await_previous_kernel` itself, after loading its weights


@dataclass(frozen=True)
class GpuKernel(Kernel):
    """A kernel for GPUs alone. One item is still one thread block."""

    def new_code(self, max_threads: int) -> GpuCode:
        """The code generator. A kernel that needs more than `max_threads` is not launched."""
        return GpuCode(min(THREADS, max_threads))

    def prelude(self) -> str:
        """Definitions that go before the kernel."""
        return ""

    @property
    def traits(self) -> LaunchTraits:
        return LaunchTraits()

    def emit(self, code: Code, args: Mapping[str, Any], item: Symbolic) -> None:
        assert isinstance(code, GpuCode)
        self.write(code, args, item)

    @abstractmethod
    def write(self, code: Any, args: Mapping[str, Any], item: Symbolic) -> None:
        """`emit`, for the code that `new_code` made."""


@dataclass(frozen=True)
class Source:
    """The function takes `status`, `activations`, and then the kernel's arguments. Integers are
    passed in 64 bits, and buffers as the dialect says."""

    text: str
    function: str
    threads: int
    shared_bytes: int
    reports: bool  # whether it checks its data, and writes errors to `status`
    looks_up: bool  # whether it reads `activations`
    traits: LaunchTraits


def render(kernel: Kernel, dialect: Dialect, max_threads: int = 1024) -> Source:
    own = kernel if isinstance(kernel, GpuKernel) else None
    code = own.new_code(max_threads) if own else GpuCode(min(THREADS, max_threads))
    index, traits = variable_type(code.index_type), own.traits if own else LaunchTraits()
    parameters = ["global int *status", "global const short *activations"]
    args: dict[str, Buffer | Symbolic] = {}
    for position, (role, dtype) in enumerate(kernel.signature().items()):
        name = f"a{position}_{re.sub('[^0-9A-Za-z]', '_', role)}"
        if dtype is None:
            parameter, statement = f"long {name}_value", f"{index} {name} = {name}_value;"
            args[role] = Symbolic(code, name, code.index_type)
        else:
            parameter, statement = dialect.pointer(element_type(dtype), name)
            args[role] = Buffer(code, name, dtype)
        parameters.append(parameter)
        if statement:
            code.line(statement)
    code.line(f"{index} lane = get_local_id(0), item = get_group_id(0);")
    if not traits.awaits:
        code.line("await_previous_kernel();")
    kernel.emit(code, args, Symbolic(code, "item", code.index_type))

    function = f"cellgate_{type(kernel).__name__.strip('_')}"
    opening = [*dialect.shared_arrays(code.shared_arrays), *code.prologue]
    body = "\n".join([*(f"    {line}" for line in opening), *code.body()])
    head = (
        f"{dialect.attributes(code.width, traits.resident)}\n{function}(\n    "
        + ",\n    ".join(parameters)
        + ")"
    )
    text = f"{dialect.prelude}\n{own.prelude() if own else ''}\n{head} {{\n{body}\n}}\n"
    reports, looks_up = (bool(re.search(rf"\b{w}\b", body)) for w in ("status", "activations"))
    shared_bytes = sum(array.size for array in code.shared_arrays)
    return Source(text, function, code.width, shared_bytes, reports, looks_up, traits)
