"""Describes each pool once. Allocation, budgeting and the step all read this description."""

import math
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from dsv4_jax.cache.pages import PAGE_TOKENS, Lifetime
from dsv4_jax.config.layers import (
    EVERY_TOKEN,
    Compression,
    GroupedQuery,
    Keys,
    Makes,
    ModelConfig,
    Mtp,
)
from dsv4_jax.parallel import sharding
from pallas_kernels.compress.reference import ring_rows
from pallas_kernels.formats.rows import Float32Rows, PagedRows, RowFormat
from pallas_kernels.formats.tpu import LANES, LinedRows, Lines
from pallas_kernels.formats.weights import Index

Pools = dict[str, Array]  # by name: [layers, units, rows a unit, words a row]


class PageTables(struct.PyTreeNode):
    """Maps page index p of each slot to the page that holds positions [128p, 128p + 128).

    Unused indices are not read. Every context shard has the whole tables.
    """

    entries: Array  # [slots, pages a sequence] int32
    window: Array  # [slots, pages a sequence] int32


@dataclass(frozen=True)
class PoolSpec:
    """Describes one pool: its layers, its rows' format, and its unit (a page or a slot's ring)."""

    layers: int
    rows: int  # in one unit
    format: RowFormat
    lifetime: Lifetime
    lines: Lines | None = None  # how a TPU holds a unit of packed rows
    by_heads: bool = False  # tensor parallelism deals out the KV heads of each row
    replicated: bool = False  # every context shard holds all of these entries

    def in_lines(self) -> Self:
        """Returns this spec in the TPU's memory layout. A pool of float32 rows is unchanged."""
        packed = not isinstance(self.format, Float32Rows)
        return replace(self, lines=Lines(self.rows, self.format.words)) if packed else self

    def shape(self, units: int) -> tuple[int, int, int, int]:
        unit = (self.lines.count, LANES) if self.lines else (self.rows, self.format.words)
        return self.layers, units, *unit

    def paged(self, pool: Array, layer: Index, table: Array) -> PagedRows:
        """Returns a view of one layer of `pool`, addressed through the page table `table`."""
        fields = pool, layer, table, self.format
        return LinedRows(*fields, self.lines) if self.lines else PagedRows(*fields)

    @property
    def striped(self) -> bool:
        """Returns whether each page lies on one context shard, and not on all."""
        return self.lifetime is Lifetime.ENTRIES and not self.replicated

    @property
    def sharding(self) -> PartitionSpec:
        if self.by_heads:
            return sharding.POOL_BY_HEADS
        return sharding.STRIPED_POOL if self.striped else sharding.REPLICA_POOL

    @property
    def unit_bytes(self) -> int:
        return math.prod(self.shape(1)) * jnp.dtype(self.format.dtype).itemsize


WINDOW = "window"
DRAFT = "draft."  # prefixes the names of a draft head's pools
DRAFT_INPUTS = DRAFT + "inputs"  # MTP's input streams, which have only tails and overlaps pools


def entries_pool(compression: Compression) -> str:
    return f"{compression.name}.entries"


def keys_pool(compression: Compression) -> str:
    return f"{compression.name}.keys"


def tails_pool(pool: str) -> str:
    """Names the pool of compressor tails: the raw rows that will make the next row of `pool`."""
    return f"{pool}.tails"


def overlaps_pool(pool: str) -> str:
    """Names the pool of raw rows at a page's end that also feed the next page's first row."""
    return f"{pool}.overlaps"


def is_replicated(compression: Compression) -> bool:
    """Returns whether every context shard keeps all the entries: each is read, and they are few."""
    return not compression.selection and compression.ratio == PAGE_TOKENS


