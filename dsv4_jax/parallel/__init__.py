"""Defines the mesh, what is sharded over it, and how shards combine their results."""
