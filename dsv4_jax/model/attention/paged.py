"""Computes the attention sublayer over paged pools.

A step writes its rows first, and then reads them back as stored. Under context parallelism, x and
the output have only this shard's share of the step's T rows.
"""

import jax.numpy as jnp
from jax import Array

from dsv4_jax.cache import pools as names
from dsv4_jax.cache.pages import Lifetime
from dsv4_jax.cache.pools import Pools
from dsv4_jax.config.layers import EVERY_TOKEN, Keys, Layer, Makes
from dsv4_jax.model.attention import attention_of, dense_attention_of
from dsv4_jax.model.attention.indexer import gate_bias, index_keys, index_queries
from dsv4_jax.model.attention.metadata import AttentionMetadata
from dsv4_jax.model.attention.selection import Listed, Selected, select
from dsv4_jax.model.layer import BoundLayer, Carry
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Compressor
from dsv4_jax.model.tensor_shards import on_own_part
from dsv4_jax.parallel.entries import fetch_pages, fetch_picks
from pallas_kernels.attention.reference import RowList
from pallas_kernels.formats.activations import Operand
from pallas_kernels.formats.rows import PagedRows
from pallas_kernels.formats.weights import Index


def paged_attention(
    metadata: AttentionMetadata,
    forced: Array | None,  # [T, top_k] picks; a row of -1 is left to the indexer
    layer: BoundLayer,
    x: Operand,  # [own rows, D]
    carry: Carry,
) -> tuple[Array, Carry, Array | None]:
    """Stores the rows, and attends over the pools. With two arguments bound, it is an `Attend`."""
    if layer.spec.attends_densely:
        y, pools = _attend_densely(metadata, layer, x, carry.pools)
        return y, carry._replace(pools=pools), None
    (model, spec, _, indices), kind, own = layer, attention_of(layer), metadata.own_rows
    selected, slot, row_lists, picks = carry.borrowed, own(metadata.slot), [], None
    latent, kv = kind.inputs(x)
    queries = kind.queries(latent)
    kv = metadata.all_rows(kv)
    pools = store_window(layer, kv, metadata, carry.pools)
    pools = store_entries(layer, x, kv, metadata, pools)
    if spec.window:
        window = paged(model, pools, metadata, names.WINDOW, indices.layer)
        start, count = own((metadata.window_start, metadata.window_count))
        row_lists.append(RowList(window, start, count, metadata.window_limit))
    if compression := spec.compression:
        entries = paged(model, pools, metadata, names.entries_pool(compression), indices.entries)
        listed = selected.picks if compression.selection else None
        if compression.selection and Makes.PICKS in spec.makes:
            asked = index_queries(layer, x, latent)
            keys = paged(model, pools, metadata, names.keys_pool(compression), indices.keys)
            listed, candidates = select(layer, *asked, keys, metadata, selected.candidates, forced)
            picks, selected = listed.indices, Selected(selected.picks and listed, candidates)
        row_lists.append(_entry_list(model, metadata, entries, slot, listed))
    rope, softmax = kind.rope(*own((metadata.cos_sin, metadata.inverse_cos_sin))), kind.softmax()

    def attend(queries: Array, sinks: Array | None) -> Array:
        operands = model.ops, rope, queries, slot, row_lists, sinks, indices.layer
        return model.ops.rotary_attention(*operands, scale=softmax.scale, values=softmax.values)

    heads = on_own_part(model, "attention", attend, queries, softmax.sinks)
    return kind.output(heads), carry._replace(pools=pools, borrowed=selected), picks


def with_plan(model: Model, spec: Layer, metadata: AttentionMetadata) -> AttentionMetadata:
    """Adds the plan that dense attention needs. A loop over layers does this once, beforehand."""
    if not spec.attends_densely or metadata.plan is not None:
        return metadata
    slot, count = metadata.own_rows((metadata.slot, metadata.entry_count))
    return metadata._replace(plan=model.ops.plan_attention(slot, count, heads=model.heads))


def _attend_densely(
    metadata: AttentionMetadata, layer: BoundLayer, x: Operand, pools: Pools
) -> tuple[Array, Pools]:
    model, kind, name = layer.model, dense_attention_of(layer), names.entries_pool(EVERY_TOKEN)
    rows = paged(model, pools, metadata, name, layer.indices.entries)
    queries, pool = kind.store(x, rows, metadata)
    plan = with_plan(model, layer.spec, metadata).plan
    rows = _every_entry(model, metadata, rows.replace(pool=pool))
    heads = model.ops.dense_attention(queries, plan, rows, scale=kind.scale)
    return kind.output(heads), pools | {name: pool}


