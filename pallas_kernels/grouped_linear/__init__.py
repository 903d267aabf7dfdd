"""Computes a block-diagonal projection, in which each group of channels has its own matrix."""
