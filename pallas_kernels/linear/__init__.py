"""Computes a dense projection."""
