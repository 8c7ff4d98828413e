"""The entry point: from a Keras model to a graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ... import passes
from ...errors import InputError, UnsupportedError
from ...graph import Array, Graph
from ...ops.complex_numbers import any_complex
from ...ops.pytrees import tree_leaves, tree_map
from ...ops.values import Value
from ...passes.axes.request import NOTHING, Request
from .. import squeezes
from ..problems import UnsupportedFeatures
from .package import Keras, dtype_of, is_builtin, nested_tensors, type_name
from .verification import check, framework, restoring_state
from .walker import Walker


@dataclass(frozen=True)
class _Input:
    name: str
    shape: tuple[int | None, ...]
    dtype: str  # Keras's name for it


def read(model: Any, free: Request = NOTHING) -> Graph:
    """The prepared graph for inference. Stateful layers start from zero, whatever they hold now."""
    if not any(is_builtin(kind) and kind.__name__ == "Model" for kind in type(model).__mro__):
        raise InputError(f"a Keras model is needed, not {type(model).__name__}")
    keras = Keras(model)
    inputs = _inputs(keras, model)
    try:
        graph, declared = _graph(keras, model, inputs, "batch"), True
    except UnsupportedError:  # a user's `call` may need the batch as a number
        graph, declared = _graph(keras, model, inputs, 1), False
    prepared = passes.prepare(graph, free, file=declared)
    check(keras, model, graph, prepared, free, _input_packer(inputs))
    return dataclasses.replace(prepared, scopes=graph.scopes)


def _inputs(keras: Keras, model: Any) -> Any:
    """Descriptions of the model's inputs, nested as it takes them."""
    if getattr(model, "inputs", None):

        def declared(x: Any) -> _Input:
            if "string" in str(x.dtype) or getattr(x, "ragged", False):
                raise UnsupportedError(
                    f"input {x.name!r} is text or ragged, not an array of numbers"
                )
            return _Input(x._keras_history[0].name, tuple(x.shape), type_name(x.dtype))

        return tree_map(declared, nested_tensors(model, "inputs"))
    # A subclassed model knows only what it was first called with; Keras 3 forgets the types.
    if keras.is_legacy:
        first = model.save_spec() and model.save_spec()[0][0]
    else:
        first = next(iter((model._build_shapes_dict or {}).values()), None)
    if first is None:
        raise InputError(
            f"model {model.name!r} has no input shapes yet: call it on an example first"
        )
    names = (f"input_{i}" for i in range(len(tree_leaves(first))))

    def described(tree: Any) -> Any:
        if isinstance(tree, dict):
            return {key: described(tree[key]) for key in sorted(tree)}
        if isinstance(tree, list | tuple) and not isinstance(tree[0], int | None):
            return list(map(described, tree))
        shape, dtype = (tree.shape, tree.dtype) if keras.is_legacy else (tree, "float32")
        return _Input(next(names), (None, *tuple(shape)[1:]), type_name(dtype))

    return described(first)


def _graph(keras: Keras, model: Any, inputs: Any, batch: str | int) -> Graph:
    problems = UnsupportedFeatures()
    walker = Walker(keras, problems)
    builder, values = walker.builder, {}
    for x in tree_leaves(inputs):
        shape = (x.shape[0] or batch, *x.shape[1:])
        declared = builder.input(x.name, shape, dtype_of(x.dtype))
        values[x.name] = Value(builder, builder.typed_input(declared, x.dtype))
    try:
        with restoring_state(keras, model):
            result = walker.call(model, tree_map(lambda x: values[x.name], inputs))
    except UnsupportedError as error:
        problems.note(f"{type(model).__name__} {model.name!r}", error)
    if problems:
        raise UnsupportedError(problems.report(f"model {model.name!r}"))
    outputs = tree_leaves(result)
    if any_complex(outputs):
        raise UnsupportedError(f"model {model.name!r} returns complex numbers: return their parts")
    names = sorted(result) if isinstance(result, dict) else getattr(model, "output_names", None)
    if len(set(names or ())) != len(outputs):
        names = [f"output_{i}" for i in range(len(outputs))]
    graph = builder.graph([y.tensor for y in outputs], list(names or ()))
    graph = squeezes.guarded(
        graph, builder.squeezed, framework(keras, model, _input_packer(inputs))
    )
    return dataclasses.replace(graph, scopes=tuple(builder.scopes))


def _input_packer(inputs: Any) -> Callable[[Mapping[str, Array]], Any]:
    """A function that arranges arrays, given by name, as the model takes them."""
    return lambda arrays: tree_map(lambda x: arrays[x.name], inputs)
