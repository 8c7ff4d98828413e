"""Translates the graph of layer calls that Keras keeps behind its symbolic tensors."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import numpy as np

from ...errors import Error, UnsupportedError
from ...graph import Tensor
from ...ops.activations import hard_sigmoid
from ...ops.builders.shapes import ShapeBuilder
from ...ops.complex_numbers import ARITHMETIC, Complex, any_complex
from ...ops.pytrees import tree_leaves, tree_map
from ...ops.values import Value
from ..problems import UnsupportedFeatures
from . import operations
from .attention import ATTENTION
from .layer_call import KerasCall
from .layers import MASK_PRESERVING, MASK_SETTING
from .masks import mask_of, with_mask
from .merging import MERGING
from .package import Keras, builtin_name, cast, is_builtin, kind_of, nested_tensors, sublayers
from .recurrent import RECURRENT

LAYERS = MASK_PRESERVING | MASK_SETTING | MERGING | ATTENTION | RECURRENT
OPERATORS = operations.OPERATORS

_BY_CLASS = {name.replace("_", ""): function for name, function in OPERATORS.items()}
_TENSORFLOW_LAYERS = ("TFOpLambda", "SlicingOpLambda")


def _is_symbolic(x: Any) -> bool:
    return hasattr(x, "_keras_history")


def _shape(x: Any) -> list[int | None]:
    return [n if isinstance(n, int) else None for n in x.shape]


def _autocast(layer: Any, x: Any) -> Any:
    """A layer rounds a float64 argument to the type that it computes in."""
    if not isinstance(x, Value) or not x.builder.is_float64(x.tensor):
        return x
    return with_mask(cast(x, layer.compute_dtype or "float64", False), mask_of(x))


class Walker:
    """Translates layers into one builder.

    A layer that cannot be translated is recorded in `problems`, and the walk goes on to find the
    others.
    """

    def __init__(self, keras: Keras, problems: UnsupportedFeatures) -> None:
        self.keras, self.problems, self.builder = keras, problems, ShapeBuilder()
        self._anchor = Value(self.builder, Tensor.of(0))

    def nested(self) -> Walker:
        """A walker for the body of a loop."""
        return Walker(self.keras, self.problems)

    def walk(self, inputs: Any, values: Any, outputs: Any) -> Any:
        """The values of symbolic outputs, given those of the symbolic inputs."""
        known = {id(x): v for x, v in zip(tree_leaves(inputs), tree_leaves(values), strict=True)}

        def value(x: Any) -> Any:
            if _is_symbolic(x):
                return known[id(x)]
            if isinstance(x, np.generic):
                return x.item()
            if not hasattr(x, "shape"):
                return x
            if (array := self.keras.array(x)).dtype.kind == "c":
                return Complex(self._anchor.lift(array.real), self._anchor.lift(array.imag))
            return self._anchor.lift(array)

        pending = list(filter(_is_symbolic, tree_leaves(outputs)))
        while pending:
            if id(pending[-1]) in known:
                pending.pop()
                continue
            operation, index, _ = pending[-1]._keras_history
            node = operation._inbound_nodes[index]
            if node.is_input:
                raise UnsupportedError(f"{operation.name!r} is not among the inputs")
            if self.keras.is_legacy:
                arguments = (node.call_args, node.call_kwargs)
            else:
                arguments = (node.arguments.args, node.arguments.kwargs)
            missing = [x for x in tree_leaves(arguments) if _is_symbolic(x) and id(x) not in known]
            pending += reversed(missing)
            if not missing:
                results = self._node(
                    operation, tree_leaves(node.outputs), *tree_map(value, arguments)
                )
                known.update(zip(map(id, tree_leaves(node.outputs)), results, strict=True))
        return tree_map(value, outputs)

    def _node(self, operation: Any, outputs: list[Any], args: Any, kwargs: Any) -> list[Any]:
        try:
            results = tree_leaves(self.call(operation, *args, **kwargs))
            if len(results) != len(outputs):  # another function than the one of the same name
                raise UnsupportedError("")
            pairs = zip(results, outputs, strict=True)
            return [
                y if isinstance(y, Complex) else with_mask(cast(y, kept.dtype, False), mask_of(y))
                for y, kept in pairs
            ]
        except Error as error:
            self.problems.note(f"{type(operation).__name__} {operation.name!r}", error)
        shapes = ([n or 1 for n in _shape(y)] for y in outputs)
        return [self._anchor.lift(Tensor(tuple(shape), "float32")) for shape in shapes]

    def call(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Translate one call of a layer, a model or an operation, and return its outputs."""
        self.builder.scope.append(layer.name)
        try:
            return self._call(layer, *args, **kwargs)
        finally:
            self.builder.scope.pop()

    def _call(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = kind_of(layer)
        if kind in _TENSORFLOW_LAYERS:
            return self._tensorflow(layer, args, kwargs)
        if any_complex((args, kwargs)):
            raise UnsupportedError("it is given complex numbers")
        if not hasattr(layer, "weights"):
            return self._operation(layer, args, kwargs)
        is_graph = kind in ("Functional", "Sequential", "Model")
        if not is_graph and getattr(layer, "autocast", getattr(layer, "_autocast", False)):
            args = tree_map(functools.partial(_autocast, layer), args)
        names = list(inspect.signature(layer.call).parameters)
        arguments = dict(zip(names, args, strict=False)) | kwargs
        x = arguments[names[0]]
        if arguments.get("training"):
            raise UnsupportedError("it is called with training=True")
        given = arguments.get("mask")
        masks = (
            tree_leaves(given) if any(tree_leaves(given)) else list(map(mask_of, tree_leaves(x)))
        )
        if is_graph and getattr(layer, "outputs", None):
            values = [with_mask(v, m) for v, m in zip(tree_leaves(x), masks, strict=False)]
            return self.walk(layer.inputs, values, nested_tensors(layer, "outputs"))
        if kind == "Sequential":
            for inner in layer.layers:
                x = self.call(inner, x)
            return x
        if kind in LAYERS:
            try:
                y = LAYERS[kind](KerasCall(self, layer, arguments, masks), x)
            except AttributeError as error:  # some layers are read through private attributes
                version = self.keras.package.__version__
                raise UnsupportedError(f"it has changed in Keras {version}: {error}") from error
            if not layer.supports_masking:
                return tree_map(lambda output: with_mask(output, None), y)
            return with_mask(y, masks[0]) if kind in MASK_PRESERVING else y
        if kind not in (None, "Lambda"):
            raise UnsupportedError("")
        return self._custom_layer(layer, x, masks, args, kwargs)

    def _custom_layer(self, layer: Any, x: Any, masks: list[Any], args: Any, kwargs: Any) -> Any:
        """Translate a layer or a model whose `call` a user wrote."""
        mask = masks[0] if isinstance(x, Value) else masks if any(masks) else None
        signature = inspect.signature(layer.call)
        given = signature.bind(*args, **kwargs)
        tensors = [
            v for v in given.arguments.values() if isinstance([*tree_leaves(v), 0][0], Value)
        ]
        if "mask" in signature.parameters and (self.keras.is_legacy or len(tensors) == 1):
            given.arguments["mask"] = mask
        y = self.expand(layer, layer.call, *given.args, **given.kwargs)
        outputs = tree_leaves(y)
        if all(map(mask_of, outputs)) or not layer.supports_masking:
            return y
        if kind_of(layer) or not is_builtin(type(layer).compute_mask):
            mask = self.expand(layer, layer.compute_mask, x, mask)
        pairs = zip(outputs, [*tree_leaves(mask), *[None] * len(outputs)], strict=False)
        new = {id(output): with_mask(output, mask_of(output) or own) for output, own in pairs}
        return tree_map(lambda output: new[id(output)], y)

    def expand(self, owner: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a user's function on symbolic tensors, and translate the calls that it makes."""
        inputs, values = [], []

        def symbolic(x: Any) -> Any:
            if not isinstance(x, Value):
                return x
            values.append(x)
            dtype = "float64" if self.builder.is_float64(x.tensor) else x.dtype.name
            inputs.append(self.keras.package.Input(batch_shape=_shape(x), dtype=dtype))
            return inputs[-1]

        args, kwargs = tree_map(symbolic, (args, kwargs))
        calls = [(x, len(x._inbound_nodes)) for x in sublayers(owner)] if owner else []
        held = [
            (v, self.keras.array(v).copy()) for v in getattr(owner, "non_trainable_weights", ())
        ]
        try:
            try:
                outputs = function(*args, **kwargs)
            except Exception as error:
                reason = str(error).strip().partition("\n")[0]
                raise UnsupportedError(f"it fails on symbolic tensors: {reason}") from error
            if changed := [
                (v, old) for v, old in held if self.keras.array(v).tobytes() != old.tobytes()
            ]:
                for variable, old in changed:
                    variable.assign(old)
                raise UnsupportedError("it assigns to its weights; keep such state in an RNN cell")
            return self.walk(inputs, values, outputs)
        finally:
            for layer, count in calls:  # leave no trace in the user's layers
                del layer._inbound_nodes[count:]

    def activate(self, activation: Any, x: Value) -> Value:
        name = builtin_name(activation)
        if name == "hard_sigmoid":
            return hard_sigmoid(x, self.keras.hard_sigmoid_slope)
        if name in operations.ACTIVATIONS:
            return operations.ACTIVATIONS[name](x)
        is_layer = hasattr(activation, "weights")
        y: Value = self.call(activation, x) if is_layer else self.expand(None, activation, x)
        return y

    def _operation(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Translate one of `keras.ops`, which holds its options as attributes."""
        function = _BY_CLASS.get(str(kind_of(operation)).lower())
        wanted = inspect.signature(function).parameters if function else {}
        for name, parameter in inspect.signature(type(operation).__init__).parameters.items():
            option = getattr(operation, name, parameter.default)
            is_usual = name in ("name", "dtype") or np.all(option == parameter.default)
            if option is not parameter.empty and (name in wanted or not is_usual):
                kwargs[name] = option
        return self._function(function, args, kwargs)

    def _tensorflow(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Translate a TensorFlow function.

        Required arguments go by position, and the others by name.
        """
        signature, required, options = inspect.signature(layer.function), list[Any](), {}
        for name, given in signature.bind(*args, **kwargs).arguments.items():
            parameter = signature.parameters[name]
            if parameter.default is parameter.empty:
                required += given if parameter.kind is parameter.VAR_POSITIONAL else [given]
            elif name != "name" and given != parameter.default:
                options[name] = given
        name = str(layer.symbol).rpartition(".")[2]
        if any_complex(required):
            return self._function(ARITHMETIC.get(name), required, options)
        table = OPERATORS | operations.TENSORFLOW
        function = table.get(str(layer.symbol)) or table.get(name)
        return self._function(function, required, options)

    def _function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is None:
            raise UnsupportedError("")
        try:
            return tree_map(
                lambda y: y if isinstance(y, Complex) else with_mask(y, None),
                function(*args, **kwargs),
            )
        except (TypeError, AttributeError) as error:
            raise UnsupportedError("not with these arguments") from error
