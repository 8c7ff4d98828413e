"""What a model file says about itself, apart from its network."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class Declaration(NamedTuple):
    """An input or output as an ONNX file declares it."""

    name: str
    type: str  # ONNX's name for the element type, such as "float" or "int64"
    shape: tuple[int | str | None, ...] | None  # an axis is a length, a name or unknown


class Header(NamedTuple):
    """The file's metadata and declared interface. A .tflite file fills in only the metadata."""

    metadata: Mapping[str, str]
    properties: Mapping[str, Any] = {}  # the producer and so on, by ONNX Runtime's names
    inputs: tuple[Declaration, ...] = ()
    outputs: tuple[Declaration, ...] = ()
    defaults: tuple[Declaration, ...] = ()  # the inputs that have an initializer
