"""Computes attention for so few queries that a block for each would leave the GPU idle.

The first kernel, here, is split over KV rows: a block of one warpgroup gathers a tile, computes its
logits, and writes both to global memory. It is bound by the latency of three dependent loads. For a
long list, `gpu_weigh` then computes the softmax. The last kernel, `gpu_mix`, is split over
channels.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import gpu_softmax as softmax
from pallas_kernels.attention import gpu_weigh
from pallas_kernels.attention.gpu_gather import Call, Listed, gather
from pallas_kernels.attention.gpu_mix import mix
from pallas_kernels.attention.gpu_rope import query_rotator
from pallas_kernels.attention.gpu_softmax import HALVES, HEADS, WGMMA, Item, Tiles
from pallas_kernels.attention.gpu_weigh import LOGITS, WEIGHED, register_shape, store_registers
from pallas_kernels.attention.reference import KEY_TILE
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import across_warp, from_lane, warp_prefix
from pallas_kernels.hopper.launch import launch, like
from pallas_kernels.hopper.thread import GROUP, MULTIPROCESSORS, WARP

MOST_ITEMS, SCRATCH_BYTES = 16, 256 << 20
SHORT_TILES = 24  # with more tiles, a separate softmax kernel repays its launch


def suits(queries: Array, tiles: int) -> bool:
    """Says whether to use these kernels for padded `queries` [T, H, d] of up to `tiles` tiles."""
    tokens, heads, width = queries.shape
    items = tokens * heads // HEADS
    tile_bytes = 4 * GROUP * (LOGITS + WEIGHED) + 2 * KEY_TILE * width
    return items <= MOST_ITEMS and items * tiles * tile_bytes <= SCRATCH_BYTES


def attend(call: Call, tiles: int) -> list[Array]:
    """Launches the kernels for lists of up to `tiles` tiles in all."""
    rows, logits, tile_max = _score(call, tiles)
    counts, heads = [listed.count for listed in call.lists], call.queries.shape[1]
    scored = logits if tile_max is None else gpu_weigh.weigh_ahead(logits, tile_max, counts, heads)
    return mix(rows, scored, counts, call)


def _score(call: Call, most_tiles: int) -> list[Array]:
    """Returns widened rows [items, tiles, 64, values] and their logits [items, tiles, ...].

    The third result is each tile's maximum logit [items * tiles, 64] for a long list, else None.
    """
    queries, slot, lists, _, rope, scale, out = call
    (tokens, heads, width), values = queries.shape, out[0].shape[2]
    items, half = tokens * heads // HEADS, values // HALVES
    grid, buffer = min(items * most_tiles, MULTIPROCESSORS), Tiles.scratch(1, width, values)

    def kernel(block: Array, *refs: Any) -> None:
        queries, slots, lists, rope, rows_out, logits_out, tile_max, query, rows, query_ready = refs
        # Each lane looks up one item, so that blocks are given only tiles that exist.
        lane = thread.index() & (WARP - 1)
        by_token = slots, *(listed.count for listed in lists)
        by_lane = [thread.read(x, Item.at(lane, heads).token, when=lane < items) for x in by_token]
        lane_tiles = sum(map(softmax.count_tiles, by_lane[1:]), jnp.int32(0))
        ends = warp_prefix(lane_tiles)

        @pl.loop(block, from_lane(ends, jnp.int32(WARP - 1)), step=grid)
        def _(work: Array) -> None:
            item = Item.at(across_warp(jnp.where(ends <= work, 1, 0), "add"), heads)
            tile = work - from_lane(ends - lane_tiles, item.number)
            query_slot, *counts = (from_lane(value, item.number) for value in by_lane)
            for source, target in query.copies(item, queries):
                plgpu.copy_gmem_to_smem(source, target, query_ready)
            rotate_query = query_rotator(rope, item.token, query)

            def fill(listed: Listed, count: Array, list_tile: Array) -> None:
                @pl.when((list_tile >= 0) & (list_tile * KEY_TILE < count))
                def _() -> None:
                    end = jnp.minimum(count, (list_tile + 1) * KEY_TILE)
                    gather(listed, item.token, query_slot, end, (list_tile, list_tile + 1), rows)

            list_tile, rows_left = tile, jnp.int32(0)
            for listed, count in zip(lists, counts, strict=True):
                fill(listed, count, list_tile)
                rows_left = jnp.where(list_tile >= 0, count - list_tile * KEY_TILE, rows_left)
                list_tile -= softmax.count_tiles(count)

            plgpu.commit_smem()
            for part in range(HALVES):
                target = rows_out.at[item.number, tile, :, pl.ds(part * half, half)]
                plgpu.copy_smem_to_gmem(rows.halves.at[0, part], target)
            plgpu.barrier_wait(query_ready)
            rotate_query()
            dots = softmax.dot_rows(query.parts(0), rows.parts(0))
            logits = softmax.to_logits(dots, rows_left, scale)
            store_registers(logits_out, (item.number, tile), thread.split(logits, layout=WGMMA))
            if tile_max is not None:
                softmax.publish(tile_max, item.number * most_tiles + tile, logits.max(axis=1))
            plgpu.wait_smem_to_gmem(0)

    return launch(
        "attention_scores",
        kernel,
        *(queries, slot, lists, rope),
        grid=(grid,),
        approx_math=True,
        out=[
            like((items, most_tiles, KEY_TILE, values), jnp.bfloat16),
            like((items, most_tiles, *register_shape(LOGITS)), jnp.float32),
            like((items * most_tiles, HEADS), jnp.float32) if most_tiles > SHORT_TILES else None,
        ],
        scratch=[buffer, buffer, plgpu.Barrier(num_arrivals=buffer.part_count)],
    )
