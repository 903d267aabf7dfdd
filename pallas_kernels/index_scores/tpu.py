"""Computes index scores with a grid step per 32 queries and 4,096 keys, up to the largest count.

Neighbouring queries of one sequence form a run, which shares each 512 keys that are copied and
widened. A query's heads are the rows of a product, and are weighed and summed on the spot.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.formats.tpu import SUBLANES, WHOLE_LINES, LinedRows, padded, round_up
from pallas_kernels.index_scores.reference import scale_head_weights
from pallas_kernels.ops import supports
from pallas_kernels.tpu.codes import has_whole_groups, unpack_rows
from pallas_kernels.tpu.gather import TILE, Gather, double_buffered
from pallas_kernels.tpu.launch import IN_HBM, Ref, dot, launch, turned

QUERIES, COLUMNS, KEYS = 32, 4096, 512
UNITS = range(0, 2**31, WHOLE_LINES)  # the rows that one copy can take


@supports(key_format=has_whole_groups, page_key_count=UNITS, candidate_block_size=UNITS)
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
    # `sources` has the first row of each unit that a query copies, numbered over the whole layer.
    if blocks is None:
        unit, sources, request = page_rows, keys.table[slot] * page_rows, slot
    else:
        page, row = jnp.divmod(jnp.maximum(blocks, 0) * block_size, page_rows)
        unit, sources = block_size, keys.table[slot[:, None], page] * page_rows + row
        request = jnp.arange(tokens)  # each has blocks of its own
    columns, gather = sources.shape[1] * unit, Gather(keys.lines, unit)
    rows = min(QUERIES, round_up(tokens, SUBLANES))
    step_columns = min(COLUMNS, round_up(columns, KEYS))
    sources = padded(sources, rows, step_columns // unit)
    sources = sources.reshape(len(sources) // rows, rows, -1, step_columns // unit).swapaxes(1, 2)

    def kernel(scalars: Any, inputs: Any, out: Ref, scratch: Any) -> None:
        (layer, sizes, counts), (queries, weights, sources, pool) = scalars, inputs
        (buffers, arrived), first = scratch, pl.program_id(0) * rows
        done = pl.program_id(1) * step_columns

        @pl.loop(0, rows)
        def _run(leader: Array) -> None:
            left = jnp.clip(counts[first + leader] - done, 0, step_columns)

            def copies(step: Array, side: Array, action: str) -> None:
                @pl.loop(0, pl.cdiv(jnp.minimum(left - step * KEYS, KEYS), unit))
                def _copy(unit_index: Array) -> None:
                    first_row = sources[leader, step * (KEYS // unit) + unit_index]
                    page = pool.at[layer[0], lax.div(first_row, page_rows)]
                    args = first_row & (page_rows - 1), buffers.at[side], unit_index
                    getattr(gather.copy(page, *args, arrived.at[side]), action)()

            def score(step: Array, side: Array, _: None) -> None:
                words = [gather.words(buffers.at[side], tile) for tile in range(KEYS // TILE)]
                k = unpack_rows(jnp.concatenate(words, axis=1), keys.format).astype(jnp.bfloat16)

                @pl.loop(leader, leader + sizes[first + leader])
                def _query(query: Array) -> None:
                    terms = turned(weights[query]) * jnp.maximum(dot(queries[query], k), 0)
                    total = terms.sum(0, keepdims=True)
                    out[pl.ds(query, 1), pl.ds(pl.multiple_of(step * KEYS, KEYS), KEYS)] = total

            double_buffered(copies, 0, pl.cdiv(left, KEYS), score)

    queries = padded(keys.format.unpack(queries).astype(jnp.bfloat16), rows)
    weights = padded(scale_head_weights(head_weights, keys.format.width), rows)[:, None]
    source_block = None, None, *sources.shape[2:]
    blocks_in = (
        pl.BlockSpec((rows, *queries.shape[1:]), lambda q, p, _: (q, 0, 0)),
        pl.BlockSpec((rows, 1, heads), lambda q, p, _: (q, 0, 0)),
        pl.BlockSpec(source_block, lambda q, p, _: (q, p, 0, 0), memory_space=pltpu.SMEM),
        IN_HBM,
    )
    grid = len(sources), jnp.maximum(pl.cdiv(count.max(), step_columns), 1)
    scalars = keys.layer, *_runs(request, count, rows)
    inputs = (queries, weights, sources, keys.pool), blocks_in
    scores = jax.ShapeDtypeStruct((tokens, columns), jnp.float32)
    out = scores, pl.BlockSpec((rows, step_columns), lambda q, p, _: (q, p))
    return launch(kernel, "index_scores", grid, scalars, inputs, out, gather.scratch(KEYS // TILE))


def _runs(request: Array, count: Array, rows: int) -> tuple[Array, Array]:
    """Returns each run's size and largest count at its first query in a grid step, else 0."""
    request, count = (padded(x, rows, fill=-1).reshape(-1, rows) for x in (request, count))
    leads = (request != jnp.roll(request, 1, axis=1)).at[:, 0].set(True)
    run = leads.cumsum(1)
    follows = leads[..., None] & (run[..., None] == run[:, None])
    return follows.sum(2).ravel(), jnp.where(follows, count[:, None], 0).max(2).ravel()
