"""Computes sparse attention with a grid step per query, whose heads are the rows of both products.

The step's block of the page table, and its picks, arrive in scalar memory ahead of it. Picks are
copied row by row, and a run page by page, into one buffer while the other's tile is attended.
A run's tiles are aligned to its sequence's pages, so they depend on the query's position alone.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.attention.reference import NO_LOGIT, Lists, RowList, Softmax
from pallas_kernels.formats.tpu import WHOLE_LINES, LinedRows, padded
from pallas_kernels.formats.weights import Index
from pallas_kernels.ops import supports
from pallas_kernels.tpu.codes import has_whole_groups, unpack_rows
from pallas_kernels.tpu.gather import TILE, Gather, double_buffered, start_first_copies
from pallas_kernels.tpu.launch import IN_HBM, Ref, dot, iota, launch


class _Source(NamedTuple):
    """Holds what the kernel reads of one list: arrays, their block specs, or references."""

    pool: Any
    table: Any  # [slots, 1, pages a sequence]
    picks: Any = None  # [T, 1, K], for the copies
    pick_tiles: Any = None  # [T, K / 128, 128], for the vector unit


@supports(row_format=has_whole_groups)
def attention(
    queries: Array,
    slot: Array,
    lists: Lists,
    sinks: Array | None,
    layer: Index,
    *,
    scale: float | None = None,
    values: int | None = None,
) -> Array:
    sink = None if sinks is None else sinks[layer][:, None]
    tokens, heads, width = queries.shape
    scale, values = width**-0.5 if scale is None else scale, values or width
    walks = [_Walk(listed) for listed in lists]

    def kernel(scalars: Any, inputs: Any, mixed_out: Any, buffers: Any) -> None:
        queries, sink, sources = inputs
        list_scalars = [scalars[1 + 3 * i : 4 + 3 * i] for i in range(len(walks))]
        parts = zip(walks, list_scalars, sources, buffers, strict=True)
        bound = [walk.bind(*refs) for walk, *refs in parts]
        for copies, _, first, end in bound:
            start_first_copies(copies, first, end)
        zeros = jnp.zeros((heads, 1), jnp.float32)
        state = zeros + NO_LOGIT, zeros, jnp.zeros((heads, values), jnp.float32)
        for copies, read, first, end in bound:

            def add(tile: Array, side: Array, old: Softmax, read: Any = read) -> Softmax:
                rows, valid = read(tile, side)
                return _add_tile(old, queries[...], rows, valid, scale)

            state = double_buffered(copies, first, end, add, state, started=True)
        peak, total, mixed = state
        # The largest logit adds 1 to the total, so the clamp only affects queries with no rows.
        mass = jnp.maximum(total, 1) if sink is None else total + jnp.exp(sink[...] - peak)
        mixed_out[...] = (mixed / mass).astype(mixed_out.dtype)

    shape = jax.ShapeDtypeStruct((tokens, heads, values), queries.dtype)
    sources, blocks = zip(*(walk.source() for walk in walks), strict=True)
    whole = None if sink is None else pl.BlockSpec(sink.shape, lambda *_: (0, 0))
    scalars = [slot, *(scalar for walk in walks for scalar in walk.scalars())]
    inputs = (queries, sink, sources), (_by_query(queries), whole, blocks)
    outputs = shape, _by_query(shape)
    scratch = [walk.gather.scratch() for walk in walks]
    return launch(kernel, "attention", (tokens,), scalars, inputs, outputs, scratch)


def _add_tile(old: Softmax, queries: Array, rows: Array, valid: Array, scale: float) -> Softmax:
    """Adds a tile of `rows` [d, 128], masked by `valid` [1, 128], to the online softmax."""
    (peak, total, mixed), rows = old, rows.astype(jnp.bfloat16)
    logits = jnp.where(valid, dot(queries, rows) * scale, -jnp.inf)
    new_peak = jnp.maximum(peak, logits.max(1, keepdims=True))
    decay, exps = jnp.exp(peak - new_peak), jnp.exp(logits - new_peak)
    added = dot(exps, rows[: mixed.shape[1]], transposed=True)
    return new_peak, total * decay + exps.sum(1, keepdims=True), mixed * decay + added


def _by_query(array: Any, memory: Any = None) -> pl.BlockSpec:
    return pl.BlockSpec((None, *array.shape[1:]), lambda t, _: (t, 0, 0), memory_space=memory)


class _Walk:
    """Iterates over one `RowList`. A position is a row index in a run, or an index into picks."""

    def __init__(self, listed: RowList) -> None:
        assert isinstance(listed.rows, LinedRows)
        self.listed, self.rows, self.is_run = listed, listed.rows, listed.indices.ndim == 1
        by_page = self.is_run and self.rows.page_rows % WHOLE_LINES == 0
        self.gather = Gather(self.rows.lines, self.rows.page_rows if by_page else 1)

    def scalars(self) -> tuple[Index, Array, Array]:
        """Returns the layer, and each query's first and end positions."""
        count = self.listed.count
        first = jnp.where(count > 0, self.listed.indices, 0) if self.is_run else 0 * count
        return self.rows.layer, first, first + count

    def source(self) -> tuple[_Source, _Source]:
        """Returns the list's arrays and their block specs."""
        table = self.rows.table[:, None]
        block = None, *table.shape[1:]
        by_slot = pl.BlockSpec(block, lambda t, s: (s[0][t], 0, 0), memory_space=pltpu.SMEM)
        if self.is_run:
            return _Source(self.rows.pool, table), _Source(IN_HBM, by_slot)
        picks = padded(self.listed.indices, 1, TILE)[:, None]
        tiles = picks.reshape(len(picks), -1, TILE)
        blocks = _Source(IN_HBM, by_slot, _by_query(picks, pltpu.SMEM), _by_query(tiles))
        return _Source(self.rows.pool, table, picks, tiles), blocks

    def bind(self, scalars: list[Ref], source: _Source, scratch: tuple[Ref, Ref]) -> Any:
        """Returns the functions that copy and read a tile for this query, and the tiles' range."""
        gather, (buffers, arrived), query = self.gather, scratch, pl.program_id(0)
        layer, first, end = scalars[0][0], scalars[1][query], scalars[2][query]
        unit, page_rows = gather.unit, self.rows.page_rows

        def copies(tile: Array, side: Array, action: str) -> None:
            start = tile * TILE
            last = pl.cdiv(jnp.minimum(end - start, TILE), unit)

            @pl.loop(lax.div(jnp.maximum(first - start, 0), unit), last)
            def _copy(i: Array) -> None:
                page = row = jnp.int32(0)  # a wait looks only at the size
                if action == "start":
                    index = start + i * unit
                    index = index if self.is_run else source.picks[0, index]
                    page, row = source.table[0, lax.div(index, page_rows)], index & (page_rows - 1)
                args = source.pool.at[layer, page], row, buffers.at[side], i, arrived.at[side]
                getattr(gather.copy(*args), action)()

        def read(tile: Array, side: Array) -> tuple[Array, Array]:
            position = tile * TILE + iota((1, TILE), 1)
            valid = (position >= first) & (position < end)
            index = position if self.is_run else source.pick_tiles[pl.ds(tile, 1)]
            words = jnp.where(valid, gather.words(buffers.at[side], index=index), 0)
            return unpack_rows(words, self.rows.format), valid

        return copies, read, lax.div(first, TILE), pl.cdiv(end, TILE)
