"""Kernels for GPUs, as OpenCL C. Only `devices`, `runtime` and `plan` need PyOpenCL."""

from .backend import OpenclBackend

__all__ = ["OpenclBackend"]
