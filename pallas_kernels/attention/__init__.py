"""Computes attention over listed cache rows, each of which is both key and value."""
