"""Computes grouped-query attention in one warp-specialised kernel.

Blocks are persistent. One warpgroup copies pages of keys and values by TMA. Each of the others
takes 64 queries, and for each page computes S = Q K^T, the softmax, and O += P V. With
many tokens there are two of these, which take turns on the tensor cores: one's softmax runs during
the other's products.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.dense_attention.gpu_plan import HEIGHT, Item, Plan, Query
from pallas_kernels.dense_attention.gpu_segments import Merger, Totals, outputs, stash_shape
from pallas_kernels.dense_attention.gpu_tiles import (
    PAGE_ROWS,
    Cache,
    Ring,
    by_row,
    fetch_queries,
    weigh,
)
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.launch import launch, tile_buffer
from pallas_kernels.hopper.matmul import SHARED_BYTES
from pallas_kernels.hopper.matmul_formats import zeros
from pallas_kernels.hopper.thread import GROUP, Ref

TURN_BARRIER = 8  # and the next: hardware barriers that Pallas leaves free

State = tuple[list[Totals], list[Totals], Array]  # of the merged segments, of the current one; O


def _await_turn(slab: Array) -> None:
    thread.ptx(f"bar.sync $0, {2 * GROUP};", TURN_BARRIER + slab)


def _pass_turn(slab: Array) -> None:
    thread.ptx(f"bar.arrive $0, {2 * GROUP};", TURN_BARRIER + 1 - slab)


def attend(queries: Array, plan: Plan, cache: Cache, scale: float) -> list[Array]:
    """Launches the kernel, and returns its `outputs`."""
    shape, heads = plan.shape, plan.shape.heads
    slabs, size = shape.slabs, heads.size
    queries_and_stash = slabs * HEIGHT * size * (2 + 4)  # bytes
    stages = (SHARED_BYTES - queries_and_stash) // (2 * PAGE_ROWS * size)
    takes_turns = slabs == 2

    def kernel(block: Array, queries: Ref, plan: Plan, cache: Cache, *refs: Any) -> None:
        *out, ring, staged, stash = refs
        slab = lax.axis_index("group")

        def attend_item(item: Item, first_step: Array) -> Array:
            own = [Query.at(item, slab * HEIGHT + row, heads) for row in thread.own_rows()]
            counts = [plan.count(query.token) for query in own]
            # In registers, `ptxas` would let the first page's P overwrite them.
            fetch_queries(item, heads, queries, staged, slab)
            merger, empty = Merger(item, own, (stash, slab)), [Totals.empty()] * 2

            def add_page(page: Array, state: State) -> State:
                (merged, running, sums), step = state, first_step + 2 * page
                position, keys = ring.position(item, page), ring.wait(step)

                def score(dots: Ref) -> Array:
                    plgpu.wgmma(dots, staged.at[slab], ring.tiles.at[keys].transpose((1, 0)))
                    if takes_turns:
                        _pass_turn(slab)
                    return dots[...]

                dots = pl.run_scoped(score, plgpu.ACC((HEIGHT, PAGE_ROWS), jnp.float32))
                ring.release(keys)
                # An empty softmax gives the old sums a factor of zero, which clears them.
                merged, running = lax.cond(
                    merger.is_boundary(position),
                    lambda: (merger.set_aside(position, merged, running, [sums]), empty),
                    lambda: (merged, running),
                )
                visible = [count - position for count in counts]
                running, decays, weights = weigh(running, dots, visible, scale)
                sums, weights = lax.optimization_barrier(
                    (sums * by_row(decays, sums.shape), weights)
                )
                values = ring.wait(step + 1)
                ring.clear_unwritten(values, item.end - position)
                if takes_turns:
                    _await_turn(slab)
                mix = pl.run_state(lambda total: plgpu.wgmma(total, weights, ring.tiles.at[values]))
                sums = mix(plgpu.ACC.init(sums))
                ring.release(values)
                return merged, running, sums

            pages = ring.count_tiles(item)
            merged, running, sums = lax.fori_loop(0, pages, add_page, (empty, empty, zeros(size)))
            merger.finish(merged, running, [sums], out, 0)
            return first_step + 2 * pages

        @pl.when(slab == slabs)
        def _() -> None:
            if slabs == 2:
                plgpu.set_max_registers(40, action="decrease")
            ring.fill(block, plan, cache, queries)

        @pl.when(slab < slabs)
        def _() -> None:
            if slabs == 2:
                plgpu.set_max_registers(232, action="increase")
            if takes_turns:
                pl.when(slab == 1)(lambda: _await_turn(slab))
            plan.for_each_item(block, attend_item)
            if takes_turns:
                pl.when(slab == 0)(lambda: _pass_turn(slab))

    return launch(
        "grouped_attention",
        kernel,
        *(queries, plan, cache),
        grid=(plan.blocks,),
        groups=slabs + 1,
        approx_math=True,
        out=outputs(shape),
        scratch=[
            Ring.scratch(stages, PAGE_ROWS, size, readers=slabs),
            tile_buffer((slabs, HEIGHT, size), jnp.bfloat16),
            plgpu.SMEM((slabs, *stash_shape(size)), jnp.float32),
        ],
    )
