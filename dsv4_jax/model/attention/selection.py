"""Picks each token's best entries over all context shards, and later layers' candidate blocks."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.config.layers import Makes, ModelConfig
from dsv4_jax.model.attention.indexer import indexer_of
from dsv4_jax.model.attention.metadata import AttentionMetadata
from dsv4_jax.model.layer import BoundLayer
from dsv4_jax.model.model import Model
from dsv4_jax.parallel.collectives import all_to_all, shares
from dsv4_jax.parallel.layout import CONTEXT
from dsv4_jax.parallel.stripes import Stripe, merge_top_k, own_picks
from pallas_kernels.formats.rows import PagedRows
from pallas_kernels.tiling import TILE_ROWS, in_fixed_tiles

INDEX_SCORE_BYTES = 1 << 30  # the most that a step holds at once, at any context length


class Listed(NamedTuple):
    """Lists each token's picks or candidate blocks."""

    indices: Array  # [T, k], ascending and padded with -1
    counts: Array  # [T]


class Selected(NamedTuple):
    """Holds the picks and candidates that later layers borrow. Each is None if no layer does."""

    picks: Listed | None = None
    candidates: Listed | None = None


class Offer(NamedTuple):
    """Holds one shard's best entries or blocks, before the shards' results are merged."""

    indices: Array  # [T, k]
    scores: Array | None  # [T, k], or None if there is only one shard


def nothing_selected(config: ModelConfig, rows: int) -> Selected:
    """Returns a placeholder `Selected` for the first layer: a scan's carry needs one structure."""

    def blank(width: int) -> Listed:
        return Listed(jnp.zeros((rows, width), jnp.int32), jnp.zeros(rows, jnp.int32))

    selected = Selected()
    for layer in config.layers:
        selection = layer.compression and layer.compression.selection
        if selection and Makes.PICKS not in layer.makes:
            selected = selected._replace(picks=blank(selection.top_k))
        if selection and selection.candidates:
            selected = selected._replace(candidates=blank(selection.candidates.blocks))
    return selected


def select(
    layer: BoundLayer,
    queries: Array,  # [T, index heads, index head dim]
    head_weights: Array,  # [T, index heads]
    keys: PagedRows,
    metadata: AttentionMetadata,
    candidates: Listed | None,
    forced: Array | None,  # [T, top_k] picks; a row of -1 is left to the indexer
) -> tuple[Listed, Listed | None]:
    """Runs the indexer's scoring and top-k, and returns the picks and the candidates.

    A context shard scores its own keys for every row. It is given and returns only its share of the
    rows, apart from `forced`.
    """
    model, spec, (selection, _) = layer.model, layer.spec, indexer_of(layer)
    assert spec.compression
    stripe, ops = metadata.stripe, model.ops
    blocks, size = selection.candidates, selection.candidates.size if selection.candidates else 1
    block_stripe = replace(stripe, page_rows=stripe.page_rows // size)
    count, width = stripe.count(metadata.entry_count), keys.capacity
    candidate_blocks, newest = None, None
    if spec.confined:
        assert candidates
        held = candidates
        if metadata.shards:
            held = Listed(*own_picks(metadata.all_rows(candidates.indices), block_stripe))
        # The newest block is always the last candidate, and the only one that may not be full.
        candidate_blocks, count = held.indices, held.counts * size - -count % size
        width = candidate_blocks.shape[1] * size
    if Makes.CANDIDATES in spec.makes:
        newest = block_stripe.local(((metadata.position + 1) // spec.compression.ratio - 1) // size)

    def offer(scores: Array, count: Array, k: int) -> Offer:
        best = ops.top_k(scores, count, k=k)
        return Offer(best, jnp.take_along_axis(scores, best, 1) if stripe.shards > 1 else None)

    def offers(
        queries: Array,
        weights: Array,
        slot: Array,
        count: Array,
        candidate_blocks: Array | None,
        newest: Array | None,
        has_first: Any,  # bool [T]: whether column 0 is the sequence's first entry; None if always
    ) -> tuple[Offer, Offer | None]:
        scores = ops.index_scores(
            queries, weights, keys, slot, count, candidate_blocks, block_size=size
        )
        if metadata.skips_first_entry:
            is_first = True if has_first is None else has_first
            scores = scores.at[:, 0].set(jnp.where(is_first, -jnp.inf, scores[:, 0]))
        entries = offer(scores, count, selection.top_k)
        if candidate_blocks is not None:
            entries = entries._replace(indices=_in_blocks(candidate_blocks, size, entries.indices))
        if not blocks or newest is None:
            return entries, None
        by_block = ops.block_scores(scores, count, newest, size=size)
        return entries, offer(by_block, -(-count // size), blocks.blocks)

    packed = ops.pack_queries(queries, metadata.own_rows(metadata.cos_sin), row_format=keys.format)
    packed, head_weights = metadata.all_rows((packed, head_weights))
    has_first = stripe.first == 0 if metadata.shards else None
    # Only as many tokens are scored at once as the budget holds.
    rows = max(1, INDEX_SCORE_BYTES // (4 * width * TILE_ROWS)) * TILE_ROWS
    tiled = offers if len(packed) <= rows else partial(in_fixed_tiles, offers, rows=rows)
    by_row = packed, head_weights, metadata.slot, count, candidate_blocks, newest, has_first
    entries, best_blocks = tiled(*by_row)
    picks = _merge(model, entries, stripe)
    if metadata.skips_first_entry:  # entry 0 scores -inf, but is still picked if all entries fit
        rest = jnp.pad(picks[:, 1:], [(0, 0), (0, 1)], constant_values=-1)
        picks = jnp.where(picks[:, :1] == 0, rest, picks)
    if forced is not None:
        forced = metadata.own_rows(forced, -1)
        picks = jnp.where(forced[:, :1] >= 0, forced, picks)
    if best_blocks:
        candidates = _counted(_merge(model, best_blocks, block_stripe))
    # Where the count is known beforehand, attention need not wait for a sum.
    if stripe.shards == 1 and forced is None and not metadata.skips_first_entry:
        return Listed(picks, jnp.minimum(count, selection.top_k)), candidates
    return _counted(picks), candidates


def _in_blocks(blocks: Array, size: int, offsets: Array) -> Array:
    """Maps offsets [T, k] into the `blocks` [T, candidates], laid end to end, to entry indices."""
    first = jnp.take_along_axis(blocks, offsets // size, 1) * size
    return jnp.where(offsets < 0, -1, first + offsets % size)


def _merge(model: Model, offer: Offer, stripe: Stripe) -> Array:
    """Returns the best of all shards' offers for this shard's rows, numbered over the sequence."""
    if offer.scores is None:
        return offer.indices
    bits, axes = lax.bitcast_convert_type(offer.scores, jnp.int32), model.layout.split(CONTEXT)
    both = shares(jnp.hstack([bits, stripe.position(offer.indices)]), axes, fill=-1)
    bits, positions = jnp.split(all_to_all(both, axes), 2, axis=2)
    return merge_top_k(model.ops.top_k, lax.bitcast_convert_type(bits, jnp.float32), positions)


def _counted(picks: Array) -> Listed:
    return Listed(picks, (picks >= 0).sum(1, dtype=jnp.int32))
