"""Convolutions: `conv` on the matrix product, and the kernels that are faster for special cases."""
