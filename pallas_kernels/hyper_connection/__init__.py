"""Reads from and writes to the residual streams of hyper-connections."""
