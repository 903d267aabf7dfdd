"""Locates entries and merges picks under context parallelism.

Page number n is unit n // S of shard n mod S. A sequence's pages go round the S shards in turn,
starting from that of its first page.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

_LAST = jnp.iinfo(jnp.int32).max


@dataclass(frozen=True)
class Stripe:
    """Describes one shard's rows of a pool, numbered from 0 in the order of their positions.

    Its methods take arrays [T, ...], with a row for each of `first`.
    """

    first: Array | int  # [T]: the index of the sequence's first page that lies on this shard
    shards: int
    page_rows: int

    def count(self, rows: Array) -> Array:
        """Counts how many of a sequence's first `rows` rows are on this shard."""
        if self.shards == 1:
            return rows
        rounds, rest = jnp.divmod(rows, self.shards * self.page_rows)
        in_last_round = jnp.clip(rest - self._first(rows) * self.page_rows, 0, self.page_rows)
        return rounds * self.page_rows + in_last_round

    def local(self, position: Array) -> Array:
        """Returns a row's index on this shard, or -1 if it is on another or `position` < 0."""
        if self.shards == 1:
            return position
        here = position // self.page_rows % self.shards == self._first(position)
        return jnp.where(here & (position >= 0), self.count(position), -1)

    def position(self, local: Array) -> Array:
        """Returns the position in the sequence of this shard's row `local`. -1 stays -1."""
        page, row = jnp.divmod(local, self.page_rows)
        page_index = page * self.shards + self._first(local)
        return jnp.where(local < 0, -1, page_index * self.page_rows + row)

    def _first(self, like: Array) -> Array:
        return jnp.expand_dims(self.first, range(jnp.ndim(self.first), jnp.ndim(like)))


def stripe_table(table: Array, shard: Array | int, shards: int) -> tuple[Array, Array]:
    """Returns each slot's `Stripe.first`, and the table [slots, pages / S] of a shard's units."""
    first = (shard - table[:, 0]) % shards
    rounds = table.reshape(len(table), -1, shards)
    return first, jnp.take_along_axis(rounds, first[:, None, None], 2)[..., 0] // shards


def merge_top_k(
    top_k: Callable[..., Array],
    scores: Array,  # [S, T, k] float32: each shard's best
    positions: Array,  # [S, T, k] int32: their positions in the sequence, or -1
) -> Array:
    """Returns the positions [T, k] that `top_k` would select on one device.

    Each of the k best is among its own shard's k best, so shards need exchange only those. `top_k`
    breaks ties by order, so the candidates are first sorted by position.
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
