"""Attention and the FFNs on separate devices: a second way to place and order the same layers."""

from dsv4_jax.runtime.ffn_split.worker import FfnSplitWorker

__all__ = ["FfnSplitWorker"]
