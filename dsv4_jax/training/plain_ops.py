"""Defines differentiable float32 forms of the ops that read the KV cache.

Their work follows the picks, and their memory is linear in the rows. A sequence's slot is the row
at which it starts, so caches need no pages. Routed experts are in `experts.py` and linears in
`products.py`. All other ops are those of `model/sequence.py`.
"""

from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import DTypeLike

from dsv4_jax.cache.pages import PAGE_TOKENS, Lifetime
from dsv4_jax.cache.pools import PoolSpec
from dsv4_jax.model.model import Backend, Model
from dsv4_jax.model.sequence import sequence_model
from dsv4_jax.training.gradients import Lent, sum_tiles
from dsv4_jax.training.products import Product, grouped_linear, linear
from pallas_kernels.attention.reference import NO_LOGIT, Lists, RowList
from pallas_kernels.compress.reference import pool
from pallas_kernels.dense_attention.reference import Heads
from pallas_kernels.formats.rows import PagedRows
from pallas_kernels.formats.weights import Index
from pallas_kernels.low_rank.reference import LowRank, low_rank_term
from pallas_kernels.norm.reference import normalize
from pallas_kernels.rotary.reference import rotate
from pallas_kernels.tiling import from_tiles

QUERY_TILE = 128  # the most rows in a tile


