"""Reads Keras 3 and tf-keras models. It imports neither: a model brings its own."""

from .reader import read
from .walker import LAYERS, OPERATORS

__all__ = ["LAYERS", "OPERATORS", "read"]
