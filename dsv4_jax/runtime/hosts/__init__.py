"""Coordinates the processes that hold the mesh: a single one, or a leader and its followers."""

from dsv4_jax.runtime.hosts.follower import follow
from dsv4_jax.runtime.hosts.leader import Leader
from dsv4_jax.runtime.hosts.single import Hosts

__all__ = ["Hosts", "Leader", "follow"]