def describe_pools(config: ModelConfig, dtype: DTypeLike, tensor: int = 1) -> dict[str, PoolSpec]:
    """Returns the pools of a model with `dtype` activations. Only float32 leaves rows unpacked.

    Rows are those that one of `tensor` shards holds.
    """

    def stored(packed: RowFormat) -> RowFormat:
        return Float32Rows(packed.width) if dtype == jnp.float32 else packed

    specs, formats = {}, config.formats
    if config.window:
        rows = stored(formats.window)
        specs[WINDOW] = PoolSpec(len(config.layers), PAGE_TOKENS, rows, Lifetime.WINDOW)
    for compression in config.compressions:
        entries = len(config.makers(compression, Makes.ENTRIES)), stored(formats.entries)
        specs |= _compressed_pools(entries_pool(compression), compression, *entries, pooled=True)
        if selection := compression.selection:
            keys = len(config.makers(compression, Makes.KEYS)), stored(formats.keys)
            pooled = selection.keys is Keys.POOLED
            specs |= _compressed_pools(keys_pool(compression), compression, *keys, pooled=pooled)
    if isinstance(config.attention, GroupedQuery):
        name, rows = entries_pool(EVERY_TOKEN), stored(formats.entries)
        share = replace(rows, width=rows.width // tensor)
        specs[name] = replace(specs[name], format=share, by_heads=True)
    if config.draft:
        draft_specs = describe_pools(config.draft_blocks, dtype, tensor)
        specs |= {DRAFT + name: spec for name, spec in draft_specs.items()}
    if isinstance(config.draft, Mtp):
        streams = Float32Rows(config.streams * config.hidden_size)
        # With no window, the entries alone must be enough to resume from.
        lifetime = Lifetime.WINDOW if config.window else Lifetime.ENTRIES
        specs[tails_pool(DRAFT_INPUTS)] = PoolSpec(1, 1, streams, Lifetime.SLOT)
        specs[overlaps_pool(DRAFT_INPUTS)] = PoolSpec(1, 1, streams, lifetime)
    return specs


def _compressed_pools(
    name: str, compression: Compression, layers: int, row: RowFormat, *, pooled: bool
) -> dict[str, PoolSpec]:
    """Returns a pool with a row for each group of tokens, and any pools of its raw rows."""
    ratio, overlap = compression.ratio, compression.overlap
    page = PAGE_TOKENS // ratio, row, Lifetime.ENTRIES
    specs = {name: PoolSpec(layers, *page, replicated=is_replicated(compression))}
    if pooled and ratio > 1:
        raw = Float32Rows(2 * row.width * (1 + overlap))
        specs[tails_pool(name)] = PoolSpec(layers, ring_rows(ratio, overlap), raw, Lifetime.SLOT)
        if overlap:
            specs[overlaps_pool(name)] = PoolSpec(layers, ratio, raw, Lifetime.WINDOW)
    return specs


def overlapping(specs: dict[str, PoolSpec]) -> dict[str, Lifetime]:
    """Maps each name that has a pool of overlaps to the lifetime of that pool."""
    suffix = overlaps_pool("")
    return {n.removesuffix(suffix): x.lifetime for n, x in specs.items() if n.endswith(suffix)}


def unit_bytes(specs: dict[str, PoolSpec], lifetime: Lifetime) -> int:
    """Returns the bytes of one page or slot, summed over all the pools of that lifetime."""
    return sum(spec.unit_bytes for spec in specs.values() if spec.lifetime is lifetime)


def round_bytes(specs: dict[str, PoolSpec], shards: int) -> int:
    """Returns a device's bytes for a round of entries pages: one on each context shard."""
    copies = sum(spec.unit_bytes for spec in specs.values() if spec.replicated)
    return unit_bytes(specs, Lifetime.ENTRIES) + (shards - 1) * copies


def pool_shapes(
    specs: dict[str, PoolSpec], units: dict[Lifetime, int], shards: int = 1
) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the shapes of a device's `Pools`, given the `units` of all its context shards.

    Initial contents do not matter: no row is read unwritten.
    """
    shapes = {}
    for name, spec in specs.items():
        if (rows := units[spec.lifetime] * spec.rows) >= 2**31:
            raise ValueError(f"The {name} pool would have {rows} rows; int32 cannot number them.")
        held = -(-units[spec.lifetime] // (shards if spec.striped else 1))
        shapes[name] = jax.ShapeDtypeStruct(spec.shape(held), spec.format.dtype)
    return shapes
