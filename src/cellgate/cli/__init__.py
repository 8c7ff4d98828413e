"""The `cellgate` command."""

from __future__ import annotations

import sys

import typer

from ..errors import Error
from ..text import plain
from . import benching, exporting, inspecting, quantizing, running

app = typer.Typer(
    help="Run and quantize LSTM networks.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (
    running.run,
    inspecting.inspect,
    benching.bench,
    quantizing.quantize,
    quantizing.compare,
    exporting.export,
    inspecting.backends,
):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="cellgate")
    except (Error, MemoryError) as error:
        lines = (str(error) or "there is not enough memory").split("\n")
        sys.exit("error: " + "\n  ".join(map(plain, lines)))