class PackedRows(PagedRows):
    """Presents a pool [1, rows, width] in which each sequence's rows follow the last one's."""

    ratio: int = struct.field(pytree_node=False)  # tokens to a row
    longest: int = struct.field(pytree_node=False)  # tokens in a sequence

    @property
    def capacity(self) -> int:
        return max(1, self.longest // self.ratio)

    def address(self, slot: Array, index: Array) -> Array:
        return slot // self.ratio + index

    def write(self, slot: Array, index: Array, rows: Array) -> Array:
        target = jnp.where(index < 0, self.pool.shape[1], self.address(slot, index))
        return self.pool.at[0, target].add(rows, mode="drop")  # it starts as zeros


@dataclass(frozen=True)
class PackedPool(PoolSpec):
    """Describes a pool of `PackedRows`."""

    longest: int = 0

    def blank(self, tokens: int) -> Array:
        rows = (
            self.rows if self.lifetime is Lifetime.SLOT else tokens * self.rows // PAGE_TOKENS + 1
        )
        return jnp.zeros((1, rows, self.format.width), jnp.float32)

    def paged(self, pool: Array, layer: Index, table: Array) -> PagedRows:
        return PackedRows(pool, layer, table, self.format, PAGE_TOKENS // self.rows, self.longest)


@dataclass(frozen=True)
class Packed(Backend):
    """Gives a model pools of `PackedRows`."""

    longest: int

    def pool_spec(self, spec: PoolSpec) -> PoolSpec:
        return PackedPool(**vars(spec), longest=self.longest)


def plain_model(model: Model, longest: int, product: Product) -> Model:
    """Returns `model` on differentiable ops, for sequences of up to `longest` tokens."""
    ops = replace(
        sequence_model(model.config).ops,
        add_low_rank=add_low_rank,
        attention=partial(attention, product),
        compress=compress,
        dense_attention=partial(dense_attention, product),
        plan_attention=plan_attention,
        grouped_linear=partial(grouped_linear, product),
        linear=partial(linear, product),
        store_rows=store_rows,
    )
    return Model(model.config, jnp.float32, ops, model.layout, Packed(longest))


def add_low_rank(y: Array, x: Array, factors: LowRank, slot: Array, layer: Index) -> Array:
    """Adds the term of the one adapter that is being trained, which all rows share."""
    return y + low_rank_term(x, factors, itemgetter(layer), y.shape[1])


def store_rows(
    x: Array,
    gains: Array | None,
    cos_sin: Array | None,
    rows: PackedRows,
    slot: Array,
    index: Array,
    *,
    eps: float,
) -> Array:
    if gains is not None:
        covered, rest = jnp.split(x, [gains.shape[1]], axis=1)
        x = jnp.concatenate([gains[rows.layer] * normalize(covered, eps), rest], axis=1)
    return rows.write(slot, index, x if cos_sin is None else rotate(x, cos_sin))


def compress(
    raw: Array,
    bias: Array,
    tails: Array,
    layer: Index,
    slot: Array,
    position: Array,
    *,
    overlap: bool,
    dtype: DTypeLike,
) -> tuple[Array, Array]:
    """Pools each group from the rows before its last. `tails` [1, n, 2w] are those before `raw`."""
    count, ratio, kept = len(raw), bias.shape[1], tails.shape[1]
    completes = (position >= 0) & (position % ratio == ratio - 1)
    last = jnp.flatnonzero(completes, size=count // ratio + 1, fill_value=count)
    rows, back = jnp.concatenate([tails[0], raw]), jnp.arange(1 - ratio * (1 + overlap), 1)
    exists = jnp.maximum(position[last, None], 0) + back >= 0
    pooled = pool(rows[kept + last[:, None] + back], bias[layer], exists)
    entries = jnp.zeros((count, pooled.shape[1]), dtype).at[last].add(pooled, mode="drop")
    return entries, rows[None, -kept:]


def attention(
    product: Product,
    queries: Array,
    slot: Array,
    lists: Lists,
    sinks: Array | None,
    layer: Index,
    *,
    scale: float | None = None,
    values: int | None = None,
) -> Array:
    """Attends a tile of queries at a time. They share the rows of a run, and gather their picks."""
    count, heads, width = queries.shape
    tile = min(count, QUERY_TILE)
    rows = jnp.arange(count + -count % tile).reshape(-1, tile)
    spans, cached, addresses = zip(*(_listed(x, slot, rows) for x in lists), strict=True)
    sinks = jnp.full((1, heads), NO_LOGIT) if sinks is None else sinks[layer][None]
    by_tile = jnp.pad(queries, [(0, rows.size - count), (0, 0), (0, 0)])
    tables = [by_tile.reshape(*rows.shape, heads, width), sinks, spans, *cached]
    indices = [jnp.arange(len(rows)), jnp.zeros(len(rows), int), rows, *addresses]
    attend = partial(_attend_tile, product, width**-0.5 if scale is None else scale, values)
    return from_tiles(sum_tiles(attend, Lent(), tables, indices, len(rows))[0], count)


def plan_attention(slot: Array, count: Array, *, heads: Heads) -> tuple[Array, Array, Heads]:
    return slot, count, heads


def dense_attention(
    product: Product, queries: Array, plan: Any, rows: PackedRows, *, scale: float
) -> Array:
    """Runs `attention` over all earlier rows, for each KV head."""
    slot, count, heads = plan

    def of_kv_head(queries: Array, pool: Array) -> Array:
        listed = RowList(rows.replace(pool=pool), jnp.zeros_like(slot), count)
        return attention(product, queries, slot, [listed], None, 0, scale=scale, values=heads.rank)

    by_kv_head = queries.reshape(len(queries), heads.kv, heads.group, -1)
    pools = rows.pool.reshape(1, -1, heads.kv, heads.cached_size)
    return lax.collapse(jax.vmap(of_kv_head, (1, 2), 1)(by_kv_head, pools), 1, 3)


def _listed(listed: RowList, slot: Array, rows: Array) -> tuple[Any, Any, Array]:
    """Returns each query's span, the pool with its rows' addresses, and what each tile reads.

    A run's span is its first address and its length. Picks are read for each query apart, and
    their span is only their number.
    """
    cache, longest = listed.rows, min(listed.longest, listed.rows.capacity)
    assert isinstance(cache, PackedRows)
    table = cache.pool[0], jnp.arange(cache.pool.shape[1])
    if listed.indices.ndim == 2:
        picks = cache.address(slot[:, None], jnp.maximum(listed.indices[:, :longest], 0))
        return (None, listed.count), table, picks[rows]
    first, size = cache.address(slot, listed.indices), cache.pool.shape[1]
    reach = min(longest + rows.shape[1] // cache.ratio + 2, size)  # each end may round up
    start = jnp.minimum(first[rows[:, :1]], size - reach)
    return (first, listed.count), table, start + jnp.arange(reach)


def _attend_tile(
    product: Product,
    scale: float,
    values: int | None,
    _: None,
    queries: Array,
    sinks: Array,
    spans: Any,
    *cached: Any,
) -> Array:
    """Attends to rows that are both key and value, or else hold a key and then a value."""
    logits, width = [], queries.shape[-1]
    for (first, count), (rows, address) in zip(spans, cached, strict=True):
        offset = jnp.arange(rows.shape[1]) if first is None else address - first[:, None]
        valid = (offset >= 0) & (offset < count[:, None])
        products = product(f"thd,{_axes(rows)}->thn", queries, rows[..., :width])
        logits.append(jnp.where(valid[:, None], products * scale, -jnp.inf))
    peak = lax.stop_gradient(jnp.maximum(jnp.stack([x.max(-1) for x in logits]).max(0), sinks))
    total, mixed = jnp.exp(sinks - peak), jnp.zeros_like(queries[..., :values])
    for each, (rows, _) in zip(logits, cached, strict=True):
        exps = jnp.exp(each - peak[..., None])
        total += exps.sum(-1)
        mixed += product(f"thn,{_axes(rows)}->thd", exps, rows[..., -width:][..., :values])
    return mixed / total[..., None]


def _axes(rows: Array) -> str:
    return "tnd"[-rows.ndim :]
