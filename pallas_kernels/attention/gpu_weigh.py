"""Computes the softmax of a long list's tiles in parallel, ahead of `gpu_mix`.

A block of one warpgroup takes one tile. A tile's P depends on the earlier tiles only through their
maximum, which is the same in any order.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.attention import gpu_softmax as softmax
from pallas_kernels.attention.gpu_softmax import HEADS, PER_HEAD, WGMMA, Item
from pallas_kernels.attention.reference import KEY_TILE, NO_LOGIT
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import across_lanes, fold
from pallas_kernels.hopper.launch import launch, like
from pallas_kernels.hopper.thread import GROUP, Ref, Scalar

LOGITS = HEADS * KEY_TILE // GROUP  # of a tile, in each thread
WEIGHED = 4 + LOGITS // 2  # a thread's words: two rescale factors, two sums, and its part of P
WIDEST_COPY = 256  # elements along an axis
SHARERS, AT_ONCE = 4, 64  # lanes that hold a head, and the tiles whose maxima they read together


class Weighed(NamedTuple):
    """Holds each tile's softmax results and running maximum."""

    words: Any  # [items, tiles, ...], in register order
    peaks: Any  # [items * tiles, 64]: the maximum up to and including each tile


def register_shape(words: int) -> tuple[int, int]:
    """Returns the shape in memory of `words` registers from each thread of a warpgroup.

    Tiles pass between kernels in register order, four words to a thread at a time.
    """
    return words * GROUP // WIDEST_COPY, WIDEST_COPY


def _coordinates(words: int) -> list[tuple[Array, Array]]:
    row, column = thread.divide(4 * (thread.index() & (GROUP - 1)), WIDEST_COPY)
    return [(row + i * GROUP // WIDEST_COPY, column) for i in range(0, words, 4)]


def store_registers(ref: Ref, indices: tuple[Scalar, ...], words: list[Array]) -> None:
    """Stores this thread's registers in `ref[indices]`, whose shape is a `register_shape`."""
    for i, coordinate in enumerate(_coordinates(len(words))):
        thread.store(ref, *indices, *coordinate, value=thread.join(words[4 * i : 4 * i + 4]))


def read_registers(
    ref: Ref, indices: tuple[Scalar, ...], count: int, when: Array | bool = True
) -> list[Array]:
    """Loads `count` registers that `store_registers` has stored."""
    runs = (thread.read_run(ref, *indices, *at, n=4, when=when) for at in _coordinates(count))
    return [word for run in runs for word in run]


def weigh_into_words(logits: Array, old_max: Array, new_max: Array) -> list[Array]:
    """Returns the results of `softmax.weigh` as this thread's `WEIGHED` registers."""
    rescale, tile_sum, probs = softmax.weigh(logits, old_max, new_max)
    words = thread.split(rescale, layout=PER_HEAD) + thread.split(tile_sum, layout=PER_HEAD)
    return words + thread.split(probs, jnp.float32, WGMMA)


def count_all_tiles(counts: list[Ref], item: Item) -> Array:
    return fold([softmax.count_tiles(thread.read(count, item.token)) for count in counts])


def read_max(maxima: Ref, row: Array, exists: Array, head: Array) -> Array:
    """Returns `maxima[row, head]`, or `NO_LOGIT` if the row does not exist."""
    return jnp.where(exists, thread.read(maxima, row, head, when=exists), NO_LOGIT)


def _max_over_tiles(tile_max: Ref, first: Array, end: Array) -> Array:
    """Returns each head's maximum over the rows of `tile_max` from `first` up to `end`."""

    def add(start: Array, maxima: list[Array]) -> list[Array]:
        rows = [start + i + (thread.index() & (SHARERS - 1)) for i in range(0, AT_ONCE, SHARERS)]
        return [
            fold([best, *(read_max(tile_max, row, row < end, head) for row in rows)], jnp.maximum)
            for head, best in zip(thread.own_rows(), maxima, strict=True)
        ]

    maxima = pl.loop(first, end, step=AT_ONCE, init_carry=[jnp.float32(NO_LOGIT)] * 2)(add)
    maxima = [across_lanes(best, SHARERS, jnp.maximum) for best in maxima]
    return thread.join(maxima, shape=(HEADS,), layout=PER_HEAD)


def weigh_ahead(logits: Array, tile_max: Array, counts: list[Array], heads: int) -> Weighed:
    """Launches the kernel on `logits` [items, tiles, ...] and `tile_max` [items * tiles, 64]."""
    items, tiles = logits.shape[:2]

    def kernel(number: Array, tile: Array, *refs: Any) -> None:
        logits, tile_max, counts, out = refs

        @pl.when(tile < count_all_tiles(counts, Item.at(number, heads)))
        def _() -> None:
            words = read_registers(logits, (number, tile), LOGITS)
            row = number * tiles + tile
            this_max = softmax.per_head(lambda head: thread.read(tile_max, row, head))
            old_max = _max_over_tiles(tile_max, row - tile, row)
            new_max = jnp.maximum(old_max, this_max)
            softmax.publish(out.peaks, row, new_max)
            tile_logits = thread.join(words, shape=(HEADS, KEY_TILE), layout=WGMMA)
            weighed = weigh_into_words(tile_logits, old_max, new_max)
            store_registers(out.words, (number, tile), weighed)

    words = like((items, tiles, *register_shape(WEIGHED)), jnp.float32)
    grid, out = (items, tiles), [Weighed(words, like(tile_max.shape, jnp.float32))]
    operands = logits, tile_max, counts
    return launch("attention_weights", kernel, *operands, grid=grid, approx_math=True, out=out)[0]
