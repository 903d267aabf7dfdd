from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.formats.numbers import rounded, widen
from pallas_kernels.formats.rows import PagedRows
from pallas_kernels.tiling import in_fixed_tiles

KEY_TILE = 128


def scale_head_weights(head_weights: Array, width: int) -> Array:
    """[..., H] -> float32, scaled for heads of `width` channels."""
    factor = (width * head_weights.shape[-1]) ** -0.5
    return rounded(widen(head_weights) * factor, head_weights.dtype)


@partial(jax.jit, static_argnames="block_size")
def index_scores(
    queries: Array,  # [T, H, words], packed like the keys
    head_weights: Array,  # [T, H]
    keys: PagedRows,
    slot: Array,  # [T] int32
    count: Array,  # [T] int32: places to score
    blocks: Array | None = None,  # [T, B] int32: which blocks of keys to score; by default all
    *,
    block_size: int = 1,
) -> Array:
    """float32 [T, places]: the sum over heads of weight * relu(query . key).

    There is a place for each key that the request can have, or for each key of the listed blocks.
    Scores from `count` on are undefined.
    """
    places = keys.capacity if blocks is None else blocks.shape[1] * block_size
    tiles = -(-places // KEY_TILE)

    def rows(
        queries: Array, head_weights: Array, slot: Array, count: Array, blocks: Array | None
    ) -> Array:
        queries = keys.format.unpack(queries)
        weights = scale_head_weights(head_weights, keys.format.width)

        def score(tile: Array, scores: Array) -> Array:
            index = place = tile * KEY_TILE + jnp.arange(KEY_TILE)[None]
            if blocks is not None:
                index = blocks[:, place[0] // block_size] * block_size + place % block_size
            tile_keys = keys.read(slot, index, place < count[:, None])
            dots = jnp.einsum("thc,tnc->thn", queries, tile_keys, precision=lax.Precision.HIGHEST)
            return scores.at[:, tile].set((weights[:, :, None] * jnp.maximum(dots, 0)).sum(1))

        scores = jnp.zeros((len(count), tiles, KEY_TILE), jnp.float32)
        scores = lax.fori_loop(0, -(-count.max() // KEY_TILE), score, scores)
        return scores.reshape(len(count), -1)[:, :places]

    return in_fixed_tiles(rows, queries, head_weights, slot, count, blocks)
