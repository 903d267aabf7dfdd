"""Runs draft blocks, the layers with their own pools that every draft head is built from."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.cache.pools import DRAFT, PageTables, Pools
from dsv4_jax.config.layers import Layer
from dsv4_jax.model import streams
from dsv4_jax.model.attention import projections
from dsv4_jax.model.attention.metadata import AttentionMetadata, LayerIndices, attention_metadata
from dsv4_jax.model.attention.paged import store_entries, store_window
from dsv4_jax.model.attention.rope import reverse, rope_cos_sin
from dsv4_jax.model.attention.selection import Selected
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params, Projection
from dsv4_jax.model.step import Carry, Rows, run_layer
from pallas_kernels.formats.weights import Index

NO_DRAFT = -1

# Chooses draft i's tokens [C], given its logits [C, V], the earlier drafts [C, drafts] and i.
Choose = Callable[[Array, Array, Array], Array]


class DraftInputs(NamedTuple):
    """Holds a step's rows after the backbone has run and the drafts have been verified."""

    token: Array  # [T]
    slot: Array  # [T]
    position: Array  # [T]; -1 for padding and for rejected drafts
    streams: Array  # [T, n or 1, D]
    taps: Array  # [T, tapped layers, D]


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


def project(model: Model, weights: Projection, x: Array) -> Array:
    """Normalises x and then multiplies it by the projection's matrix."""
    return model.ops.linear(normalize(model, weights, x), weights.matrix, 0)


def normalize(model: Model, weights: Projection, x: Array) -> Array:
    return model.ops.rms_norm(x, weights.gain, 0, eps=model.config.norm_eps)


def draft_pools(block: Model, pools: Pools) -> Pools:
    """Returns the draft blocks' pools, under their names without the draft prefix."""
    return {name: pools[DRAFT + name] for name in block.pools}


def with_draft_pools(pools: Pools, block_pools: Pools) -> Pools:
    """Returns `pools` with the draft blocks' pools put back under their prefixed names."""
    return pools | {DRAFT + name: pool for name, pool in block_pools.items()}


def place(block: Model, slot: Array, stored_at: Array, position: Array) -> AttentionMetadata:
    """Builds metadata for rows stored at `stored_at` (-1 for padding) but rotated by `position`."""
    spec = block.config.layers[0]
    cos_sin = rope_cos_sin(spec.rotary, position)
    metadata = attention_metadata(block.layout, spec, slot, stored_at)
    return metadata._replace(
        cos_sin=cos_sin, inverse_cos_sin=reverse(cos_sin), entry_cos_sin=cos_sin
    )


def store_context(
    block: Model,
    params: Params,
    pools: Pools,
    tables: PageTables,
    index: Index,
    x: Array,  # [T, D]
    metadata: AttentionMetadata,
) -> Pools:
    """Writes one block's cache rows for x, without running its attention or experts."""
    layer = block, block.config.layers[0], params, _layer_indices(index)
    _, kv = projections.attention_inputs(block, params.attention, index, x)
    pools = store_window(*layer, kv, metadata, tables, pools)
    return store_entries(*layer, x, kv, metadata, tables, pools)


def run_blocks(
    block: Model,
    spec: Layer,
    params: Params,
    tables: PageTables,
    metadata: AttentionMetadata,
    inputs: tuple[Array, Pools, Selected],
) -> tuple[Array, Pools, Selected]:
    """Runs all draft blocks on streams [T, n, D]. Returns the final streams, pools and picks."""
    values, pools, selected = inputs
    # Draft blocks route by score, not by token id, so the tokens only have to mark padding.
    tokens = jnp.where(metadata.position >= 0, 0, -1)
    rows = Rows(tokens, metadata.slot, metadata.position)

    def run(carry: Carry, index: Array) -> tuple[Carry, None]:
        return run_layer(block, spec, params, _layer_indices(index), rows, metadata, tables, carry)[
            0
        ], None

    carry = Carry(pools, streams.start_loop(block, values), selected)
    carry, _ = lax.scan(run, carry, jnp.arange(len(block.config.layers)))
    return streams.end(block, carry.streams), carry.pools, carry.selected


def _layer_indices(index: Index) -> LayerIndices:
    """Returns a block's indices, which are the same in every stack since all blocks are alike."""
    return LayerIndices._make([index] * len(LayerIndices._fields))
