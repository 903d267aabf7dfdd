"""Adds adapters' terms in two kernels: `shrink` multiplies by `a`, and `expand` by `b`.

`shrink` does not read the matrix's output, so it runs beside the matrix's own product. Both take
tokens in tiles of 32, and go through the adapters that a tile has, so a factor is read once for
each tile. The tensor cores take a float32 number as two bfloat16 terms, which keep 16 bits of it.

The order of a sum depends only on the matrix's shape. In `mma`'s layout a lane has a `quad`, from
0 to 7, and a `place` in it, from 0 to 3.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate, chain
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from absl import logging
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.formats.weights import Index
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.codes import RUN, to_bf16
from pallas_kernels.hopper.collectives import across_warp, from_lane, scheduling_fence, sync_block
from pallas_kernels.hopper.launch import launch, like, scalar
from pallas_kernels.hopper.mma import EIGHT, multiply_add
from pallas_kernels.hopper.thread import GROUP, WARP, Ref
from pallas_kernels.low_rank import reference
from pallas_kernels.low_rank.reference import RANK_BLOCK, LowRank

TILE = WARP  # tokens. Each lane holds the slot of one
STRIP = 4 * RUN  # the columns that a quad takes at once
WARP_INPUTS, CHUNK = 128, 1024  # the columns of x that a warp of `shrink` takes, and a block
WARP_OUTPUTS = 64  # the columns of y that a warp of `expand` takes
# Up to FEW_TOKENS, a tile's adapters are shared out among several blocks, which cuts the latency.
FEW_TOKENS, MOST_SHARES = 256, 8
NO_SLOT = 2**31 - 1

Words = list[Array]


class Tile(NamedTuple):
    """Holds a block's tile of tokens, of which it takes only those in its share of the slots."""

    first: Array
    slots: Array  # of token `first + lane`, or NO_SLOT

    @classmethod
    def read(cls, slot: Ref, number: Array, share: Array, shares: int) -> Self:
        token = number * TILE + (thread.index() & (WARP - 1))
        own = thread.read(slot, token, when=token < slot.shape[0])
        is_taken = (token < slot.shape[0]) & (own >= 0) & (thread.divide(own, shares)[1] == share)
        return cls(number * TILE, jnp.where(is_taken, own, NO_SLOT))

    def has(self, row: Array, slot: Array) -> Array:
        """Says whether the tile's `row` has the adapter in `slot`. The whole warp must ask."""
        return from_lane(self.slots, row) == slot

    def for_each_adapter(self, body: Callable[[Array], None]) -> None:
        def next_after(slot: Array | int) -> Array:
            return across_warp(jnp.where(self.slots > slot, self.slots, NO_SLOT), "min")

        def run(slot: Array) -> Array:
            body(slot)
            return next_after(slot)

        lax.while_loop(lambda slot: slot != NO_SLOT, run, next_after(-1))


