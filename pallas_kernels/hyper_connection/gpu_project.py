"""Makes the first pass over the streams: any pending write, the projection and the sum of squares.

A warpgroup keeps the projection's weights for a piece of 128 columns. It takes eight tokens at a
time, whose columns stay in registers from the write to the `mma`. It writes partial sums for its
piece, which the next kernels add up. The pass is latency-bound with few tokens, and memory-bound
with many.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.formats.weights import Index, Split
from pallas_kernels.hopper import collectives, thread
from pallas_kernels.hopper.codes import RUN, to_bf16
from pallas_kernels.hopper.collectives import across_lanes, fold, from_lane, scheduling_fence
from pallas_kernels.hopper.launch import launch, like, scalar
from pallas_kernels.hopper.mma import EIGHT, multiply_add
from pallas_kernels.hopper.thread import GROUP, MULTIPROCESSORS, WARP, Ref, Scalar, Vector

STREAMS, PIECE = 4, 128
QUAD = 4  # `mma` gives each of eight tokens four lanes
TERMS = 2  # of the projection's three bfloat16 terms: 16 bits, where the streams have 8
WARPS, MOST_GROUPS = GROUP // WARP, 2  # in a block. A third leaves no registers for the weights
LOOKAHEAD = 3  # rounds between asking L2 for a token and using it
SQUARES, FIRST_DOT = 0, 4  # among a piece's sums. The gap spreads a table's rows over the banks


class Pending(NamedTuple):
    """Holds a sublayer's output that has not yet been written to the streams."""

    y: Any  # [T, D]
    mixing: Any  # [T, 1 + n, n]


class Loaded(NamedTuple):
    """Holds a thread's part of a token, in registers."""

    runs: list[Vector]  # bfloat16, of each stream
    pending: Pending | None  # four neighbouring lanes hold a column of `mixing` each

    @classmethod
    def at(
        cls, streams: Ref, pending: Pending | None, token: Array, column: Array, when: Array
    ) -> "Loaded":
        load, quarter = partial(thread.load, n=RUN, when=when), thread.index() & (QUAD - 1)
        runs = [load(streams, token, i, column) for i in range(STREAMS)]
        if pending is None:
            return cls(runs, None)
        read = partial(thread.read, pending.mixing, token, when=when)
        mixing = [read(i, quarter) for i in range(1 + STREAMS)]
        return cls(runs, Pending(load(pending.y, token, column), mixing))

    def write(self, out: Ref, token: Array, column: Array, when: Array) -> list[Vector]:
        """Applies any pending write and stores the result in `out`. Returns the current runs."""
        if self.pending is None:
            return self.runs
        (y, mixing), quad, runs = self.pending, thread.index() & -QUAD, []
        new, *old = _widen([y, *self.runs])
        for j in range(STREAMS):
            write, *mix = (from_lane(weight, quad + j) for weight in mixing)
            first, *rest = (weight * run for weight, run in zip(mix, old, strict=True))
            runs.append(to_bf16(write * new + sum(rest, first)))
            thread.store(out, token, j, column, value=runs[j], when=when)
        return runs


def _prefetch(
    streams: Ref, pending: Pending | None, token: Array, column: Array, when: Array
) -> None:
    """Asks L2 for the runs that `Loaded.at` will load. Each of four lanes asks for one stream's."""
    quarter = thread.index() & (QUAD - 1)
    thread.prefetch(streams, token, quarter, column - quarter * RUN, when=when)
    if pending is not None:
        thread.prefetch(pending.y, token, column, when=when & (quarter == 0))


def _widen(runs: list[Vector]) -> list[Vector]:
    return [run.astype(jnp.float32) for run in runs]


def _padded_rows(projection: Split) -> int:
    return projection.terms.shape[1] // (3 * projection.slices)


def _load_weights(projection: Split, layer: Array, column: Array) -> list[Vector]:
    """Loads this thread's run of the projection, by eight rows, then by stream, then by term."""
    terms, rows, row = projection.terms, _padded_rows(projection), (thread.index() >> 2) & 7
    width = terms.shape[2] * projection.slices // STREAMS
    slices = [thread.divide(i * width + column, terms.shape[2]) for i in range(STREAMS)]
    return [
        thread.load(terms, layer, (3 * part + term) * rows + first + row, within, n=RUN)
        for first in range(0, rows, EIGHT)
        for part, within in slices
        for term in range(TERMS)
    ]


