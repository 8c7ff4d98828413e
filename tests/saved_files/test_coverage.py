"""Everything that `save` can write is in some saved file, so that renaming it fails a test.

The format is made from the layers' dataclasses by reflection, and so is the list of what to cover.
"""

import dataclasses
import functools
import inspect
import typing

import numpy as np

import cellgate
from cellgate import Activation, layers
from cellgate.arithmetic.functions import ACTIVATIONS, FUNCTIONS
from cellgate.formats.tflite.record.deserialize import _CALLS, _DTYPES, _KINDS
from cellgate.graph import Graph, dims

from . import generate
from .recording import FILES, names

# Fields of type `str` that name an entry of a table. A `Literal` field needs no line here.
TABLES = {
    (layers.Elementwise, "function"): FUNCTIONS,
    (Activation, "name"): ACTIVATIONS,
    (dims._Call, "function"): _CALLS,
}
# A constant's data is in a buffer of the file.
NOT_SAVED = {"Graph.scopes", "Graph.specializations", "Tensor.data"}

ADVICE = """These can be saved, but no file in tests/saved_files/files has them:

  {missing}

A field counts only where its value is not the default. Add a new @fixture function that uses them
to tests/saved_files/generate.py, run `python -m tests.saved_files.generate`, and commit the two
files that it writes. If you renamed something, undo that or teach the reader the old name: users
have files with it. Never change or delete a file that was released."""


def label(owner, field):
    """The fields that every layer has are covered once, and the others for each kind."""
    shared = issubclass(owner, layers.Layer) and field in layers.Layer.__dataclass_fields__
    return f"{'Layer' if shared else owner.__name__}.{field}"


def parts(hint):
    yield hint
    for argument in typing.get_args(hint):
        yield from parts(argument)


def possible():
    found = {f"kind {kind}" for kind in _KINDS} | {f"dtype {name}" for name in _DTYPES}
    classes = [Graph, *_KINDS.values()]
    for owner in classes:  # the list grows as nested dataclasses are found
        hints = typing.get_type_hints(owner)
        for field in dataclasses.fields(owner):
            name = label(owner, field.name)
            if name in NOT_SAVED:
                continue
            choices = list(TABLES.get((owner, field.name), ()))
            for part in parts(hints[field.name]):
                if typing.get_origin(part) is typing.Literal:
                    choices += typing.get_args(part)
                elif dataclasses.is_dataclass(part) and part not in classes:
                    classes.append(part)
            found |= {name, *(f"{name} = {choice!r}" for choice in choices)}
    return found


def used(value):
    """Yield the labels of all that `value` holds."""
    if isinstance(value, np.dtype):
        yield f"dtype {value.name}"
    elif isinstance(value, tuple):
        for item in value:
            yield from used(item)
    elif dataclasses.is_dataclass(value):
        if isinstance(value, layers.Layer):
            yield f"kind {value.kind}"
        for field in dataclasses.fields(value):
            name, item = label(type(value), field.name), getattr(value, field.name)
            if isinstance(item, np.ndarray) or item != default(type(value), field):
                yield name
            for each in item if isinstance(item, tuple) else (item,):
                if isinstance(each, str | int):
                    yield f"{name} = {each!r}"
            yield from used(item)


@functools.cache
def default(owner, field):
    """Read from `__init__`, since a class that writes its own has its defaults only there."""
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    parameter = inspect.signature(owner).parameters.get(field.name)
    return parameter.default if parameter else field.default


def missing_from(files):
    graphs = tuple(cellgate.load(FILES / f"{name}.tflite").graph for name in files)
    return sorted(possible().difference(used(graphs)))


def test_every_kind_field_and_choice_is_in_a_saved_file():
    missing = missing_from(names())
    assert not missing, ADVICE.format(missing="\n  ".join(missing))


def test_what_a_file_lacks_is_noticed():
    missing = set(missing_from(["version_1"]))
    assert missing >= {
        "kind gru",
        "dtype uint16",
        "Lstm.reverse",
        "Projection.bias",
        "Activation.alpha",
        "Activation.name = 'elu'",
        "Elementwise.function = 'erf'",
        "Conv.padding_rule = 'same'",
        "Symbol.low",
        "Tensor.rounded",
    }
    assert missing.isdisjoint({"kind lstm", "Lstm.cell_clip", "Gate.peephole", "Symbol.usual"})


def test_every_fixture_has_been_written():
    unwritten = sorted(generate.FIXTURES.keys() - names())
    assert not unwritten, "run `python -m tests.saved_files.generate`, and commit the new files"
