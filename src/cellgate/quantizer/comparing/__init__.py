"""Compares two versions of a model, layer by layer."""

from .measuring import compare
from .result import Comparison

__all__ = ["Comparison", "compare"]
