import jax
import jax.numpy as jnp
from jax import Array, lax

BLOCK_TILE = 512


@jax.jit(static_argnames="size")
def block_scores(
    scores: Array,  # [T, N] float32
    count: Array,  # [T] int32: scores from here on are ignored
    newest: Array,  # [T] int32: a block that must win, or -1
    *,
    size: int,  # divides N
) -> Array:
    """Returns each block's largest score [T, N / size], with NaN as -inf and `newest` as +inf.

    Blocks that start at or after `count` are undefined.
    """
    rows, blocks = len(scores), scores.shape[1] // size
    tile = min(blocks, BLOCK_TILE)

    def fill(step: Array, best: Array) -> Array:
        first = jnp.minimum(step * tile, blocks - tile)
        values = lax.dynamic_slice_in_dim(scores, first * size, tile * size, 1)
        counted = (first * size + jnp.arange(tile * size) < count[:, None]) & ~jnp.isnan(values)
        values = jnp.where(counted, values, -jnp.inf).reshape(rows, tile, size).max(-1)
        values = jnp.where(first + jnp.arange(tile) == newest[:, None], jnp.inf, values)
        return lax.dynamic_update_slice_in_dim(best, values, first, 1)

    steps = -(-count.max() // (tile * size))
    return lax.fori_loop(0, steps, fill, jnp.zeros((rows, blocks), jnp.float32))
