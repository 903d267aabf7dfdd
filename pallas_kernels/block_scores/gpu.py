"""Reduces each block of scores to its maximum, a thread for each. The kernel is memory-bound."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import fold
from pallas_kernels.hopper.launch import launch, like
from pallas_kernels.hopper.thread import GROUP, MULTIPROCESSORS, Ref
from pallas_kernels.ops import supports

WAVE = 16 * MULTIPROCESSORS  # warpgroups that the GPU holds at once


@supports(candidate_block_size=[8])
@jax.jit(static_argnames="size")
def block_scores(scores: Array, count: Array, newest: Array, *, size: int) -> Array:
    """Returns each block's largest score [T, N / size], with +inf for the `newest` block."""
    rows, blocks = len(scores), scores.shape[1] // size
    splits = min(-(-blocks // GROUP), -(-2 * WAVE // rows))

    def kernel(row: Array, split: Array, scores: Ref, counts: Ref, newest: Ref, out: Ref) -> None:
        count, winner = thread.read(counts, row), thread.read(newest, row)
        end = thread.divide(count + size - 1, size)[0]

        @pl.loop(split * GROUP + thread.index(), end, step=splits * GROUP)
        def _(block: Array) -> None:
            run = enumerate(thread.read_run(scores, row, block * size, n=size))
            real = [jnp.where((block * size + i < count) & (x == x), x, -jnp.inf) for i, x in run]
            best = jnp.where(block == winner, jnp.inf, fold(real, jnp.maximum))
            thread.store(out, row, block, value=best)

    out = [like((rows, blocks), jnp.float32)]
    return launch("block_scores", kernel, scores, count, newest, grid=(rows, splits), out=out)[0]
