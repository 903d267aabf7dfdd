"""Safetensors or Orbax in, packed parameters on the device out."""

from dsv4_jax.checkpoint.checkpoint import Checkpoint
from dsv4_jax.checkpoint.converted.conversion import convert
from dsv4_jax.checkpoint.engram import EngramTables
from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.hashing import fingerprint
from dsv4_jax.checkpoint.loading.loader import ExpertSink
from dsv4_jax.checkpoint.loading.shards import by_device
from dsv4_jax.checkpoint.opening import open_checkpoint
from dsv4_jax.checkpoint.update import stage_tables, stage_update
from dsv4_jax.checkpoint.writer import write_checkpoint
from dsv4_jax.families.tensors import released_tensors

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
