"""Turns any checkpoint into a self-contained folder of packed parameters."""

import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp

from dsv4_jax.checkpoint.checkpoint import Checkpoint
from dsv4_jax.checkpoint.converted.manifest import DRAFT_FILE, ENGRAM_FILE, write_manifest
from dsv4_jax.checkpoint.converted.packed_params import save_params
from dsv4_jax.checkpoint.files import CONFIG_FILE, TEXT_FILES, TOKENIZER_FILE
from dsv4_jax.checkpoint.loading.pieces import host_device
from dsv4_jax.checkpoint.writer import new_folder, write_json, write_safetensors
from dsv4_jax.families.registry import naming_of


def convert(
    source: Checkpoint, output: str | os.PathLike[str], *, tokenizer: Path | None = None
) -> None:
    """Writes `source` as the converted folder `output`, which appears whole or not at all.

    `tokenizer` is a file to replace the source's own.
    """
    with new_folder(output) as folder:
        _write(source, folder, tokenizer)


def _write(source: Checkpoint, folder: Path, tokenizer: Path | None) -> None:
    write_json(folder / CONFIG_FILE, source.config_json)
    for name in TEXT_FILES:
        if source.folder and (source.folder / name).exists():
            shutil.copyfile(source.folder / name, folder / name)
    if tokenizer:
        shutil.copyfile(tokenizer, folder / TOKENIZER_FILE)
    if tables := source.engram_tables(str(tokenizer) if tokenizer else None):
        # Copied from their files: pages that are read through a map count as the process's memory.
        stored = {tensor.name: tensor for tensor in source.engram_tensors()}
        write_safetensors(folder / ENGRAM_FILE, {**tables.arrays, **stored})
    if drafts := source.draft_tensors():
        # A head that is stored as a further layer follows the last one that is kept.
        prefixes = source.naming.draft, naming_of(source.config.backbone).draft
        write_safetensors(folder / DRAFT_FILE, {x.name.replace(*prefixes, 1): x for x in drafts})
    # Dummy weights are made where a load would make them, since devices may round differently.
    (device,) = {host_device()} if source.dummy_seed is None else jax.device_put(0).devices()
    storages = source.storages(jnp.float32)  # float32, so that nothing is rounded
    save_params(folder, source.config.backbone, storages, source.sources(), device)
    write_manifest(folder, source.config.backbone, storages)
