"""Finds the exact top-k by bisection, with the scores in registers.

A block holds a segment of a row, and each thread a run of consecutive scores, as ranks: integers
that sort like the scores. The block bisects for the k-th largest rank by counting, so equal scores
cost no more than spread ones, and writes the winners in position order. If a row has several
segments, the same kernel then runs on their winners. It is bound by the comparisons.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper import collectives, thread
from pallas_kernels.hopper.collectives import across_warp, block_prefix, fold, sync_block
from pallas_kernels.hopper.launch import launch, like
from pallas_kernels.hopper.thread import GROUP, WARP, Ref
from pallas_kernels.ops import multiples, supports
from pallas_kernels.top_k.reference import ABSENT, rank

SEGMENT = 16384


def _count_reaching(ranks: list[Array], trial: Array) -> Array:
    """Counts the ranks >= `trial`, in two instructions each where the compiler would use three."""
    steps = (f"setp.ge.s32 p, ${2 + i}, $1; @p add.s32 n, n, 1;" for i in range(len(ranks)))
    code = f"{{ .reg .pred p; .reg .b32 n; mov.b32 n, 0; {' '.join(steps)} mov.b32 $0, n; }}"
    return thread.ptx(code, trial, *ranks, returns=[jnp.int32], pure=True)[0]


def _bounds(ranks: list[Array], count: Array, k: Array, scratch: Ref) -> tuple[Array, Array]:
    """Returns a lower and an upper bound on the k-th largest rank. `scratch` is [warps, 2]."""
    (warp, lane), best = thread.divide(thread.index(), WARP), fold(ranks, jnp.maximum)
    worst = fold([jnp.where(x == ABSENT, best, x) for x in ranks], jnp.minimum)
    # If k threads hold scores, then k scores reach the least of their best.
    low = jnp.where(best == ABSENT, ~ABSENT, jnp.where(count > (k - 1) * len(ranks), best, worst))
    warp_bounds = thread.join([across_warp(low, "min"), across_warp(best, "max")])
    thread.store(scratch, warp, 0, value=warp_bounds, when=lane == 0)
    sync_block()
    low, high = thread.read_run(scratch, jnp.minimum(lane, scratch.shape[0] - 1), 0, n=2)
    return across_warp(low, "min"), across_warp(high, "max")


def _threshold(ranks: list[Array], count: Array, k: Array, tallies: Ref, ends: Ref) -> Array:
    """Returns a rank that the k best reach and that no others exceed."""
    tid = thread.index()
    thread.store(tallies, tid, value=jnp.int32(0), when=tid < WARP)

    def halve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        step, low, high, reaching = state
        trial = high - jnp.int32(jnp.uint32(high - low) >> 1)  # the difference may wrap

        @pl.when((tid & -WARP) * len(ranks) < count)
        def _() -> None:
            tally = across_warp(_count_reaching(ranks, trial), "add")

            @pl.when(tid & (WARP - 1) == 0)
            def _() -> None:
                collectives.fetch_and_add(tallies, step, tally)

        sync_block()
        tally = thread.read(tallies, step)
        too_few, enough = (low, trial - 1, reaching), (trial, high, tally)
        pairs = zip(too_few, enough, strict=True)
        return step + 1, *(jnp.where(tally < k, *pair) for pair in pairs)

    start: tuple[Array, ...] = jnp.int32(0), *_bounds(ranks, count, k, ends), count
    return lax.while_loop(lambda state: (state[1] < state[2]) & (state[3] > k), halve, start)[1]


def _select(
    values: Array,  # [T, N]: float32 scores, or int32 ranks
    positions: Array | None,  # [T, N]; None for 0, 1, ...
    count: Array,
    valid_count: Callable[[Array], Array],  # how many of the N are real, given the row's count
    k: int,
) -> Array:
    """Selects the top k of each segment, and recurses on the winners until one segment is left."""
    rows, width = values.shape
    per_thread = 16 if width <= 16 * GROUP else 32
    groups = -(-min(width, SEGMENT) // (per_thread * GROUP))
    segments, threads = -(-width // SEGMENT), groups * GROUP
    last = segments == 1

    def kernel(row: Array, segment: Array, *refs: Ref) -> None:
        values, positions, counts, out_positions, *out_ranks, tallies, sums, ends = refs
        tid, start = thread.index(), segment * SEGMENT
        count = jnp.minimum(valid_count(thread.read(counts, row)) - start, SEGMENT)
        selected = jnp.minimum(count, k)

        def read(ref: Ref) -> list[Array]:
            columns = [tid * per_thread + i for i in range(0, per_thread, 4)]
            runs = (thread.read_run(ref, row, start + at, n=4, when=at < count) for at in columns)
            return [value for run in runs for value in run]

        @pl.when(count > 0)
        def _() -> None:
            offsets = [tid * per_thread + i for i in range(per_thread)]
            ranks = [rank(value) if positions is None else value for value in read(values)]
            ranks = [jnp.where(at < count, x, ABSENT) for at, x in zip(offsets, ranks, strict=True)]
            threshold = _threshold(ranks, count, selected, tallies, ends)

            # One scan counts both kinds: those above in the low half, ties in the high half.
            kinds = [
                jnp.where(x == threshold, 1 << 16, jnp.where(x > threshold, 1, 0)) for x in ranks
            ]
            before, total = block_prefix(fold(kinds), sums, threads)
            ties_taken = selected - (total & 0xFFFF)
            ids = [start + offset for offset in offsets] if positions is None else read(positions)
            for kind, *winner in zip(kinds, ids, ranks, strict=True):
                column = segment * k + (before & 0xFFFF) + jnp.minimum(before >> 16, ties_taken)
                wins = (kind == 1) | ((kind > 1) & (before >> 16 < ties_taken))
                for ref, value in zip([out_positions, *out_ranks], winner, strict=False):
                    thread.store(ref, row, column, value=value, when=wins)
                before += kind

        if last:
            pad = partial(thread.store, out_positions, row, value=jnp.int32(-1))
            pl.loop(selected + tid, k, step=threads)(pad)

    positions, *ranks = launch(
        "top_k",
        kernel,
        *(values, positions, count),
        grid=(rows, segments),
        groups=groups,
        out=[like((rows, segments * k), jnp.int32)] * (1 if last else 2),
        scratch=[plgpu.SMEM(shape, jnp.int32) for shape in ((WARP,), (WARP,), (groups * 4, 2))],
    )
    if last:
        return positions

    def survivors(count: Array) -> Array:
        whole, rest = thread.divide(valid_count(count), SEGMENT)
        return whole * k + jnp.minimum(rest, k)

    return _select(ranks[0], positions, count, survivors, k)


@supports(index_top_k=multiples(4, up_to=4096))
@jax.jit(static_argnames="k")
def top_k(scores: Array, count: Array, *, k: int) -> Array:
    """Returns the positions [T, k] of the best scores, ascending and padded with -1."""
    scores = jnp.pad(scores, ((0, 0), (0, -scores.shape[1] % 4)))
    return _select(scores, None, count, lambda n: n, k)
