"""What all draft heads share: blocks, which are layers with pools of their own."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.cache.pools import DRAFT, PageTables, Pools
from dsv4_jax.config.layers import Layer
from dsv4_jax.model import streams
from dsv4_jax.model.attention import projections
from dsv4_jax.model.attention.metadata import AttentionMetadata, LayerIndices, locate
from dsv4_jax.model.attention.paged import store_entries, store_window
from dsv4_jax.model.attention.rope import reverse, rope_cos_sin
from dsv4_jax.model.attention.selection import Selected
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params, Projection
from dsv4_jax.model.step import Carry, Rows, run_layer
from pallas_kernels.formats.weights import Index

NO_DRAFT = -1

# From the logits [C, V] of draft i, the drafts [C, drafts] before it, and i, to tokens [C].
Choose = Callable[[Array, Array, Array], Array]


class DraftInputs(NamedTuple):
    """A step's rows, once the backbone has run and drafts have been judged."""

    token: Array  # [T]
    slot: Array  # [T]
    position: Array  # [T]; -1 for padding and for rejected drafts
    streams: Array  # [T, n or 1, D]
    taps: Array  # [T, tapped layers, D]


class Cursor(NamedTuple):
    """Where C requests stand. int32 [C] each."""

    slot: Array
    length: Array  # positions that the backbone has computed
    limit: Array  # positions from here on have no page; 0 for padding
    token: Array  # sampled for position `length`


class Proposal(NamedTuple):
    """What goes unused costs nothing under jit."""

    tokens: Array  # [C, drafts]
    logits: Array  # [C, drafts, V]
    confidences: Array | None  # [C, drafts]: logits of each draft's acceptance


def as_model(model: Model, params: Params) -> tuple[Model, Params]:
    """The blocks as a model of their own, with the backbone's embedding and head."""
    assert params.draft
    own = params.draft.blocks.replace(embedding=params.embedding, head=params.head)
    return replace(model, config=model.config.draft_blocks), own


def project(model: Model, weights: Projection, x: Array) -> Array:
    return model.ops.linear(normalize(model, weights, x), weights.matrix, 0)


def normalize(model: Model, weights: Projection, x: Array) -> Array:
    return model.ops.rms_norm(x, weights.gain, 0, eps=model.config.norm_eps)


def own_pools(block: Model, pools: Pools) -> Pools:
    """By the names that the blocks, as a model of their own, know them by."""
    return {name: pools[DRAFT + name] for name in block.pools}


def with_own(pools: Pools, own: Pools) -> Pools:
    return pools | {DRAFT + name: pool for name, pool in own.items()}


def place(block: Model, slot: Array, stored_at: Array, position: Array) -> AttentionMetadata:
    """Rows that are stored at one position, or -1 for padding, and rotated by another."""
    spec = block.config.layers[0]
    cos_sin = rope_cos_sin(spec.rotary, position)
    metadata = locate(block.layout, spec, slot, stored_at)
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
    """Writes a block's rows. They need neither its attention nor its experts."""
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
    """From streams [T, n, D] to those at their end, with the pools and any picks."""
    values, pools, selected = inputs
    tokens = jnp.where(metadata.position >= 0, 0, -1)  # scores route them, so only padding matters
    rows = Rows(tokens, metadata.slot, metadata.position)

    def run(carry: Carry, index: Array) -> tuple[Carry, None]:
        return run_layer(block, spec, params, _layer_indices(index), rows, metadata, tables, carry)[
            0
        ], None

    carry = Carry(pools, streams.start_loop(block, values), selected)
    carry, _ = lax.scan(run, carry, jnp.arange(len(block.config.layers)))
    return streams.end(block, carry.streams), carry.pools, carry.selected


def _layer_indices(index: Index) -> LayerIndices:
    """All blocks are alike."""
    return LayerIndices._make([index] * len(LayerIndices._fields))
