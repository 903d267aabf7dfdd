from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels.formats.numbers import narrow, rounded, widen
from pallas_kernels.formats.rows import PagedRows
from pallas_kernels.formats.weights import Index
from pallas_kernels.tiling import in_fixed_tiles

KEY_TILE = 64
NO_LOGIT = -1e30  # finite, so that a tile with no rows gives no inf - inf

Softmax = tuple[Array, Array, Array]  # running maximum, denominator and weighted sum


class RowList(struct.PyTreeNode):
    """Lists the cache rows of its slot that each query attends to."""

    rows: PagedRows
    indices: Array  # int32: [T, K] to name each row, or [T] for a run that starts there
    count: Array  # [T] int32
    limit: int | None = struct.field(pytree_node=False, default=None)  # the most rows in a run

    @property
    def longest(self) -> int:
        """Returns a static upper bound on `count`."""
        return self.indices.shape[1] if self.indices.ndim == 2 else self.limit or self.rows.capacity


Lists = Sequence[RowList]


@jax.jit(static_argnames=("scale", "values"))
def attention(
    queries: Array,  # [T, H, d]
    slot: Array,  # [T] int32
    lists: Lists,
    sinks: Array | None,  # [layers, H] float32: a logit that has no value
    layer: Index,
    *,
    scale: float | None = None,  # of the logits; by default d ** -0.5
    values: int | None = None,  # how many leading channels of a row are its value; by default d
) -> Array:
    """Attends with one softmax over all the lists and any sink, and returns [T, H, values].

    A query with no rows gets zeros.
    """

    def finish(peak: Array, total: Array, mixed: Array) -> Array:
        if sinks is None:  # the largest logit adds 1, so this affects only queries with no rows
            return narrow(mixed / jnp.maximum(total, 1), queries.dtype)
        return narrow(mixed / (total + jnp.exp(sinks[layer][:, None] - peak)), queries.dtype)

    return _softmax(queries, slot, lists, finish, scale, values)


def _softmax(
    queries: Array,
    slot: Array,
    lists: Lists,
    finish: Callable[..., Any],
    scale: float | None,
    values: int | None,
) -> Any:
    """Runs an online softmax over the lists, a tile of keys at a time, and applies `finish`."""
    dtype, highest = queries.dtype, lax.Precision.HIGHEST
    scale = queries.shape[-1] ** -0.5 if scale is None else scale

    def attend(queries: Array, slot: Array, listed: RowList, tile: Array, old: Softmax) -> Softmax:
        peak, total, mixed = old
        offset = tile * KEY_TILE + jnp.arange(KEY_TILE)
        valid = offset < listed.count[:, None]
        is_run = listed.indices.ndim == 1
        index = listed.indices[:, None] + offset if is_run else listed.indices[:, offset]
        rows = listed.rows.read(slot, index, valid)
        logits = jnp.einsum("thd,tnd->thn", queries, rows, precision=highest)
        logits = jnp.where(valid[:, None], logits * scale, -jnp.inf)
        new_peak = jnp.maximum(peak, logits.max(-1, keepdims=True))
        decay, exps = jnp.exp(peak - new_peak), jnp.exp(logits - new_peak)
        rows = rows[..., :values]
        added = jnp.einsum("thn,tnd->thd", rounded(exps, dtype), rows, precision=highest)
        return new_peak, total * decay + exps.sum(-1, keepdims=True), mixed * decay + added

    def rows(queries: Array, slot: Array, selections: list[tuple[Array, Array]]) -> Any:
        queries = widen(queries)
        zeros = jnp.zeros_like(queries[..., :values])
        state = zeros[..., :1] + NO_LOGIT, zeros[..., :1], zeros
        for listed, (indices, count) in zip(lists, selections, strict=True):
            step = partial(attend, queries, slot, RowList(listed.rows, indices, count))
            state = lax.fori_loop(0, -(-count.max() // KEY_TILE), step, state)
        return finish(*state)

    selections = [(row_list.indices, row_list.count) for row_list in lists]
    return in_fixed_tiles(rows, queries, slot, selections)
