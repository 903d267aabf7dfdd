"""Computes an exact top-k under one total order."""
