"""Provides ops for sparse-attention MoE models, each as a plain JAX reference and as kernels."""
