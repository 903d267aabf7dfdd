"""Groups the rows that chose each expert into tiles, and lists those tiles for `hopper.matmul`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper import collectives, thread
from pallas_kernels.hopper.collectives import across_warp, fetch_and_add, fold, sync_block
from pallas_kernels.hopper.launch import launch, like
from pallas_kernels.hopper.matmul import Assignment, Schedule
from pallas_kernels.hopper.thread import GROUP, WARP, Ref


class TileList(NamedTuple):
    """Reads the list of tiles that `group_rows` writes, as an `Assignment`."""

    entries: Ref  # how many tiles are in use, then each one's expert and `filled`

    def used(self) -> Array:
        return thread.read(self.entries, 0)

    def matrix(self, tile: Array) -> Array:
        return thread.read(self.entries, 1 + 2 * tile)

    def filled(self, tile: Array) -> Array:
        return thread.read(self.entries, 2 + 2 * tile)


class ExpertSet(NamedTuple):
    """Holds the experts that a few tokens chose, as a bit set that each warp builds for itself.

    As an `Assignment`, it has a tile for each, by id, and so needs no grouping kernel.
    """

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
        count = partial(thread.ptx, code, returns=[jnp.int32], pure=True)
        words = enumerate(self.words)
        return fold([count(word, jnp.maximum(expert - WARP * i, 0))[0] for i, word in words])

    def used(self) -> Array:
        return self.rank(jnp.int32(WARP * len(self.words)))

    def matrix(self, tile: Array) -> Array:
        matches = [jnp.where(self.rank(expert) == tile, expert, -1) for expert in self.choices]
        return across_warp(fold(matches, jnp.maximum), "max")

    def filled(self, tile: Array) -> None:
        """Returns None, since every tile holds all the tokens."""


class InSlots(NamedTuple):
    """Wraps an `Assignment` to map each tile's expert to its slot in the expert bank."""

    by_expert: Assignment
    slots: Ref

    @classmethod
    def read(cls, read_tiles: Callable[[Ref], Assignment], refs: tuple[Ref, Ref]) -> "InSlots":
        return cls(read_tiles(refs[0]), refs[1])

    def used(self) -> Array:
        return self.by_expert.used()

    def matrix(self, tile: Array) -> Array:
        return thread.read(self.slots, self.by_expert.matrix(tile))

    def filled(self, tile: Array) -> Array | None:
        return self.by_expert.filled(tile)


class Grouping(NamedTuple):
    """Says which row of which tile each (token, expert) pair occupies."""

    row_of: Array  # [T, k]: each pair's row among the tiles, or -1
    schedule: Schedule
    tile: int  # rows in a tile
    experts: int

    @property
    def rows(self) -> int:
        return self.schedule.most_tiles * self.tile


def group_rows(chosen: Array, experts: int, tile: int) -> Grouping:
    """Groups the pairs in `chosen` [T, k] by expert, with a counting sort in one block.

    Atomics count each expert's rows, a thread for each expert lists its tiles, and atomics then
    give each pair a row.
    """
    pairs = chosen.size
    tiles = min(pairs, (pairs + experts * (tile - 1)) // tile)
    groups = min(8, -(-max(experts, pairs) // GROUP))
    threads = groups * GROUP

    def kernel(_: Array, chosen: Ref, row_of: Ref, schedule: Ref, counts: Ref, sums: Ref) -> None:
        tid = thread.index()
        thread.store(counts, tid, value=jnp.int32(0))
        sync_block()

        @pl.loop(tid, pairs, step=threads)
        def _count(pair: Array) -> None:
            expert = thread.read(chosen, pair)
            fetch_and_add(counts, jnp.maximum(expert, 0), jnp.int32(expert >= 0))

        sync_block()
        rows = thread.read(counts, tid)
        expert_tiles = thread.divide_up(rows, tile)
        first, total = collectives.block_prefix(expert_tiles, sums, threads)
        thread.store(counts, tid, value=first * tile)
        thread.store(schedule, 0, value=total, when=tid == 0)

        @pl.loop(0, expert_tiles)
        def _list(i: Array) -> None:
            thread.store(schedule, 1 + 2 * (first + i), value=tid)
            thread.store(schedule, 2 + 2 * (first + i), value=rows - i * tile)

        sync_block()

        @pl.loop(tid, pairs, step=threads)
        def _assign_row(pair: Array) -> None:
            expert = thread.read(chosen, pair)
            row = fetch_and_add(counts, jnp.maximum(expert, 0), jnp.int32(expert >= 0))
            thread.store(row_of, pair, value=jnp.where(expert < 0, -1, row))

    row_of, schedule = launch(
        "group_rows",
        kernel,
        chosen.ravel(),
        grid=(1,),
        groups=groups,
        out=[like((pairs,), jnp.int32), like((1 + 2 * tiles,), jnp.int32)],
        scratch=[plgpu.SMEM((threads,), jnp.int32), plgpu.SMEM((WARP,), jnp.int32)],
    )
    row_of = row_of.reshape(chosen.shape)
    return Grouping(row_of, Schedule(tiles, schedule, TileList), tile, experts)
