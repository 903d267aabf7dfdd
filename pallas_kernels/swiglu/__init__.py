"""Computes the clamped SwiGLU activation."""
