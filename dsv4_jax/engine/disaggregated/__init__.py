"""Attention and the FFNs on separate devices: a second way to place and order the same layers."""

from dsv4_jax.engine.disaggregated.worker import DisaggregatedWorker

__all__ = ["DisaggregatedWorker"]
