"""Computes the online softmax of one query's 64 heads, a tile at a time, in a warpgroup."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.reference import KEY_TILE, NO_LOGIT
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import scheduling_fence
from pallas_kernels.hopper.launch import tile_buffer
from pallas_kernels.hopper.thread import Ref

HEADS, HALVES = 64, 2  # the value channels lie in shared memory as two halves
KEY_ONLY = 64  # channels that may follow them, in a buffer of their own
WGMMA = plgpu.Layout.WGMMA
PER_HEAD = WGMMA.reduce(1)
LOG2_E = math.log2(math.e)

Sinks = tuple[Any, Any] | None  # the sink logits of all layers, and the layer


class Item(NamedTuple):
    """Identifies a unit of work: 64 heads of one query."""

    number: Array
    token: Array
    first_head: Array

    @classmethod
    def at(cls, number: Array, heads: int) -> "Item":
        token, head_tile = thread.divide(number, heads // HEADS)
        return cls(number, token, head_tile * HEADS)

    def channels(self, ref: Ref, start: Array | int, width: int) -> Ref:
        """Slices this item's heads and `width` channels from queries or results [T, H, d]."""
        heads = pl.ds(pl.multiple_of(self.first_head, HEADS), HEADS)
        return ref.at[self.token, heads, pl.ds(start, width)]


class Tiles(NamedTuple):
    """Holds stages of shared memory, each for 64 heads of a query or for 64 KV rows."""

    halves: Any  # [stage, half, 64, channel]
    key_only: Any  # [stage, 64, channel], or None

    @classmethod
    def scratch(cls, slots: int, width: int, values: int) -> "Tiles":
        halves = tile_buffer((slots, HALVES, KEY_TILE, values // HALVES), jnp.bfloat16)
        key_only = tile_buffer((slots, KEY_TILE, KEY_ONLY), jnp.bfloat16)
        return cls(halves, key_only if width > values else None)

    @property
    def part_count(self) -> int:
        return HALVES + (self.key_only is not None)

    def parts(self, stage: Array | int) -> list[Ref]:
        halves = [self.halves.at[stage, half] for half in range(HALVES)]
        return halves if self.key_only is None else [*halves, self.key_only.at[stage]]

    def copies(self, item: Item, queries: Ref) -> list[tuple[Ref, Ref]]:
        """Returns the sources and targets of the copies that bring a query into stage 0."""
        half = self.halves.shape[-1]
        parts = enumerate(self.parts(0))
        return [(item.channels(queries, i * half, part.shape[1]), part) for i, part in parts]


class Softmax(NamedTuple):
    """Holds the online softmax's state, [64] each. Logits are in base 2."""

    peak: Array  # the running maximum
    total: Array  # the running sum, which is the denominator

    @classmethod
    def empty(cls) -> "Softmax":
        zeros = per_head(lambda _: jnp.float32(0))
        return cls(zeros + NO_LOGIT, zeros)

    def add(self, logits: Array) -> tuple["Softmax", Array, Array]:
        """Adds a tile. Returns the new state, the accumulator's rescale factor, and P."""
        new_max = jnp.maximum(self.peak, logits.max(axis=1))
        rescale, tile_sum, probs = weigh(logits, self.peak, new_max)
        return Softmax(new_max, self.total * rescale + tile_sum), rescale, probs


def weigh(logits: Array, old_max: Array, new_max: Array) -> tuple[Array, Array, Array]:
    """Returns the accumulator's rescale factor [64], the row sums of P [64], and P [64, 64]."""
    probs = jnp.exp2(logits - lax.broadcast_in_dim(new_max, logits.shape, [0]))
    return jnp.exp2(old_max - new_max), probs.sum(axis=1), probs.astype(jnp.bfloat16)


def count_tiles(rows: Array) -> Array:
    return thread.divide_up(rows, KEY_TILE)


def per_head(read: Callable[[Array], Array]) -> Array:
    """Builds a vector [64] by calling `read` for each of this thread's two heads."""
    return thread.join([read(head) for head in thread.own_rows()], shape=(HEADS,), layout=PER_HEAD)


def publish(ref: Ref, row: Array, values: Array) -> None:
    """Stores a value for each head, [64], in `ref[row]`."""
    for head, value in zip(thread.own_rows(), thread.split(values, layout=PER_HEAD), strict=True):
        thread.store(ref, row, head, value=value, when=thread.index() & 3 == 0)


def scale_heads(acc: Array, factors: Array) -> Array:
    return acc * lax.broadcast_in_dim(factors, acc.shape, [0])


def dot_rows(query: list[Ref], rows: list[Ref]) -> Array:
    """Returns Q K^T [64, 64], summed over the channel parts of the query and the rows."""

    def multiply(dots: Ref) -> Array:
        for query_part, rows_part in zip(query, rows, strict=True):
            plgpu.wgmma(dots, query_part, rows_part.transpose((1, 0)))
        return dots[...]

    return pl.run_scoped(multiply, plgpu.ACC((HEADS, KEY_TILE), jnp.float32))


def to_logits(dots: Array, real_rows: Array, scale: float) -> Array:
    """Scales dot products to base-2 logits, and masks the KV rows from `real_rows` on."""

    def mask(logits: Array) -> Array:
        scheduling_fence()  # keeps this a branch, which a full tile skips
        row = plgpu.broadcasted_iota(jnp.int32, dots.shape, 1, layout=WGMMA)
        return jnp.where(row < real_rows, logits, -jnp.inf)

    return lax.cond(real_rows < KEY_TILE, mask, lambda logits: logits, dots * (scale * LOG2_E))


def finisher(item: Item, sinks: Sinks) -> Callable[[Softmax], Array]:
    """Returns a function from the final softmax state to each head's normalising factor."""
    if not sinks:
        return lambda last: 1 / jnp.maximum(last.total, 1)
    stack, layer = sinks

    def sink(head: Array) -> Array:
        head += item.first_head
        logit = thread.read(stack, thread.read(layer, 0), head, when=head < stack.shape[1])
        # Explicit rounding keeps one kernel from fusing this into an FMA where the other does not.
        product = "mul.rn.f32 $0, $1, $2;"
        return thread.ptx(product, logit, jnp.float32(LOG2_E), returns=[jnp.float32], pure=True)[0]

    logits = per_head(sink)
    return lambda last: 1 / (last.total + jnp.exp2(logits - last.peak))
