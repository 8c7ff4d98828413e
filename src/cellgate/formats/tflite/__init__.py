"""Reads and writes .tflite files."""

from .reader import TRANSLATIONS, read

OPERATORS = tuple(sorted(TRANSLATIONS))

__all__ = ["OPERATORS", "read"]
