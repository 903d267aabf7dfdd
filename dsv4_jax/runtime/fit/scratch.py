"""Estimates the memory that a step needs beside weights and pools."""

import math
from dataclasses import replace

import jax.numpy as jnp

from dsv4_jax.cache.pages import STAGED_TILES, TILE_PAGES
from dsv4_jax.cache.pools import entries_pool, unit_bytes
from dsv4_jax.config.settings import Settings
from dsv4_jax.model.attention.selection import INDEX_SCORE_BYTES
from dsv4_jax.model.model import Model, Scratch
from dsv4_jax.scheduler.capacity import TRACED_ROWS
from dsv4_jax.step.plan import SCORE_ROWS
from pallas_kernels.ops import Ops

SAMPLER_BYTES = 48  # for each token id of a row: its rules, and the sampler's working copies
RULE_BYTES = 11  # of those, the rules


def ffn_row_bytes(model: Model) -> int:
    """Estimates a device's FFN scratch for each row of its replica's step."""
    config, layout = model.config, model.layout
    mixtures = config.mixtures.values()
    routed = [ffn.experts_per_token * (config.hidden_size + 2 * ffn.width) for ffn in mixtures]
    experts = 4 * max(routed + [3 * ffn.width for ffn in config.mlps.values()])
    if layout.expert_axes:
        # There is room to send and to receive every row, and then each of its experts' outputs.
        row = config.hidden_size * jnp.dtype(model.dtype).itemsize
        outputs = row * max((ffn.experts_per_token for ffn in mixtures), default=0)
        experts = max(experts, 3 * outputs) + 2 * row
    return experts * layout.data if layout.expert_parallel else experts // layout.context


def fetch_bytes(model: Model, rows: int, rounds: int) -> int:
    """Returns the buffers in which a context shard sends and receives one layer's entries.

    They have room for all the picks of `rows` rows, or else for the shard's `rounds` pages.
    """
    layout, sizes = model.layout, [0]
    for compression in model.config.compressions:
        if layout.context > 1 and (pool := model.pools[entries_pool(compression)]).striped:
            held, selection = rounds * pool.rows, compression.selection
            room = min(held, layout.own_row_count(rows) * selection.top_k) if selection else held
            sizes.append(2 * layout.context * room * pool.unit_bytes // (pool.layers * pool.rows))
    return max(sizes)


def _ffn_scratch_bytes(model: Model, rows: int) -> int:
    """Estimates the scratch of each FFN device, if every replica sends it a step of `rows`."""
    layout = model.layout
    return rows * layout.data // layout.ffn * ffn_row_bytes(replace(model, layout=layout.ffn_side))


def scratch_bytes(model: Model, rows: int, slots: int) -> int:
    """Estimates the scratch of a step of `rows` rows, at any context length."""
    config, layout = model.config, model.layout
    heads, itemsize = config.attention.heads, jnp.dtype(model.dtype).itemsize
    queries = 4 * heads * config.attention.head_dim * itemsize
    if model.ops.attention is not Ops.attention:  # the reference is shown every head
        queries //= layout.tensor
    # Where the FFNs have devices of their own, only a draft head's are here.
    experts = ffn_row_bytes(model) if config.draft or not layout.ffn else 0
    # Both sides run one program, and XLA gives every device the scratch of its larger branch.
    other_side = _ffn_scratch_bytes(model, rows) if layout.ffn else 0
    sampled = max(slots, min(rows, slots * (1 + config.drafts)))
    sampler = (sampled + SCORE_ROWS) * config.vocab_size * SAMPLER_BYTES
    if config.draft:
        rows = max(rows, min(rows, slots) * config.draft.lookahead)
    own_rows = layout.own_row_count(rows)
    parts = Scratch(
        index_scores=INDEX_SCORE_BYTES,
        queries=own_rows * queries,
        streams=rows * config.streams * config.hidden_size * 4,
        experts=rows * experts,
        engram=own_rows * _engram_row_bytes(model),
        sampler=sampler,
        rules=slots * config.vocab_size * RULE_BYTES,
    )
    return max(model.backend.peak_scratch(model, parts), other_side)


def _engram_row_bytes(model: Model) -> int:
    """Returns the size of what a token looks up, and of the keys and value made from it."""
    config = model.config
    if not config.engram:
        return 0
    copies = 1 + model.backend.takes_late_rows(model.layout)  # late rows go into a copy
    looked_up = copies * 4 * math.prod(config.engram.shape)
    return looked_up + 2 * (config.streams + 1) * config.hidden_size


def traced_step_bytes(model: Model) -> int:
    """Returns the memory in which traced steps keep every layer's streams.

    There are three copies: one for each of two steps in flight, and one as a loop stacks them.
    """
    config, rows = model.config, TRACED_ROWS * model.layout.data
    width = len(config.layers) * config.streams * config.hidden_size
    return 3 * rows * width * jnp.dtype(model.dtype).itemsize


def working_bytes(settings: Settings, model: Model, rows: int, slots: int) -> int:
    """Estimates all that a device needs beside weights and pools, for steps of up to `rows`."""
    working = scratch_bytes(model, rows, slots) + traced_step_bytes(model) * settings.enable_traces
    # Returned choices have three copies too.
    working += 3 * 4 * rows * model.layout.data * model.returned.columns(model.config)
    if settings.kv_tiers:
        tiles = (pages * unit_bytes(model.whole_pools, x) for x, pages in TILE_PAGES.items())
        working += STAGED_TILES * max(tiles)
    return working
