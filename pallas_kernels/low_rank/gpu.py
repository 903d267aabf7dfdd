"""Adds adapters' terms in two kernels: `shrink` multiplies by `a`, and `expand` by `b`.

`shrink` does not read the matrix's output, so it runs beside the matrix's own product. Both take
rows in the passes of `gpu_passes.py`. The tensor cores take a float32 number as two bfloat16 terms,
which keep 16 bits of it. The order of a sum depends only on the matrix's shape.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from itertools import accumulate, chain

import jax
import jax.numpy as jnp
from absl import logging
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.formats.weights import Index
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.codes import RUN, to_bf16
from pallas_kernels.hopper.collectives import scheduling_fence, sync_block
from pallas_kernels.hopper.launch import launch, like, scalar
from pallas_kernels.hopper.mma import EIGHT, multiply_add
from pallas_kernels.hopper.thread import GROUP, WARP, Ref
from pallas_kernels.low_rank import reference
from pallas_kernels.low_rank.gpu_passes import TILE, Pass, for_each_pass, grid_of_passes, lane
from pallas_kernels.low_rank.reference import RANK_BLOCK, LowRank

WARPS = GROUP // WARP  # in a block
STRIP = 4 * RUN  # the columns that a quad takes at once
WARP_INPUTS = 128  # the columns of x that a warp of `shrink` takes

Words = list[Array]


@jax.jit
def add_low_rank(y: Array, x: Array, factors: LowRank, slot: Array, layer: Index) -> Array:
    """Adds to each row of y [T, out] its adapter's term for x [T, in], in place."""
    sizes = [x.shape[1] // factors.groups, *_band_widths(factors, y.shape[1])]
    if any(size % RUN for size in sizes):
        logging.warning("add_low_rank runs its XLA reference for sizes of %s.", sizes)
        return reference.add_low_rank(y, x, factors, slot, layer)
    return _expand(y, _shrink(x, factors, slot, layer), factors, slot, layer)


def _shrink(x: Array, factors: LowRank, slot: Array, layer: Index) -> Array:
    """Returns x @ a.T for each block's chunk of columns: float32 [T, parts, groups, chunks, rank].

    The rows that have no adapter are undefined.
    """
    (_, _, rank, held), width = factors.a[0].shape, x.shape[1] // factors.groups
    shape = len(factors.a), factors.groups, -(-width // (WARPS * WARP_INPUTS))
    blocks = *shape, rank // RANK_BLOCK
    shares, tiles = grid_of_passes(len(x), math.prod(blocks))

    def kernel(share: Array, tile: Array, part: Array, group: Array, *rest: Ref) -> None:
        chunk, rank_block, x, stacks, slot, layer, out, by_warp = rest
        (warp, quad, place), layer = lane(), thread.read(layer, 0)
        start, first_rank = (chunk * WARPS + warp) * WARP_INPUTS, rank_block * RANK_BLOCK
        columns = [start + strip + place * RUN for strip in range(0, WARP_INPUTS, STRIP)]

        def load_factor(slot: Array, stack: Ref) -> list[Words]:
            offset = group * width if held > width else 0  # or else the groups share it
            read = partial(thread.read_run, stack, layer, slot, n=RUN)
            return [
                read(first_rank + quad + half, offset + column, when=column < width)
                for column in columns
                for half in (0, EIGHT)
            ]

        def multiply(rows: Pass) -> None:
            runs = lax.switch(part, [partial(load_factor, rows.slot, stack) for stack in stacks])
            load = partial(thread.load, x, rows.row, n=RUN)
            inputs = [load(group * width + at, when=rows.real & (at < width)) for at in columns]
            scheduling_fence()
            words = [word for run in inputs for word in thread.split(run, jnp.uint32)]
            upper, lower = (_in_two_terms([*chain(*runs[half::2])]) for half in range(2))
            total = [jnp.float32(0)] * 4
            for pair in (slice(i, i + 2) for i in range(0, len(words), 2)):
                for above, below in zip(upper, lower, strict=True):
                    total = multiply_add(total, _stacked(above[pair], below[pair]), words[pair])
            for i, value in enumerate(total):
                thread.store(by_warp, warp, 2 * place + i % 2, quad + i // 2 * EIGHT, value=value)
            sync_block()
            sums = [thread.load(by_warp, each, quad, 4 * place, n=4) for each in range(WARPS)]
            target = rows.row, part, group, chunk, first_rank + 4 * place
            thread.store(out, *target, value=reduce(jnp.add, sums), when=rows.real & (warp == 0))
            sync_block()

        for_each_pass(slot, share, tile, shares, multiply)

    return launch(
        "shrink",
        kernel,
        *(x, factors.a, slot, scalar(layer)),
        grid=(shares, tiles, *blocks),
        out=[like((len(x), *shape, rank), jnp.float32)],
        scratch=[plgpu.SMEM((WARPS, EIGHT, RANK_BLOCK), jnp.float32)],
    )[0]


def _expand(y: Array, shrunk: Array, factors: LowRank, slot: Array, layer: Index) -> Array:
    """Adds `shrunk` @ b to y. A band of y is one group's outputs, or one turn of every part's."""
    (tokens, _, groups, chunks, rank), out = shrunk.shape, jax.new_ref(y)
    warp_outputs = STRIP if tokens <= TILE else 2 * STRIP  # the columns of y that a warp takes
    widths = _band_widths(factors, y.shape[1])
    bands, first_columns = y.shape[1] // sum(widths), [*accumulate(widths[:-1], initial=0)]
    *first_warps, band_warps = accumulate((-(-w // warp_outputs) for w in widths), initial=0)
    blocks = -(-bands * band_warps // WARPS)
    shares, tiles = grid_of_passes(tokens, blocks)

    def kernel(share: Array, tile: Array, block: Array, *refs: Ref) -> None:
        shrunk, stacks, slot, layer = refs
        (warp, quad, place), layer = lane(), thread.read(layer, 0)
        band, warp = thread.divide(block * WARPS + warp, band_warps)
        part = sum((jnp.int32(warp >= first) for first in first_warps[1:]), jnp.int32(0))

        def of_part(values: Sequence[int]) -> Array:
            return reduce(jnp.add, [jnp.int32(part == i) * value for i, value in enumerate(values)])

        width = jnp.where(band < bands, of_part(widths), 0)
        start = (warp - of_part(first_warps)) * warp_outputs
        strips = [start + strip for strip in range(0, warp_outputs, STRIP)]
        first_column = band * sum(widths) + of_part(first_columns)

        def load_factor(slot: Array, first_rank: Array, stack: Ref, band_width: int) -> list[Words]:
            offset = band * band_width if stack.shape[3] > band_width else 0  # as in `_shrink`
            read = partial(thread.read_run, stack, layer, slot, n=4)
            return [
                read(first_rank + i, offset + strip + 4 * quad, when=strip + 4 * quad < width)
                for strip in strips
                for i in range(4)
            ]

        def add_rank_block(rows: Pass, rank_block: Array, totals: list[Words]) -> list[Words]:
            first = rank_block * RANK_BLOCK + 4 * place
            parts = zip(stacks, widths, strict=True)
            runs = lax.switch(part, [partial(load_factor, rows.slot, first, *x) for x in parts])
            at = rows.row, part, band if groups > 1 else 0
            load = partial(thread.load, shrunk, *at, n=4, when=rows.real & (band < bands))
            by_chunk = [load(chunk, first) for chunk in range(chunks)]
            scheduling_fence()
            row = _stacked(*_in_two_terms(thread.split(reduce(jnp.add, by_chunk))))
            products = [_times_strip(row, runs[i : i + 4]) for i in range(0, len(runs), 4)]
            return jax.tree.map(jnp.add, totals, products)

        def add(rows: Pass) -> None:
            columns = [strip + place * RUN for strip in strips]
            targets = [(first_column + at, rows.real & (at < width)) for at in columns]
            outputs = [thread.load(out, rows.row, at, n=RUN, when=when) for at, when in targets]
            zeros = [[jnp.float32(0)] * RUN for _ in targets]
            terms = lax.fori_loop(0, rank // RANK_BLOCK, partial(add_rank_block, rows), zeros)
            for (at, when), output, term in zip(targets, outputs, terms, strict=True):
                value = to_bf16(output.astype(jnp.float32) + thread.join(term))
                thread.store(out, rows.row, at, value=value, when=when)

        for_each_pass(slot, share, tile, shares, add)

    launch("expand", kernel, shrunk, factors.b, slot, scalar(layer), grid=(shares, tiles, blocks))
    return jax.freeze(out)


def _times_strip(row: Words, factor: list[Words]) -> Words:
    """Multiplies rows by a strip of `b`, of which a lane has four ranks of four columns.

    The rows' two terms are the two halves of `row`. Product j takes column j of every lane's four,
    which leaves each lane with a run of eight neighbouring columns.
    """
    products = []
    for column in zip(*factor, strict=True):
        high, low = _in_two_terms(column)
        products.append(multiply_add(multiply_add([jnp.float32(0)] * 4, row, low), row, high))
    return [total[i] + total[i + 2] for i in range(2) for total in products]


def _in_two_terms(values: Sequence[Array]) -> tuple[Words, Words]:
    """Returns float32 values as words of bfloat16 pairs: the values rounded, and what that left."""
    code = """{ .reg .b32 high, a, b;  cvt.rn.bf16x2.f32 high, $3, $2;
        shl.b32 a, high, 16;    and.b32 b, high, 0xFFFF0000;
        sub.rn.f32 a, $2, a;    sub.rn.f32 b, $3, b;
        cvt.rn.bf16x2.f32 $1, b, a;  mov.b32 $0, high; }"""
    pairs = (values[i : i + 2] for i in range(0, len(values), 2))
    both = [thread.ptx(code, *pair, returns=[jnp.uint32] * 2, pure=True) for pair in pairs]
    return [high for high, _ in both], [low for _, low in both]


def _stacked(upper: Words, lower: Words) -> Words:
    """Returns the 16-row operand of `mma`, from two words of the rows `quad` and `quad + 8`."""
    return [upper[0], lower[0], upper[1], lower[1]]


def _band_widths(factors: LowRank, width: int) -> list[int]:
    """Returns how many columns each part has in one band of an output `width` wide."""
    if factors.groups > 1:
        return [width // factors.groups]
    return [b.shape[3] // factors.turns for b in factors.b]
