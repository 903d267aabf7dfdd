"""Defines attention over the whole context, and how a step's queries are cut into tiles.

The queries that read one KV head are numbered token by token: query n is head n % G of that KV
head's G, in token n // G. A tile is a stretch of them that belongs to one sequence, so that its
queries share their keys.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels.attention.reference import NO_LOGIT, Softmax
from pallas_kernels.formats.numbers import narrow, rounded, widen
from pallas_kernels.formats.rows import PagedRows
from pallas_kernels.tiling import TILE_ROWS

AT_ONCE = 8  # how many pairs of a tile and a KV head the reference takes in one product


@dataclass(frozen=True)
class Heads:
    """Describes the attention heads of one device, and how a cached row holds their KV heads.

    A row holds each KV head's key and then its value. With a `rank` it holds one latent instead,
    which is the key, and whose first `rank` channels are the value.
    """

    count: int
    kv: int
    size: int  # of a query and of a key
    rank: int | None = None

    @property
    def group(self) -> int:
        """Returns how many heads share a KV head."""
        return self.count // self.kv

    @property
    def value_size(self) -> int:
        return self.rank or self.size

    @property
    def cached_size(self) -> int:
        """Returns how many channels of a row each KV head has."""
        return self.size if self.rank else 2 * self.size

    def check(self, queries: Array, rows: PagedRows) -> None:
        """Raises a `ValueError` unless queries [T, H, d] and cached rows have these heads."""
        found = *queries.shape[1:], rows.format.width
        if found != (self.count, self.size, self.kv * self.cached_size):
            raise ValueError(
                f"The plan is for {self}, but there are {found[0]} queries of {found[1]} channels "
                f"and cached rows of {found[2]}."
            )


class QueryTiles(NamedTuple):
    """Lists a step's tiles of queries, as int32 [most tiles]. Those of size 0 come last."""

    first: Array  # query
    size: Array
    slot: Array
    longest: Array  # the most rows that any of its queries attends to

    @classmethod
    def cut(cls, slot: Array, count: Array, group: int, height: int) -> "QueryTiles":
        """Cuts each run of adjacent tokens in one slot into tiles of up to `height` queries."""
        zeros = jnp.zeros(len(slot) * -(-group // height), jnp.int32)
        slot, count = (jnp.repeat(x, group) for x in (jnp.where(count > 0, slot, -1), count))
        query = jnp.arange(len(slot))
        run_start = lax.cummax(jnp.where(slot != jnp.roll(slot, 1), query, 0))
        tile = jnp.cumsum((query - run_start) % height == 0) - 1
        size = zeros.at[tile].add(1)
        first = jnp.cumsum(size) - size
        return cls(first, size, zeros.at[tile].max(slot), zeros.at[tile].max(count))


class Plan(struct.PyTreeNode):
    """Says which rows each token attends to. Only the `dense_attention` beside it can read it."""

    count: Array  # [T] int32
    tiles: QueryTiles
    heads: Heads = struct.field(pytree_node=False)


@jax.jit(static_argnames="heads")
def plan_attention(slot: Array, count: Array, *, heads: Heads) -> Plan:
    """Plans a step in which token t attends to the first `count[t]` rows of slot `slot[t]`.

    One plan serves every layer. A token whose count is 0 may have any slot.
    """
    return Plan(count, QueryTiles.cut(slot, count, heads.group, TILE_ROWS), heads)


@jax.jit(static_argnames="scale")
def dense_attention(queries: Array, plan: Plan, rows: PagedRows, *, scale: float) -> Array:
    """Attends with queries [T, H, d] as planned, and returns [T, H, value channels].

    A token with no rows gets zeros. Every product has one shape, whatever the batch and the heads.
    """
    heads, dtype, highest = plan.heads, queries.dtype, lax.Precision.HIGHEST
    heads.check(queries, rows)
    by_kv_head = widen(queries).reshape(len(queries), heads.kv, heads.group, heads.size)
    by_kv_head = by_kv_head.swapaxes(0, 1).reshape(heads.kv, -1, heads.size)
    items, nowhere = jnp.sum(plan.tiles.size > 0) * heads.kv, by_kv_head.shape[1]

    def attend(batch: Array, out: Array) -> Array:
        item = batch * AT_ONCE + jnp.arange(AT_ONCE)
        number, kv_head = jnp.divmod(item, heads.kv)
        tile = QueryTiles(*(jnp.where(item < items, field[number], 0) for field in plan.tiles))
        query = tile.first[:, None] + jnp.arange(TILE_ROWS)
        real = jnp.arange(TILE_ROWS) < tile.size[:, None]
        count = jnp.where(real, plan.count[query // heads.group], 0)
        tile_queries = by_kv_head[kv_head[:, None], query]

        def add_page(column: Array, old: Softmax) -> Softmax:
            peak, total, mixed = old
            position = column * rows.page_rows + jnp.arange(rows.page_rows)
            read = partial(rows.read_head, rows.table[tile.slot, column], width=heads.size)
            keys = read(2 * kv_head)  # a latent is the only KV head
            values = keys[..., : heads.rank] if heads.rank else read(2 * kv_head + 1)
            # An unwritten row may hold NaN, which a weight of zero would not hide.
            values = jnp.where(position[:, None] < tile.longest[:, None, None], values, 0)
            logits = jnp.einsum("bqd,bnd->bqn", tile_queries, keys, precision=highest)
            logits = jnp.where(position < count[..., None], logits * scale, -jnp.inf)
            new_peak = jnp.maximum(peak, logits.max(-1, keepdims=True))
            decay, exps = jnp.exp(peak - new_peak), jnp.exp(logits - new_peak)
            added = jnp.einsum("bqn,bnd->bqd", rounded(exps, dtype), values, precision=highest)
            return new_peak, total * decay + exps.sum(-1, keepdims=True), mixed * decay + added

        zeros = jnp.zeros_like(tile_queries[..., : heads.value_size])
        empty = zeros[..., :1] + NO_LOGIT, zeros[..., :1], zeros
        pages = -(-tile.longest.max() // rows.page_rows)
        _, total, mixed = lax.fori_loop(0, pages, add_page, empty)
        # The largest logit adds 1 to the total, so the clamp only affects queries with no rows.
        target = out.at[kv_head[:, None], jnp.where(real, query, nowhere)]
        return target.set(mixed / jnp.maximum(total, 1), mode="drop")

    out = jnp.zeros_like(by_kv_head[..., : heads.value_size])
    out = lax.fori_loop(0, -(-items // AT_ONCE), attend, out)
    out = out.reshape(heads.kv, len(queries), heads.group, -1).swapaxes(0, 1)
    return narrow(out.reshape(len(queries), heads.count, -1), dtype)
