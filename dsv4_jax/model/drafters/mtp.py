"""Implements multi-token prediction: one block drafts a token at a time from its last output.

Row t joins the streams at t with token t + 1. It is stored at t + 1, so that no page depends on a
later token. The newest streams wait for that token in a tails pool, and the streams at each page's
end are kept in an overlaps pool.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.cache import pools as names
from dsv4_jax.cache.pages import PAGE_TOKENS
from dsv4_jax.cache.pools import DRAFT_INPUTS, PageTables, Pools
from dsv4_jax.config.layers import Layer, Makes, Mtp
from dsv4_jax.model import embedding
from dsv4_jax.model.attention.paged import paged
from dsv4_jax.model.attention.selection import nothing_selected
from dsv4_jax.model.drafters import blocks
from dsv4_jax.model.drafters.blocks import NO_DRAFT, Choose, Cursor, DraftInputs, Proposal
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import JoinedMtpHead, MtpHead, Params, Projection
from dsv4_jax.model.streams import read_connection
from pallas_kernels.formats.numbers import narrow, widen

TAILS, OVERLAPS = names.tails_pool(DRAFT_INPUTS), names.overlaps_pool(DRAFT_INPUTS)


def observe(
    model: Model, params: Params, pools: Pools, tables: PageTables, inputs: DraftInputs
) -> Pools:
    """Stores the block's rows for a step, and keeps the streams that still await a next token."""
    slot, position, real = inputs.slot, inputs.position, inputs.position >= 0
    follows = real & jnp.roll(real, 1).at[0].set(False) & (slot == jnp.roll(slot, 1))
    streams = _draft_input(model, params, params, inputs.streams)
    waiting = _waiting_streams(model, pools, slot)
    previous = jnp.where(follows[:, None, None], jnp.roll(streams, 1, axis=0), waiting)
    block, block_params = blocks.as_model(model, params)
    joined = join(model, params, previous, inputs.token)
    x, _ = read_connection(block, block_params.attention_connection, 0, joined)
    stored_at = jnp.where(position > 0, position, -1)
    metadata = blocks.block_metadata(block, tables, slot, stored_at, position - 1)
    layer = blocks.bind_block(block, block.config.layers[0], block_params, 0)
    stored = blocks.store_context(layer, x, metadata, blocks.draft_pools(block, pools))

    rows = widen(streams).reshape(len(slot), -1)
    last = jnp.where(real & ~jnp.roll(follows, -1), slot, pools[TAILS].shape[1])
    ended_page = jnp.where(real & ((position + 1) % PAGE_TOKENS == 0), position // PAGE_TOKENS, -1)
    if not model.config.window:  # the overlaps are then paged and sharded like the entries
        ended_page = replace(metadata.stripe, page_rows=1).local(ended_page)
    return blocks.with_draft_pools(pools, stored) | {
        TAILS: pools[TAILS].at[0, last, 0].set(rows, mode="drop"),
        OVERLAPS: paged(model, pools, metadata, OVERLAPS, 0).write(slot, ended_page, rows),
    }


def propose(
    model: Model, params: Params, pools: Pools, tables: PageTables, cursor: Cursor, choose: Choose
) -> tuple[Proposal, Pools]:
    """Drafts one token at a time, feeding the block its previous output and token."""
    head, requests = model.config.draft, len(cursor.slot)
    assert isinstance(head, Mtp)
    block, block_params = blocks.as_model(model, params)

    def draft(spec: Layer, carry: tuple[Any, ...], i: Array) -> tuple[tuple[Any, ...], Array]:
        streams, token, drafts, stored, selected = carry
        index = cursor.length + i
        real, count = index < cursor.limit, jnp.minimum(index, spec.window)
        positions = jnp.where(real, index, -1), index - 1
        metadata = blocks.block_metadata(block, tables, cursor.slot, *positions)._replace(
            window_start=index + 1 - count,
            window_count=jnp.where(real, count, 0),
            skips_first_entry=True,
        )
        inputs = join(model, params, streams, token), stored, selected
        streams, stored, selected = blocks.run_blocks(block, spec, block_params, metadata, inputs)
        logits = embedding.logits(block, block_params, streams)
        token = choose(logits, drafts, i)
        streams = _draft_input(model, params, block_params, streams)
        return (streams, token, drafts.at[:, i].set(token), stored, selected), logits

    (first,), steps = head.blocks, jnp.arange(head.tokens)
    later = replace(first, makes=Makes.NOTHING) if head.keeps_picks else first
    waiting = _waiting_streams(model, pools, cursor.slot)
    drafts, stored = jnp.full((requests, head.tokens), NO_DRAFT), blocks.draft_pools(block, pools)
    own_requests = model.layout.own_row_count(requests)
    selected = nothing_selected(replace(block.config, layers=(later,)), own_requests)
    carry: tuple[Any, ...] = waiting, cursor.token, drafts, stored, selected
    first_count, logits = 1 if head.keeps_picks else head.tokens, []
    for spec, spec_steps in (first, steps[:first_count]), (later, steps[first_count:]):
        if len(spec_steps):
            carry, more = lax.scan(partial(draft, spec), carry, spec_steps)
            logits.append(more)
    _, _, drafts, stored, _ = carry
    proposal = Proposal(drafts, jnp.concatenate(logits).swapaxes(0, 1), None)
    return proposal, blocks.with_draft_pools(pools, stored)


def _waiting_streams(model: Model, pools: Pools, slot: Array) -> Array:
    """Returns each slot's newest streams [T, n, D], which `observe` has kept."""
    streams = narrow(pools[TAILS][0, slot, 0], model.dtype)
    return streams.reshape(len(slot), -1, model.config.hidden_size)


def _draft_input(model: Model, params: Params, producer: Params, streams: Array) -> Array:
    """Returns the MTP input [T, n, D] for the final streams of the backbone or the draft block.

    `producer` is the parameters of whichever of the two made the streams.
    """
    if isinstance(params.draft, MtpHead):
        return streams
    return read_connection(model, producer.head_connection, 0, streams)[0][:, None]


def join(model: Model, params: Params, streams: Array, token: Array) -> Array:
    """Returns the block's input [T, n, D], from streams and the tokens [T] that follow them."""
    head, embedded = params.draft, embedding.embed(model, params, token)[:, 0]
    norm = partial(model.ops.rms_norm, eps=model.config.norm_eps)
    if isinstance(head, JoinedMtpHead):
        both = [norm(embedded, head.token_gain, 0), norm(streams[:, 0], head.hidden_gain, 0)]
        return model.ops.linear(jnp.concatenate(both, axis=1), head.from_both, 0)[:, None]
    assert isinstance(head, MtpHead)

    def project(weights: Projection, x: Array) -> Array:
        return model.ops.linear(norm(x, weights.gain, 0), weights.matrix, 0)

    from_token = project(head.from_token, embedded)
    from_streams = project(head.from_streams, streams.reshape(-1, streams.shape[-1]))
    joined = widen(from_streams).reshape(streams.shape) + widen(from_token)[:, None]
    return narrow(joined, model.dtype)
