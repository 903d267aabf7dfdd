"""Streams tiles of cached rows through shared memory, and takes the online softmax over them."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.gpu_softmax import LOG2_E, PER_HEAD, WGMMA
from pallas_kernels.dense_attention.gpu_plan import HEIGHT, Item, Plan, Query, Shape
from pallas_kernels.dense_attention.gpu_segments import Totals
from pallas_kernels.dense_attention.reference import Heads
from pallas_kernels.formats.rows import PagedRows
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import proxy_fence, scheduling_fence, sync_group
from pallas_kernels.hopper.launch import scalar, swizzled, tile_buffer
from pallas_kernels.hopper.thread import GROUP, Ref, Scalar

PAGE_ROWS = 128


class Cache(NamedTuple):
    """Holds a `PagedRows` as kernel operands."""

    rows: Any  # the pool as [layers * pages * PAGE_ROWS, words]
    first_page: Any  # [1]: the layer's
    table: Any

    @classmethod
    def of(cls, rows: PagedRows) -> "Cache":
        if rows.page_rows != PAGE_ROWS:
            raise ValueError(f"The kernels take pages of {PAGE_ROWS} rows, not {rows.page_rows}.")
        first_page = scalar(rows.layer * rows.pool.shape[1])
        return cls(lax.collapse(rows.pool, 0, 3), first_page, rows.table)


class Ring(NamedTuple):
    """Holds the stages of shared memory that tiles pass through. A `step` counts those tiles."""

    views: Any  # of [stage, row, channel]: as stored, as bfloat16, and as flat words
    full: Any
    empty: Any

    @classmethod
    def scratch(cls, stages: int, rows: int, channels: int, readers: int) -> "Ring":
        views = plgpu.RefUnion(
            tile_buffer((stages, rows, channels // 2), jnp.uint32),
            tile_buffer((stages, rows, channels), jnp.bfloat16),
            plgpu.SMEM((stages, rows * channels // 2), jnp.uint32),
        )
        empty = plgpu.Barrier(num_arrivals=readers, num_barriers=stages)
        return cls(views, plgpu.Barrier(num_barriers=stages), empty)

    @property
    def tiles(self) -> Ref:
        return self.views[1]

    def stage(self, step: Array) -> Array:
        return thread.divide(step, self.tiles.shape[0])[1]

    def count_tiles(self, item: Item) -> Array:
        return thread.divide_up(item.end - item.start, self.tiles.shape[1])

    def position(self, item: Item, tile: Array) -> Array:
        return item.start + tile * self.tiles.shape[1]

    def wait(self, step: Array) -> Array:
        """Waits until a tile has arrived, and returns its stage."""
        stage = self.stage(step)
        plgpu.barrier_wait(self.full.at[stage])
        return stage

    def release(self, stage: Array) -> None:
        plgpu.barrier_arrive(self.empty.at[stage])

    def fill(self, block: Array, plan: Plan, cache: Cache, queries: Ref) -> None:
        """Runs the warpgroup that copies a block's tiles. Keys and values take a stage each."""
        stored, first_page = self.views[0], thread.read(cache.first_page, 0)
        stages, height, words = stored.shape
        pieces = plan.shape.heads.cached_size // (2 * words)

        def copy_item(item: Item, first_step: Array) -> Array:
            def copy_tile(tile: Array, step: Array) -> Array:
                column, within = thread.divide(self.position(item, tile), PAGE_ROWS)
                page = first_page + thread.read(cache.table, item.slot, column)
                rows = pl.ds(pl.multiple_of(page * PAGE_ROWS + within, height), height)
                scheduling_fence()  # the page's number should arrive while this waits for a stage
                for piece in range(pieces):
                    stage = self.stage(step + piece)
                    pl.when(step + piece >= stages)(
                        partial(plgpu.barrier_wait, self.empty.at[stage])
                    )
                    first = pl.multiple_of((item.kv_head * pieces + piece) * words, 32)
                    source = cache.rows.at[rows, pl.ds(first, words)]
                    plgpu.copy_gmem_to_smem(source, stored.at[stage], self.full.at[stage])
                    if plan.shape.parts > 1:  # few tokens read a row once
                        thread.evict_first()
                return step + pieces

            _prefetch_queries(item, plan.shape, queries)
            return lax.fori_loop(0, self.count_tiles(item), copy_tile, first_step)

        plan.for_each_item(block, copy_item)

    def clear_unwritten(self, stage: Array, written: Array) -> None:
        """Zeroes a tile's rows from `written` on. They may hold NaN, which no weight would hide."""
        (_, height, channels), words = self.tiles.shape, self.views[2]

        @pl.when(written < height)
        def clear_rows() -> None:
            # Eight rows lie together as `channels` pieces of 16 bytes, eight of each row in turn.
            zeros = thread.join([jnp.uint32(0)] * 4)
            first = (written >> 3) * channels + (thread.index() & (GROUP - 1))

            @pl.loop(0, thread.divide_up((height // 8 - (written >> 3)) * channels, GROUP))
            def clear(turn: Array) -> None:
                piece = first + turn * GROUP
                row = thread.divide(piece, channels)[0] * 8 + ((piece >> 3) & 7)
                is_unwritten = (row >= written) & (row < height)
                thread.store(words, stage, 4 * piece, value=zeros, when=is_unwritten)

            proxy_fence()
            sync_group()


def _prefetch_queries(item: Item, shape: Shape, queries: Ref) -> None:
    """Starts bringing an item's queries into L2. The copier gets to an item before the others."""
    row, half = thread.divide(thread.index() & (GROUP - 1), 2)
    for slab in range(shape.slabs):
        token, head, real = Query.at(item, slab * HEIGHT + row, shape.heads)
        for start in range(0, shape.heads.size, 64):
            thread.prefetch(queries, token, head, start + 32 * half, when=real)


def fetch_queries(item: Item, heads: Heads, queries: Ref, buffer: Ref, slab: Scalar) -> None:
    """Copies a slab of an item's queries to `buffer[slab]`. Unused rows keep what they held."""
    first_row, piece = thread.divide(thread.index() & (GROUP - 1), 8)
    channels, origin = buffer.shape[2], thread.shared_address(buffer, swizzled(jnp.bfloat16))
    sync_group()  # every warp's products have read the previous queries

    @pl.loop(0, thread.divide_up(jnp.clip(item.size - slab * HEIGHT, 0, HEIGHT), GROUP // 8))
    def _(turn: Array) -> None:
        row = slab * HEIGHT + turn * (GROUP // 8) + first_row
        token, head, real = Query.at(item, row, heads)
        # Tiles of 8 rows x 128 bytes lie side by side, and each 16 bytes are swizzled within a row.
        address = origin + (row >> 3) * 16 * channels + (row & 7) * 128 + (piece ^ (row & 7)) * 16
        for start in range(0, channels, 64):
            target = address + 16 * start
            thread.start_copy(queries, token, head, start + 8 * piece, n=8, to=target, when=real)

    thread.await_copies()
    proxy_fence()
    sync_group()


def by_row(values: list[Array], shape: tuple[int, ...]) -> Array:
    """Spreads a value for each of this thread's two queries over a `wgmma` result's shape."""
    return lax.broadcast_in_dim(thread.join(values, shape=(HEIGHT,), layout=PER_HEAD), shape, [0])


def weigh(
    running: list[Totals], dots: Array, visible: list[Array], scale: float
) -> tuple[list[Totals], list[Array], Array]:
    """Adds a tile's dot products [64, rows] to the softmax of each of this thread's two queries.

    Each query sees the first of the tile's rows, as many as `visible` says. Returns the new states,
    the factors that rescale the earlier sums, and the rows' weights in bfloat16.
    """

    def mask(dots: Array) -> Array:
        scheduling_fence()  # keeps this a branch, which most tiles skip
        row = plgpu.broadcasted_iota(jnp.int32, dots.shape, 1, layout=WGMMA)
        return jnp.where(row < by_row(visible, dots.shape), dots, -jnp.inf)

    dots = lax.cond(jnp.minimum(*visible) < dots.shape[1], mask, lambda dots: dots, dots)
    tops = thread.split(dots.max(axis=1) * (scale * LOG2_E), layout=PER_HEAD)
    peaks = [jnp.maximum(old.peak, top) for old, top in zip(running, tops, strict=True)]
    decays = [jnp.exp2(old.peak - peak) for old, peak in zip(running, peaks, strict=True)]
    weights = jnp.exp2(dots * (scale * LOG2_E) - by_row(peaks, dots.shape))
    sums = thread.split(weights.sum(axis=1), layout=PER_HEAD)
    rows = zip(running, peaks, decays, sums, strict=True)
    states = [Totals(peak, old.total * decay + added) for old, peak, decay, added in rows]
    return states, decays, weights.astype(jnp.bfloat16)
