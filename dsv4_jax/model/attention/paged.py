"""Computes the attention sublayer over paged pools.

A step writes its rows first, and then reads them back as stored.
"""

import jax.numpy as jnp
from jax import Array

from dsv4_jax.cache import pools as names
from dsv4_jax.cache.pages import Lifetime
from dsv4_jax.cache.pools import PageTables, Pools
from dsv4_jax.config.layers import Compression, Keys, Layer, Makes
from dsv4_jax.model.attention import projections
from dsv4_jax.model.attention.metadata import AttentionMetadata, LayerIndices
from dsv4_jax.model.attention.selection import Selected, select
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Attention, Compressor, Params
from dsv4_jax.parallel.collectives import combine
from dsv4_jax.parallel.layout import CONTEXT
from pallas_kernels.attention.reference import RowList
from pallas_kernels.formats.activations import Operand
from pallas_kernels.formats.rows import PagedRows
from pallas_kernels.formats.weights import Index


def paged_attention(
    model: Model,
    spec: Layer,
    params: Params,
    indices: LayerIndices,
    x: Operand,  # [T, D]
    metadata: AttentionMetadata,
    tables: PageTables,
    pools: Pools,
    selected: Selected,
    forced: Array | None = None,  # [T, top_k] picks; a row of -1 is left to the indexer
) -> tuple[Array, Pools, Selected, Array | None]:
    """Returns the output [T, D], the updated pools and `selected`, and new picks [T, top_k]."""
    weights, row_lists, picks = params.attention, [], None
    latent, kv = projections.attention_inputs(model, weights, indices.layer, x)
    queries = projections.attention_queries(model, weights, indices.layer, latent, metadata.cos_sin)
    pools = store_window(model, spec, params, indices, kv, metadata, tables, pools)
    pools = store_entries(model, spec, params, indices, x, kv, metadata, tables, pools)
    if spec.window:
        window = paged(model, pools, tables, names.WINDOW, indices.layer)
        row_lists.append(
            RowList(window, metadata.window_start, metadata.window_count, metadata.window_limit)
        )
    if compression := spec.compression:
        entries = paged(model, pools, tables, names.entries_pool(compression), indices.entries)
        local_picks = selected.picks if compression.selection else None
        if compression.selection and Makes.PICKS in spec.makes:
            indexer = compression.selection, params.indexers[compression.name]
            index_inputs = projections.indexer_inputs(model, *indexer, indices.picks, x, latent)
            keys = paged(model, pools, tables, names.keys_pool(compression), indices.keys)
            picks, (local_picks, blocks) = select(
                model, spec, *index_inputs, keys, metadata, selected.candidates, forced
            )
            selected = Selected(selected.picks and local_picks, blocks)
        row_lists.append(
            RowList(entries, *local_picks or (jnp.zeros_like(metadata.slot), metadata.entry_count))
        )
    sinks = weights.sinks if isinstance(weights, Attention) else None
    heads = _attend(model, spec, queries, metadata.slot, row_lists, sinks, indices.layer)
    y = projections.attention_output(model, weights, indices.layer, heads, metadata.inverse_cos_sin)
    return y, pools, selected, picks


def paged(model: Model, pools: Pools, tables: PageTables, name: str, layer: Index) -> PagedRows:
    """Returns a view of one layer of pool `name`, through the page table that this pool uses."""
    spec = model.pools[name]
    table = tables.window if spec.lifetime is Lifetime.WINDOW else tables.entries
    return spec.paged(pools[name], layer, table)


def store_window(
    model: Model,
    spec: Layer,
    params: Params,
    indices: LayerIndices,
    kv: Array,  # [T, d]
    metadata: AttentionMetadata,
    tables: PageTables,
    pools: Pools,
) -> Pools:
    """Returns the pools with this step's KV rows in the window pool, if the layer has a window."""
    if not spec.window:
        return pools
    rows, gains = paged(model, pools, tables, names.WINDOW, indices.layer), params.attention.kv_gain
    written = model.ops.store_rows(
        kv,
        gains,
        metadata.cos_sin,
        rows,
        metadata.slot,
        metadata.position,
        eps=model.config.norm_eps,
    )
    return pools | {names.WINDOW: written}


