"""Computes the attention sublayer over paged pools.

A step writes its rows first, and then reads them back as stored.
"""

import jax.numpy as jnp
from jax import Array

from dsv4_jax.cache import pools as names
from dsv4_jax.cache.pages import Lifetime
from dsv4_jax.cache.pools import PageTables, Pools
from dsv4_jax.config.layers import EVERY_TOKEN, Keys, Layer, Makes
from dsv4_jax.model.attention import attention_of, dense_attention_of
from dsv4_jax.model.attention.indexer import gate_bias, index_keys, index_queries
from dsv4_jax.model.attention.kind import Softmax
from dsv4_jax.model.attention.metadata import AttentionMetadata
from dsv4_jax.model.attention.selection import select
from dsv4_jax.model.layer import BoundLayer, Carry
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Compressor
from dsv4_jax.parallel.collectives import combine
from dsv4_jax.parallel.layout import CONTEXT
from pallas_kernels.attention.reference import Lists, RowList
from pallas_kernels.formats.activations import Operand
from pallas_kernels.formats.rows import PagedRows
from pallas_kernels.formats.weights import Index
from pallas_kernels.rotary_attention.reference import Rope


def paged_attention(
    metadata: AttentionMetadata,
    forced: Array | None,  # [T, top_k] picks; a row of -1 is left to the indexer
    layer: BoundLayer,
    x: Operand,  # [T, D]
    carry: Carry,
) -> tuple[Array, Carry, Array | None]:
    """Stores the rows, and attends over the pools. With two arguments bound, it is an `Attend`."""
    if layer.spec.attends_densely:
        y, pools = _attend_densely(metadata, layer, x, carry.pools)
        return y, carry._replace(pools=pools), None
    (model, spec, _, indices), kind = layer, attention_of(layer)
    selected, tables, row_lists, picks = carry.borrowed, metadata.tables, [], None
    latent, kv = kind.inputs(x)
    queries = kind.queries(latent)
    pools = store_window(layer, kv, metadata, carry.pools)
    pools = store_entries(layer, x, kv, metadata, pools)
    if spec.window:
        window = paged(model, pools, tables, names.WINDOW, indices.layer)
        span = metadata.window_start, metadata.window_count, metadata.window_limit
        row_lists.append(RowList(window, *span))
    if compression := spec.compression:
        entries = paged(model, pools, tables, names.entries_pool(compression), indices.entries)
        local_picks = selected.picks if compression.selection else None
        if compression.selection and Makes.PICKS in spec.makes:
            index_inputs = index_queries(layer, x, latent)
            keys = paged(model, pools, tables, names.keys_pool(compression), indices.keys)
            picks, made = select(layer, *index_inputs, keys, metadata, selected.candidates, forced)
            local_picks, selected = made.picks, made._replace(picks=selected.picks and made.picks)
        listed = local_picks or (jnp.zeros_like(metadata.slot), metadata.entry_count)
        row_lists.append(RowList(entries, *listed))
    rope = kind.rope(metadata.cos_sin, metadata.inverse_cos_sin)
    heads = _attend(layer, rope, queries, metadata.slot, row_lists, kind.softmax())
    return kind.output(heads), carry._replace(pools=pools, borrowed=selected), picks


def with_plan(model: Model, spec: Layer, metadata: AttentionMetadata) -> AttentionMetadata:
    """Adds the plan that dense attention needs. A loop over layers does this once, beforehand."""
    if not spec.attends_densely or metadata.plan is not None:
        return metadata
    plan = model.ops.plan_attention(metadata.slot, metadata.entry_count, heads=model.heads)
    return metadata._replace(plan=plan)


def _attend_densely(
    metadata: AttentionMetadata, layer: BoundLayer, x: Operand, pools: Pools
) -> tuple[Array, Pools]:
    model, kind, name = layer.model, dense_attention_of(layer), names.entries_pool(EVERY_TOKEN)
    rows = paged(model, pools, metadata.tables, name, layer.indices.entries)
    queries, pool = kind.store(x, rows, metadata)
    plan = with_plan(model, layer.spec, metadata).plan
    heads = model.ops.dense_attention(queries, plan, rows.replace(pool=pool), scale=kind.scale)
    return kind.output(heads), pools | {name: pool}


