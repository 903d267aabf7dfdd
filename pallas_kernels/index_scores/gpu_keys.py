"""Streams keys through shared memory for one warpgroup of the index kernel.

`cp.async` runs one iteration ahead of the products. Copying two iterations ahead is slower, and so
is prefetching all of a block's keys into L2.

A single row is not aligned for wide loads, but a bundle of consecutive rows is. A bundle is copied
by two lanes for each of its rows, so a warp copies exactly the rows that it multiplies, and waits
for no other warp.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import scheduling_fence, sync_warp
from pallas_kernels.hopper.paging import Pages
from pallas_kernels.hopper.thread import GROUP, WARP, Ref, Scalar
from pallas_kernels.index_scores.gpu_shares import Share

TILE, STAGES = 64, 2

# For this thread's bundle in each of an iteration's tiles: its block, and then its page and row.
Listed = list[Array | None]
Found = list[tuple[Scalar, ...]]


class KeyStream(NamedTuple):
    """Streams the keys at the positions from `start` to `end`.

    The page table is read two iterations ahead, and any list of blocks three.
    """

    pool: Ref
    layer: Array
    pages: Pages
    blocks: Ref | None
    block_size: int
    share: Share
    start: Array
    end: Array
    ring: Ref  # [stage, row, word]

    def visit(self, prologue: Callable[[], None], consume: Callable[..., None]) -> None:
        """Calls `consume(first, end, read)` for each iteration. `read(row, word)` reads a key.

        `prologue` runs while the first keys are in flight.
        """
        step = self.ring.shape[1]
        listed = [self._read_blocks(iteration) for iteration in range(3)]
        found = [self._find_pages(iteration, listed[iteration]) for iteration in range(2)]
        self._copy(0, found[0])
        prologue()

        def iterate(iteration: Array, ahead: tuple[Found, Listed]) -> tuple[Found, Listed]:
            thread.await_copies()
            sync_warp()
            self._copy(iteration + 1, ahead[0])
            ahead = self._find_pages(iteration + 2, ahead[1]), self._read_blocks(iteration + 3)
            scheduling_fence()
            read = partial(thread.read, self.ring, iteration & (STAGES - 1))
            consume(self.start + iteration * step, self.end, read)
            return ahead

        iterations = thread.divide_up(jnp.maximum(self.end - self.start, 0), step)
        lax.fori_loop(0, iterations, iterate, (found[1], listed[2]))

    @property
    def _bundle(self) -> int:
        listed = 0 if self.blocks is None else self.block_size
        return math.gcd(WARP // 2, self.pool.shape[2], listed)

    def _rows(self) -> list[Array]:
        """Returns, for each tile, the first of the adjacent keys that this thread helps to copy."""
        row = ((thread.index() & (GROUP - 1)) >> 1) & -self._bundle
        return [first + row for first in range(0, self.ring.shape[1], TILE)]

    def _positions(self, iteration: Scalar) -> list[Array]:
        return [self.start + iteration * self.ring.shape[1] + row for row in self._rows()]

    def _read_blocks(self, iteration: Scalar) -> Listed:
        def block(position: Array) -> Array:
            listed = thread.divide(position, self.block_size)[0]
            return thread.read(self.blocks, self.share.first, listed, when=position < self.end)

        return [None if self.blocks is None else block(at) for at in self._positions(iteration)]

    def _find_pages(self, iteration: Scalar, listed: Listed) -> Found:
        def find(position: Array, block: Array | None) -> tuple[Scalar, ...]:
            index = position
            if block is not None:
                index = block * self.block_size + thread.divide(position, self.block_size)[1]
            return self.pages.find(self.pool, self.share.slot, index, position < self.end)[1:]

        return list(map(find, self._positions(iteration), listed))

    def _copy(self, iteration: Scalar, found: Found) -> None:
        (_, step, words), bundle = self.ring.shape, self._bundle
        lane, n = thread.index() & (2 * bundle - 1), min(bundle, 4)
        stage = thread.shared_address(self.ring) + 4 * words * step * (iteration & (STAGES - 1))
        rows, positions = self._rows(), self._positions(iteration)
        for row, position, source in zip(rows, positions, found, strict=True):
            for word in (lane * n + i for i in range(0, bundle * words, 2 * bundle * n)):
                to = stage + 4 * (row * words + word)
                valid = (position < self.end) & (word < bundle * words)
                thread.start_copy(self.pool, self.layer, *source, word, n=n, to=to, when=valid)
