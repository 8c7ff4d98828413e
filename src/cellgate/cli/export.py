"""`cellgate export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, cast

import typer

from ..graph.layers import Match
from . import arguments
from .terminal import show

_TARGETS = (
    "c for portable source; for an object file cortex-m4, cortex-m7, cortex-m33, cortex-m55, "
    "aarch64, aarch64-dotprod, x86-64, or x86-64 with -avx2, -avxvnni, -avx512 or -avx512vnni."
)


def export(
    model: arguments.ModelPath,
    target: Annotated[str, typer.Option(help=_TARGETS)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write in.")],
    shape: arguments.Shapes = None,
    float_abi: Annotated[
        str, typer.Option(help="hard, softfp or soft, as Cortex-M firmware's -mfloat-abi.")
    ] = "hard",
    name: Annotated[
        str | None, typer.Option(help="Of the files and C functions; else the model file's.")
    ] = None,
    carry: arguments.Carry = None,
    stateful: arguments.Stateful = None,
    axis: arguments.TimeAxis = None,
    match: arguments.MatchName = None,
    fixed: arguments.Fixed = None,
    free: arguments.Free = None,
    signature: arguments.Signature = None,
) -> None:
    """Compile a model to a C header and an object file or a C file, for fixed shapes."""
    from ..api import export as api

    loaded = arguments.open_model(model, fixed, free, signature)
    result = api.export(
        loaded,
        output,
        target=target,
        shapes=arguments.parse_shapes(shape, loaded),
        float_abi=float_abi,
        name=name or model.stem,
        carry=arguments.pairs(carry, "--carry"),
        stateful=stateful,
        axis=axis,
        match=cast(Match, match),
    )
    for line in str(result).split("\n"):
        show(line)
