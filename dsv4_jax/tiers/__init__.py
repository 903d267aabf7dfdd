"""Keeps cached pages beyond the device: in host memory, a directory, or Valkey."""

from dsv4_jax.tiers.tier import Tier
from dsv4_jax.tiers.transfers import Fetched, Tiers

__all__ = ["Fetched", "Tier", "Tiers"]