def store_entries(
    model: Model,
    spec: Layer,
    params: Params,
    indices: LayerIndices,
    x: Operand,  # [T, D]
    kv: Array | None,  # [T, d]: under latent attention, these are the entries
    metadata: AttentionMetadata,
    tables: PageTables,
    pools: Pools,
) -> Pools:
    """Returns the pools with the entries and index keys that the layer makes from these rows."""
    if not (compression := spec.compression) or Makes.ENTRIES not in spec.makes:
        return pools
    ops, eps, pools = model.ops, model.config.norm_eps, dict(pools)

    def store(name: str, layer: Index, rows: Array | None, gains: Array | None) -> None:
        target = paged(model, pools, tables, name, layer), metadata.slot, metadata.new_entry
        pools[name] = ops.store_rows(rows, gains, metadata.entry_cos_sin, *target, eps=eps)

    def pool(name: str, layer: Index, weights: Compressor) -> Array:
        pooled, written = _compress(
            model, compression, weights, name, layer, x, metadata, tables, pools
        )
        pools.update(written)
        return pooled

    entries, keys = names.entries_pool(compression), names.keys_pool(compression)
    compressor = params.compressors.get(compression.name)
    rows = pool(entries, indices.entries, compressor) if compressor else kv
    gains = compressor.gain if compressor else params.attention.kv_gain
    store(entries, indices.entries, rows, gains)
    if (selection := compression.selection) and Makes.KEYS in spec.makes:
        indexer = params.indexers[compression.name]
        if indexer.compressor:
            store(
                keys,
                indices.keys,
                pool(keys, indices.keys, indexer.compressor),
                indexer.compressor.gain,
            )
        else:
            from_entries = selection.keys is Keys.ENTRIES
            source = ops.rms_norm(rows, gains, indices.entries, eps=eps) if from_entries else x
            store(
                keys,
                indices.keys,
                projections.index_keys(model, selection, indexer, indices.keys, source),
                None,
            )
    return pools


def _compress(
    model: Model,
    compression: Compression,
    weights: Compressor,
    name: str,
    layer: Index,
    x: Operand,
    metadata: AttentionMetadata,
    tables: PageTables,
    pools: Pools,
) -> tuple[Array, Pools]:
    """Returns unnormalised rows [T, e] for pool `name`, and the updated tail and overlap pools."""
    if compression.ratio == 1:
        return model.ops.linear(x, weights.value_gate, layer), {}
    tails, overlaps, written = names.tails_pool(name), names.overlaps_pool(name), {}
    raw = model.ops.linear(x, weights.value_gate, layer, dtype=jnp.float32)
    if compression.overlap:
        overlap_rows = paged(model, pools, tables, overlaps, layer)
        written[overlaps] = overlap_rows.write(metadata.slot, metadata.overlap_row, raw)
    pooled, written[tails] = model.ops.compress(
        raw,
        projections.gate_bias(compression, weights),
        pools[tails],
        layer,
        metadata.slot,
        metadata.position,
        overlap=compression.overlap,
        dtype=model.dtype,
    )
    return pooled, written


def _attend(
    model: Model,
    spec: Layer,
    queries: Array,
    slot: Array,
    row_lists: list[RowList],
    sinks: Array | None,
    layer: Index,
) -> Array:
    """Attends to the listed rows, and merges the context shards' partial results."""
    ops, shards, latent = model.ops, model.layout.split(CONTEXT), model.config.latent
    options = {"scale": latent.scale, "values": latent.rank} if latent else {}
    if not shards or not spec.compression:  # every shard has the whole window
        return ops.attention(queries, slot, row_lists, sinks, layer, **options)
    parts = ops.attention_part(queries, slot, row_lists, **options)
    return combine(
        lambda *shard_parts: ops.merge_attention(*shard_parts, sinks, layer), parts, shards
    )
