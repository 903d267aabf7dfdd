"""Safetensors or Orbax in, packed parameters on the device out."""

from dsv4_jax.checkpoint.checkpoint import Checkpoint
from dsv4_jax.checkpoint.conversion import convert
from dsv4_jax.checkpoint.engram import EngramTables
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.hashing import fingerprint
from dsv4_jax.checkpoint.layout import released_tensors
from dsv4_jax.checkpoint.loader import ExpertSink
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.checkpoint.shards import by_device
from dsv4_jax.checkpoint.update import stage_tables, stage_update
from dsv4_jax.checkpoint.writer import write_checkpoint

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "EngramTables",
    "ExpertSink",
    "by_device",
    "convert",
    "fingerprint",
    "open_checkpoint",
    "released_tensors",
    "stage_tables",
    "stage_update",
    "write_checkpoint",
]
