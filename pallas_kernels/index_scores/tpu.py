"""Index scores: a step for each 32 queries and 4,096 places, as far as the longest count reaches.

Neighbouring queries of one request form a run, which shares each 512 keys that are copied and
widened. A query's heads are the rows of a product, and are weighed and summed on the spot.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.formats.tpu import SUBLANES, LinedRows, padded, round_up
from pallas_kernels.index_scores.reference import scale_head_weights
from pallas_kernels.tpu.codes import unpack_rows
from pallas_kernels.tpu.gather import TILE, Gather
from pallas_kernels.tpu.launch import IN_HBM, Ref, dot, double_buffered, launch, turned

QUERIES, PLACES, KEYS = 32, 4096, 512


def index_scores(
    queries: Array,
    head_weights: Array,
    keys: LinedRows,
    slot: Array,
    count: Array,
    blocks: Array | None = None,
    *,
    block_size: int = 1,
) -> Array:
    (tokens, heads, _), page_rows = queries.shape, keys.page_rows
    # Each query's copies, by the first row of each among all of the layer's rows.
    if blocks is None:
        unit, sources, request = page_rows, keys.table[slot] * page_rows, slot
    else:
        page, row = jnp.divmod(jnp.maximum(blocks, 0) * block_size, page_rows)
        unit, sources = block_size, keys.table[slot[:, None], page] * page_rows + row
        request = jnp.arange(tokens)  # each has blocks of its own
    places, gather = sources.shape[1] * unit, Gather(keys.lines, unit)
    rows, wide = min(QUERIES, round_up(tokens, SUBLANES)), min(PLACES, round_up(places, KEYS))
    sources = padded(sources, rows, wide // unit)
    sources = sources.reshape(len(sources) // rows, rows, -1, wide // unit).swapaxes(1, 2)

    def kernel(scalars: Any, inputs: Any, out: Ref, scratch: Any) -> None:
        (layer, sizes, counts), (queries, weights, sources, pool) = scalars, inputs
        (buffers, arrived), first = scratch, pl.program_id(0) * rows
        done = pl.program_id(1) * wide

        @pl.loop(0, rows)
        def _run(leader: Array) -> None:
            left = jnp.clip(counts[first + leader] - done, 0, wide)

            def copies(step: Array, side: Array, action: str) -> None:
                @pl.loop(0, pl.cdiv(jnp.minimum(left - step * KEYS, KEYS), unit))
                def _copy(place: Array) -> None:
                    at = sources[leader, step * (KEYS // unit) + place]
                    source = pool.at[layer[0], lax.div(at, page_rows)], at & (page_rows - 1)
                    getattr(
                        gather.copy(*source, buffers.at[side], place, arrived.at[side]), action
                    )()

            def score(step: Array, side: Array, _: None) -> None:
                words = [gather.words(buffers.at[side], tile) for tile in range(KEYS // TILE)]
                own = unpack_rows(jnp.concatenate(words, axis=1), keys.format).astype(jnp.bfloat16)

                @pl.loop(leader, leader + sizes[first + leader])
                def _query(query: Array) -> None:
                    terms = turned(weights[query]) * jnp.maximum(dot(queries[query], own), 0)
                    out[pl.ds(query, 1), pl.ds(pl.multiple_of(step * KEYS, KEYS), KEYS)] = (
                        terms.sum(0, keepdims=True)
                    )

            double_buffered(copies, 0, pl.cdiv(left, KEYS), score)

    queries = padded(keys.format.unpack(queries).astype(jnp.bfloat16), rows)
    weights = padded(scale_head_weights(head_weights, keys.format.width), rows)[:, None]
    blocks_in = (
        pl.BlockSpec((rows, *queries.shape[1:]), lambda q, p, _: (q, 0, 0)),
        pl.BlockSpec((rows, 1, heads), lambda q, p, _: (q, 0, 0)),
        pl.BlockSpec(
            (None, None, *sources.shape[2:]), lambda q, p, _: (q, p, 0, 0), memory_space=pltpu.SMEM
        ),
        IN_HBM,
    )
    return launch(
        kernel,
        "index_scores",
        (len(sources), jnp.maximum(pl.cdiv(count.max(), wide), 1)),
        (keys.layer, *_runs(request, count, rows)),
        ((queries, weights, sources, keys.pool), blocks_in),
        (
            jax.ShapeDtypeStruct((tokens, places), jnp.float32),
            pl.BlockSpec((rows, wide), lambda q, p, _: (q, p)),
        ),
        gather.scratch(KEYS // TILE),
    )


def _runs(request: Array, count: Array, rows: int) -> tuple[Array, Array]:
    """At the first query of each run within a step: its size and largest count. Elsewhere 0."""
    request, count = (padded(x, rows, fill=-1).reshape(-1, rows) for x in (request, count))
    leads = (request != jnp.roll(request, 1, axis=1)).at[:, 0].set(True)
    run = leads.cumsum(1)
    follows = leads[..., None] & (run[..., None] == run[:, None])
    return follows.sum(2).ravel(), jnp.where(follows, count[:, None], 0).max(2).ravel()
