"""Weighing a long list's tiles ahead of `gpu_mix`, all at once: a block takes one.

A tile's shares depend on the earlier tiles only through their peak, which no order changes.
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
WEIGHED = 4 + LOGITS // 2  # a thread's words: two decays, two sums, and its shares
WIDEST_COPY = 256  # elements along an axis
SHARERS, AT_ONCE = 4, 64  # lanes that hold a head, and the tiles whose peaks they read together


class Weighed(NamedTuple):
    words: Any  # [items, tiles, ...], as from registers
    peaks: Any  # [items * tiles, 64]: up to and including each tile


def register_shape(words: int) -> tuple[int, int]:
    """Tiles travel as they lie in a warpgroup's registers, four words to a thread at a time."""
    return words * GROUP // WIDEST_COPY, WIDEST_COPY


def _places(words: int) -> list[tuple[Array, Array]]:
    row, column = thread.divide(4 * (thread.index() & (GROUP - 1)), WIDEST_COPY)
    return [(row + i * GROUP // WIDEST_COPY, column) for i in range(0, words, 4)]


def store_registers(ref: Ref, at: tuple[Scalar, ...], words: list[Array]) -> None:
    for i, place in enumerate(_places(len(words))):
        thread.store(ref, *at, *place, value=thread.join(words[4 * i : 4 * i + 4]))


def read_registers(
    ref: Ref, at: tuple[Scalar, ...], count: int, when: Array | bool = True
) -> list[Array]:
    runs = (thread.read_run(ref, *at, *place, n=4, when=when) for place in _places(count))
    return [word for run in runs for word in run]


def weigh_into_words(logits: Array, old_peak: Array, peak: Array) -> list[Array]:
    decay, mass, shares = softmax.weigh(logits, old_peak, peak)
    words = thread.split(decay, layout=PER_HEAD) + thread.split(mass, layout=PER_HEAD)
    return words + thread.split(shares, jnp.float32, WGMMA)


def count_all_tiles(counts: list[Ref], item: Item) -> Array:
    return fold([softmax.count_tiles(thread.read(count, item.token)) for count in counts])


def read_peak(peaks: Ref, row: Array, exists: Array, head: Array) -> Array:
    return jnp.where(exists, thread.read(peaks, row, head, when=exists), NO_LOGIT)


def _peak_of(largest: Ref, first: Array, end: Array) -> Array:
    """Over those rows of `largest`."""

    def add(start: Array, peaks: list[Array]) -> list[Array]:
        rows = [start + i + (thread.index() & (SHARERS - 1)) for i in range(0, AT_ONCE, SHARERS)]
        return [
            fold([peak, *(read_peak(largest, row, row < end, head) for row in rows)], jnp.maximum)
            for head, peak in zip(thread.own_rows(), peaks, strict=True)
        ]

    peaks = pl.loop(first, end, step=AT_ONCE, init_carry=[jnp.float32(NO_LOGIT)] * 2)(add)
    peaks = [across_lanes(peak, SHARERS, jnp.maximum) for peak in peaks]
    return thread.join(peaks, shape=(HEADS,), layout=PER_HEAD)


def weigh_ahead(logits: Array, largest: Array, counts: list[Array], heads: int) -> Weighed:
    """From `logits` [items, tiles, ...] and each head's `largest` [items * tiles, 64]."""
    items, tiles = logits.shape[:2]

    def kernel(number: Array, tile: Array, *refs: Any) -> None:
        logits, largest, counts, out = refs

        @pl.when(tile < count_all_tiles(counts, Item.at(number, heads)))
        def _() -> None:
            words = read_registers(logits, (number, tile), LOGITS)
            row = number * tiles + tile
            own = softmax.per_head(lambda head: thread.read(largest, row, head))
            old_peak = _peak_of(largest, row - tile, row)
            peak = jnp.maximum(old_peak, own)
            softmax.publish(out.peaks, row, peak)
            tile_logits = thread.join(words, shape=(HEADS, KEY_TILE), layout=WGMMA)
            weighed = weigh_into_words(tile_logits, old_peak, peak)
            store_registers(out.words, (number, tile), weighed)

    out = Weighed(
        like((items, tiles, *register_shape(WEIGHED)), jnp.float32),
        like(largest.shape, jnp.float32),
    )
    return launch(
        "attention_weights",
        kernel,
        logits,
        largest,
        counts,
        grid=(items, tiles),
        approx_math=True,
        out=[out],
    )[0]