@jax.jit
def add_low_rank(y: Array, x: Array, factors: LowRank, slot: Array, layer: Index) -> Array:
    """Adds to each row of y [T, out] its adapter's term for x [T, in], in place."""
    sizes = [x.shape[1] // factors.groups, *_band_widths(factors, y.shape[1])]
    if any(size % RUN for size in sizes):
        logging.warning("add_low_rank runs its XLA reference for sizes of %s.", sizes)
        return reference.add_low_rank(y, x, factors, slot, layer)
    return _expand(y, _shrink(x, factors, slot, layer), factors, slot, layer)


def _shrink(x: Array, factors: LowRank, slot: Array, layer: Index) -> Array:
    """Returns each chunk's share of x @ a.T, as float32 [T, parts, groups, chunks, rank].

    The rows that have no adapter are undefined.
    """
    tokens, (_, slots, rank, held) = len(x), factors.a[0].shape
    width, rows = x.shape[1] // factors.groups, min(TILE, tokens + -tokens % EIGHT)
    shape = len(factors.a), factors.groups, -(-width // CHUNK)
    warpgroups, shares = -(-min(width, CHUNK) // (4 * WARP_INPUTS)), _shares(tokens, slots)

    def kernel(share: Array, number: Array, part: Array, group: Array, *rest: Ref) -> None:
        chunk, rank_block, x, stacks, slot, layer, out, by_warp = rest
        tile, layer = Tile.read(slot, number, share, shares), thread.read(layer, 0)
        warp, quad, place = _lane()
        start, first_rank = chunk * CHUNK + warp * WARP_INPUTS, rank_block * RANK_BLOCK
        columns = [start + strip + place * RUN for strip in range(0, WARP_INPUTS, STRIP)]

        def load_factor(slot: Array, stack: Ref) -> list[Words]:
            offset, ranks = group * width if held > width else 0, (quad, quad + EIGHT)
            read = partial(thread.read_run, stack, layer, slot, n=RUN)
            return [
                read(first_rank + row, offset + column, when=column < width)
                for column in columns
                for row in ranks
            ]

        def load_inputs(row: Array, slot: Array) -> Words:
            wanted, load = tile.has(row, slot), partial(thread.load, x, tile.first + row, n=RUN)
            runs = (load(group * width + at, when=wanted & (at < width)) for at in columns)
            return [word for run in runs for word in thread.split(run, jnp.uint32)]

        def of_adapter(slot: Array) -> None:
            runs = lax.switch(part, [partial(load_factor, slot, stack) for stack in stacks])
            inputs = [load_inputs(first + quad, slot) for first in range(0, rows, EIGHT)]
            scheduling_fence()
            upper, lower = (_in_two_terms([*chain(*runs[half::2])]) for half in range(2))
            for eight, words in enumerate(inputs):
                total = [jnp.float32(0)] * 4
                for term in range(2):
                    for i in range(0, len(words), 2):
                        a = _interleaved(upper[term][i : i + 2], lower[term][i : i + 2])
                        total = multiply_add(total, a, words[i : i + 2])
                for i, value in enumerate(total):
                    row = eight * EIGHT + 2 * place + i % 2
                    thread.store(by_warp, warp, row, quad + i // 2 * EIGHT, value=value)
            sync_block()
            row, ranks = thread.index() >> 2, 4 * place
            wanted = tile.has(row, slot) & (row < rows)
            load = partial(thread.load, by_warp, n=4, when=wanted)
            sums = reduce(jnp.add, [load(each, row, ranks) for each in range(4 * warpgroups)])
            target = tile.first + row, part, group, chunk, first_rank + ranks
            thread.store(out, *target, value=sums, when=wanted)
            sync_block()

        tile.for_each_adapter(of_adapter)

    return launch(
        "shrink",
        kernel,
        *(x, factors.a, slot, scalar(layer)),
        grid=(shares, -(-tokens // TILE), *shape, rank // RANK_BLOCK),
        groups=warpgroups,
        out=[like((tokens, *shape, rank), jnp.float32)],
        scratch=[plgpu.SMEM((4 * warpgroups, rows, RANK_BLOCK), jnp.float32)],
    )[0]


def _expand(y: Array, shrunk: Array, factors: LowRank, slot: Array, layer: Index) -> Array:
    """Adds `shrunk` @ b to y. A band of y is one group's outputs, or one turn of every part's."""
    (tokens, _, groups, chunks, rank), out = shrunk.shape, jax.new_ref(y)
    widths, shares = _band_widths(factors, y.shape[1]), _shares(tokens, factors.b[0].shape[1])
    bands, rows = y.shape[1] // sum(widths), min(TILE, tokens + -tokens % EIGHT)
    *first_warps, band_warps = accumulate((-(-w // WARP_OUTPUTS) for w in widths), initial=0)
    first_columns = [*accumulate(widths[:-1], initial=0)]

    def kernel(share: Array, number: Array, block: Array, *refs: Ref) -> None:
        shrunk, stacks, slot, layer = refs
        tile, layer = Tile.read(slot, number, share, shares), thread.read(layer, 0)
        warp, quad, place = _lane()
        band, warp = thread.divide(block * (GROUP // WARP) + warp, band_warps)
        part = sum((jnp.int32(warp >= first) for first in first_warps[1:]), jnp.int32(0))

        def of_part(values: Sequence[int]) -> Array:
            return sum(jnp.int32(part == i) * value for i, value in enumerate(values))

        width = jnp.where(band < bands, of_part(widths), 0)
        start = (warp - of_part(first_warps)) * WARP_OUTPUTS
        strips = [start + strip for strip in range(0, WARP_OUTPUTS, STRIP)]
        first_column = band * sum(widths) + of_part(first_columns)
        own_rows = [first + quad for first in range(0, rows, EIGHT)]

        def load_factor(slot: Array, first_rank: Array, stack: Ref, band_width: int) -> list[Words]:
            offset = band * band_width if stack.shape[3] > band_width else 0
            read = partial(thread.read_run, stack, layer, slot, n=4)
            return [
                read(first_rank + i, offset + strip + 4 * quad, when=strip + 4 * quad < width)
                for strip in strips
                for i in range(4)
            ]

        def load_shrunk(first_rank: Array, row: Array, wanted: Array) -> list[Array]:
            at = tile.first + row, part, band if groups > 1 else 0
            load = partial(thread.load, shrunk, *at, n=4, when=wanted)
            return [load(chunk, first_rank) for chunk in range(chunks)]

        def of_adapter(slot: Array) -> None:
            wanted = [tile.has(row, slot) & (band < bands) for row in own_rows]
            targets = [
                (tile.first + row, first_column + column, is_wanted & (column < width))
                for column in (strip + place * RUN for strip in strips)
                for row, is_wanted in zip(own_rows, wanted, strict=True)
            ]
            outputs = [thread.load(out, *at, n=RUN, when=when) for *at, when in targets]

            def add_rank_block(rank_block: Array | int, totals: list[Words]) -> list[Words]:
                first = rank_block * RANK_BLOCK + 4 * place
                loads = map(partial(partial, load_factor, slot, first), stacks, widths)
                runs = lax.switch(part, [*loads])
                by_row = [*map(partial(load_shrunk, first), own_rows, wanted)]
                scheduling_fence()
                shrunk = [_in_two_terms(thread.split(reduce(jnp.add, x))) for x in by_row]
                by_strip = (_times_strip(shrunk, runs[i : i + 4]) for i in range(0, len(runs), 4))
                return jax.tree.map(jnp.add, totals, [*chain(*by_strip)])

            zeros = [[jnp.float32(0)] * RUN for _ in targets]
            terms = lax.fori_loop(0, rank // RANK_BLOCK, add_rank_block, zeros)
            for (*at, when), output, term in zip(targets, outputs, terms, strict=True):
                value = to_bf16(output.astype(jnp.float32) + thread.join(term))
                thread.store(out, *at, value=value, when=when)

        tile.for_each_adapter(of_adapter)

    grid = shares, -(-tokens // TILE), -(-bands * band_warps * WARP // GROUP)
    launch("expand", kernel, shrunk, factors.b, slot, scalar(layer), grid=grid)
    return jax.freeze(out)


def _times_strip(shrunk: list[tuple[Words, Words]], factor: list[Words]) -> list[Words]:
    """Multiplies rows by a strip of `b`, of which a lane has four ranks of four columns.

    Returns the lane's run of each row. Product j takes column j of every lane's four, which leaves
    each lane with eight neighbouring columns.
    """
    columns = [_in_two_terms(column) for column in zip(*factor, strict=True)]
    runs = []
    for first in range(0, len(shrunk), 2):
        upper, lower = shrunk[first], shrunk[min(first + 1, len(shrunk) - 1)]
        high, low = map(_interleaved, upper, lower)
        products = []
        for column_high, column_low in columns:
            total = [jnp.float32(0)] * 4
            for operands in ((low, column_high), (high, column_low), (high, column_high)):
                total = multiply_add(total, *operands)
            products.append(total)
        runs += [[total[i] for i in pair for total in products] for pair in ((0, 1), (2, 3))]
    return runs[: len(shrunk)]


def _in_two_terms(values: Sequence[Array]) -> tuple[Words, Words]:
    """Returns float32 values as words of bfloat16 pairs: the values rounded, and what that left."""
    code = """{ .reg .b32 high, a, b;  cvt.rn.bf16x2.f32 high, $3, $2;
        shl.b32 a, high, 16;    and.b32 b, high, 0xFFFF0000;
        sub.rn.f32 a, $2, a;    sub.rn.f32 b, $3, b;
        cvt.rn.bf16x2.f32 $1, b, a;  mov.b32 $0, high; }"""
    pairs = (values[i : i + 2] for i in range(0, len(values), 2))
    both = [thread.ptx(code, *pair, returns=[jnp.uint32] * 2, pure=True) for pair in pairs]
    return [high for high, _ in both], [low for _, low in both]


def _interleaved(upper: Words, lower: Words) -> Words:
    """Returns the 16-row operand of `mma`, from two words of the rows `quad` and `quad + 8`."""
    return [upper[0], lower[0], upper[1], lower[1]]


def _lane() -> tuple[Array, Array, Array]:
    """Returns this thread's warp, quad and place."""
    index = thread.index()
    return index >> 5, (index >> 2) & 7, index & 3


def _band_widths(factors: LowRank, width: int) -> list[int]:
    """Returns how many columns each part has in one band of an output `width` wide."""
    if factors.groups > 1:
        return [width // factors.groups]
    return [b.shape[3] // factors.turns for b in factors.b]


def _shares(tokens: int, slots: int) -> int:
    return min(slots, MOST_SHARES) if tokens <= FEW_TOKENS else 1
