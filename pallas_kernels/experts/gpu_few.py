"""Finds the experts that a few tokens chose. Each warp does so itself, with no grouping kernel."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import across_warp, fold
from pallas_kernels.hopper.thread import WARP, Ref


class ExpertSet(NamedTuple):
    """Holds the chosen experts as a bit set. As an `Assignment`, it has a tile for each, by id."""

    choices: list[Array]  # the chosen ids, or -1; each lane holds every 32nd
    words: list[Array]  # a bit for each expert

    @classmethod
    def read(cls, chosen: Ref, experts: int) -> "ExpertSet":
        """Builds the set from the flattened top-k experts, in which -1 chooses nothing."""
        (count,), lane = chosen.shape, thread.index() & (WARP - 1)
        indices = [jnp.minimum(start + lane, count - 1) for start in range(0, count, WARP)]
        choices = [thread.read(chosen, i) for i in indices]

        def word(number: int) -> Array:
            bits = [jnp.where(expert >> 5 == number, 1 << (expert & 31), 0) for expert in choices]
            return across_warp(fold(bits, jnp.bitwise_or), "or")

        return cls(choices, [word(number) for number in range(-(-experts // WARP))])

    def rank(self, expert: Array) -> Array:
        """Returns how many members of the set have a lower id than `expert`."""
        code = """{ .reg .b32 below;
            bmsk.clamp.b32 below, 0, $2;  and.b32 below, below, $1;  popc.b32 $0, below; }"""
        counts = [
            thread.ptx(
                code, word, jnp.maximum(expert - WARP * i, 0), returns=[jnp.int32], pure=True
            )
            for i, word in enumerate(self.words)
        ]
        return fold([count for (count,) in counts])

    def used(self) -> Array:
        return self.rank(jnp.int32(WARP * len(self.words)))

    def matrix(self, tile: Array) -> Array:
        matches = [jnp.where(self.rank(expert) == tile, expert, -1) for expert in self.choices]
        return across_warp(fold(matches, jnp.maximum), "max")

    def filled(self, tile: Array) -> None:
        """Returns None, since every tile holds all the tokens."""
