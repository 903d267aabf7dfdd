"""The arithmetic of one query's 64 heads with one tile of rows, in a warpgroup's registers."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.reference import KEY_TILE, NO_LOGIT
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.thread import Ref

HEADS, HALVES = 64, 2  # queries and rows lie in shared memory as two halves of their channels
WGMMA = plgpu.Layout.WGMMA
PER_HEAD = WGMMA.reduce(1)
LOG2_E = math.log2(math.e)

Sinks = tuple[Any, Any] | None  # their stack, and the layer


class Item(NamedTuple):
    """A query's tile of heads."""

    number: Array
    token: Array
    first_head: Array

    @classmethod
    def at(cls, number: Array, heads: int) -> "Item":
        token, head_tile = thread.divide(number, heads // HEADS)
        return cls(number, token, head_tile * HEADS)

    def half(self, ref: Ref, which: Array | int) -> Ref:
        """Of queries or results [T, H, d]."""
        heads, width = pl.ds(pl.multiple_of(self.first_head, HEADS), HEADS), ref.shape[2] // HALVES
        return ref.at[self.token, heads, pl.ds(which * width, width)]


class Softmax(NamedTuple):
    """[64] each, in powers of two."""

    peak: Array
    total: Array

    @classmethod
    def empty(cls) -> "Softmax":
        zeros = per_head(lambda _: jnp.float32(0))
        return cls(zeros + NO_LOGIT, zeros)

    def add(self, logits: Array) -> tuple["Softmax", Array, Array]:
        """Also the decay [64] by which the sums so far shrink, and the rows' shares [64, 64]."""
        peak = jnp.maximum(self.peak, logits.max(axis=1))
        decay = jnp.exp2(self.peak - peak)
        shares = jnp.exp2(logits - lax.broadcast_in_dim(peak, logits.shape, [0]))
        total = self.total * decay + shares.sum(axis=1)
        return Softmax(peak, total), decay, shares.astype(jnp.bfloat16)


def count_tiles(rows: Array) -> Array:
    return thread.divide(rows + KEY_TILE - 1, KEY_TILE)[0]


def per_head(read: Callable[[Array], Array]) -> Array:
    return thread.join([read(head) for head in thread.own_rows()], shape=(HEADS,), layout=PER_HEAD)


def publish(ref: Ref, row: Array, values: Array, first: Array | int = 0) -> None:
    for head, value in zip(thread.own_rows(), thread.split(values, layout=PER_HEAD), strict=True):
        thread.store(ref, row, first + head, value=value, when=thread.index() & 3 == 0)


def scale_heads(mixed: Array, factors: Array) -> Array:
    return mixed * lax.broadcast_in_dim(factors, mixed.shape, [0])


def dot_rows(query: Callable[[int], Ref], rows: Ref) -> Array:
    """[64, 64], from each half of the query and `rows` [half, row, channel]."""

    def multiply(dots: Ref) -> Array:
        for half in range(HALVES):
            plgpu.wgmma(dots, query(half), rows.at[half].transpose((1, 0)))
        return dots[...]

    return pl.run_scoped(multiply, plgpu.ACC((HEADS, KEY_TILE), jnp.float32))


def to_logits(dots: Array, real_rows: Array, width: int) -> Array:
    row = plgpu.broadcasted_iota(jnp.int32, dots.shape, 1, layout=WGMMA)
    return jnp.where(row < real_rows, dots * (width**-0.5 * LOG2_E), -jnp.inf)


def finisher(item: Item, sinks: Sinks, logs: list[Ref]) -> Callable[[Softmax], Array]:
    """From the last softmax to what each head's sums are multiplied by."""

    def store_logs(last: Softmax) -> Array:
        publish(logs[0], item.token, (last.peak + jnp.log2(last.total)) / LOG2_E, item.first_head)
        return 1 / jnp.maximum(last.total, 1)

    if not sinks:
        return store_logs
    stack, layer = sinks

    def sink(head: Array) -> Array:
        head += item.first_head
        logit = thread.read(stack, thread.read(layer, 0), head, when=head < stack.shape[1])
        # Rounded, or one kernel might fuse it with the subtraction and the other not.
        product = "mul.rn.f32 $0, $1, $2;"
        return thread.ptx(product, logit, jnp.float32(LOG2_E), returns=[jnp.float32], pure=True)[0]

    logits = per_head(sink)
    return lambda last: 1 / (last.total + jnp.exp2(logits - last.peak))
