"""What all draft heads share: blocks, which are window layers with a pool of their own."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.cache.pools import DRAFT_WINDOW, WINDOW, PageTables, Pools, describe_pools
from dsv4_jax.model.layers import Model
from dsv4_jax.model.paged_attention import Stacks, locate
from dsv4_jax.model.params import Params, Projection
from dsv4_jax.model.positions import turns
from dsv4_jax.model.step import Carry, run_layer
from pallas_kernels.formats.rows import PagedRows
from pallas_kernels.formats.weights import Index

NO_DRAFT = -1

# From the logits [C, V] of draft i, the drafts [C, drafts] before it, and i, to tokens [C].
Choose = Callable[[Array, Array, Array], Array]


class Seen(NamedTuple):
    """A step's rows, once the backbone has run and drafts have been judged."""

    token: Array  # [T]
    slot: Array  # [T]
    position: Array  # [T]; -1 for padding and for rejected drafts
    streams: Array  # [T, n, D]
    taps: Array  # [tapped layers, T, D]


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


class Span(NamedTuple):
    """Where each of a block's rows stands, where it is stored, and the rows that it attends to."""

    slot: Array
    position: Array
    stored_at: Array  # -1 for padding
    window_start: Array
    window_count: Array


def as_model(model: Model, params: Params) -> tuple[Model, Params]:
    """The blocks as a model of their own, with the backbone's embedding and head."""
    assert params.draft
    own = params.draft.blocks.replace(embedding=params.embedding, head=params.head)
    return replace(model, config=model.config.draft_blocks), own


def project(model: Model, weights: Projection, x: Array) -> Array:
    return model.ops.linear(normalize(model, weights, x), weights.matrix, 0)


def normalize(model: Model, weights: Projection, x: Array) -> Array:
    return model.ops.rms_norm(x, weights.gain, 0, eps=model.config.norm_eps)


def store_context(
    model: Model,
    params: Params,
    pool: Array,
    tables: PageTables,
    block: Index,
    x: Array,  # [T, D]
    place: tuple[Array, Array, Array],  # the first three of a `Span`
) -> Array:
    """Writes a block's window rows. They need neither its attention nor its experts."""
    config, weights, (slot, position, index) = model.config, params.attention, place
    kv = model.ops.linear(x, weights.query_kv, block)[:, config.query_rank :]
    rows = PagedRows(pool, block, tables.window, describe_pools(config, model.dtype)[WINDOW].format)
    turn = turns(config.layers[0].rotary, position)
    return model.ops.store_rows(kv, weights.kv_gain, turn, rows, slot, index, eps=config.norm_eps)


def run_blocks(
    model: Model, params: Params, pools: Pools, tables: PageTables, streams: Array, span: Span
) -> tuple[Array, Pools]:
    spec, real = model.config.layers[0], span.stored_at >= 0
    places = locate(model.layout, spec, span.slot, span.position)._replace(
        position=span.stored_at,
        window_start=span.window_start,
        window_count=jnp.where(real, span.window_count, 0),
        window_limit=spec.window + len(real),  # a drafted row may also see the others
    )
    tokens = jnp.where(real, 0, -1)  # scores route them, so only padding matters

    def block(carry: Carry, index: Array) -> tuple[Carry, None]:
        at = Stacks(index, index)
        return run_layer(model, spec, params, at, tokens, places, tables, carry)[0], None

    carry = streams, {WINDOW: pools[DRAFT_WINDOW]}
    (streams, own), _ = lax.scan(block, carry, jnp.arange(len(model.config.layers)))
    return streams, pools | {DRAFT_WINDOW: own[WINDOW]}
