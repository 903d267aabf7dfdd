"""Attention for so few queries that a block for each would leave the GPU idle.

The first kernel is split over rows: a block gathers one tile, and writes it out with its logits.
The second is split over channels: a block runs through all of a query's tiles, in order, for 64 of
them. The first is bound by three dependent loads, and the second by its chain of softmaxes.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import gpu_softmax as softmax
from pallas_kernels.attention.gpu_gather import Listed, gather
from pallas_kernels.attention.gpu_softmax import HALVES, HEADS, WGMMA, Item, Sinks, Softmax
from pallas_kernels.attention.reference import KEY_TILE
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import across_warp, from_lane, warp_prefix
from pallas_kernels.hopper.launch import MULTIPROCESSORS, launch, like, tile_buffer
from pallas_kernels.hopper.thread import GROUP, WARP, Ref

MOST_ITEMS, SCRATCH_BYTES = 16, 256 << 20
CHANNELS, STAGES = 64, 8
LOGITS = HEADS * KEY_TILE
RUNS = range(0, LOGITS, 4 * GROUP)  # logits travel as they lie in registers, four to a thread


def suits(queries: Array, tiles: int) -> bool:
    """For padded `queries` [T, H, d], each with at most `tiles` tiles."""
    tokens, heads, width = queries.shape
    items, tile_bytes = tokens * heads // HEADS, 4 * LOGITS + 2 * KEY_TILE * width
    return items <= MOST_ITEMS and items * tiles * tile_bytes <= SCRATCH_BYTES


def attend(
    queries: Array,
    slot: Array,
    lists: list[Listed],
    sinks: Sinks,
    out: list[jax.ShapeDtypeStruct],
    tiles: int,
) -> list[Array]:
    rows, logits = _score(queries, slot, lists, tiles)
    return _mix(rows, logits, [listed.count for listed in lists], sinks, out)


def _score(queries: Array, slot: Array, lists: list[Listed], most_tiles: int) -> list[Array]:
    """Widened rows [items, tiles, 64, d], and their logits [items, tiles, 64 * 64]."""
    tokens, heads, width = queries.shape
    items, half = tokens * heads // HEADS, width // HALVES
    grid = min(items * most_tiles, MULTIPROCESSORS)

    def kernel(block: Array, *refs: Any) -> None:
        queries, slots, lists, rows_out, logits_out, query, rows, query_ready = refs
        me = thread.index()
        # A lane looks up each item, so that only tiles that exist are dealt out.
        lane = me & (WARP - 1)
        by_lane = [
            thread.read(ref, Item.at(lane, heads).token, when=lane < items)
            for ref in (slots, *(listed.count for listed in lists))
        ]
        lane_tiles = sum(map(softmax.count_tiles, by_lane[1:]), jnp.int32(0))
        ends = warp_prefix(lane_tiles)

        @pl.loop(block, from_lane(ends, jnp.int32(WARP - 1)), step=grid)
        def _(work: Array) -> None:
            item = Item.at(across_warp(jnp.where(ends <= work, 1, 0), "add"), heads)
            tile = work - from_lane(ends - lane_tiles, item.number)
            request, *counts = (from_lane(value, item.number) for value in by_lane)
            for which in range(HALVES):
                plgpu.copy_gmem_to_smem(item.half(queries, which), query.at[which], query_ready)

            def fill(listed: Listed, count: Array, own: Array) -> None:
                @pl.when((own >= 0) & (own * KEY_TILE < count))
                def _() -> None:
                    end = jnp.minimum(count, (own + 1) * KEY_TILE)
                    gather(listed, item.token, request, end, (own, own + 1), rows)

            own, left = tile, jnp.int32(0)
            for listed, count in zip(lists, counts, strict=True):
                fill(listed, count, own)
                left = jnp.where(own >= 0, count - own * KEY_TILE, left)
                own -= softmax.count_tiles(count)

            plgpu.commit_smem()
            for which in range(HALVES):
                target = rows_out.at[item.number, tile, :, pl.ds(which * half, half)]
                plgpu.copy_smem_to_gmem(rows.at[0, which], target)
            plgpu.barrier_wait(query_ready)
            dots = softmax.dot_rows(lambda which: query.at[which], rows.at[0])
            logits = thread.split(softmax.to_logits(dots, left, width), layout=WGMMA)
            for i, start in enumerate(RUNS):
                four = thread.join(logits[4 * i : 4 * i + 4])
                thread.store(logits_out, item.number, tile, start + 4 * me, value=four)
            plgpu.wait_smem_to_gmem(0)

    return launch(
        "attention_scores",
        kernel,
        *(queries, slot, lists),
        grid=(grid,),
        approx_math=True,
        out=[
            like((items, most_tiles, KEY_TILE, width), jnp.bfloat16),
            like((items, most_tiles, LOGITS), jnp.float32),
        ],
        scratch=[
            tile_buffer((HALVES, HEADS, half), jnp.bfloat16),
            tile_buffer((1, HALVES, KEY_TILE, half), jnp.bfloat16),
            plgpu.Barrier(num_arrivals=HALVES),
        ],
    )


def _mix(
    rows: Array, logits: Array, counts: list[Array], sinks: Sinks, out: list[jax.ShapeDtypeStruct]
) -> list[Array]:
    _, heads, width = out[0].shape

    def kernel(number: Array, part: Array, *refs: Any) -> None:
        rows, logits, counts, sinks, out, *logs, row_stages, logit_stages, full = refs
        item, me = Item.at(number, heads), thread.index()
        channels = pl.ds(pl.multiple_of(part * CHANNELS, CHANNELS), CHANNELS)
        tiles = sum(softmax.count_tiles(thread.read(count, item.token)) for count in counts)

        def fetch(tile: Array) -> None:
            slot, whole = tile & (STAGES - 1), plgpu.OOBFillMode.PROMISE_IN_BOUNDS
            ready, own = full.at[slot], rows.at[number, tile, :, channels]
            plgpu.copy_gmem_to_smem(own, row_stages.at[slot], ready)
            plgpu.copy_gmem_to_smem(
                logits.at[number, tile], logit_stages.at[slot], ready, oob_mode=whole
            )

        def add(tile: Array, sums: tuple[Softmax, Array]) -> tuple[Softmax, Array]:
            slot = tile & (STAGES - 1)
            plgpu.barrier_wait(full.at[slot])
            own = [x for at in RUNS for x in thread.read_run(logit_stages, slot, at + 4 * me, n=4)]
            running, decay, shares = sums[0].add(
                thread.join(own, shape=(HEADS, KEY_TILE), layout=WGMMA)
            )

            def multiply(total: Ref) -> None:
                plgpu.wgmma(total, shares, row_stages.at[slot])

            mixed = pl.run_state(multiply)(plgpu.ACC.init(softmax.scale_heads(sums[1], decay)))

            @pl.when(tile + STAGES < tiles)
            def _() -> None:
                plgpu.commit_smem()
                fetch(tile + STAGES)

            return running, mixed

        pl.loop(0, jnp.minimum(tiles, STAGES))(fetch)
        finish = softmax.finisher(item, sinks, logs)
        zeros = plgpu.layout_cast(jnp.zeros((HEADS, CHANNELS), jnp.float32), WGMMA)
        running, mixed = lax.fori_loop(0, tiles, add, (Softmax.empty(), zeros))
        result = softmax.scale_heads(mixed, finish(running)).astype(out.dtype)
        own_heads = [item.first_head + row for row in thread.own_rows()]
        for i, pair in enumerate(thread.split(result, jnp.uint32, WGMMA)):
            column = part * CHANNELS + i // 2 * 8 + 2 * (me & 3)
            thread.store(out, item.token, own_heads[i % 2], column, value=pair)

    return launch(
        "attention_mix",
        kernel,
        *(rows, logits, counts, sinks),
        grid=(len(rows), width // CHANNELS),
        approx_math=True,
        out=out,
        scratch=[
            tile_buffer((STAGES, KEY_TILE, CHANNELS), jnp.bfloat16),
            plgpu.SMEM((STAGES, LOGITS), jnp.float32),
            plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
        ],
    )
