"""The registry of operators. The signature of a translation declares what its operator takes.

A translation that needs the builder takes it first. The other positional parameters are the
operator's inputs, which are optional where they have a default. Each arrives as its annotation
says: a `Value` for arithmetic, a `Tensor` or a `TensorList`. The keyword-only parameters are the
attributes, by ONNX's names. Attributes that several operators share are the fields of a dataclass,
which arrives as `options`. Any other attribute is refused.
"""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from ...errors import ModelError, UnsupportedError
from ...graph import Tensor
from ...ops.builders.shapes import ShapeBuilder
from ...ops.control_flow.trip import TensorList
from ...ops.values import Value
from .protos import AttributeProto, text

Operand: TypeAlias = Tensor | TensorList
Ints: TypeAlias = Sequence[int]
Floats: TypeAlias = Sequence[float]
Texts: TypeAlias = Sequence[str]

# By a parameter's annotation: the attribute's type, and its value.
_ATTRIBUTES: dict[str, tuple[int, Callable[[AttributeProto], Any]]] = {
    "int": (AttributeProto.INT, lambda a: a.i),
    "bool": (AttributeProto.INT, lambda a: bool(a.i)),
    "float": (AttributeProto.FLOAT, lambda a: a.f),
    "str": (AttributeProto.STRING, lambda a: text(a.s)),
    "Ints": (AttributeProto.INTS, lambda a: tuple(a.ints)),
    "Floats": (AttributeProto.FLOATS, lambda a: tuple(a.floats)),
    "Texts": (AttributeProto.STRINGS, lambda a: tuple(map(text, a.strings))),
    "TensorProto": (AttributeProto.TENSOR, lambda a: a.t),
    "GraphProto": (AttributeProto.GRAPH, lambda a: a.g),
}

Function = TypeVar("Function", bound=Callable[..., Any])
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Translator:
    """A translation, and what its signature declares."""

    function: Callable[..., Any]
    takes_builder: bool
    inputs: tuple[inspect.Parameter, ...]
    attributes: dict[str, inspect.Parameter]
    shared: type | None  # the class of `options`

    def __call__(
        self, b: ShapeBuilder, inputs: Sequence[Operand | None], **options: Any
    ) -> list[Operand]:
        """Add the layers for one node, and return its outputs."""
        arguments = self._arguments(b, list(inputs))
        result = self.function(*[b] * self.takes_builder, *arguments, **options)
        outputs = result if isinstance(result, tuple) else (result,)
        return [y.tensor if isinstance(y, Value) else y for y in outputs]

    def _arguments(self, b: ShapeBuilder, inputs: list[Operand | None]) -> list[Any]:
        while inputs and inputs[-1] is None:
            inputs.pop()
        parameters = list(self.inputs)
        if parameters and parameters[-1].kind is inspect.Parameter.VAR_POSITIONAL:
            repeated = parameters.pop()
            parameters += [repeated] * (len(inputs) - len(parameters))
        if len(inputs) > len(parameters):
            raise ModelError(f"it has {len(inputs)} inputs, but takes {len(parameters)} at most")
        return [_argument(b, *pair) for pair in itertools.zip_longest(parameters, inputs)]

    def options(self, attributes: Mapping[str, AttributeProto]) -> dict[str, Any]:
        """A node's attributes as keyword arguments, checked against the signature."""
        found = {}
        for name, attribute in attributes.items():
            if name not in self.attributes:
                raise UnsupportedError(f"attribute {name!r} is not supported")
            kind, value = _ATTRIBUTES[self.attributes[name].annotation.removesuffix(" | None")]
            if attribute.type != kind:
                raise ModelError(f"attribute {name!r} has the wrong type")
            found[name] = value(attribute)
        for name, parameter in self.attributes.items():
            if name not in found and parameter.default is parameter.empty:
                raise ModelError(f"attribute {name!r} is missing")
        if self.shared:
            fields = found.keys() & {field.name for field in dataclasses.fields(self.shared)}
            found["options"] = self.shared(**{name: found.pop(name) for name in fields})
        return found


def _argument(b: ShapeBuilder, parameter: inspect.Parameter, x: Operand | None) -> Any:
    """An input in the form that its parameter's annotation asks for."""
    kinds = parameter.annotation.split(" | ")
    if x is None and "None" not in kinds:
        raise ModelError(f"input {parameter.name!r} is missing")
    if isinstance(x, Tensor) and "Value" in kinds:
        return Value(b, x)
    if x is None or type(x).__name__ in kinds or "Operand" in kinds:
        return x
    kind = "tensor" if isinstance(x, Tensor) else "sequence"
    raise ModelError(f"input {parameter.name!r} cannot be a {kind}")


REGISTRY: dict[str, Translator] = {}


def operator(name: str, shared: type | None = None) -> Callable[[Function], Function]:
    """Register a translation. Outside the default domain, the name is `domain.Operator`."""

    def enter(translate: Function) -> Function:
        parameters = list(inspect.signature(translate).parameters.values())
        takes_builder = parameters[0].annotation == "OnnxBuilder"
        parameters = parameters[takes_builder:]
        inputs = tuple(p for p in parameters if p.kind < p.KEYWORD_ONLY)
        attributes = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
        if shared:
            del attributes["options"]
            attributes |= inspect.signature(shared).parameters
        REGISTRY[name] = Translator(translate, takes_builder, inputs, attributes, shared)
        return translate

    return enter


def only_tensors(values: Sequence[Operand], role: str) -> list[Tensor]:
    tensors = [x for x in values if isinstance(x, Tensor)]
    if len(tensors) != len(values):
        raise UnsupportedError(f"{role} is a sequence, not a tensor")
    return tensors


def choice(name: str, value: str, known: Mapping[str, T]) -> T:
    """Look up the value of a string attribute, and refuse one that is not `known`."""
    if value not in known:
        raise UnsupportedError(f"{name} is {value!r}, but needs to be one of {', '.join(known)}")
    return known[value]
