"""Sorts a step's rows into passes, each of up to eight rows that share an adapter.

Every warp does this for itself, from the slots of one tile of rows. In `mma`'s layout a lane has a
`quad`, from 0 to 7, and a `place` in it, from 0 to 3. Each quad takes one row of a pass.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import across_warp
from pallas_kernels.hopper.mma import EIGHT
from pallas_kernels.hopper.thread import MULTIPROCESSORS, WARP, Ref

TILE = 2 * WARP  # rows
MOST_BLOCKS = 8 * MULTIPROCESSORS  # about as many as run at once
NO_SLOT = 2**31 - 1


class Pass(NamedTuple):
    """Holds a pass's adapter, and this quad's row of it."""

    slot: Array
    row: Array
    real: Array  # false for the quads that a short pass leaves over


def lane() -> tuple[Array, Array, Array]:
    """Returns this thread's warp, quad and place."""
    index = thread.index()
    return index >> 5, (index >> 2) & 7, index & 3


def grid_of_passes(rows: int, blocks: int) -> tuple[int, int]:
    """Returns how many shares a tile's passes are dealt into, and how many tiles there are.

    `blocks` work on each pass. Passes run side by side if the GPU has room, and otherwise in turn.
    """
    tiles = -(-rows // TILE)
    return max(1, min(MOST_BLOCKS // (tiles * blocks), EIGHT)), tiles


def for_each_pass(
    slot: Ref, share: Array, tile: Array, shares: int, body: Callable[[Pass], None]
) -> None:
    """Calls `body` for a tile's passes number `share`, `share + shares`, and so on."""
    count, own = slot.shape[0], thread.index() & (WARP - 1)
    rows = [first + own for first in range(0, min(count, TILE), WARP)]

    def read_slot(row: Array) -> Array:
        found = thread.read(slot, row, when=row < count)
        return jnp.where((row < count) & (found >= 0), found, NO_SLOT)

    def lowest(waiting: list[Array]) -> Array:
        return across_warp(reduce(jnp.minimum, waiting), "min")

    def take(state: tuple[Array, Array, list[Array]]) -> tuple[Array, Array, list[Array]]:
        turn, adapter, waiting = state
        quads = _count_off([each == adapter for each in waiting])

        @pl.when(turn == 0)
        def _() -> None:
            row = _row_of_quad(rows, quads)
            body(Pass(adapter, tile * TILE + row, row >= 0))

        waiting = [jnp.where(to < EIGHT, NO_SLOT, x) for to, x in zip(quads, waiting, strict=True)]
        return jnp.where(turn == 0, shares, turn) - 1, lowest(waiting), waiting

    waiting = [read_slot(tile * TILE + row) for row in rows]
    lax.while_loop(lambda state: state[1] != NO_SLOT, take, (share, lowest(waiting), waiting))


def _count_off(flags: list[Array]) -> list[Array]:
    """Numbers a warp's rows whose flags are set, in order. The others get `TILE`."""
    code = """{ .reg .pred flag;  .reg .b32 all, earlier;
        setp.ne.b32 flag, $2, 0;  vote.sync.ballot.b32 all, flag, -1;
        mov.u32 earlier, %lanemask_lt;  and.b32 earlier, earlier, all;
        popc.b32 $0, earlier;  popc.b32 $1, all; }"""
    numbers, counted = [], jnp.int32(0)
    for flag in flags:
        earlier, total = thread.ptx(code, jnp.int32(flag), returns=[jnp.int32] * 2)
        numbers.append(jnp.where(flag, counted + earlier, TILE))
        counted += total
    return numbers


def _row_of_quad(rows: list[Array], quads: list[Array]) -> Array:
    """Returns the row that has been given to this quad, or -1. Each travels in a byte of a word."""

    def word(half: int) -> Array:
        pairs = zip(rows, quads, strict=True)
        placed = (jnp.where(to >> 2 == half, (row + 1) << 8 * (to & 3), 0) for row, to in pairs)
        return across_warp(reduce(jnp.add, placed), "or")

    _, quad, _ = lane()
    return ((jnp.where(quad < 4, word(0), word(1)) >> 8 * (quad & 3)) & 255) - 1
