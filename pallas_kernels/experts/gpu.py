"""Routed experts: rows are grouped into tiles of one expert each, which `hopper.matmul` takes.

Only the experts that some token chose are read. A row's place in its tile varies from run to run,
but tokens do not meet in a product, so its bits do not. Tokens that fit one tile do not wait to be
grouped: the first product takes them all to each of their experts. Inputs are rounded through FP8
where the publisher's are, and multiplied in bfloat16, since Hopper has no FP4 arithmetic.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.experts import reference
from pallas_kernels.experts.gpu_few import ExpertSet
from pallas_kernels.formats.weights import TILE_IN, TILE_OUT, Index, Tiled
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.codes import load_floats, round_bf16, through_fp8, to_bf16
from pallas_kernels.hopper.collectives import block_prefix, fetch_and_add, sync_block
from pallas_kernels.hopper.fallback import warn_of_fallback
from pallas_kernels.hopper.launch import MULTIPROCESSORS, launch, like
from pallas_kernels.hopper.matmul import (
    FEWEST_TOKENS,
    Assignment,
    Schedule,
    Tiles,
    matmul,
    step_count,
)
from pallas_kernels.hopper.matmul_tiling import choose_tiles, token_tile
from pallas_kernels.hopper.matmul_widening import TiledWeights
from pallas_kernels.hopper.rowwise import run_blocks, run_place
from pallas_kernels.hopper.thread import GROUP, WARP, Ref
from pallas_kernels.linear import gpu as linear
from pallas_kernels.swiglu.gpu import activate_run


class TileList(NamedTuple):
    entries: Ref  # how many tiles are in use, then each one's expert and `filled`

    def used(self) -> Array:
        return thread.read(self.entries, 0)

    def matrix(self, tile: Array) -> Array:
        return thread.read(self.entries, 1 + 2 * tile)

    def filled(self, tile: Array) -> Array:
        return thread.read(self.entries, 2 + 2 * tile)


class InSlots(NamedTuple):
    """The same tiles, for weights that are held by slot."""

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
    places: Array  # [T, k]: each choice's row among the tiles, or -1
    schedule: Schedule
    tile: int
    experts: int

    @property
    def rows(self) -> int:
        return self.schedule.most_tiles * self.tile


def _group(chosen: Array, experts: int, tile: int) -> Grouping:
    """One block counts each expert's rows, lays out the tiles, and hands out the places."""
    choices = chosen.size
    tiles = min(choices, (choices + experts * (tile - 1)) // tile)
    groups = min(8, -(-max(experts, choices) // GROUP))
    threads = groups * GROUP

    def kernel(_: Array, chosen: Ref, places: Ref, schedule: Ref, counts: Ref, sums: Ref) -> None:
        me = thread.index()
        thread.store(counts, me, value=jnp.int32(0))
        sync_block()

        @pl.loop(me, choices, step=threads)
        def _count(choice: Array) -> None:
            expert = thread.read(chosen, choice)
            fetch_and_add(counts, jnp.maximum(expert, 0), jnp.int32(expert >= 0))

        sync_block()
        rows = thread.read(counts, me)
        mine = thread.divide_up(rows, tile)
        first, total = block_prefix(mine, sums, threads)
        thread.store(counts, me, value=first * tile)
        thread.store(schedule, 0, value=total, when=me == 0)

        @pl.loop(0, mine)
        def _list(i: Array) -> None:
            thread.store(schedule, 1 + 2 * (first + i), value=me)
            thread.store(schedule, 2 + 2 * (first + i), value=rows - i * tile)

        sync_block()

        @pl.loop(me, choices, step=threads)
        def _place(choice: Array) -> None:
            expert = thread.read(chosen, choice)
            place = fetch_and_add(counts, jnp.maximum(expert, 0), jnp.int32(expert >= 0))
            thread.store(places, choice, value=jnp.where(expert < 0, -1, place))

    places, schedule = launch(
        "group_rows",
        kernel,
        chosen.ravel(),
        grid=(1,),
        groups=groups,
        out=[like((choices,), jnp.int32), like((1 + 2 * tiles,), jnp.int32)],
        scratch=[plgpu.SMEM((threads,), jnp.int32), plgpu.SMEM((WARP,), jnp.int32)],
    )
    return Grouping(
        places.reshape(chosen.shape), Schedule(tiles, schedule, TileList), tile, experts
    )


def _scatter(x: Array, grouping: Grouping, group: int | None) -> Array:
    def kernel(block: Array, x: Ref, places: Ref, out: Ref) -> None:
        token, column, real = run_place(block, *x.shape)
        targets = [thread.read(places, token, i) for i in range(places.shape[1])]
        run = to_bf16(through_fp8(load_floats(x, token, column), group))
        for place in targets:
            thread.store(out, place, column, value=run, when=real & (place >= 0))

    out = [like((grouping.rows, x.shape[1]), x.dtype)]
    return launch("scatter_rows", kernel, x, grouping.places, grid=run_blocks(*x.shape), out=out)[0]


def _activate(
    both: Array, chosen: Array, shares: Array, grouping: Grouping, down: Tiled, limit: float
) -> Array:
    (tokens, k), shape = chosen.shape, (chosen.size, both.shape[1] // 2)

    def kernel(block: Array, both: Ref, chosen: Ref, shares: Ref, places: Ref, out: Ref) -> None:
        choice, column, real = run_place(block, *shape)
        source = place = thread.read(places, choice)
        if tokens <= FEWEST_TOKENS:
            tile = ExpertSet.read(chosen, grouping.experts).rank(thread.read(chosen, choice))
            source = tile * FEWEST_TOKENS + thread.divide(choice, k)[0]
        run = activate_run(both, jnp.maximum(source, 0), column, limit)
        run = round_bf16(thread.read(shares, choice) * run)
        run = to_bf16(through_fp8(run, down.input_group))
        thread.store(out, place, column, value=run, when=real & (place >= 0))

    by_choice = chosen.ravel(), shares.ravel(), grouping.places.ravel()
    grid, out = run_blocks(*shape), [like((grouping.rows, shape[1]), both.dtype)]
    return launch("activate_rows", kernel, both, *by_choice, grid=grid, out=out)[0]


def _combine(outputs: Array, places: Array, shared: Array | None) -> Array:
    """Without `shared`, the sum stays in float32."""
    shape = len(places), outputs.shape[1]

    def kernel(block: Array, outputs: Ref, places: Ref, shared: Ref, out: Ref) -> None:
        token, column, real = run_place(block, *shape)
        sources = [thread.read(places, token, i) for i in range(places.shape[1])]
        runs = [thread.load(outputs, place, column, n=8, when=place >= 0) for place in sources]
        first, *rest = (run.astype(jnp.float32) for run in runs)
        total = sum(rest, first)
        if shared is not None:
            total = to_bf16(total + load_floats(shared, token, column))
        thread.store(out, token, column, value=total, when=real)

    grid, out = run_blocks(*shape), [like(shape, jnp.float32 if shared is None else shared.dtype)]
    return launch("combine_rows", kernel, outputs, places, shared, grid=grid, out=out)[0]


def _depth(weights: TiledWeights) -> int:
    """The steps that make a slab's stage about 16 KB."""
    return math.gcd(16 // weights.weight.bits, step_count(weights))


def _tiles_for_few(weights: TiledWeights, tokens: int, chosen: int) -> Tiles:
    """Widening bounds so few experts, so one token's slabs must spread evenly over the GPU."""
    slabs, depth = weights.rows // TILE_OUT, _depth(weights)

    def busiest(tiles: Tiles) -> int:
        at_once = tiles.consumers * tiles.blocks
        return -(-chosen * slabs // (at_once * MULTIPROCESSORS)) * at_once

    single = Tiles(tokens, depth=depth, blocks=3)
    paired = Tiles(tokens, consumers=2, depth=depth, blocks=2)
    return single if slabs % 2 else min(single, paired, key=busiest)


def _multiply(
    name: str, rows: Array, weight: Tiled, layer: Index, grouping: Grouping, slots: Array | None
) -> Array:
    weights, (tokens, k), schedule = TiledWeights(weight), grouping.places.shape, grouping.schedule
    if slots is not None:
        operands = schedule.operand, slots
        schedule = Schedule(schedule.most_tiles, operands, partial(InSlots.read, schedule.read))
    if tokens <= FEWEST_TOKENS:
        tiles = _tiles_for_few(weights, grouping.tile, k)
    elif grouping.tile == 2 * FEWEST_TOKENS and weights.rows % (4 * TILE_OUT) == 0:
        # The inputs weigh as much as half a slab of FP4, so four slabs share them.
        tiles = Tiles(grouping.tile, consumers=4, depth=_depth(weights))
    else:
        tiles = choose_tiles(grouping.tile, min(tokens * k, grouping.experts), weights, rows.dtype)
    return matmul(name, rows, weights, layer, tiles, rows.dtype, schedule)


def gate_and_up(
    x: Array, chosen: Array, weight: Tiled, layer: Index, slots: Array | None = None
) -> tuple[Array, Grouping]:
    """Each choice's first product [rows, 2F], and the grouping for the second."""
    count = weight.shape[1] if slots is None else len(slots)
    # Most experts should fit one tile, so that their weights are read once.
    usual = chosen.size / count
    grouping = _group(chosen, count, token_tile(min(len(x), math.ceil(usual + 2 * usual**0.5))))
    if len(x) > FEWEST_TOKENS:
        rows, first = _scatter(x, grouping, weight.input_group), grouping
    else:
        rows = jnp.pad(x, ((0, FEWEST_TOKENS - len(x)), (0, 0)))
        rows = linear.through_fp8(rows, weight.input_group) if weight.input_group else rows
        as_set = partial(ExpertSet.read, experts=count)
        first = grouping._replace(
            schedule=Schedule(min(chosen.size, count), chosen.ravel(), as_set)
        )
    return _multiply("experts_up", rows, weight, layer, first, slots), grouping


@partial(jax.jit, static_argnames="limit")
def experts(
    x: Array,
    chosen: Array,
    weights: Array,
    shared: Array | None,
    gate_up: Tiled,
    down: Tiled,
    layer: Index,
    *,
    limit: float,
    slots: Array | None = None,
) -> Array:
    for weight in (gate_up, down):
        if not TiledWeights.takes(weight) or weight.shape[-1] % TILE_IN:
            warn_of_fallback("experts", weight)
            routed = gate_up, down, layer
            if shared is None:
                return reference.experts_part(x, chosen, weights, *routed, limit=limit, slots=slots)
            return reference.experts(x, chosen, weights, shared, *routed, limit=limit, slots=slots)
    both, grouping = gate_and_up(x, chosen, gate_up, layer, slots)
    hidden = _activate(both, chosen, weights, grouping, down, limit)
    outputs = _multiply("experts_down", hidden, down, layer, grouping, slots)
    return _combine(outputs, grouping.places, shared)


def experts_part(
    x: Array,
    chosen: Array,
    weights: Array,
    gate_up: Tiled,
    down: Tiled,
    layer: Index,
    *,
    limit: float,
    slots: Array | None = None,
) -> Array:
    return experts(x, chosen, weights, None, gate_up, down, layer, limit=limit, slots=slots)
