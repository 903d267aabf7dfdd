"""A thread takes one block of scores at a time. Memory bounds it."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import fold
from pallas_kernels.hopper.launch import MULTIPROCESSORS, launch, like
from pallas_kernels.hopper.thread import GROUP, Ref

WAVE = 16 * MULTIPROCESSORS  # of warpgroups


@partial(jax.jit, static_argnames="size")
def block_scores(scores: Array, count: Array, newest: Array, *, size: int) -> Array:
    rows, blocks = len(scores), scores.shape[1] // size
    shares = min(-(-blocks // GROUP), -(-2 * WAVE // rows))

    def kernel(row: Array, share: Array, scores: Ref, counts: Ref, newest: Ref, out: Ref) -> None:
        count, winner = thread.read(counts, row), thread.read(newest, row)
        end = thread.divide(count + size - 1, size)[0]

        @pl.loop(share * GROUP + thread.index(), end, step=shares * GROUP)
        def _(block: Array) -> None:
            own = enumerate(thread.read_run(scores, row, block * size, n=size))
            counted = [
                jnp.where((block * size + i < count) & (x == x), x, -jnp.inf) for i, x in own
            ]
            best = jnp.where(block == winner, jnp.inf, fold(counted, jnp.maximum))
            thread.store(out, row, block, value=best)

    out = [like((rows, blocks), jnp.float32)]
    return launch("block_scores", kernel, scores, count, newest, grid=(rows, shares), out=out)[0]
