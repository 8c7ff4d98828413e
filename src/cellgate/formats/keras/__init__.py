"""Reads Keras 3 and tf-keras models. It imports neither package, but finds it from the model."""

from .reader import read
from .walker import LAYERS, OPERATORS

__all__ = ["LAYERS", "OPERATORS", "read"]
