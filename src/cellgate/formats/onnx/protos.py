"""ONNX's protobuf messages, without the rest of the `onnx` package.

Importing the package also imports `ml_dtypes`, and takes many times longer than reading a small
model does. So only its generated schema module is run here. Protobuf keeps one class for each
message, so these are the package's own classes, whichever of the two is imported first.
"""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import PathFinder
from types import ModuleType
from typing import TYPE_CHECKING

from ...errors import needing_package

__all__ = [
    "AttributeProto", "FunctionProto", "GraphProto", "ModelProto", "NodeProto",
    "OperatorSetIdProto", "TensorProto", "TensorShapeProto", "ValueInfoProto",
]  # fmt: skip

_SCHEMA = "onnx.onnx_ml_pb2"


def _schema() -> ModuleType:
    package = None if "onnx" in sys.modules else importlib.util.find_spec("onnx")
    spec = package and PathFinder.find_spec(_SCHEMA, package.submodule_search_locations)
    if not spec or not spec.loader:
        with needing_package("onnx"):
            return importlib.import_module(_SCHEMA)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        OperatorSetIdProto,
        TensorProto,
        TensorShapeProto,
        ValueInfoProto,
    )
else:
    _messages = vars(_schema())
    globals().update({name: _messages[name] for name in __all__})


def text(value: str | bytes) -> str:
    """A string field, which protobuf gives as bytes if it is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")
