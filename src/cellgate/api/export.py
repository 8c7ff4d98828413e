"""The public name for compiling a model ahead of time."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .. import files, streaming
from ..errors import FileError
from ..exporter import header, names, schedule, targets
from ..exporter.compiling import compile_model
from ..exporter.stateful import as_function
from ..graph.layers import Match
from ..session.placement import matching
from ..streaming.saved_shapes import Shapes, sized
from .model import Model, graph_of

_WITHOUT_CODE = " of constants, besides the compiled code"


@dataclass(frozen=True)
class Export:
    """The files that `export` wrote, and what they cost in bytes."""

    header: Path
    object: Path | None  # None for the target "c"
    source: Path | None  # only for the target "c"
    code: int  # 0 for the target "c", where it depends on the compiler
    constants: int
    ram: int  # for each running copy, apart from the stack and the caller's arrays
    calls: tuple[str, ...]  # functions of the compiler's run-time library or of libm
    shapes: dict[str, tuple[int, ...]]  # of the run function's arrays, by their C names

    @property
    def flash(self) -> int:
        return self.code + self.constants

    def __str__(self) -> str:
        parts = f": {self.code:,} of code, {self.constants:,} of constants"
        lines = [
            f"wrote  {self.header} and {self.object or self.source}",
            f"arrays {', '.join(f'{name} {list(shape)}' for name, shape in self.shapes.items())}",
            f"flash  {self.flash:,} bytes{parts if self.object else _WITHOUT_CODE}",
            f"RAM    {self.ram:,} bytes, besides the stack and those arrays",
            f"calls  {', '.join(self.calls) or 'no library'}",
        ]
        return "\n".join(lines)


def export(
    model: Model,
    folder: str | os.PathLike[str],
    *,
    target: str,
    shapes: Shapes = None,
    float_abi: str = "hard",
    name: str = "model",
    carry: Mapping[str, str] | None = None,
    stateful: bool | None = None,
    axis: int | None = None,
    match: Match = None,
) -> Export:
    """Write NAME.h and NAME.o or NAME.c, which run the model as a session with `raw=True` does.

    `target` is "c" for portable C99 source. For an object file it is "cortex-m4", "cortex-m7",
    "cortex-m33", "cortex-m55", "aarch64", "aarch64-dotprod", "x86-64", or x86-64 with an
    instruction set, such as "x86-64-avx2".

    `shapes` is as for `Model.save`: without it the batch is 1 and other axes are as in the model's
    file, or else 1. `float_abi` is as a Cortex-M firmware's `-mfloat-abi`. `stateful` and `axis`
    are as for `Model.save`, `carry` as for `Session.stream`, and `match` as for `Session`.
    """
    folder = files.path_of(folder)
    processor, name = targets.find(target, float_abi), names.prefix(name)
    graph = matching(graph_of(model), match)
    schedule.check(graph)
    lengths, chosen = sized(graph, shapes), shapes is not None
    calls = streaming.fixed_calls(
        graph, lengths, chosen=chosen, stateful=stateful, carry=carry, axis=axis
    )
    function = as_function(calls)
    compiled = compile_model(name, function, processor)
    path = folder / f"{name}.{'o' if processor.isa else 'c'}"
    inputs, outputs = header.arguments(function)
    result = Export(
        folder / f"{name}.h",
        path if processor.isa else None,
        None if processor.isa else path,
        compiled.code_bytes,
        compiled.constant_bytes,
        compiled.memory_bytes,
        compiled.calls,
        {label: x.sizes for label, x in (inputs | outputs).items()},
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"cannot make the folder {os.fspath(folder)!r}: {error.strerror}") from None
    files.save(path, compiled.data)
    files.save(result.header, header.header(name, processor, function, result.ram).encode())
    return result
