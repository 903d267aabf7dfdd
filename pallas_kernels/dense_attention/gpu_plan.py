"""Divides a step's attention into items of work, in plain JAX, and deals them to a kernel's blocks.

A context is cut into segments of a fixed length. Each has a softmax of its own, and they are merged
in order. With many tokens, an item is a tile of queries and all its segments. With few, each
segment is an item, whose partial result a second kernel merges. A context with more segments than
there is room for has its first ones merged by one item. All of these give the same bits.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from pallas_kernels.dense_attention.reference import Heads, QueryTiles
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.thread import MULTIPROCESSORS, Ref

HEIGHT = 64  # the queries that a warpgroup multiplies
FEW_TOKENS = 256  # a step of up to this many is split by segment
PARTIAL_BYTES = 128 << 20  # the most that the partial results of a split step may take
MOST_PARTS = 512
ITEM_WORDS = 8
# In rows. Shorter segments spread one context over more blocks, but cost prefill more merges.
SEGMENT = 512


class Shape(NamedTuple):
    """Says how a step of this many tokens is divided. None of it affects the result."""

    tokens: int
    heads: Heads

    @property
    def parts(self) -> int:
        """Returns how many partial results a query may have. With 1, the step is not split."""
        part_bytes = 4 * self.tokens * self.heads.count * self.heads.value_size
        fitting = min(max(PARTIAL_BYTES // part_bytes, 1), MOST_PARTS)
        return fitting if self.tokens <= FEW_TOKENS else 1

    @property
    def slabs(self) -> int:
        """Returns how many times `HEIGHT` queries a tile holds."""
        return 1 if self.heads.rank or self.tokens <= FEW_TOKENS else 2


class Item(NamedTuple):
    """Describes a tile of queries, and the rows from `start` to `end` that they attend to."""

    first: Array  # query
    size: Array
    slot: Array
    start: Array
    end: Array
    part: Array  # which partial result it makes
    kv_head: Array


class Plan(struct.PyTreeNode):
    """Lists a step's items: arrays outside a kernel, and refs inside."""

    tokens: Ref  # [T, 2] int32: the rows that each token attends to, and its partial results
    items: Ref  # [most items, ITEM_WORDS] int32: an `Item` of KV head 0, the longest tiles' first
    used: Ref  # [1] int32: how many of those there are
    shape: Shape = struct.field(pytree_node=False)

    @classmethod
    def of(cls, slot: Array, count: Array, heads: Heads) -> "Plan":
        shape = Shape(len(slot), heads)
        tiles = QueryTiles.cut(slot, count, heads.group, shape.slabs * HEIGHT)
        order = jnp.argsort(-tiles.longest, stable=True)
        # This many segments after the first are merged into part 0, for lack of room.
        joined = jnp.maximum(-(-count.max() // SEGMENT) - shape.parts, 0)

        def count_parts(rows: Array) -> Array:
            return jnp.maximum(-(-rows // SEGMENT) - joined, 1)

        parts = jnp.where(tiles.size > 0, count_parts(tiles.longest), 0)[order]
        index = jnp.repeat(
            jnp.arange(len(order)), parts, total_repeat_length=len(order) * shape.parts
        )
        part = jnp.arange(len(index)) - (jnp.cumsum(parts) - parts)[index]
        first, size, slot, longest = (field[order[index]] for field in tiles)
        start = jnp.where(part > 0, (part + joined) * SEGMENT, 0)
        end = jnp.minimum((part + joined + 1) * SEGMENT, longest)
        items = jnp.stack([first, size, slot, start, end, part], axis=1)
        items = jnp.pad(items, ((0, 0), (0, ITEM_WORDS - items.shape[1])))
        tokens = jnp.stack([count, count_parts(count)], axis=1)
        return cls(tokens, items, parts.sum(keepdims=True), shape)

    @property
    def blocks(self) -> int:
        return min(self.items.shape[0] * self.shape.heads.kv, MULTIPROCESSORS)

    def count(self, token: Array) -> Array:
        return thread.read(self.tokens, token, 0)

    def for_each_item(self, block: Array, body: Callable[[Item, Array], Array]) -> None:
        """Calls `body(item, step)` for each of a block's items. It returns the next `step`.

        Items are dealt to and fro, so that no block gets the longest of every round.
        """
        kv_heads = self.shape.heads.kv
        thread.prefetch(self.items, thread.divide(block, kv_heads)[0], 0, when=jnp.bool(True))
        rounds, left_over = thread.divide(thread.read(self.used, 0) * kv_heads, self.blocks)

        def seat(turn: Array) -> Array:
            return jnp.where(turn & 1 == 0, block, self.blocks - 1 - block)

        def run(turn: Array, step: Array) -> Array:
            index, kv_head = thread.divide(turn * self.blocks + seat(turn), kv_heads)
            fields = thread.read_run(self.items, index, 0, n=ITEM_WORDS)
            return body(Item._make([*fields[: len(Item._fields) - 1], kv_head]), step)

        lax.fori_loop(0, rounds + jnp.int32(seat(rounds) < left_over), run, jnp.int32(0))


class Query(NamedTuple):
    """Locates a query. A tile's unused rows repeat its last query, and are not `real`."""

    token: Array
    head: Array
    real: Array

    @classmethod
    def at(cls, item: Item, row: Array, heads: Heads) -> "Query":
        token, head = thread.divide(item.first + jnp.minimum(row, item.size - 1), heads.group)
        return cls(token, item.kv_head * heads.group + head, row < item.size)
