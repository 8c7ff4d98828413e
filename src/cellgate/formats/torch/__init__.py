"""Reads PyTorch modules."""

from . import versions  # first, since it refuses a PyTorch that is too old
from .operators import OPERATORS
from .reader import read

__all__ = ["OPERATORS", "read", "versions"]
