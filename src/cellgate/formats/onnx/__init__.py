"""Reads ONNX models."""

from .reader import OPERATORS, read

__all__ = ["OPERATORS", "read"]
