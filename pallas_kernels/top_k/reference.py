from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

ABSENT = -(2**31)  # below the rank of any score
SCORE_BLOCK = 512


def rank(scores: Array) -> Array:
    """int32 that sorts like float32 `scores`, with -0 equal to 0 and NaN equal to -inf."""
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    size = bits & 0x7FFFFFFF
    infinity = 0x7F800000
    return jnp.where(size > infinity, -infinity, jnp.where(bits < 0, -size, size))


@partial(jax.jit, static_argnames="k")
def top_k(
    scores: Array,  # [T, N] float32
    count: Array,  # [T] int32: scores from here on are ignored
    *,
    k: int,
) -> Array:
    """The positions [T, k] of the best scores, ascending and padded with -1.

    A higher score wins, and then a lower position.
    """
    rows, width = scores.shape
    block = min(width, max(k, SCORE_BLOCK))

    def merge(step: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        start = jnp.minimum(step * block, width - block)
        position = jnp.broadcast_to(start + jnp.arange(block), (rows, block))
        fresh = (position >= step * block) & (position < count[:, None])
        ranks = jnp.where(fresh, rank(lax.dynamic_slice_in_dim(scores, start, block, 1)), ABSENT)
        # `lax.top_k` prefers the earlier of two equals, and earlier positions come first.
        ranks, kept = lax.top_k(jnp.concatenate([best[0], ranks], axis=1), k)
        return ranks, jnp.take_along_axis(jnp.concatenate([best[1], position], axis=1), kept, 1)

    nothing = jnp.full((rows, k), ABSENT, jnp.int32)
    ranks, positions = lax.fori_loop(0, -(-count.max() // block), merge, (nothing, nothing))
    positions = jnp.sort(jnp.where(ranks == ABSENT, width, positions), axis=1)
    return jnp.where(positions == width, -1, positions)
