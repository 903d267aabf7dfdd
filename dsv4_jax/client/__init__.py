"""The `dsv4.v1` gRPC service: `dsv4.proto`, its stubs, and a client that does not import JAX."""

from dsv4_jax.client.client import Client
from dsv4_jax.outputs import ChatOutput

__all__ = ["ChatOutput", "Client"]
