"""What the reader needs from Keras itself, in a form that serves Keras 3 and tf-keras alike."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from ...graph import Array
from ...ops.values import Value


def is_builtin(thing: Any) -> bool:
    """Whether a class or function is Keras's own."""
    return str(getattr(thing, "__module__", "")).partition(".")[0] in ("keras", "tf_keras")


def builtin_name(function: Any) -> str:
    """The name of one of Keras's own functions, or "" for a user's."""
    return getattr(function, "__name__", "") if is_builtin(function) else ""


def sublayers(layer: Any) -> list[Any]:
    """The layer and all the layers inside it. Keras has no public name for this."""
    return list(layer._flatten_layers())


def builtin_class(layer: Any) -> type:
    """The nearest of Keras's own classes that the layer derives from."""
    return next(filter(is_builtin, type(layer).__mro__))


def kind_of(layer: Any) -> str | None:
    """The name of the Keras class whose `call` the layer runs, or None for a user's `call`."""
    caller = next(kind for kind in type(layer).__mro__ if "call" in vars(kind))
    return builtin_class(layer).__name__ if is_builtin(caller) else None


class Keras:
    """The package that a model was made with."""

    def __init__(self, model: Any) -> None:
        self.package = importlib.import_module(builtin_class(model).__module__.partition(".")[0])
        self.is_legacy = not hasattr(self.package, "ops")  # tf-keras
        self.hard_sigmoid_slope = 0.2 if self.is_legacy else 1 / 6

    def array(self, weight: Any) -> Any:
        """The values of a variable or a tensor, with 16-bit floats as float32. None gives None."""
        if weight is None:
            return None
        array: Array = np.asarray(
            weight if self.is_legacy else self.package.ops.convert_to_numpy(weight)
        )
        return array if array.dtype == float else array.astype(dtype_of(array.dtype), copy=False)


def type_name(dtype: Any) -> str:
    return str(getattr(dtype, "name", dtype))


def dtype_of(dtype: Any) -> np.dtype[Any]:
    """The graph's type for one of Keras's. Every float is float32."""
    name = type_name(dtype)
    return np.dtype("float32" if "float" in name else name)


def nested_tensors(model: Any, side: str) -> Any:
    """A functional model's "inputs" or "outputs", nested as it takes or returns them."""
    kept = (getattr(model, name, None) for name in (f"_{side}_struct", f"_nested_{side}"))
    tree = next((tree for tree in kept if tree is not None), getattr(model, side))
    return tree[0] if isinstance(tree, list) and len(tree) == 1 else tree


def cast(x: Value, dtype: Any, explicit: bool = True) -> Value:
    """Cast x to one of Keras's types. A cast is `explicit` if the model's code asks for it."""
    typed = x.builder.typed_cast if explicit else x.builder.typed_result
    return x.lift(typed(x.cast(dtype_of(dtype)).tensor, type_name(dtype)))
