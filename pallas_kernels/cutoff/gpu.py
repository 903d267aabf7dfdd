"""A block takes a row, and finds its key a byte at a time from a histogram of the weights.

Each lane adds to a column of its own, since most keys share their first byte. Reading the row four
times bounds it, and a row with `NO_GOAL` is not read at all.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.cutoff.reference import NO_GOAL
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import block_prefix, fetch_and_add, fold, sync_block
from pallas_kernels.hopper.launch import launch, like
from pallas_kernels.hopper.thread import GROUP, WARP, Ref

DIGITS, THREADS = 256, 1024
RUNS = 4  # of four keys, whose loads are in flight together


@jax.jit
def cutoff(keys: Array, weights: Array | None, goal: Array) -> Array:
    rows, width = keys.shape

    def kernel(row: Array, *refs: Ref) -> None:
        keys, weights, goals, out, histogram, sums, chosen = refs
        me = thread.index()
        lane, goal = me & (WARP - 1), thread.read(goals, row)

        def read(at: Array) -> list[tuple[Array, Array]]:
            real = at < width
            own = [jnp.where(real, 1, 0)] * 4
            if weights is not None:
                own = thread.read_run(weights, row, at, n=4, when=real)
            return list(zip(thread.read_run(keys, row, at, n=4, when=real), own, strict=True))

        def add_byte(known: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            (found, goal), shift = state, jnp.uint32(24 - 8 * known)
            for start in range(0, DIGITS * WARP, THREADS):
                thread.store(histogram, start + me, value=jnp.int32(0))
            sync_block()

            def count(key: Array, weight: Array) -> None:
                digit = (key ^ found) >> shift  # too large if the bytes before it differ

                @pl.when(digit < DIGITS)
                def _() -> None:
                    fetch_and_add(histogram, jnp.int32(digit) * WARP + lane, weight)

            @pl.loop(4 * me, width, step=RUNS * 4 * THREADS)
            def _(at: Array) -> None:
                for pair in [pair for i in range(RUNS) for pair in read(at + i * 4 * THREADS)]:
                    count(*pair)

            sync_block()
            columns = [me * WARP + (lane ^ column) for column in range(WARP)]
            mine = fold([thread.read(histogram, at, when=me < DIGITS) for at in columns])
            before = block_prefix(mine, sums, THREADS)[0]
            reaches = (
                (me < DIGITS) & (before < goal) & ((before + mine >= goal) | (me == DIGITS - 1))
            )
            thread.store(chosen, 0, value=thread.join([me, before]), when=reaches)
            sync_block()
            digit, before = thread.read_run(chosen, 0, n=2)
            return found | (jnp.uint32(digit) << shift), goal - before

        found, _ = lax.fori_loop(
            0, jnp.where(goal == NO_GOAL, 0, 4), add_byte, (jnp.uint32(0), goal)
        )
        thread.store(out, row, value=jnp.where(goal == NO_GOAL, ~found, found), when=me == 0)

    return launch(
        "cutoff",
        kernel,
        *(keys, weights, goal),
        grid=(rows,),
        groups=THREADS // GROUP,
        out=[like((rows,), jnp.uint32)],
        scratch=[plgpu.SMEM((size,), jnp.int32) for size in (DIGITS * WARP, WARP, WARP)],
    )[0]
