"""Defines the programs that move pages: into a slot that resumes, and to and from the host.

They slice and never scatter, since XLA may transpose a pool to scatter along its second axis. Every
device runs them, and one that does not hold the page writes back what it had.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.cache import pools as names
from dsv4_jax.cache.pages import PAGE_TOKENS, PAGED, Lifetime
from dsv4_jax.cache.pools import PageTables, Pools, PoolSpec
from dsv4_jax.model.model import Model
from dsv4_jax.parallel.collectives import Axes, from_holder, gather, has_rank, rank
from dsv4_jax.parallel.layout import CONTEXT, DATA, TENSOR, Layout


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
    entries = _put(tables.entries, slot_tables[0], slot, 0, here)
    return pools, PageTables(entries, _put(tables.window, slot_tables[1], slot, 0, here))


def read_pages(model: Model, pools: Pools, replica: Array, pages: Array, *, of: Lifetime) -> Array:
    """Returns the contents of `pages` [N] as uint32 [N, words], joining the pools in name order.

    The words are those that one device would hold, however the mesh shares each pool out.
    """
    layout, specs, parts = model.layout, model.pools, []
    for name, pool in sorted(pools.items()):
        units, _, _ = _locate(layout, _is_cut(specs[name], CONTEXT), replica, pages)
        words = lax.bitcast_convert_type(jnp.stack([pool[:, unit] for unit in units]), jnp.uint32)
        parts.append(gather(words, _row_axes(layout, specs[name]), axis=3).reshape(len(pages), -1))
    # The shard that holds a page's striped pools has a copy of its other pools too.
    _, holders, axes = _locate(layout, of is Lifetime.ENTRIES, replica, pages)
    return from_holder(jnp.concatenate(parts, axis=1), holders[:, None], axes)


def write_pages(model: Model, pools: Pools, replica: Array, pages: Array, words: Array) -> Pools:
    """Writes `words` [N, words], as `read_pages` returns them, into `pages` [N]."""
    layout, specs, written, start = model.layout, model.pools, {}, 0
    for name, pool in sorted(pools.items()):
        (layers, _, rows, width), row_axes = pool.shape, _row_axes(layout, specs[name])
        shape = layers, rows, layout.size(*row_axes), width
        whole = words[:, start : start + math.prod(shape)].reshape(len(pages), *shape)
        parts = lax.bitcast_convert_type(whole[:, :, :, rank(row_axes)], pool.dtype)
        units, holders, axes = _locate(layout, _is_cut(specs[name], CONTEXT), replica, pages)
        for unit, holder, part in zip(units, holders, parts, strict=True):
            pool = _put(pool, part, unit, 1, has_rank(holder, axes))
        written[name], start = pool, start + math.prod(shape)
    return written


def _is_cut(spec: PoolSpec, axis: str) -> bool:
    """Says whether the devices along the mesh's `axis` hold different parts of a pool."""
    return axis in jax.tree.leaves(tuple(spec.sharding))


def _row_axes(layout: Layout, spec: PoolSpec) -> Axes:
    """Returns the axes over which each row of a pool is shared out, by KV head."""
    return layout.split(TENSOR) if _is_cut(spec, TENSOR) else ()


def _locate(
    layout: Layout, striped: bool, replica: Array, pages: Array
) -> tuple[Array, Array, Axes]:
    """Returns each page's index in its devices' pool, their rank, and the rank's axes."""
    stripes = [CONTEXT] * striped
    shards = layout.size(*stripes)
    return pages // shards, replica * shards + pages % shards, layout.split(DATA, *stripes)


def _put(array: Array, part: Array, index: Array, axis: int, here: Array | bool) -> Array:
    """Sets `array` to `part` at `index` of `axis`, on the devices where `here` is true."""
    if here is not True:
        part = jnp.where(here, part, lax.dynamic_index_in_dim(array, index, axis, keepdims=False))
    return lax.dynamic_update_index_in_dim(array, part, index, axis)
