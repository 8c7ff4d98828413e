"""Compares a graph with its Keras model on random inputs.

This catches what reading the layers cannot: an option that is newer than our tables, a method that
a subclass replaced, or a `call` that takes another path for symbolic tensors.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...graph import Array, Graph
from ...ops.pytrees import tree_leaves
from ...passes.axes.request import Request
from .. import trials
from .package import Keras, is_builtin, sublayers

# (batch, steps) for the free axes. One is short, as a long input hides a wrong initial state.
_SIZES = ((3, 2), (2, 19))
_TOLERANCE, _TOLERANCE_OF_HALVES = 0.01, 0.05  # of the largest output


def check(
    keras: Keras,
    model: Any,
    graph: Graph,
    prepared: Graph,
    free: Request,
    pack: Callable[[Mapping[str, Array]], Any],
) -> None:
    """Raise if the model is not deterministic, or differs from the prepared graph.

    `pack` arranges arrays, given by name, as the model takes them.
    """
    layers = sublayers(model)
    in_32_bits = all(x.dtype_policy.name in ("float32", "float64") for x in layers)
    tolerance = _TOLERANCE if in_32_bits else _TOLERANCE_OF_HALVES
    examples = [_example(model, graph, *sizes) for sizes in _SIZES]
    answered = None
    for arrays in {tuple(x.shape for x in each.values()): each for each in examples}.values():
        try:
            with restoring_state(keras, model):
                theirs = _call_from_zero_state(keras, model, pack(arrays))
                again = theirs if answered else _call_from_zero_state(keras, model, pack(arrays))
        except Exception:
            continue  # the model needs other lengths or values
        if not all(map(_same, theirs, again)):
            raise UnsupportedError(
                f"model {model.name!r} gives another result each time that it is called: a layer "
                "draws random numbers, or keeps state in its own variables or attributes. Make "
                "that state an input and an output, or the state of a cell in a stateful RNN"
            )
        if wrong := trials.disagreements(prepared, arrays, theirs, tolerance):
            raise UnsupportedError(
                f"model {model.name!r} does not compute output {wrong[0]!r} as cellgate reads it. "
                "The cause may be a custom layer that needs a free length, a stateful layer "
                f"that is called twice, or a change in Keras {keras.package.__version__}"
            )
        answered = arrays
    if answered:
        trials.check_freed(graph, prepared, free, answered, framework(keras, model, pack))


def _same(a: Array, b: Array) -> bool:
    return a.shape == b.shape and np.allclose(a, b, 1e-5, 1e-6, equal_nan=True)


def _example(model: Any, graph: Graph, batch: int, steps: int) -> dict[str, Array]:
    random, arrays = np.random.default_rng(0), {}
    padding = [getattr(x, "mask_value", 0) for x in sublayers(model) if _makes_a_mask(x)]
    for x in graph.inputs:
        shape = [n if isinstance(n, int) else steps if i else batch for i, n in enumerate(x.shape)]
        # Cast to integers these are all 1, which is valid as an id, a length or a mask.
        arrays[x.name] = array = random.uniform(1, 1.99, shape).astype(x.dtype)
        if padding and array.ndim > 1 and array.shape[1] > 1:
            array[0, -1] = padding[0]  # versions of Keras differ in how masks travel
    return arrays


def framework(
    keras: Keras, model: Any, pack: Callable[[Mapping[str, Array]], Any]
) -> trials.Framework:
    """The model as a function from arrays by name to outputs, which leaves its state alone."""

    def run(given: Mapping[str, Array]) -> list[Array]:
        with restoring_state(keras, model):
            return _call_from_zero_state(keras, model, pack(given))

    return run


def _makes_a_mask(layer: Any) -> bool:
    return hasattr(layer, "mask_value") or getattr(layer, "mask_zero", False)


def _states(model: Any) -> list[Any]:
    """The variables of the stateful layers."""
    layers = (x for x in sublayers(model) if hasattr(x, "cell"))
    return [v for x in layers if getattr(x, "stateful", False) for v in tree_leaves(x.states)]


def _call_from_zero_state(keras: Keras, model: Any, inputs: Any) -> list[Array]:
    """The outputs, with stateful layers starting from zero."""
    for variable in _states(model):
        variable.assign(np.zeros_like(keras.array(variable)))
    with warnings.catch_warnings(action="ignore"):
        return list(map(keras.array, tree_leaves(model(inputs, training=False))))


@contextlib.contextmanager
def restoring_state(keras: Keras, model: Any) -> Iterator[None]:
    """Undo what calls write to recurrent state and to a user's layers."""
    own = [layer for layer in sublayers(model) if not is_builtin(type(layer))]
    weights = (v for layer in own for v in layer.non_trainable_weights)
    values = [(v, keras.array(v).copy()) for v in (*_states(model), *weights)]
    attributes = [(vars(layer), dict(vars(layer))) for layer in own]
    try:
        yield
    finally:
        for variable, old in values:
            if not np.array_equal(keras.array(variable), old):
                variable.assign(old)
        for now, before in attributes:
            for name in [name for name, x in now.items() if x is not before.get(name)]:
                if all(map(_is_data, tree_leaves(now[name]))) and not name.startswith("_"):
                    del now[name]
                    now.update({name: before[name]} if name in before else {})


def _is_data(x: Any) -> bool:
    """Whether an attribute is a tensor or a count, as opposed to something that `build` creates."""
    return type(x) in (int, float) or (hasattr(x, "shape") and not hasattr(x, "assign"))
