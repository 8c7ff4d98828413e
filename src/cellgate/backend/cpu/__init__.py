"""Kernels for processors, as LLVM IR."""

from .backend import CpuBackend

__all__ = ["CpuBackend"]
