"""Computes an exact top-k with no sort or scatter. A grid step takes eight rows, to their counts.

The rows stay in VMEM while their k-th ranks are found a bit at a time. The winners are then
numbered by products with triangles of ones, 128 lines of 128 scores at once, and each element of
the result looks up the line and the lane at which the numbers pass it.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.formats.tpu import LANES, SUBLANES, padded, round_up
from pallas_kernels.ops import supports
from pallas_kernels.top_k.reference import ABSENT, rank
from pallas_kernels.tpu.gather import double_buffered
from pallas_kernels.tpu.launch import IN_HBM, Ref, dot, iota, launch

ROWS = SUBLANES
PIECE = 32  # lines of each row in one copy
SQUARE = LANES, LANES


@supports(score_count=range(2**20 + 1))  # eight such rows stay in VMEM
def top_k(scores: Array, count: Array, *, k: int) -> Array:
    rows, scores, count = len(scores), padded(scores, ROWS, LANES), padded(count, ROWS)
    steps, lines = len(scores) // ROWS, scores.shape[1] // LANES
    # This is the order in which a TPU holds them, so nothing moves.
    scores = scores.reshape(steps, ROWS, lines, LANES).swapaxes(1, 2)
    piece, tiles = min(PIECE, lines), -(-k // LANES)

    def kernel(scalars: Any, inputs: Any, out: Ref, scratch: Any) -> None:
        (counts, longest), (scores, count), step = scalars, inputs, pl.program_id(0)
        buffers, arrived, ranks, bounds = scratch
        pieces, size = pl.cdiv(longest[step], piece * LANES), piece * ROWS

        def copies(i: Array, side: Array, action: str) -> None:
            source = scores.at[step, pl.ds(jnp.minimum(i * piece, lines - piece), piece)]
            getattr(pltpu.make_async_copy(source, buffers.at[side], arrived.at[side]), action)()

        def store_ranks(i: Array, side: Array, _: None) -> None:
            first, shape = jnp.minimum(i * piece, lines - piece), buffers.shape[1:]
            counted = (first + iota(shape, 0)) * LANES + iota(shape, 2) < count[...]
            piece_ranks = jnp.where(counted, rank(buffers[side]), ABSENT).reshape(size, LANES)
            # The last piece steps back to stay within the row, and leaves a gap after it.
            ranks[pl.ds(pl.multiple_of(i * size, ROWS), size)] = jnp.full_like(piece_ranks, ABSENT)
            ranks[pl.ds(pl.multiple_of(first * ROWS, ROWS), size)] = piece_ranks

        def count_above(bound: Array) -> Array:
            def add(i: Array, total: Array) -> Array:
                part = ranks[pl.ds(pl.multiple_of(i * size, ROWS), size)]
                return total + _ones(part.reshape(piece, ROWS, LANES) > bound).sum(0)

            zeros = jnp.zeros((ROWS, LANES), jnp.float32)
            return zeros + lax.fori_loop(0, pieces, add, zeros).sum(1, keepdims=True)

        def add_bit(done: Array, least: Array) -> Array:
            trial = least + (1 << 31 - done)  # the first wraps round to 0
            return jnp.where(count_above(trial - 1) >= k, trial, least)

        double_buffered(copies, 0, pieces, store_ranks)
        least = lax.fori_loop(0, 32, add_bit, jnp.full((ROWS, LANES), ABSENT, jnp.int32))
        bounds[0], bounds[1] = least, k - count_above(least).astype(jnp.int32)
        out[...] = jnp.full(out.shape, -1, jnp.int32)

        @pl.loop(0, ROWS)
        def _row(row: Array) -> None:
            count, this_row = counts[step * ROWS + row], pl.ds(row, 1)
            least, ties = bounds[0, this_row], bounds[1, this_row]
            add = partial(_list_winners, ranks, row, count, least, ties, out.at[row])
            zeros = jnp.zeros((1, LANES), jnp.float32)
            lax.fori_loop(0, pl.cdiv(count, LANES * LANES), add, (zeros, zeros))

    scalars = count, count.reshape(steps, ROWS).max(1)
    inputs = (scores, count[:, None]), (IN_HBM, pl.BlockSpec((ROWS, 1), lambda i, _: (i, 0)))
    shape = jax.ShapeDtypeStruct((steps * ROWS, tiles, LANES), jnp.int32)
    out = shape, pl.BlockSpec((ROWS, tiles, LANES), lambda i, _: (i, 0, 0))
    scratch = (
        pltpu.VMEM((2, piece, ROWS, LANES), jnp.float32),
        pltpu.SemaphoreType.DMA((2,)),
        pltpu.VMEM((round_up(lines, LANES) * ROWS, LANES), jnp.int32),
        pltpu.VMEM((2, ROWS, LANES), jnp.int32),
    )
    picks = launch(kernel, "top_k", (steps,), scalars, inputs, out, scratch)
    return lax.collapse(picks, 1)[:rows, :k]


def _list_winners(
    ranks: Ref,  # [lines * 8 rows, 128]
    row: Array,
    count: Array,
    least: Array,  # [1, 128], all alike: the rank of the last winner
    ties: Array,  # [1, 128], all alike: how many scores of that rank win
    out: Ref,  # [k / 128, 128]
    square: Array,
    before: tuple[Array, Array],  # the ties and the winners in earlier squares
) -> tuple[Array, Array]:
    """Writes to `out` the positions of the winners in one square of 128 x 128 of a row's scores."""
    line, lane = iota(SQUARE, 0), iota(SQUARE, 1)
    square_ranks = ranks[pl.ds(square * LANES * ROWS + row, LANES, ROWS), :]
    counted = (square * LANES + line) * LANES + lane < count

    def number(marked: Array, before: Array) -> tuple[Array, Array]:
        """Returns, for each line, how many marks come before it and how many are in it."""
        totals = dot(_ones(marked), jnp.ones(SQUARE))
        return before + dot(_ones(lane < line), totals), totals

    tied = counted & (square_ranks == least)
    earlier, tie_totals = number(tied, before[0])
    nth_tie = earlier + dot(_ones(tied), _ones(line <= lane))
    wins = counted & (square_ranks > least) | tied & (nth_tie <= ties.astype(jnp.float32))
    earlier, totals = number(wins, before[1])
    by_lane = dot(_ones(lane <= line), _ones(wins), transposed=True)  # winners up to [lane, line]

    @pl.loop(0, out.shape[0])
    def _tile(tile: Array) -> None:
        nth = (tile * LANES + lane).astype(jnp.float32) - earlier  # [line, index in the result]
        marks = _ones((nth >= 0) & (nth < totals))
        passed = dot(by_lane, marks) <= (marks * nth).sum(0, keepdims=True)
        position = (marks * line * LANES + _ones(passed)).sum(0, keepdims=True)
        position = square * LANES * LANES + position.astype(jnp.int32)
        found = marks.sum(0, keepdims=True) > 0
        out[pl.ds(tile, 1)] = jnp.where(found, position, out[pl.ds(tile, 1)])

    return before[0] + tie_totals.sum(0, keepdims=True), before[1] + totals.sum(0, keepdims=True)


def _ones(mask: Array) -> Array:
    return jnp.where(mask, 1.0, 0.0)
