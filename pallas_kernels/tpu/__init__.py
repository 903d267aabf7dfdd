"""Holds the building blocks that the TPU kernels share."""
