"""`cellgate quantize` and `cellgate compare`."""

from __future__ import annotations

import logging
import runpy
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from .. import files
from ..api.model import Model
from ..errors import InputError
from ..graph import Array
from .arguments import (
    Carry,
    Fixed,
    Free,
    ModelPath,
    Shapes,
    Signature,
    Stateful,
    TimeAxis,
    check_output,
    open_model,
    pairs,
    parse_shapes,
    read_arrays,
    read_inputs,
)
from .terminal import show

_SAMPLES = ".npy or .npz files with an array for each input, and samples along its first axis."


def quantize(
    path: ModelPath,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .tflite file to write.")],
    samples: Annotated[list[Path] | None, typer.Argument(help=_SAMPLES)] = None,
    scheme: Annotated[
        Literal["int8", "uint8", "int16", "dynamic"], typer.Option(help="dynamic needs no samples.")
    ] = "int8",
    full_integer: Annotated[
        bool, typer.Option("--full-integer", help="Leave no layer in float, whatever the SNR.")
    ] = False,
    min_snr: Annotated[
        float | None,
        typer.Option(help="In dB; layers stay in float to reach it. Default: 20 to 40."),
    ] = None,
    keep_float: Annotated[
        list[str] | None, typer.Option(metavar="LAYER", help="Leave this layer in float.")
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:FUNCTION", help="Your score(float_outputs, outputs), in place of SNR."
        ),
    ] = None,
    target: Annotated[
        Literal["litert", "micro", "cellgate"] | None,
        typer.Option(help="The runtime that the file is for: litert, or for int16 micro."),
    ] = None,
    carry: Carry = None,
    stateful: Stateful = None,
    axis: TimeAxis = None,
    fixed: Fixed = None,
    free: Free = None,
    signature: Signature = None,
    shape: Shapes = None,
) -> None:
    """Quantize a model, measure the result and save it."""
    from ..api import quantize as api

    model, carried = open_model(path, fixed, free, signature), pairs(carry, "--carry")
    shapes = parse_shapes(shape, model)
    check_output(output, path, *(samples or ()))
    api.LOG.addHandler(logging.NullHandler())  # the report is printed below
    small = api.quantize(
        model,
        _read_samples(samples, model, carried) if samples else None,
        scheme=scheme,
        full_integer=full_integer,
        min_snr=min_snr,
        keep_float=keep_float or (),
        metric=_read_metric(metric) if metric else None,
        carry=carried,
        stateful=stateful,
        axis=axis,
    )
    print(small.report)
    small.save(
        output,
        target=target or ("micro" if scheme == "int16" else "litert"),
        shapes=shapes,
        stateful=None if carried else stateful,
    )
    show(f"Wrote {output}")


def compare(
    path: ModelPath,
    other: Annotated[Path, typer.Argument(help="Another version of it, such as a quantized one.")],
    samples: Annotated[list[Path], typer.Argument(help=_SAMPLES)],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    html: Annotated[Path | None, typer.Option(help="Also write a page with plots here.")] = None,
    carry: Carry = None,
    stateful: Stateful = None,
    axis: TimeAxis = None,
    fixed: Fixed = None,
    free: Free = None,
    signature: Signature = None,
    other_signature: Annotated[
        str | None, typer.Option(metavar="KEY", help="As --signature, for the second model.")
    ] = None,
) -> None:
    """Show how far a second model is from the first in each layer, and their size and speed."""
    from ..api import quantize as api

    model = open_model(path, fixed, free, signature)
    second = open_model(other, None, free, other_signature)
    carried = pairs(carry, "--carry")
    if len(second.inputs) > len(model.inputs):  # it was saved with the fixed inputs still free
        second = open_model(other, fixed, free, other_signature)
    if html:
        check_output(html, path, other, *samples)
    arrays = _read_samples(samples, model, carried)
    found = api.compare(model, second, arrays, carry=carried, stateful=stateful, axis=axis)
    print(found.json() if as_json else found)
    if html:
        files.save(html, found.html(f"{other.name} against {path.name}").encode())


def _read_metric(text: str) -> Any:
    path, _, name = text.rpartition(":")
    if not Path(path).is_file():
        raise InputError(f"--metric is {text!r}, but needs a Python file, a colon and a function")
    if name not in (defined := runpy.run_path(path)):
        raise InputError(f"--metric: {path!r} does not define {name!r}")
    return defined[name]


def _read_samples(paths: list[Path], model: Model, carry: dict[str, str]) -> Any:
    """For a single input, every file, and every unnamed array of a .npz file, adds samples."""
    inputs = [x for x in model.inputs if x.name not in carry.values()]
    if len(inputs) != 1:
        return read_inputs(paths, inputs)
    from ..quantizer.calibrate.unpacking import Stacks

    found: list[Array] = []
    for path in paths:
        content = read_arrays(path)
        if not isinstance(content, dict):
            found.append(content)
        elif all(key.startswith("arr_") for key in content):
            found += content.values()
        else:
            found += read_inputs([path], inputs).values()
    return Stacks(found)
