"""Finds a weighted quantile of each row by radix select.

A block takes a row, and finds the key a byte at a time from a histogram of the weights. Each lane
adds to its own column of the histogram, since most keys share their first byte and would contend.
The kernel is bound by reading the row four times. A row with `NO_GOAL` is not read at all.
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
from pallas_kernels.ops import multiples, supports

DIGITS, THREADS = 256, 1024
RUNS = 4  # of four keys, whose loads are in flight together


@supports(vocabulary=multiples(8))
@jax.jit
def cutoff(keys: Array, weights: Array | None, goal: Array) -> Array:
    """Returns the least key [R] at which the weight of all keys up to it reaches `goal`."""
    rows, width = keys.shape

    def kernel(row: Array, *refs: Ref) -> None:
        keys, weights, goals, out, histogram, sums, chosen = refs
        tid = thread.index()
        lane, goal = tid & (WARP - 1), thread.read(goals, row)

        def read(offset: Array) -> list[tuple[Array, Array]]:
            real = offset < width
            key_weights = [jnp.where(real, 1, 0)] * 4
            if weights is not None:
                key_weights = thread.read_run(weights, row, offset, n=4, when=real)
            run = thread.read_run(keys, row, offset, n=4, when=real)
            return list(zip(run, key_weights, strict=True))

        def add_byte(known_bytes: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            (prefix, goal), shift = state, jnp.uint32(24 - 8 * known_bytes)
            for start in range(0, DIGITS * WARP, THREADS):
                thread.store(histogram, start + tid, value=jnp.int32(0))
            sync_block()

            def count(key: Array, weight: Array) -> None:
                digit = (key ^ prefix) >> shift  # too large if the bytes before it differ

                @pl.when(digit < DIGITS)
                def _() -> None:
                    fetch_and_add(histogram, jnp.int32(digit) * WARP + lane, weight)

            @pl.loop(4 * tid, width, step=RUNS * 4 * THREADS)
            def _(offset: Array) -> None:
                for pair in [pair for i in range(RUNS) for pair in read(offset + i * 4 * THREADS)]:
                    count(*pair)

            sync_block()
            columns = [tid * WARP + (lane ^ column) for column in range(WARP)]
            bin_total = fold([thread.read(histogram, at, when=tid < DIGITS) for at in columns])
            before = block_prefix(bin_total, sums, THREADS)[0]
            not_yet = (tid < DIGITS) & (before < goal)
            reaches = not_yet & ((before + bin_total >= goal) | (tid == DIGITS - 1))
            thread.store(chosen, 0, value=thread.join([tid, before]), when=reaches)
            sync_block()
            digit, before = thread.read_run(chosen, 0, n=2)
            return prefix | (jnp.uint32(digit) << shift), goal - before

        passes = jnp.where(goal == NO_GOAL, 0, 4)
        prefix, _ = lax.fori_loop(0, passes, add_byte, (jnp.uint32(0), goal))
        thread.store(out, row, value=jnp.where(goal == NO_GOAL, ~prefix, prefix), when=tid == 0)

    return launch(
        "cutoff",
        kernel,
        *(keys, weights, goal),
        grid=(rows,),
        groups=THREADS // GROUP,
        out=[like((rows,), jnp.uint32)],
        scratch=[plgpu.SMEM((size,), jnp.int32) for size in (DIGITS * WARP, WARP, WARP)],
    )[0]
