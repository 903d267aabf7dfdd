"""Benchmarks the kernels against their CUDA peers, and the whole model."""
