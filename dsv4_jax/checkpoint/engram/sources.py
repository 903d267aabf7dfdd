"""Makes Engram's tables from a release, a converted folder, an update or a seed."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from dsv4_jax.checkpoint.dummy import fp8_codes, fp8_exponent
from dsv4_jax.checkpoint.engram.tables import TOKEN_MAP, EngramTables
from dsv4_jax.checkpoint.files import read_header
from dsv4_jax.checkpoint.inventory import Inventory, check_type
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.families.tensors.deepseek_names import table_names, table_tensors
from dsv4_jax.families.tensors.dtypes import DTYPES

_DUMMY_BYTES = 128 << 20  # far more than a processor's caches hold


def checked_tables(
    config: ModelConfig, inventory: Inventory, token_map: np.ndarray
) -> EngramTables:
    """Maps a release's tables into memory, after checking their types and numbers of rows."""
    names = table_names(config)
    tables = EngramTables(config, _mapped(config, inventory, names) | {TOKEN_MAP: token_map})
    for (name, _), needed in zip(names, tables.addresses.table_rows, strict=True):
        if (rows := inventory[name].shape[0]) < needed:
            raise inventory[name].error(
                f"has {rows:,} rows, but engram_vocab_size and the heads call for {needed:,}"
            )
    return tables


def stored_tables(config: ModelConfig, file: Path) -> EngramTables:
    """Maps a converted folder's file of `EngramTables.arrays`, which its manifest vouches for."""
    return EngramTables(config, {tensor.name: tensor.mapped() for tensor in read_header(file)})


def updated_tables(tables: EngramTables, inventory: Inventory) -> EngramTables:
    """Returns `tables` with those that `inventory` holds replaced."""
    config = tables.config
    replaced = [pair for pair in table_names(config) if inventory.tensors.keys() & pair]
    if not replaced:
        return tables
    return EngramTables(config, {**tables.arrays, **_mapped(config, inventory, replaced)})


def dummy_tables(config: ModelConfig, seed: int) -> EngramTables:
    """Makes one short random table that all layers share. Row numbers wrap around in it."""
    engram, names = config.engram, table_names(config)
    assert engram
    rows = min(max(engram.table_rows), _DUMMY_BYTES // engram.head_dim)
    size, groups = rows * engram.head_dim, table_tensors(config)[names[0][1]].shape[1]
    bits = np.random.default_rng(seed % 2**64).integers(2**32, size=-(-size // 4), dtype=np.uint32)
    codes = fp8_codes(bits).view(DTYPES["F8_E4M3"])[:size].reshape(rows, -1)
    scales = np.full((rows, groups), 2.0 ** fp8_exponent(1), DTYPES["F8_E8M0"])
    arrays = {name: x for pair in names for name, x in zip(pair, (codes, scales), strict=True)}
    token_map = np.arange(config.vocab_size, dtype=np.int64) % engram.compressed_vocab_size
    return EngramTables(config, arrays | {TOKEN_MAP: token_map})


def _mapped(
    config: ModelConfig, inventory: Inventory, pairs: Iterable[tuple[str, str]]
) -> dict[str, np.ndarray]:
    expected, names = table_tensors(config), [name for pair in pairs for name in pair]
    for name in names:
        check_type(inventory[name], [expected[name].dtype], expected[name].shape)
    return {name: inventory[name].mapped() for name in names}
