"""Implements DSpark, whose blocks draft several tokens in one pass.

The blocks attend to context rows made from the backbone's streams. A draft's rows are stored past
the sequence's end, where context rows later replace them.
"""

import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.cache.pools import PageTables, Pools
from dsv4_jax.config.layers import DSpark
from dsv4_jax.model import embedding
from dsv4_jax.model.attention.selection import Selected
from dsv4_jax.model.drafters import blocks
from dsv4_jax.model.drafters.blocks import NO_DRAFT, Choose, Cursor, DraftInputs, Proposal
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import DSparkHead, Params
from pallas_kernels.formats.numbers import narrow, widen
from pallas_kernels.hyper_connection.reference import Connection, collapse


def observe(
    model: Model, params: Params, pools: Pools, tables: PageTables, inputs: DraftInputs
) -> Pools:
    """Projects the tapped streams to context rows, and stores them in every block's pools."""
    head = params.draft
    assert isinstance(head, DSparkHead)
    assert inputs.taps is not None
    joined = model.ops.linear(inputs.taps.reshape(len(inputs.taps), -1), head.from_taps.matrix, 0)
    context = model.ops.rms_norm(joined, head.from_taps.gain, 0, eps=model.config.norm_eps)
    block, block_params = blocks.as_model(model, params)
    metadata = blocks.block_metadata(block, tables, inputs.slot, inputs.position, inputs.position)

    def store(pools: Pools, index: Array) -> tuple[Pools, None]:
        layer = blocks.bind_block(block, specs[0], block_params, index)
        return blocks.store_context(layer, context, metadata, pools), None

    specs = block.config.layers
    stored, _ = lax.scan(store, blocks.draft_pools(block, pools), jnp.arange(len(specs)))
    return blocks.with_draft_pools(pools, stored)


def propose(
    model: Model, params: Params, pools: Pools, tables: PageTables, cursor: Cursor, choose: Choose
) -> tuple[Proposal, Pools]:
    """Runs the blocks once on the newest token followed by noise tokens, then drafts in order.

    The Markov head adds to each draft's logits a term that depends on the token before it.
    """
    spec, head = model.config.draft, params.draft
    assert isinstance(spec, DSpark)
    assert isinstance(head, DSparkHead)
    block, block_params = blocks.as_model(model, params)
    requests, size = len(cursor.slot), spec.block_size
    slot, length, limit, token = (jnp.repeat(column, size) for column in cursor)
    offset = jnp.tile(jnp.arange(size), requests)
    position, start = length + offset, jnp.maximum(length - block.config.window, 0)
    real = position < limit
    stored_at = jnp.where(real, position, -1)
    metadata = blocks.block_metadata(block, tables, slot, stored_at, position)._replace(
        window_start=start,  # each row sees the whole draft
        window_count=jnp.where(real, jnp.minimum(length + size, limit) - start, 0),
        window_limit=block.config.window + size,
    )
    streams = embedding.embed(model, params, jnp.where(offset == 0, token, spec.noise_token))
    inputs = streams, blocks.draft_pools(block, pools), Selected()
    streams, stored, _ = blocks.run_blocks(block, spec.blocks[0], block_params, metadata, inputs)
    pools = blocks.with_draft_pools(pools, stored)
    streams = streams[(size * jnp.arange(requests) + jnp.arange(spec.tokens)[:, None]).ravel()]
    base = embedding.logits(block, block_params, streams).reshape(spec.tokens, requests, -1)

    def draft(carry: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], tuple]:
        token, drafts = carry
        markov = narrow(head.markov_embedding.expand(jnp.maximum(token, 0)), model.dtype)
        logits = base[i] + model.ops.linear(markov, head.markov_head, 0, dtype=jnp.float32)
        token = choose(logits, drafts, i)
        return (token, drafts.at[:, i].set(token)), (logits, markov)

    blank = jnp.full((requests, spec.tokens), NO_DRAFT)
    (_, drafts), (logits, markov) = lax.scan(draft, (cursor.token, blank), jnp.arange(spec.tokens))
    confidences = _confidences(block, block_params, head, streams, markov.reshape(len(streams), -1))
    return Proposal(drafts, logits.swapaxes(0, 1), confidences.reshape(-1, requests).T), pools


def _confidences(
    block: Model, params: Params, head: DSparkHead, streams: Array, markov: Array
) -> Array:
    """Returns acceptance logits [R] from the final streams and Markov embeddings [R, rank]."""
    reader, residual = params.head_connection, block.config.layers[0].residual
    hidden = streams[:, 0]
    if residual and isinstance(reader, Connection):
        hidden, _ = collapse(streams, reader.of_layer(0), residual.eps, block.config.norm_eps)
    return (jnp.concatenate([widen(hidden), widen(markov)], axis=1) * head.confidence[0]).sum(1)
