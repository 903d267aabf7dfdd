"""The attention sublayer over paged pools. A step's rows are written, then read back as stored."""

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
    at: LayerIndices,
    x: Operand,  # [T, D]
    metadata: AttentionMetadata,
    tables: PageTables,
    pools: Pools,
    selected: Selected,
    forced: Array | None = None,  # [T, top_k] picks; a row of -1 is left to the indexer
) -> tuple[Array, Pools, Selected, Array | None]:
    """The output [T, D], the pools with this step's rows in them, and any new picks [T, top_k]."""
    weights, lists, picks = params.attention, [], None
    latent, kv = projections.attention_inputs(model, weights, at.layer, x)
    queries = projections.attention_queries(model, weights, at.layer, latent, metadata.cos_sin)
    pools = store_window(model, spec, params, at, kv, metadata, tables, pools)
    pools = store_entries(model, spec, params, at, x, kv, metadata, tables, pools)
    if spec.window:
        window = paged(model, pools, tables, names.WINDOW, at.layer)
        lists.append(
            RowList(window, metadata.window_start, metadata.window_count, metadata.window_limit)
        )
    if compression := spec.compression:
        entries = paged(model, pools, tables, names.entries_pool(compression), at.entries)
        own = selected.picks if compression.selection else None
        if compression.selection and Makes.PICKS in spec.makes:
            indexer = compression.selection, params.indexers[compression.name]
            asked = projections.indexer_inputs(model, *indexer, at.picks, x, latent)
            keys = paged(model, pools, tables, names.keys_pool(compression), at.keys)
            picks, (own, blocks) = select(
                model, spec, *asked, keys, metadata, selected.candidates, forced
            )
            selected = Selected(selected.picks and own, blocks)
        lists.append(
            RowList(entries, *own or (jnp.zeros_like(metadata.slot), metadata.entry_count))
        )
    sinks = weights.sinks if isinstance(weights, Attention) else None
    heads = _attend(model, spec, queries, metadata.slot, lists, sinks, at.layer)
    y = projections.attention_output(model, weights, at.layer, heads, metadata.inverse_cos_sin)
    return y, pools, selected, picks


def paged(model: Model, pools: Pools, tables: PageTables, name: str, layer: Index) -> PagedRows:
    spec = model.pools[name]
    table = tables.window if spec.lifetime is Lifetime.WINDOW else tables.entries
    return spec.paged(pools[name], layer, table)


def store_window(
    model: Model,
    spec: Layer,
    params: Params,
    at: LayerIndices,
    kv: Array,  # [T, d]
    metadata: AttentionMetadata,
    tables: PageTables,
    pools: Pools,
) -> Pools:
    if not spec.window:
        return pools
    rows, gains = paged(model, pools, tables, names.WINDOW, at.layer), params.attention.kv_gain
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
    at: LayerIndices,
    x: Operand,  # [T, D]
    kv: Array | None,  # [T, d]: under latent attention, these are the entries
    metadata: AttentionMetadata,
    tables: PageTables,
    pools: Pools,
) -> Pools:
    """The pools, with the entries and index keys that the layer makes of these rows."""
    if not (compression := spec.compression) or Makes.ENTRIES not in spec.makes:
        return pools
    ops, eps, pools = model.ops, model.config.norm_eps, dict(pools)

    def store(name: str, layer: Index, rows: Array | None, gains: Array | None) -> None:
        place = paged(model, pools, tables, name, layer), metadata.slot, metadata.new_entry
        pools[name] = ops.store_rows(rows, gains, metadata.entry_cos_sin, *place, eps=eps)

    def pool(name: str, layer: Index, weights: Compressor) -> Array:
        pooled, written = _compress(
            model, compression, weights, name, layer, x, metadata, tables, pools
        )
        pools.update(written)
        return pooled

    entries, keys = names.entries_pool(compression), names.keys_pool(compression)
    compressor = params.compressors.get(compression.name)
    rows = pool(entries, at.entries, compressor) if compressor else kv
    gains = compressor.gain if compressor else params.attention.kv_gain
    store(entries, at.entries, rows, gains)
    if (selection := compression.selection) and Makes.KEYS in spec.makes:
        indexer = params.indexers[compression.name]
        if indexer.compressor:
            store(keys, at.keys, pool(keys, at.keys, indexer.compressor), indexer.compressor.gain)
        else:
            of_entries = selection.keys is Keys.ENTRIES
            source = ops.rms_norm(rows, gains, at.entries, eps=eps) if of_entries else x
            store(
                keys,
                at.keys,
                projections.index_keys(model, selection, indexer, at.keys, source),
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
    """The rows of pool `name` [T, e] before their norm, and the pools of raw rows that changed."""
    if compression.ratio == 1:
        return model.ops.linear(x, weights.value_gate, layer), {}
    tails, overlaps, written = names.tails_pool(name), names.overlaps_pool(name), {}
    raw = model.ops.linear(x, weights.value_gate, layer, dtype=jnp.float32)
    if compression.overlap:
        ends = paged(model, pools, tables, overlaps, layer)
        written[overlaps] = ends.write(metadata.slot, metadata.overlap_row, raw)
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
    lists: list[RowList],
    sinks: Array | None,
    layer: Index,
) -> Array:
    ops, shards, latent = model.ops, model.layout.split(CONTEXT), model.config.latent
    options = {"scale": latent.scale, "values": latent.rank} if latent else {}
    if not shards or not spec.compression:  # every shard has the whole window
        return ops.attention(queries, slot, lists, sinks, layer, **options)
    parts = ops.attention_part(queries, slot, lists, **options)
    return combine(lambda *dealt: ops.merge_attention(*dealt, sinks, layer), parts, shards)
