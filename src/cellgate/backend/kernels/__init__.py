"""Kernels that are written once, for every backend that generates code."""