def paged(model: Model, pools: Pools, tables: PageTables, name: str, layer: Index) -> PagedRows:
    """Returns a view of one layer of pool `name`, through the page table that this pool uses."""
    spec = model.pools[name]
    table = tables.window if spec.lifetime is Lifetime.WINDOW else tables.entries
    return spec.paged(pools[name], layer, table)


def store_window(layer: BoundLayer, kv: Array, metadata: AttentionMetadata, pools: Pools) -> Pools:
    """Returns the pools with the KV rows [T, d] in the window pool, if the layer has a window."""
    model, spec, params, indices = layer
    if not spec.window:
        return pools
    rows = paged(model, pools, metadata.tables, names.WINDOW, indices.layer)
    target, gains = (rows, metadata.slot, metadata.position), params.attention.kv_gain
    written = model.ops.store_rows(kv, gains, metadata.cos_sin, *target, eps=model.config.norm_eps)
    return pools | {names.WINDOW: written}


def store_entries(
    layer: BoundLayer,
    x: Operand,  # [T, D]
    kv: Array | None,  # [T, d]: in a layer with no compressor, these are the entries
    metadata: AttentionMetadata,
    pools: Pools,
) -> Pools:
    """Returns the pools with the entries and index keys that the layer makes from these rows."""
    model, spec, params, indices = layer
    if not (compression := spec.compression) or Makes.ENTRIES not in spec.makes:
        return pools
    ops, eps, pools = model.ops, model.config.norm_eps, dict(pools)
    slot, tables = metadata.slot, metadata.tables

    def store(name: str, index: Index, rows: Array | None, gains: Array | None) -> None:
        target = paged(model, pools, tables, name, index), slot, metadata.new_entry
        pools[name] = ops.store_rows(rows, gains, metadata.entry_cos_sin, *target, eps=eps)

    def compress(name: str, index: Index, weights: Compressor) -> Array:
        """Returns unnormalised rows [T, e] for pool `name`, and updates its tails and overlaps."""
        if compression.ratio == 1:
            return ops.linear(x, weights.value_gate, index)
        tails, overlaps = names.tails_pool(name), names.overlaps_pool(name)
        raw = ops.linear(x, weights.value_gate, index, dtype=jnp.float32)
        if compression.overlap:
            overlap_rows = paged(model, pools, tables, overlaps, index)
            pools[overlaps] = overlap_rows.write(slot, metadata.overlap_row, raw)
        bias, ring = gate_bias(compression, weights), (pools[tails], index, slot, metadata.position)
        pooled, pools[tails] = ops.compress(
            raw, bias, *ring, overlap=compression.overlap, dtype=model.dtype
        )
        return pooled

    entries, keys = names.entries_pool(compression), names.keys_pool(compression)
    compressor = params.compressors.get(compression.name)
    rows = compress(entries, indices.entries, compressor) if compressor else kv
    gains = compressor.gain if compressor else params.attention.kv_gain
    store(entries, indices.entries, rows, gains)
    if not (selection := compression.selection) or Makes.KEYS not in spec.makes:
        return pools
    if compressor := params.indexers[compression.name].compressor:
        store(keys, indices.keys, compress(keys, indices.keys, compressor), compressor.gain)
    else:
        from_entries = selection.keys is Keys.ENTRIES
        source = ops.rms_norm(rows, gains, indices.entries, eps=eps) if from_entries else x
        store(keys, indices.keys, index_keys(layer, source), None)
    return pools


def _attend(
    layer: BoundLayer, rope: Rope, queries: Array, slot: Array, row_lists: Lists, softmax: Softmax
) -> Array:
    """Attends to the listed rows, and merges the context shards' partial results."""
    ops, shards, index = layer.model.ops, layer.model.layout.split(CONTEXT), layer.indices.layer
    sinks, options = softmax.sinks, {"scale": softmax.scale, "values": softmax.values}
    if not shards or not layer.spec.compression:  # every shard has the whole window
        return ops.rotary_attention(ops, rope, queries, slot, row_lists, sinks, index, **options)
    parts = ops.attention_part(rope.rotate_queries(ops, queries), slot, row_lists, **options)
    heads = combine(lambda *parts: ops.merge_attention(*parts, sinks, index), parts, shards)
    return rope.rotate_results(ops, heads)
