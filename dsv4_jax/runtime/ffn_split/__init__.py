"""Implements the FFN split, which runs attention and the FFNs on separate devices."""

from dsv4_jax.runtime.ffn_split.worker import FfnSplitWorker

__all__ = ["FfnSplitWorker"]
