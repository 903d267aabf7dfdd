"""Defines the programs that move pages: into a slot that resumes, and to and from the host.

They slice and never scatter, since XLA may transpose a pool to scatter along its second axis. Every
device runs them, and one that does not hold the page writes back what it had.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.cache import pools as names
from dsv4_jax.cache.pages import PAGE_TOKENS, PAGED, Lifetime
from dsv4_jax.cache.pools import PageTables, Pools
from dsv4_jax.model.model import Model
from dsv4_jax.parallel.collectives import from_holder, has_rank, rank
from dsv4_jax.parallel.layout import CONTEXT, DATA


def resume(
    model: Model,
    pools: Pools,
    tables: PageTables,
    replica: Array,
    slot: Array,
    slot_tables: Array,  # [2, table width]: the slot's entries and window page tables
    length: Array,  # the cached tokens, a multiple of PAGE_TOKENS
) -> tuple[Pools, PageTables]:
    """Points `slot` at cached pages, and refills its compressor tails from their overlaps."""
    layout = model.layout
    here = has_rank(replica, layout.split(DATA))
    pools, specs = dict(pools), model.pools
    for name, lifetime in names.overlapping(specs).items():
        page = slot_tables[PAGED.index(lifetime), length // PAGE_TOKENS - 1]
        shards = layout.split(CONTEXT) if lifetime is Lifetime.ENTRIES else ()
        unit, holder = jnp.divmod(page, layout.size(*shards))
        words = lax.bitcast_convert_type(pools[names.overlaps_pool(name)][:, unit], jnp.uint32)
        tails = pools[names.tails_pool(name)]
        overlap = lax.bitcast_convert_type(from_holder(words, holder, shards), tails.dtype)
        rows = (length + jnp.arange(-overlap.shape[1], 0)) % tails.shape[2]
        ring = jnp.zeros_like(tails[:, 0]).at[:, rows].set(overlap)
        pools[names.tails_pool(name)] = _put(tails, ring, slot, 1, here)
    by_shard = slot_tables[0].reshape(-1, layout.context)
    units = by_shard[:, rank(layout.split(CONTEXT))] // layout.context
    entries = _put(tables.entries, units, slot, 0, here)
    return pools, PageTables(entries, _put(tables.window, slot_tables[1], slot, 0, here))


def read_pages(model: Model, pools: Pools, replica: Array, pages: Array, *, of: Lifetime) -> Array:
    """Returns the contents of `pages` [N] as uint32 [N, words], joining the pools in name order."""

    def words(unit: Array) -> Array:
        parts = (pools[name][:, unit].ravel() for name in sorted(pools))
        return jnp.concatenate([lax.bitcast_convert_type(part, jnp.uint32) for part in parts])

    units, holders, axes = _locate(model, of, replica, pages)
    return from_holder(jnp.stack([words(unit) for unit in units]), holders[:, None], axes)


def write_pages(
    model: Model, pools: Pools, replica: Array, pages: Array, words: Array, *, of: Lifetime
) -> Pools:
    """Writes `words` [N, words], as `read_pages` returns them, into `pages` [N]."""
    units, holders, axes = _locate(model, of, replica, pages)
    written, start = {}, 0
    for name, pool in sorted(pools.items()):
        shape = len(pool), *pool.shape[2:]
        parts = lax.bitcast_convert_type(words[:, start : start + math.prod(shape)], pool.dtype)
        for unit, holder, part in zip(units, holders, parts, strict=True):
            pool = _put(pool, part.reshape(shape), unit, 1, has_rank(holder, axes))
        written[name], start = pool, start + math.prod(shape)
    return written


def _locate(
    model: Model, lifetime: Lifetime, replica: Array, pages: Array
) -> tuple[Array, Array, tuple[str, ...]]:
    """Returns each page's index in its device's pool, that device's rank, and the rank's axes."""
    striped = [CONTEXT] if lifetime is Lifetime.ENTRIES else []
    shards = model.layout.size(*striped)
    return pages // shards, replica * shards + pages % shards, model.layout.split(DATA, *striped)


def _put(array: Array, part: Array, index: Array, axis: int, here: Array | bool) -> Array:
    """Sets `array` to `part` at `index` of `axis`, on the devices where `here` is true."""
    if here is not True:
        part = jnp.where(here, part, lax.dynamic_index_in_dim(array, index, axis, keepdims=False))
    return lax.dynamic_update_index_in_dim(array, part, index, axis)
