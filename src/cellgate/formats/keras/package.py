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


def builtin_class(layer: Any) -> type:
    return next(filter(is_builtin, type(layer).__mro__))


def kind_of(layer: Any) -> str | None:
    """The name of the Keras class that a layer computes as; None if it has a `call` of its own."""
    caller = next(kind for kind in type(layer).__mro__ if "call" in vars(kind))
    return builtin_class(layer).__name__ if is_builtin(caller) else None


class Keras:
    """The package that a model was made with."""

    def __init__(self, model: Any) -> None:
        self.package = importlib.import_module(builtin_class(model).__module__.partition(".")[0])
        self.is_legacy = not hasattr(self.package, "ops")

    def array(self, weight: Any) -> Any:
        """A variable's or tensor's values. 16-bit floats become float32, and None stays."""
        if weight is None:
            return None
        array: Array = np.asarray(
            weight if self.is_legacy else self.package.ops.convert_to_numpy(weight)
        )
        return array if array.dtype == float else array.astype(dtype_of(array.dtype), copy=False)


def type_name(dtype: Any) -> str:
    return str(getattr(dtype, "name", dtype))


def dtype_of(dtype: Any) -> np.dtype[Any]:
    name = type_name(dtype)
    return np.dtype("float32" if "float" in name else name)


def structure(model: Any, side: str) -> Any:
    """A functional model's "inputs" or "outputs", nested as it takes or returns them."""
    kept = (getattr(model, name, None) for name in (f"_{side}_struct", f"_nested_{side}"))
    tree = next((tree for tree in kept if tree is not None), getattr(model, side))
    return tree[0] if isinstance(tree, list) and len(tree) == 1 else tree


def cast(x: Value, dtype: Any, explicit: bool = True) -> Value:
    """x in one of Keras's types. A cast that the model asks for is `explicit`."""
    typed = x.builder.typed_cast if explicit else x.builder.typed_result
    return x.lift(typed(x.cast(dtype_of(dtype)).tensor, type_name(dtype)))
