"""Runs draft blocks, the layers with their own pools that every draft head is built from."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.cache.pools import DRAFT, PageTables, Pools
from dsv4_jax.config.layers import Layer
from dsv4_jax.model import streams
from dsv4_jax.model.attention import attention_of
from dsv4_jax.model.attention.metadata import AttentionMetadata, attention_metadata
from dsv4_jax.model.attention.paged import paged_attention, store_entries, store_window
from dsv4_jax.model.attention.rope import reverse, rope_cos_sin
from dsv4_jax.model.attention.selection import Selected
from dsv4_jax.model.layer import BoundLayer, Carry, LayerIndices, Rows, run_layer
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from pallas_kernels.formats.weights import Index

NO_DRAFT = -1

# Chooses draft i's tokens [C], given its logits [C, V], the earlier drafts [C, drafts] and i.
Choose = Callable[[Array, Array, Array], Array]
BlockState = tuple[Array, Pools, Selected]  # the streams [T, n, D], pools and own rows' picks


class DraftInputs(NamedTuple):
    """Holds a step's rows after the backbone has run and the drafts have been verified."""

    token: Array  # [T]
    slot: Array  # [T]
    position: Array  # [T]; -1 for padding and for rejected drafts
    streams: Array  # [T, n or 1, D]
    taps: Array | None  # [T, tapped layers, D], if the head reads any


class Cursor(NamedTuple):
    """Holds the state of the C sequences to draft for. Each field is int32 [C]."""

    slot: Array
    length: Array  # positions that the backbone has computed
    limit: Array  # positions from here on have no page; 0 for padding
    token: Array  # sampled for position `length`


class Proposal(NamedTuple):
    """Holds the drafts of C sequences. A field that goes unused costs nothing under jit."""

    tokens: Array  # [C, drafts]
    logits: Array  # [C, drafts, V]
    confidences: Array | None  # [C, drafts]: logits of each draft's acceptance


def as_model(model: Model, params: Params) -> tuple[Model, Params]:
    """Returns the draft blocks as a separate model, with the backbone's embedding and head."""
    assert params.draft
    block_params = params.draft.blocks.replace(embedding=params.embedding, head=params.head)
    return replace(model, config=model.config.draft_blocks), block_params


def draft_pools(block: Model, pools: Pools) -> Pools:
    """Returns the draft blocks' pools, under their names without the draft prefix."""
    return {name: pools[DRAFT + name] for name in block.pools}


def with_draft_pools(pools: Pools, block_pools: Pools) -> Pools:
    """Returns `pools` with the draft blocks' pools put back under their prefixed names."""
    return pools | {DRAFT + name: pool for name, pool in block_pools.items()}


def block_metadata(
    block: Model, tables: PageTables, slot: Array, stored_at: Array, position: Array
) -> AttentionMetadata:
    """Builds metadata for rows stored at `stored_at` (-1 for padding) but rotated by `position`."""
    spec = block.config.layers[0]
    cos_sin = rope_cos_sin(spec.rotary, position)
    return attention_metadata(block.layout, spec, tables, slot, stored_at)._replace(
        cos_sin=cos_sin, inverse_cos_sin=reverse(cos_sin), entry_cos_sin=cos_sin
    )


def bind_block(block: Model, spec: Layer, params: Params, index: Index) -> BoundLayer:
    """Returns a draft block, whose index is the same in every stack since all blocks are alike."""
    return BoundLayer(block, spec, params, LayerIndices._make([index] * len(LayerIndices._fields)))


def store_context(layer: BoundLayer, x: Array, metadata: AttentionMetadata, pools: Pools) -> Pools:
    """Writes one block's cache rows for x [T, D], without running its attention or experts."""
    x = metadata.own_rows(x)
    kv = metadata.all_rows(attention_of(layer).inputs(x)[1])
    return store_entries(layer, x, kv, metadata, store_window(layer, kv, metadata, pools))


def run_blocks(
    block: Model, spec: Layer, params: Params, metadata: AttentionMetadata, inputs: BlockState
) -> BlockState:
    """Runs all draft blocks in turn."""
    values, pools, selected = inputs
    # Draft blocks route by score, not by token id, so the tokens only have to mark padding.
    rows = Rows(jnp.where(metadata.position >= 0, 0, -1), metadata.slot, metadata.position)
    attend = partial(paged_attention, metadata, None)

    def run(carry: Carry, index: Array) -> tuple[Carry, None]:
        return run_layer(bind_block(block, spec, params, index), rows, carry, attend)[0], None

    carry = Carry(pools, streams.start_loop(block, metadata.own_rows(values)), selected)
    carry, _ = lax.scan(run, carry, jnp.arange(len(block.config.layers)))
    return metadata.all_rows(streams.end(block, carry.streams)), carry.pools, carry.borrowed
