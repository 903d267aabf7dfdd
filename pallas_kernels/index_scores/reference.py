import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.formats.numbers import rounded, widen
from pallas_kernels.formats.rows import PagedRows
from pallas_kernels.tiling import in_fixed_tiles

KEY_TILE = 128


def scale_head_weights(head_weights: Array, width: int) -> Array:
    """Returns head weights [..., H] in float32, scaled for H heads of `width` channels."""
    factor = (width * head_weights.shape[-1]) ** -0.5
    return rounded(widen(head_weights) * factor, head_weights.dtype)


@jax.jit(static_argnames="block_size")
def index_scores(
    queries: Array,  # [T, H, words], packed like the keys
    head_weights: Array,  # [T, H]
    keys: PagedRows,
    slot: Array,  # [T] int32
    count: Array,  # [T] int32: how many columns to score
    blocks: Array | None = None,  # [T, B] int32: which blocks of keys to score; by default all
    *,
    block_size: int = 1,
) -> Array:
    """Returns float32 [T, columns]: the sum over heads of weight * relu(query . key).

    There is a column for each key that the slot can have, or for each key of the listed blocks.
    Scores from `count` on are undefined.
    """
    columns = keys.capacity if blocks is None else blocks.shape[1] * block_size
    tiles = -(-columns // KEY_TILE)

    def rows(
        queries: Array, head_weights: Array, slot: Array, count: Array, blocks: Array | None
    ) -> Array:
        queries = keys.format.unpack(queries)
        weights = scale_head_weights(head_weights, keys.format.width)

        def score(tile: Array, scores: Array) -> Array:
            index = column = tile * KEY_TILE + jnp.arange(KEY_TILE)[None]
            if blocks is not None:
                index = blocks[:, column[0] // block_size] * block_size + column % block_size
            tile_keys = keys.read(slot, index, column < count[:, None])
            dots = jnp.einsum("thc,tnc->thn", queries, tile_keys, precision=lax.Precision.HIGHEST)
            return scores.at[:, tile].set((weights[:, :, None] * jnp.maximum(dots, 0)).sum(1))

        scores = jnp.zeros((len(count), tiles, KEY_TILE), jnp.float32)
        scores = lax.fori_loop(0, -(-count.max() // KEY_TILE), score, scores)
        return scores.reshape(len(count), -1)[:, :columns]

    return in_fixed_tiles(rows, queries, head_weights, slot, count, blocks)
