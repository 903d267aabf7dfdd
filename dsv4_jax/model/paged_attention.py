"""The attention sublayer over paged pools. A step's rows are written, then read back as stored."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from dsv4_jax.cache import pools as names
from dsv4_jax.cache.pools import PAGE_TOKENS, Lifetime, PageTables, Pools, describe_pools
from dsv4_jax.config.layers import Compression, Layer
from dsv4_jax.model import layers
from dsv4_jax.model.layers import Model
from dsv4_jax.model.params import Compressor, Params
from dsv4_jax.model.positions import reverse, turns
from dsv4_jax.parallel.collectives import combine, rank
from dsv4_jax.parallel.layout import CONTEXT, Layout
from dsv4_jax.parallel.stripes import Stripe
from dsv4_jax.parallel.top_k import merge_top_k, own_picks
from pallas_kernels.attention.reference import RowList
from pallas_kernels.formats.rows import PagedRows
from pallas_kernels.tiling import TILE_ROWS, in_fixed_tiles

INDEX_SCORE_BYTES = 1 << 30  # the most that a step holds at once, at any context length


class Places(NamedTuple):
    """Where a step's rows stand for one kind of layer. Each array has a row for each token.

    Entries are this context shard's own, by its numbering.
    """

    slot: Array
    position: Array  # -1 for padding
    turn: Array
    turn_back: Array
    window_start: Array
    window_count: Array  # beside entries, only the first shard attends to the window
    window_limit: int  # of those counts
    stripe: Stripe
    entry_count: Array
    new_entry: Array  # the entry that the token completes, or -1
    entry_turn: Array  # by the first position of that entry's group
    overlap_row: Array  # where a token of a page's last group is kept, or -1


class Stacks(NamedTuple):
    """A layer's index among all layers, and among those with its compression."""

    layer: Array
    compressed: Array


