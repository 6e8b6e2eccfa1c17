"""Triton kernels for NVIDIA GPUs. Only `matrix` can be imported where Triton is missing."""
