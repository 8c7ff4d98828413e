"""Kernels for GPUs, as OpenCL C. PyOpenCL is imported only when a backend is made."""

from .backend import OpenclBackend

__all__ = ["OpenclBackend"]