def locate(layout: Layout, spec: Layer, slot: Array, position: Array) -> Places:
    ratio = spec.compression.ratio if spec.compression else 1
    stripe = Stripe(rank(layout.split(CONTEXT)), layout.context, PAGE_TOKENS // ratio)
    seen = position + 1
    window_count = jnp.minimum(seen, spec.window)
    turn = turns(spec.rotary, position)
    page, offset = jnp.divmod(position, PAGE_TOKENS)
    ends_page = (position >= 0) & (offset >= PAGE_TOKENS - ratio)
    return Places(
        slot=slot,
        position=position,
        turn=turn,
        turn_back=reverse(turn),
        window_start=seen - window_count,
        window_count=jnp.where(stripe.shard == 0 if spec.compression else True, window_count, 0),
        window_limit=spec.window,
        stripe=stripe,
        entry_count=stripe.count(seen // ratio),
        new_entry=stripe.local(jnp.where(seen % ratio == 0, seen // ratio - 1, -1)),
        entry_turn=turns(spec.rotary, seen - ratio),
        overlap_row=jnp.where(ends_page, page * ratio + position % ratio, -1),
    )


def paged_attention(
    model: Model,
    spec: Layer,
    params: Params,
    at: Stacks,
    x: Array,  # [T, D]
    places: Places,
    tables: PageTables,
    pools: Pools,
    forced: Array | None = None,  # [T, top_k] picks; a row of -1 is left to the indexer
) -> tuple[Array, Pools, Array | None]:
    """The output [T, D], the pools with this step's rows in them, and any picks [T, top_k]."""
    ops, weights, eps = model.ops, params.attention, model.config.norm_eps
    specs = describe_pools(model.config, model.dtype)
    pools = dict(pools)

    def paged(name: str) -> PagedRows:
        layer = at.layer if name == names.WINDOW else at.compressed
        table = tables.window if specs[name].lifetime is Lifetime.WINDOW else tables.entries
        return PagedRows(pools[name], layer, table, specs[name].format)

    def store(name: str, rows: Array, gains: Array, turn: Array, index: Array) -> PagedRows:
        pools[name] = ops.store_rows(rows, gains, turn, paged(name), places.slot, index, eps=eps)
        return paged(name)

    def compress(name: str, compression: Compression, compressor: Compressor) -> PagedRows:
        tails, overlaps = names.tails_pool(name), names.overlaps_pool(name)
        raw = ops.linear(x, compressor.value_gate, at.compressed, dtype=jnp.float32)
        if compression.overlap:
            pools[overlaps] = paged(overlaps).write(places.slot, places.overlap_row, raw)
        pooled, pools[tails] = ops.compress(
            raw,
            compressor.bias,
            pools[tails],
            at.compressed,
            places.slot,
            places.position,
            overlap=compression.overlap,
            dtype=model.dtype,
        )
        return store(name, pooled, compressor.gain, places.entry_turn, places.new_entry)

    queries, latent, kv = layers.attention_inputs(model, weights, at.layer, x, places.turn)
    window = store(names.WINDOW, kv, weights.kv_gain, places.turn, places.position)
    lists = [RowList(window, places.window_start, places.window_count, places.window_limit)]
    picks = None
    if compression := spec.compression:
        compressor = params.compressors[compression.name]
        entries = compress(names.entries_pool(compression), compression, compressor)
        if selection := compression.selection:
            indexer = params.indexers[compression.name]
            keys = compress(names.keys_pool(compression), compression, indexer.compressor)
            asked = layers.indexer_inputs(model, selection, indexer, at.compressed, x, latent)
            picks, own = _select(model, *asked, keys, places, selection.top_k)
            if forced is not None:
                picks = jnp.where(forced[:, :1] >= 0, forced, picks)
                own = _held_here(picks, places.stripe)
            lists.append(RowList(entries, *own))
        else:
            lists.append(RowList(entries, jnp.zeros_like(places.slot), places.entry_count))
    heads = _attend(model, queries, places.slot, lists, weights.sinks, at.layer)
    return layers.attention_output(model, weights, at.layer, heads, places.turn_back), pools, picks


def _select(
    model: Model, queries: Array, head_weights: Array, keys: PagedRows, places: Places, k: int
) -> tuple[Array, tuple[Array, Array]]:
    """Each token's k best entries by position; then those that are here, and how many they are."""
    ops, shards = model.ops, model.layout.split(CONTEXT)

    def best(queries: Array, head_weights: Array, slot: Array, count: Array) -> tuple[Array, ...]:
        scores = ops.index_scores(queries, head_weights, keys, slot, count)
        picks = ops.top_k(scores, count, k=k)
        return (picks, jnp.take_along_axis(scores, picks, 1)) if shards else (picks,)

    # Only as many tokens are scored at once as the budget holds.
    packed = ops.pack_queries(queries, places.turn, row_format=keys.format)
    inputs = packed, head_weights, places.slot, places.entry_count
    rows = max(1, INDEX_SCORE_BYTES // (4 * keys.capacity * TILE_ROWS)) * TILE_ROWS
    picks, *scores = (
        best(*inputs) if len(packed) <= rows else in_fixed_tiles(best, *inputs, rows=rows)
    )
    if not shards:
        return picks, (picks, jnp.minimum(places.entry_count, k))
    offers = *scores, places.stripe.position(picks)
    picks = combine(partial(merge_top_k, ops.top_k), offers, shards)
    return picks, own_picks(picks, places.stripe)


def _held_here(picks: Array, stripe: Stripe) -> tuple[Array, Array]:
    if stripe.shards > 1:
        return own_picks(picks, stripe)
    return picks, (picks >= 0).sum(1, dtype=jnp.int32)


def _attend(
    model: Model, queries: Array, slot: Array, lists: list[RowList], sinks: Array, layer: Array
) -> Array:
    ops, shards = model.ops, model.layout.split(CONTEXT)
    if not shards or len(lists) == 1:  # every shard has the whole window
        return ops.attention(queries, slot, lists, sinks, layer)
    parts = ops.attention_part(queries, slot, lists)
    return combine(lambda *dealt: ops.merge_attention(*dealt, sinks, layer), parts, shards)
