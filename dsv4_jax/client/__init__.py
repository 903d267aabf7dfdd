"""Holds the `dsv4.v1` gRPC service's `dsv4.proto`, and a client that imports no JAX."""

from dsv4_jax.client.client import Client
from dsv4_jax.outputs import ChatOutput

__all__ = ["ChatOutput", "Client"]
