"""The experts that a few tokens chose, as a set that each warp works out for itself."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import across_warp, fold
from pallas_kernels.hopper.thread import WARP, Ref


class ExpertSet(NamedTuple):
    """As a `Schedule`, it has a tile for each member, in ascending order."""

    choices: list[Array]  # each lane holds every 32nd, or -1
    words: list[Array]  # a bit for each expert

    @classmethod
    def read(cls, chosen: Ref, experts: int) -> "ExpertSet":
        (count,), lane = chosen.shape, thread.index() & (WARP - 1)
        places = [jnp.minimum(start + lane, count - 1) for start in range(0, count, WARP)]
        choices = [thread.read(chosen, place) for place in places]

        def word(number: int) -> Array:
            bits = [jnp.where(each >> 5 == number, 1 << (each & 31), 0) for each in choices]
            return across_warp(fold(bits, jnp.bitwise_or), "or")

        return cls(choices, [word(number) for number in range(-(-experts // WARP))])

    def rank(self, expert: Array) -> Array:
        """How many members lie below it."""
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
        own = [jnp.where(self.rank(each) == tile, each, -1) for each in self.choices]
        return across_warp(fold(own, jnp.maximum), "max")

    def filled(self, tile: Array) -> None:
        """Every tile holds all the tokens."""
