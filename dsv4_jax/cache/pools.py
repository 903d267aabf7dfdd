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
from dsv4_jax.config.layers import Compression, Keys, Makes, ModelConfig, Mtp
from dsv4_jax.parallel import sharding
from pallas_kernels.compress.reference import ring_rows
from pallas_kernels.formats.rows import Float32Rows, PagedRows, RowFormat
from pallas_kernels.formats.tpu import LANES, LinedRows, Lines
from pallas_kernels.formats.weights import Index

Pools = dict[str, Array]  # by name: [layers, units, rows a unit, words a row]


class PageTables(struct.PyTreeNode):
    """The unit that holds positions [128p, 128p + 128) of each slot. Unused places are not read.

    One of S context shards lists only its own pages of entries, page p at place p // S.
    """

    entries: Array  # [slots, pages a request] int32
    window: Array  # [slots, pages a request] int32


@dataclass(frozen=True)
class PoolSpec:
    layers: int
    rows: int  # in one unit
    format: RowFormat
    lifetime: Lifetime
    lines: Lines | None = None  # how a TPU holds a unit of packed rows

    def in_lines(self) -> Self:
        packed = not isinstance(self.format, Float32Rows)
        return replace(self, lines=Lines(self.rows, self.format.words)) if packed else self

    def shape(self, units: int) -> tuple[int, int, int, int]:
        unit = (self.lines.count, LANES) if self.lines else (self.rows, self.format.words)
        return self.layers, units, *unit

    def paged(self, pool: Array, layer: Index, table: Array) -> PagedRows:
        own = pool, layer, table, self.format
        return LinedRows(*own, self.lines) if self.lines else PagedRows(*own)

    @property
    def sharding(self) -> PartitionSpec:
        grows = self.lifetime is Lifetime.ENTRIES
        return sharding.STRIPED_POOL if grows else sharding.REPLICA_POOL

    @property
    def unit_bytes(self) -> int:
        return math.prod(self.shape(1)) * jnp.dtype(self.format.dtype).itemsize


WINDOW = "window"
DRAFT = "draft."  # before the names of a draft head's pools
DRAFT_INPUTS = DRAFT + "inputs"  # MTP's, which have only tails and overlaps


def entries_pool(compression: Compression) -> str:
    return f"{compression.name}.entries"


def keys_pool(compression: Compression) -> str:
    return f"{compression.name}.keys"


def tails_pool(pool: str) -> str:
    """The raw rows from which the next row of `pool` will be made."""
    return f"{pool}.tails"


def overlaps_pool(pool: str) -> str:
    """The raw rows at each page's end that the next page's first row of `pool` takes in too."""
    return f"{pool}.overlaps"


def describe_pools(config: ModelConfig, dtype: DTypeLike) -> dict[str, PoolSpec]:
    """The pools of a model whose activations are `dtype`. Only float32 leaves rows unpacked."""

    def stored(packed: RowFormat) -> RowFormat:
        return Float32Rows(packed.width) if dtype == jnp.float32 else packed

    specs, formats = {}, config.formats
    if config.window:
        rows = stored(formats.window)
        specs[WINDOW] = PoolSpec(len(config.layers), PAGE_TOKENS, rows, Lifetime.WINDOW)
    for compression in config.compressions:
        entries = len(config.makers(compression, Makes.ENTRIES)), stored(formats.entries)
        specs |= _growing(entries_pool(compression), compression, *entries, pooled=True)
        if selection := compression.selection:
            keys = len(config.makers(compression, Makes.KEYS)), stored(formats.keys)
            pooled = selection.keys is Keys.POOLED
            specs |= _growing(keys_pool(compression), compression, *keys, pooled=pooled)
    if config.draft:
        own = describe_pools(config.draft_blocks, dtype)
        specs |= {DRAFT + name: spec for name, spec in own.items()}
    if isinstance(config.draft, Mtp):
        streams = Float32Rows(config.streams * config.hidden_size)
        # With no window, the entries alone must be enough to resume from.
        lifetime = Lifetime.WINDOW if config.window else Lifetime.ENTRIES
        specs[tails_pool(DRAFT_INPUTS)] = PoolSpec(1, 1, streams, Lifetime.SLOT)
        specs[overlaps_pool(DRAFT_INPUTS)] = PoolSpec(1, 1, streams, lifetime)
    return specs


def _growing(
    name: str, compression: Compression, layers: int, row: RowFormat, *, pooled: bool
) -> dict[str, PoolSpec]:
    """A pool with a row for each group of tokens, and those of the raw rows that it pools."""
    ratio, overlap = compression.ratio, compression.overlap
    specs = {name: PoolSpec(layers, PAGE_TOKENS // ratio, row, Lifetime.ENTRIES)}
    if pooled and ratio > 1:
        raw = Float32Rows(2 * row.width * (1 + overlap))
        specs[tails_pool(name)] = PoolSpec(layers, ring_rows(ratio, overlap), raw, Lifetime.SLOT)
        if overlap:
            specs[overlaps_pool(name)] = PoolSpec(layers, ratio, raw, Lifetime.WINDOW)
    return specs


def overlapping(specs: dict[str, PoolSpec]) -> dict[str, Lifetime]:
    """The names that have overlaps, with the lifetime of those."""
    suffix = overlaps_pool("")
    return {
        n.removesuffix(suffix): spec.lifetime for n, spec in specs.items() if n.endswith(suffix)
    }


def unit_bytes(specs: dict[str, PoolSpec], lifetime: Lifetime) -> int:
    """What one page or slot takes, over all the pools of that lifetime."""
    return sum(spec.unit_bytes for spec in specs.values() if spec.lifetime is lifetime)


def pool_shapes(
    specs: dict[str, PoolSpec], units: dict[Lifetime, int]
) -> dict[str, jax.ShapeDtypeStruct]:
    """Shapes of `Pools`. What a pool holds at first does not matter: no row is read unwritten."""
    for name, spec in specs.items():
        if (rows := units[spec.lifetime] * spec.rows) >= 2**31:
            raise ValueError(f"The {name} pool would have {rows} rows; int32 cannot number them.")
    return {
        name: jax.ShapeDtypeStruct(spec.shape(units[spec.lifetime]), spec.format.dtype)
        for name, spec in specs.items()
    }
