"""Holds the code that the Mosaic GPU kernels share. Importing it needs JAX 0.11.2 or later."""
