"""Checks that the hub's cache has room for the files that are still to be fetched."""

from dataclasses import replace

import jax.numpy as jnp

from dsv4_jax.checkpoint.checkpoint import Checkpoint
from dsv4_jax.config.sizes import format_size
from dsv4_jax.model.model import REFERENCE, Model
from dsv4_jax.runtime.fit.room import Room
from dsv4_jax.runtime.fit.weights import Weights, table_bytes


def check_disk(checkpoint: Checkpoint, model: Model, room: Room) -> None:
    """Raises ValueError unless the disk holds the rest of the download."""
    if (needed := download_bytes(checkpoint, model)) > room.disk:
        raise ValueError(
            f"{format_size(needed)} of {checkpoint.repo} are still to be fetched, and the disk "
            f"that holds {checkpoint.folder} has {format_size(room.disk)} free. Free "
            f"{format_size(needed - room.disk)} more, or set HF_HOME to a folder on a larger disk."
        )


def download_bytes(checkpoint: Checkpoint, model: Model) -> int:
    """Estimates the size of the files that the checkpoint needs, less those that are cached."""
    if not (missing := checkpoint.files_to_fetch()):
        return 0
    if checkpoint.manifest:
        return sum(checkpoint.manifest.files[name].bytes for name in missing)
    assert checkpoint.folder
    packed = replace(model, dtype=jnp.bfloat16, backend=REFERENCE)  # as large as in the files
    weights = Weights.of(packed, checkpoint.expected_storages(packed.dtype)).whole
    cached = sum(file.stat().st_size for file in checkpoint.folder.glob("*.safetensors"))
    return max(0, weights + table_bytes(model.config) - cached)
