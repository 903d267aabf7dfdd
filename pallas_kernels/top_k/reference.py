import jax
import jax.numpy as jnp
from jax import Array, lax

ABSENT = -(2**31)  # below the rank of any score
SCORE_BLOCK = 512


def rank(scores: Array) -> Array:
    """Returns int32 that sorts like float32 `scores`, with -0 equal to 0 and NaN to -inf."""
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    magnitude = bits & 0x7FFFFFFF
    infinity = 0x7F800000
    return jnp.where(magnitude > infinity, -infinity, jnp.where(bits < 0, -magnitude, magnitude))


def _top_k_indices(ranks: Array, k: int) -> Array:
    """Returns the indices [T, k] of the best int32 `ranks` [T, N], best first, earlier on a tie."""

    def as_floats(ranks: Array) -> Array:
        # A CPU selects among floats, by the total order of their bits, but sorts all the integers.
        bits = jnp.where(ranks < 0, ranks ^ 0x7FFFFFFF, ranks)
        return lax.top_k(lax.bitcast_convert_type(bits, jnp.float32), k)[1]

    return lax.platform_dependent(ranks, cpu=as_floats, default=lambda x: lax.top_k(x, k)[1])


@jax.jit(static_argnames="k")
def top_k(
    scores: Array,  # [T, N] float32
    count: Array,  # [T] int32: scores from here on are ignored
    *,
    k: int,
) -> Array:
    """Returns the positions [T, k] of the best scores, ascending and padded with -1.

    A higher score wins, and then a lower position.
    """
    rows, width = scores.shape
    block = min(width, max(k, SCORE_BLOCK))

    def merge(step: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        start = jnp.minimum(step * block, width - block)
        position = jnp.broadcast_to(start + jnp.arange(block), (rows, block))
        fresh = (position >= step * block) & (position < count[:, None])
        ranks = jnp.where(fresh, rank(lax.dynamic_slice_in_dim(scores, start, block, 1)), ABSENT)
        # Earlier positions come first, and so win ties.
        ranks, position = jnp.hstack([best[0], ranks]), jnp.hstack([best[1], position])
        winners = _top_k_indices(ranks, k)
        return jnp.take_along_axis(ranks, winners, 1), jnp.take_along_axis(position, winners, 1)

    nothing = jnp.full((rows, k), ABSENT, jnp.int32)
    ranks, positions = lax.fori_loop(0, -(-count.max() // block), merge, (nothing, nothing))
    positions = jnp.sort(jnp.where(ranks == ABSENT, width, positions), axis=1)
    return jnp.where(positions == width, -1, positions)
