"""What several commands take: models, arrays and session options."""

from __future__ import annotations

import io
import json
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from ..api.model import Model, TensorInfo, load
from ..api.session import Session
from ..errors import FileError, InputError
from ..graph import Array

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="A .tflite or .onnx file.")]
Fixed = Annotated[
    list[str] | None, typer.Option(metavar="NAME=VALUE", help="Turn an input into a constant.")
]
Free = Annotated[
    list[str] | None,
    typer.Option(metavar="AXIS", help="steps, batch or both: the model works at other sizes too."),
]
Stateful = Annotated[
    bool | None,
    typer.Option(
        "--stateful/--no-stateful",
        help="Calls, or samples, follow each other as the chunks of a stream.",
        show_default="as the model is meant to be called",
    ),
]
TimeAxis = Annotated[
    int | None, typer.Option("--axis", help="The input's time axis, where that is unclear.")
]
Carry = Annotated[
    list[str] | None,
    typer.Option(metavar="OUTPUT=INPUT", help="Feed an output back to an input, as in a stream."),
]
Signature = Annotated[
    str | None, typer.Option(metavar="KEY", help="Which signature of a .tflite file to use.")
]
Backends = Annotated[
    str | None,
    typer.Option("--backend", help="cpu (the default), cuda, opencl or reference; or a list."),
]
Device = Annotated[str | None, typer.Option(help="A GPU: its number or part of its name.")]
Threads = Annotated[int | None, typer.Option(help="Automatic unless given.")]
Float16 = Annotated[bool, typer.Option("--float16", help="Store float matrices as float16.")]
MatchName = Annotated[
    str | None,
    typer.Option("--match", help="litert or micro: that runtime's bits, faults included."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape", metavar="NAME=1,50,8", help="An input's shape; NAME= is optional for one."
    ),
]


def pairs(texts: Sequence[str] | None, option: str) -> dict[str, str]:
    found = [text.rpartition("=") for text in texts or ()]
    if any(not name for name, _, _ in found):
        raise InputError(f"{option} takes NAME=VALUE")
    return {name: value for name, _, value in found}


def open_model(
    path: Path,
    fixed: Sequence[str] | None,
    free: Sequence[str] | None,
    signature: str | None,
) -> Model:
    try:
        values = {name: json.loads(value) for name, value in pairs(fixed, "--fixed").items()}
    except ValueError:
        raise InputError("--fixed takes a number or a list of numbers, as in sr=16000") from None
    axes: Any = [name for text in free or () for name in text.split(",")]
    return load(path, fixed=values, free=axes, signature=signature)


def open_session(model: Model, backend: str | None, device: str | None, **options: Any) -> Session:
    choice = int(device) if device and device.isdecimal() else device
    names = None if backend is None else backend.split(",")
    return Session(model, backend=names, device=choice, **options)


def parse_shapes(texts: Sequence[str] | None, model: Model) -> dict[str, tuple[int, ...]]:
    names = [x.name for x in model.inputs]
    named = [text if "=" in text or not names else f"{names[0]}={text}" for text in texts or ()]
    shapes = {}
    for name, value in pairs(named, "--shape").items():
        lengths = value.replace(",", " ").replace("x", " ").split()
        if name not in names or not all(n.isdecimal() for n in lengths):
            raise InputError(f"--shape takes NAME=1,50,8 with a name from {names}")
        shapes[name] = tuple(map(int, lengths))
    return shapes


def check_output(path: Path, *sources: Path) -> None:
    """Before any long work: the file can be made, and is none of those that the command reads."""
    if path.is_dir():
        raise FileError(f"cannot write {str(path)!r}: it is a folder, and a file's name is needed")
    if not path.parent.is_dir():
        raise FileError(f"cannot write {str(path)!r}: there is no folder {str(path.parent)!r}")
    if path.is_file() and any(source.exists() and path.samefile(source) for source in sources):
        raise InputError(f"{str(path)!r} is one of the files to read, and would be overwritten")


def read_arrays(path: Path) -> Array | dict[str, Array]:
    """A .npy file's array, or a .npz file's by name."""
    try:
        data = path.read_bytes()
        if not data.startswith((b"\x93NUMPY", b"PK")):
            raise FileError(f"{str(path)!r} is not a .npy or .npz file")
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        return {name: array for name, array in loaded.items() if isinstance(array, np.ndarray)}
    except OSError as error:
        raise FileError(f"cannot read {str(path)!r}: {error.strerror or error}") from None
    except (
        ValueError,
        EOFError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
        tokenize.TokenError,
    ) as error:
        raise FileError(f"cannot read {str(path)!r}: {error}") from None


def read_inputs(paths: Sequence[Path], inputs: Sequence[TensorInfo]) -> dict[str, Array]:
    """An array for each input. A .npz file gives arrays by name; the others fill in, in order."""
    names = [x.name for x in inputs]
    named: dict[str, Array] = {}
    unnamed: list[Array] = []
    for path in paths:
        content = read_arrays(path)
        if not isinstance(content, dict):
            unnamed.append(content)
        elif matches := content.keys() & set(names):
            if twice := matches & named.keys():
                raise InputError(f"input {min(twice)!r} is given twice")
            named |= {name: content[name] for name in matches}
        elif len(content) == 1 or list(content) == [f"arr_{i}" for i in range(len(content))]:
            unnamed += content.values()
        elif len(inputs) == len(fitting := _fitting(content, inputs[0]) if inputs else []) == 1:
            unnamed += fitting
        else:
            held = ", ".join(f"{name!r} {list(array.shape)}" for name, array in content.items())
            raise InputError(f"{str(path)!r} holds {held}, but the inputs are named {names}")
    missing = [name for name in names if name not in named]
    if len(unnamed) != len(missing):
        count = len(named) + len(unnamed)
        given = "1 array was" if count == 1 else f"{count} arrays were"
        raise InputError(f"the inputs are {names}, but {given} given")
    return named | dict(zip(missing, unnamed, strict=True))


def _fitting(arrays: dict[str, Array], x: TensorInfo) -> list[Array]:
    """Those of the input's shape. This tells a data set's inputs from its labels."""
    return [
        array
        for array in arrays.values()
        if array.ndim == len(x.shape)
        and all(n in (None, found) for n, found in zip(x.shape, array.shape, strict=True))
    ]
