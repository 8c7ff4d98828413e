"""Reads PyTorch modules."""

from .reader import read
from .tracer import OPERATORS

__all__ = ["OPERATORS", "read"]