def paged(
    model: Model, pools: Pools, metadata: AttentionMetadata, name: str, layer: Index
) -> PagedRows:
    """Returns a view of what this device holds of one layer of pool `name`."""
    spec, tables = model.pools[name], metadata.tables
    table = tables.window if spec.lifetime is Lifetime.WINDOW else tables.entries
    return spec.paged(pools[name], layer, metadata.stripe_table if spec.striped else table)


def _entry_list(
    model: Model, metadata: AttentionMetadata, entries: PagedRows, slot: Array, picks: Listed | None
) -> RowList:
    """Lists the `picks`, or else all entries, and fetches those that other context shards hold."""
    if not picks:
        count = metadata.own_rows(metadata.entry_count)
        return RowList(_every_entry(model, metadata, entries), jnp.zeros_like(slot), count)
    if metadata.stripe.shards == 1:
        return RowList(entries, *picks)
    fetched = fetch_picks(model.ops, entries, metadata.tables.entries, slot, picks.indices)
    return RowList(*fetched, picks.counts)


def _every_entry(model: Model, metadata: AttentionMetadata, entries: PagedRows) -> PagedRows:
    """Returns a view of all the entries that this context shard's queries can see."""
    if metadata.stripe.shards == 1:
        return entries
    slot, count = metadata.own_rows((metadata.slot, metadata.entry_count))
    return fetch_pages(model.ops, entries, metadata.tables.entries, slot, count)


def store_window(layer: BoundLayer, kv: Array, metadata: AttentionMetadata, pools: Pools) -> Pools:
    """Returns the pools with the KV rows [T, d] in the window pool, if the layer has a window."""
    model, spec, _, indices = layer
    if not spec.window:
        return pools
    rows = paged(model, pools, metadata, names.WINDOW, indices.layer)
    target, gains = (rows, metadata.slot, metadata.position), attention_of(layer).weights.kv_gain
    written = model.ops.store_rows(kv, gains, metadata.cos_sin, *target, eps=model.config.norm_eps)
    return pools | {names.WINDOW: written}


def store_entries(
    layer: BoundLayer,
    x: Operand,  # [own rows, D]
    kv: Array | None,  # [T, d]: in a layer with no compressor, these are the entries
    metadata: AttentionMetadata,
    pools: Pools,
) -> Pools:
    """Returns the pools with the entries and index keys that the layer makes from these rows."""
    model, spec, params, indices = layer
    if not (compression := spec.compression) or Makes.ENTRIES not in spec.makes:
        return pools
    ops, eps, pools = model.ops, model.config.norm_eps, dict(pools)
    slot, all_rows = metadata.slot, metadata.all_rows

    def store(name: str, index: Index, rows: Array | None, gains: Array | None) -> None:
        target = paged(model, pools, metadata, name, index), slot, metadata.new_entry
        pools[name] = ops.store_rows(rows, gains, metadata.entry_cos_sin, *target, eps=eps)

    def compress(name: str, index: Index, weights: Compressor) -> Array:
        """Returns unnormalised rows [T, e] for pool `name`, and updates its tails and overlaps."""
        if compression.ratio == 1:
            return all_rows(ops.linear(x, weights.value_gate, index))
        tails, overlaps = names.tails_pool(name), names.overlaps_pool(name)
        raw = all_rows(ops.linear(x, weights.value_gate, index, dtype=jnp.float32))
        if compression.overlap:
            overlap_rows = paged(model, pools, metadata, overlaps, index)
            pools[overlaps] = overlap_rows.write(slot, metadata.overlap_row, raw)
        bias, ring = gate_bias(compression, weights), (pools[tails], index, slot, metadata.position)
        pooled, pools[tails] = ops.compress(
            raw, bias, *ring, overlap=compression.overlap, dtype=model.dtype
        )
        return pooled

    entries, keys = names.entries_pool(compression), names.keys_pool(compression)
    compressor = params.compressors.get(compression.name)
    rows = compress(entries, indices.entries, compressor) if compressor else kv
    gains = compressor.gain if compressor else attention_of(layer).weights.kv_gain
    store(entries, indices.entries, rows, gains)
    if not (selection := compression.selection) or Makes.KEYS not in spec.makes:
        return pools
    if compressor := params.indexers[compression.name].compressor:
        store(keys, indices.keys, compress(keys, indices.keys, compressor), compressor.gain)
    elif selection.keys is Keys.ENTRIES:
        normalized = ops.rms_norm(rows, gains, indices.entries, eps=eps)
        store(keys, indices.keys, index_keys(layer, normalized), None)
    else:
        store(keys, indices.keys, all_rows(index_keys(layer, x)), None)
    return pools
