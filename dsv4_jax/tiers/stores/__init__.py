"""Keeps opaque bytes by key: in host memory, in a directory, or on a Valkey or Redis server."""

from dsv4_jax.tiers.stores.spec import open_store
from dsv4_jax.tiers.stores.store import Store

__all__ = ["Store", "open_store"]
