"""Computes RMS and layer normalisation."""
