"""Kernels for NVIDIA GPUs from Ampere on: tensor-core GEMMs and a persistent recurrent kernel."""
