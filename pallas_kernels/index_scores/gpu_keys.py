"""How a warpgroup of the index kernel reads its keys: a turn ahead, through shared memory.

No row is aligned for wide loads, but a bundle of neighbours is. Two lanes for each of its rows copy
it, so a warp copies the very rows that it multiplies, and waits for no other warp.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import start_first, sync_warp
from pallas_kernels.hopper.paging import Pages
from pallas_kernels.hopper.thread import GROUP, WARP, Ref, Scalar
from pallas_kernels.index_scores.gpu_shares import Share

TILE, STAGES = 64, 2

# For this thread's bundle in each of a turn's tiles: its block, and then its page and row.
Listed = list[Array | None]
Found = list[tuple[Scalar, ...]]


class KeyStream(NamedTuple):
    """Places from `start` to `end`. Pages are read two turns ahead, and any blocks three."""

    pool: Ref
    layer: Array
    pages: Pages
    blocks: Ref | None
    block_size: int
    share: Share
    start: Array
    end: Array
    ring: Ref  # [stage, a turn's rows, word]

    def visit(self, meanwhile: Callable[[], None], take: Callable[..., None]) -> None:
        """Calls `take(first, end, read)` for each turn's places. `read(row, word)` is of a key.

        `meanwhile` runs while the first keys are on their way.
        """
        step = self.ring.shape[1]
        listed = [self._list(turn) for turn in range(3)]
        found = [self._find(turn, listed[turn]) for turn in range(2)]
        self._copy(0, found[0])
        meanwhile()

        def take_turn(turn: Array, ahead: tuple[Found, Listed]) -> tuple[Found, Listed]:
            thread.await_copies()
            sync_warp()
            self._copy(turn + 1, ahead[0])
            ahead = self._find(turn + 2, ahead[1]), self._list(turn + 3)
            start_first()
            read = partial(thread.read, self.ring, turn & (STAGES - 1))
            take(self.start + turn * step, self.end, read)
            return ahead

        turns = thread.divide_up(jnp.maximum(self.end - self.start, 0), step)
        lax.fori_loop(0, turns, take_turn, (found[1], listed[2]))

    @property
    def _bundle(self) -> int:
        listed = 0 if self.blocks is None else self.block_size
        return math.gcd(WARP // 2, self.pool.shape[2], listed)

    def _rows(self) -> list[Array]:
        """The first of this thread's bundle, in each of a turn's tiles."""
        row = ((thread.index() & (GROUP - 1)) >> 1) & -self._bundle
        return [first + row for first in range(0, self.ring.shape[1], TILE)]

    def _places(self, turn: Scalar) -> list[Array]:
        return [self.start + turn * self.ring.shape[1] + row for row in self._rows()]

    def _list(self, turn: Scalar) -> Listed:
        def block(place: Array) -> Array:
            listed = thread.divide(place, self.block_size)[0]
            return thread.read(self.blocks, self.share.first, listed, when=place < self.end)

        return [None if self.blocks is None else block(place) for place in self._places(turn)]

    def _find(self, turn: Scalar, listed: Listed) -> Found:
        def find(place: Array, block: Array | None) -> tuple[Scalar, ...]:
            index = place
            if block is not None:
                index = block * self.block_size + thread.divide(place, self.block_size)[1]
            return self.pages.find(self.pool, self.share.slot, index, place < self.end)[1:]

        return list(map(find, self._places(turn), listed))

    def _copy(self, turn: Scalar, found: Found) -> None:
        (_, step, words), bundle = self.ring.shape, self._bundle
        lane, n = thread.index() & (2 * bundle - 1), min(bundle, 4)
        stage = thread.shared_address(self.ring) + 4 * words * step * (turn & (STAGES - 1))
        for row, place, source in zip(self._rows(), self._places(turn), found, strict=True):
            for at in (lane * n + i for i in range(0, bundle * words, 2 * bundle * n)):
                to = stage + 4 * (row * words + at)
                wanted = (place < self.end) & (at < bundle * words)
                thread.start_copy(self.pool, self.layer, *source, at, n=n, to=to, when=wanted)
