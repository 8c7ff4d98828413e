"""The arguments that the translation of a Keras layer receives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

from ...ops.builders.shapes import ShapeBuilder
from ...ops.values import Value
from .package import Keras


class LayerWalker(Protocol):
    """What a translation needs to translate the layers inside its own.

    `walker.Walker` implements it.
    """

    keras: Keras
    builder: ShapeBuilder

    def nested(self) -> LayerWalker: ...
    def call(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any: ...
    def expand(self, owner: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any: ...
    def activate(self, activation: Any, x: Value) -> Value: ...


@dataclass(frozen=True)
class KerasCall:
    """One call of a layer."""

    walker: LayerWalker
    layer: Any
    arguments: dict[str, Any]  # after the first, by name
    masks: list[Value | None]  # for each tensor in the first argument

    @property
    def mask(self) -> Value | None:
        return self.masks[0]

    @property
    def is_legacy(self) -> bool:
        return self.walker.keras.is_legacy

    def weight(self, name: str) -> Any:
        """The layer's variable as an array, or None if it has none."""
        return self.walker.keras.array(getattr(self.layer, name, None))

    def activated(self, x: Value) -> Value:
        """Apply the layer's `activation`."""
        return self.walker.activate(self.layer.activation, x)
