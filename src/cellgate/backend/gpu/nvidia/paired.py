"""Two launches of one kernel as a single launch, such as the two directions of a layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ....graph import DType
from ...kernels.code import Buffer, Symbolic
from ...kernels.kernel import Call
from ..kernels.code import GpuCode, element_type
from ..kernels.source import GpuKernel, LaunchTraits
from .ptx import NvidiaCode

SECOND = "second "  # before the name of an argument of the second launch


@dataclass(frozen=True)
class PairedKernel(GpuKernel):
    """The blocks from `half` on take the second launch's values of the `differing` arguments."""

    kernel: GpuKernel
    differing: tuple[str, ...]

    def new_code(self, max_threads: int) -> GpuCode:
        return self.kernel.new_code(max_threads)

    def prelude(self) -> str:
        return self.kernel.prelude()

    @property
    def traits(self) -> LaunchTraits:
        return self.kernel.traits

    def signature(self) -> dict[str, DType | None]:
        own = self.kernel.signature()
        return own | {SECOND + name: own[name] for name in self.differing} | {"half": None}

    def write(self, code: NvidiaCode, args: Mapping[str, Any], item: Symbolic) -> None:
        late = item >= args["half"]

        def chosen(first: Any, second: Any) -> Symbolic | Buffer:
            if not isinstance(first, Buffer):
                return code.where(late, second, first)
            either = f"{late.text} ? {second.text} : {first.text}"
            return Buffer(
                code, code.raw(f"global {element_type(first.dtype)} *", either), first.dtype
            )

        own = {name: chosen(args[name], args[SECOND + name]) for name in self.differing}
        self.kernel.write(code, {**args, **own}, code.where(late, item - args["half"], item))


def paired(first: Sequence[Call], second: Sequence[Call]) -> list[Call] | None:
    """Each call of one list with that of the other. None if they differ in kernels or grids."""
    if [(a.kernel, a.items) for a in first] != [(b.kernel, b.items) for b in second]:
        return None
    return list(map(_joined, first, second))


def _joined(a: Call, b: Call) -> Call:
    assert isinstance(a.kernel, GpuKernel)
    # Buffers are always doubled, and so are the integers by which directions differ. Then the
    # kernel does not depend on the number of steps.
    directed = ("first", "direction", "term_first", "term_step", "y_pitch")
    differing = tuple(
        name
        for name, dtype in a.kernel.signature().items()
        if dtype is not None or name in directed or a.args[name] != b.args[name]
    )
    args = {**a.args, **{SECOND + name: b.args[name] for name in differing}, "half": a.items}
    return Call(PairedKernel(a.kernel, differing), args, 2 * a.items)
