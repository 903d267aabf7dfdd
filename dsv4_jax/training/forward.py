"""Scores packed sequences with the engine's own forward pass, over a KV cache of their own.

The engine gives a token the same bits however it is batched and chunked, so these steps need not
be those that sampled it.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.backends.hopper import Hopper
from dsv4_jax.cache.pages import PAGE_TOKENS, PAGED, Lifetime, pages_for
from dsv4_jax.cache.pools import PageTables, Pools, pool_shapes
from dsv4_jax.model import embedding
from dsv4_jax.model.layer import Rows
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.model.replay import choice_widths
from dsv4_jax.model.step import forward
from dsv4_jax.parallel.layout import DATA
from dsv4_jax.sampling.logprobs import log_softmax
from dsv4_jax.training.packing import Pack, Record, Weights, storable
from pallas_kernels.tiling import in_fixed_tiles

# The most rows and sequences in a step, and the most rows that have logits at once.
STEP_ROWS, GPU_STEP_ROWS, STEP_SLOTS, HEAD_ROWS = 2048, 8192, 64, 256
ROW_MULTIPLE = 16  # as in the engine's buckets

Results = tuple[Array, Record | None]


def score(
    model: Model, inverse_temperature: float, weights: Weights, pack: Pack, *, recording: bool
) -> Results:
    """Returns the log-probability [T] of the token after each row, and a `Record` if asked."""
    # XLA would fold constant inputs at compile time, with other arithmetic than the device's.
    (params, bank), pack = lax.optimization_barrier((weights, pack))
    count, slots = len(pack.token), min(pack.sequences, STEP_SLOTS)
    most = GPU_STEP_ROWS if isinstance(model.backend, Hopper) else STEP_ROWS
    bucket = min(count + -count % ROW_MULTIPLE, most)
    # Slots and pages are handed out in rings, which have room for all the sequences of one step.
    pages = pages_for(pack.longest) + (pages_for(bucket) + slots) * (slots > 1)
    sequence = jnp.cumsum(pack.position == 0) - 1
    first_page = jnp.cumsum(pack.position % PAGE_TOKENS == 0) - 1 - pack.position // PAGE_TOKENS

    def step(carry: tuple[Array, Pools, Results]) -> tuple[Array, Pools, Results]:
        start, pools, results = carry
        row = start + jnp.arange(bucket)
        real = (row < count) & (sequence[row] < sequence[start] + slots)
        slot = jnp.where(real, sequence[row] % slots, -1)
        firsts = jnp.zeros(slots, int).at[slot].max(jnp.where(real, first_page[row], 0))
        table = (firsts[:, None] + jnp.arange(pages_for(pack.longest))) % pages
        engram_rows = None if pack.engram_rows is None else pack.engram_rows[row]
        rows = Rows(pack.token[row], slot, pack.position[row], engram_rows=engram_rows)
        rows = rows._replace(adapter=jnp.zeros_like(slot) if params.adapters else None)
        out = forward(model, params, pools, PageTables(table, table), rows, bank=bank)

        head = partial(_score_tile, model, inverse_temperature, params)
        tile = min(HEAD_ROWS, bucket // 2)
        logprobs = in_fixed_tiles(head, out.streams, pack.following[row], rows=tile)
        experts, picks = (
            {layer: x for layer, x in enumerate(by_layer) if x is not None}
            for by_layer in zip(*out.choices, strict=True)
        )
        hidden_states = [storable(each, model.dtype) for each in out.hidden_states]
        new = logprobs, Record(hidden_states, experts, picks) if recording else None
        target = jnp.where(real, row, count)
        results = jax.tree.map(lambda x, part: x.at[target].set(part, mode="drop"), results, new)
        return start + real.sum(), out.pools, results

    def has_rows_left(carry: tuple[Array, Pools, Results]) -> Array:
        replicas = model.layout.split(DATA)  # they may share experts, so they stop together
        return (lax.pmin(carry[0], replicas) if replicas else carry[0]) < count

    units = dict.fromkeys(PAGED, pages) | {Lifetime.SLOT: slots}
    pools = jax.tree.map(jnp.zeros_like, pool_shapes(model.pools, units))
    blank = jnp.zeros(count, jnp.float32), _blank_record(model, count) if recording else None
    return lax.while_loop(has_rows_left, step, (jnp.int32(0), pools, blank))[2]


def _score_tile(
    model: Model, inverse_temperature: float, params: Params, streams: Array, tokens: Array
) -> Array:
    logits = embedding.logits(model, params, streams)
    if inverse_temperature != 1:  # in the order of `sampler.processed_logits`
        logits = (logits - logits.max(1, keepdims=True)) * inverse_temperature
    return jnp.take_along_axis(log_softmax(logits), tokens[:, None], axis=1)[:, 0]


def _blank_record(model: Model, rows: int) -> Record:
    config = model.config
    streams = storable(jnp.zeros((rows, config.streams, config.hidden_size)), model.dtype)
    choices = jax.tree.map(lambda k: jnp.zeros((rows, k), jnp.int32), choice_widths(config))
    return Record([streams] * len(config.layers), *choices)
