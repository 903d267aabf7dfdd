"""Locates a sequence's entries under context parallelism: page p is on shard p mod S."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array


@dataclass(frozen=True)
class Stripe:
    """Describes one shard's rows of a pool, numbered from 0 in the order of their positions."""

    shard: Array | int
    shards: int
    page_rows: int

    def count(self, rows: Array) -> Array:
        """Counts how many of a sequence's first `rows` rows are on this shard."""
        if self.shards == 1:
            return rows
        rounds, rest = jnp.divmod(rows, self.shards * self.page_rows)
        in_last_round = jnp.clip(rest - self.shard * self.page_rows, 0, self.page_rows)
        return rounds * self.page_rows + in_last_round

    def local(self, position: Array) -> Array:
        """Returns a row's index on this shard, or -1 if it is on another or `position` < 0."""
        if self.shards == 1:
            return position
        here = (position >= 0) & (position // self.page_rows % self.shards == self.shard)
        return jnp.where(here, self.count(position), -1)

    def position(self, local: Array) -> Array:
        """Returns the position in the sequence of this shard's row `local`. -1 stays -1."""
        page, row = jnp.divmod(local, self.page_rows)
        return jnp.where(local < 0, -1, (page * self.shards + self.shard) * self.page_rows + row)
