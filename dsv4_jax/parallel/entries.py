"""Brings striped entries to the context shard whose queries attend to them.

A shard asks each holder for what it needs, once however many queries need it, and gets the stored
words. They make a small pool, which the attention op reads as it would the whole one.
"""

import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.parallel.collectives import all_to_all
from dsv4_jax.parallel.layout import CONTEXT
from pallas_kernels.formats.rows import PagedRows
from pallas_kernels.ops import Ops
from pallas_kernels.send_rows.reference import Stored

AXES = (CONTEXT,)
LARGEST_PAGE = 4096  # rows of a page of fetched picks. Large pages keep their table short


def fetch_picks(
    ops: Ops,
    rows: PagedRows,  # this shard's part of the pool
    table: Array,  # [slots, pages a sequence]: the whole page table
    slot: Array,  # [T]
    picks: Array,  # [T, k], padded with -1
) -> tuple[PagedRows, Array]:
    """Returns a view that holds the picked entries, and the picks' indices [T, k] in it."""
    shards, units = table.shape[1] // rows.table.shape[1], rows.pool.shape[1]
    page_index, row = jnp.divmod(jnp.maximum(picks, 0), rows.page_rows)
    unit, holder = jnp.divmod(table[slot[:, None], page_index], shards)
    most = min(picks.size, units * rows.page_rows, min(len(slot), len(table)) * rows.capacity)
    page_rows = min(LARGEST_PAGE, 1 << (most - 1).bit_length())
    room, usual = -(-most // page_rows) * page_rows, min(most, picks.size / shards)
    wanted = jnp.where(picks < 0, shards, holder), unit * rows.page_rows + row
    words, indices = _fetch(ops, Stored(rows), *wanted, shards, room, usual)
    pages = words.reshape(-1, page_rows, words.shape[-1])
    in_order = jnp.broadcast_to(jnp.arange(len(pages)), (len(table), len(pages)))
    return rows.with_pages(pages, in_order), indices


def fetch_pages(
    ops: Ops,
    rows: PagedRows,  # this shard's part of the pool
    table: Array,  # [slots, pages a sequence]: the whole page table
    slot: Array,  # [T]
    count: Array,  # [T]
) -> PagedRows:
    """Returns a view that holds each query's first `count` entries, at their usual indices."""
    (slots, width), stripe_width = table.shape, rows.table.shape[1]
    shards, longest = width // stripe_width, jnp.zeros(slots, jnp.int32).at[slot].max(count)
    unit, holder = jnp.divmod(table, shards)
    holder = jnp.where(jnp.arange(width) * rows.page_rows < longest[:, None], holder, shards)
    room = min(rows.pool.shape[1], min(len(slot), slots) * stripe_width)
    pages, table = _fetch(ops, Stored(rows, by_page=True), holder, unit, shards, room, room)
    return rows.replace(pool=lax.collapse(pages, 0, 2)[None], layer=0, table=table)


def _fetch(
    ops: Ops, source: Stored, holder: Array, number: Array, shards: int, room: int, usual: float
) -> tuple[Array, Array]:
    """Fetches item `number` from shard `holder`, or nothing where that is `shards`.

    Returns `room` items from each shard, and each wanted item's index among them all, or -1.
    """
    key = jnp.where(holder < shards, holder * len(source) + number, shards * len(source)).ravel()
    key, origin = lax.sort((key, jnp.arange(len(key))), num_keys=1)
    (holder, item), is_new = jnp.divmod(key, len(source)), jnp.diff(key, prepend=-1) > 0
    is_from = is_new & (holder == jnp.arange(shards)[:, None])
    counts = is_from.sum(1)
    unused_before = jnp.arange(shards) * room - (counts.cumsum() - counts)
    index = is_new.cumsum() - 1 + unused_before[jnp.minimum(holder, shards - 1)]
    target = jnp.where(is_from.any(0), index, shards * room)
    asked = jnp.full(shards * room, -1).at[target].set(item, mode="drop").reshape(shards, room)
    items = ops.send_rows(source, all_to_all(asked, AXES), counts, axes=AXES, usual=usual)
    index = jnp.zeros_like(index).at[origin].set(jnp.where(holder < shards, index, -1))
    return items, index.reshape(number.shape)
