"""Finds the exact top-k of scores that are spread over shards.

Each of the k best is among its own shard's k best, so shards need exchange only those.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from dsv4_jax.parallel.stripes import Stripe

_LAST = jnp.iinfo(jnp.int32).max


def merge_top_k(
    top_k: Callable[..., Array],
    scores: Array,  # [S, T, k] float32: each shard's best
    positions: Array,  # [S, T, k] int32: their positions in the sequence, or -1
) -> Array:
    """Returns the positions [T, k] that `top_k` would select on one device.

    `top_k` breaks ties by order, so the candidates are first sorted by position.
    """
    _, rows, k = scores.shape
    scores, positions = (x.swapaxes(0, 1).reshape(rows, -1) for x in (scores, positions))
    count = (positions >= 0).sum(1, dtype=jnp.int32)
    positions, scores = lax.sort((_padding_last(positions), scores), num_keys=1)
    selected = top_k(scores, count, k=k)
    return jnp.where(selected < 0, -1, jnp.take_along_axis(positions, selected, 1))


def own_picks(picks: Array, stripe: Stripe) -> tuple[Array, Array]:
    """Returns the local indices of this shard's `picks` [T, k], padded with -1, and their count."""
    local = jnp.sort(_padding_last(stripe.local(picks)), axis=1)
    return jnp.where(local == _LAST, -1, local), (local != _LAST).sum(1, dtype=jnp.int32)


def _padding_last(positions: Array) -> Array:
    return jnp.where(positions < 0, _LAST, positions)