def _multiply(total: list[Array], high: Vector, low: Vector, x: Vector) -> list[Array]:
    """Adds eight rows of two terms, times eight tokens, over the 32 columns of a warp.

    A lane holds eight consecutive columns, which is not the order that `mma` expects. Both operands
    are permuted alike, so the sum has the same terms.
    """
    upper, lower, tokens = (thread.split(run, jnp.uint32) for run in (high, low, x))
    for i in (0, 2):
        rows = upper[i], lower[i], upper[i + 1], lower[i + 1]
        total = multiply_add(total, rows, tokens[i : i + 2])
    return total


def _sum_in_warp(runs: list[Vector], weights: list[Vector], table: Ref) -> None:
    """Fills `table` [token, sum] with the squares and dot products over this warp's columns."""
    (quad, quarter), terms = thread.divide(thread.index() & (WARP - 1), QUAD), iter(weights)
    squares = across_lanes(fold(fold([run * run for run in _widen(runs)])), QUAD)
    thread.store(table, quad, SQUARES + quarter, value=squares)
    for first in range(FIRST_DOT, table.shape[1], EIGHT):
        total = [jnp.float32(0)] * 4
        for run in runs:
            total = _multiply(total, next(terms), next(terms), run)
        for i in range(2):
            thread.store(table, 2 * quarter + i, first + quad, value=total[i] + total[2 + i])


def _sum_in_group(tables: Ref, first_token: Array, piece: Array, out: Ref) -> None:
    """Adds up `tables` [warp, token, sum] over the warps, into `out`. A thread takes two sums."""
    row, pair = thread.divide(thread.index() & (GROUP - 1), GROUP // EIGHT)
    token, real = first_token + row, 2 * pair < tables.shape[2]
    collectives.sync_group()
    parts = [thread.load(tables, warp, row, 2 * pair, n=2, when=real) for warp in range(WARPS)]
    thread.store(out, token, piece, 2 * pair, value=fold(parts), when=real & (token < out.shape[0]))


def project(
    streams: Array, pending: Pending | None, projection: Split, layer: Index
) -> tuple[Array | None, Array]:
    """Returns the new streams, or None with no write, and float32 sums [T, pieces, 4 + rows]."""
    tokens, _, width = streams.shape
    pieces, token_tiles, rows = width // PIECE, -(-tokens // EIGHT), _padded_rows(projection)
    teams = min(token_tiles, MOST_GROUPS * MULTIPROCESSORS // pieces)  # a warpgroup for each piece
    groups, rounds = -(-teams * pieces // MULTIPROCESSORS), -(-token_tiles // teams)

    def kernel(block: Array, *refs: Any) -> None:
        streams, pending, projection, layer, written, sums, tables = refs
        group, tid = thread.divide(thread.index(), GROUP)
        team, piece = thread.divide(block * groups + group, pieces)
        warp, lane = thread.divide(tid, WARP)
        quad, quarter = thread.divide(lane, QUAD)
        column = piece * PIECE + (warp * QUAD + quarter) * RUN

        def first_token(round_: Scalar) -> Array:
            works = (team < teams) & (round_ >= 0)
            return jnp.where(works, (round_ * teams + team) * EIGHT, tokens)

        def locate(round_: Scalar) -> tuple[Array, Array, Array]:
            token = first_token(round_) + quad
            return token, column, token < tokens

        def process(round_: Scalar, loaded: Loaded) -> None:
            scheduling_fence()
            runs = loaded.write(written, *locate(round_))
            if rounds > 1:
                scheduling_fence()
            table = tables.at[group, round_ & 1]  # double-buffered: one barrier a round
            _sum_in_warp(runs, weights, table.at[warp])
            _sum_in_group(table, first_token(round_), piece, sums)

        # A loop starts with an empty round. Were a load made before it, each round would stall.
        start = 0 if rounds == 1 else -1
        loaded = Loaded.at(streams, pending, *locate(start))
        weights = _load_weights(projection, thread.read(layer, 0), column)
        if rounds == 1:
            process(0, loaded)
            return

        @pl.loop(start, rounds, init_carry=loaded)
        def _(round_: Array, loaded: Loaded) -> Loaded:
            _prefetch(streams, pending, *locate(round_ + LOOKAHEAD))
            following = Loaded.at(streams, pending, *locate(round_ + 1))
            process(round_, loaded)
            return following

    sums = like((tokens, pieces, FIRST_DOT + rows), jnp.float32)
    tables = plgpu.SMEM((groups, 2, WARPS, EIGHT, FIRST_DOT + rows), jnp.float32)
    return launch(
        "project_streams",
        kernel,
        *(streams, pending, projection, scalar(layer)),
        grid=(-(-teams * pieces // groups),),
        groups=groups,
        out=[pending and like(streams.shape, streams.dtype), sums],
        scratch=[tables],
    )
