"""Computes absorbed latent attention in one warp-specialised kernel.

Blocks are persistent, and serve 64 queries at a time. Four warpgroups form a pipeline over two
stages of 64 cached rows, which are both keys and values:
- one copies the rows by TMA;
- the scorer computes S = Q K^T and the softmax, and writes P over the rows' rotary channels;
- two mixers each accumulate O += P V for half of the value channels.

Shared memory has no room for the merged segments' values, so they wait in global memory.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.gpu_softmax import dot_rows
from pallas_kernels.attention.reference import KEY_TILE
from pallas_kernels.dense_attention.gpu_plan import HEIGHT, SEGMENT, Item, Plan, Query
from pallas_kernels.dense_attention.gpu_segments import Merger, Totals, outputs, stash_shape
from pallas_kernels.dense_attention.gpu_tiles import Cache, Ring, by_row, fetch_queries, weigh
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import proxy_fence, sync_group
from pallas_kernels.hopper.launch import launch, like, tile_buffer
from pallas_kernels.hopper.matmul_formats import zeros
from pallas_kernels.hopper.thread import Ref

STAGES, MIXERS = 2, 2
SCORER, COPIER = MIXERS, MIXERS + 1
WIDEST = 128  # channels of one `wgmma`, which must fit the registers that a block starts with

State = tuple[list[Totals], list[Totals], list[Array]]  # merged segments, the current one; O


class Shared(NamedTuple):
    """Holds a block's shared-memory buffers and barriers."""

    ring: Ring
    queries: Any  # [1, query, channel]
    softmax: Any  # [stage, query, 4]: its `Totals` after the tile, and the factor that rescales O
    scored: Any  # from the scorer to the mixers

    def weights(self, stage: Array) -> Ref:
        """Returns where P lies: in the channels that only the scorer reads."""
        return self.ring.tiles.at[stage, :, pl.ds(self.queries.shape[2] - KEY_TILE, KEY_TILE)]


def _score(item: Item, first_step: Array, plan: Plan, scale: float, smem: Shared) -> None:
    """Runs the scorer for one item: publishes each tile's P and the state of its softmax."""
    ring, rows, shape = smem.ring, thread.own_rows(), plan.shape
    counts = [plan.count(Query.at(item, row, shape.heads).token) for row in rows]

    def score(tile: Array, running: list[Totals]) -> list[Totals]:
        position, stage = ring.position(item, tile), ring.wait(first_step + tile)
        ring.clear_unwritten(stage, item.end - position)
        # An opaque zero keeps the compiler from holding the queries' descriptors in registers.
        (zero,) = thread.ptx("shr.u32 $0, $1, 31;", tile, returns=[jnp.int32])
        dots = dot_rows([smem.queries.at[zero]], [ring.tiles.at[stage]])
        starts_segment = position & (SEGMENT - 1) == 0
        running = lax.cond(starts_segment, lambda: [Totals.empty()] * 2, lambda: running)
        running, decays, weights = weigh(running, dots, [n - position for n in counts], scale)
        sync_group()  # every warp's product has read the channels that P overwrites
        smem.weights(stage)[...] = weights
        for row, totals, decay in zip(rows, running, decays, strict=True):
            state, once = thread.join([*totals, decay, decay]), thread.index() & 3 == 0
            thread.store(smem.softmax, stage, row, 0, value=state, when=once)
        proxy_fence()
        plgpu.barrier_arrive(smem.scored.at[stage])
        return running

    lax.fori_loop(0, ring.count_tiles(item), score, [Totals.empty()] * 2)


def _mix(merger: Merger, first_step: Array, half: int, out: Any, smem: Shared) -> None:
    """Runs a mixer for one item: accumulates its `half` of the value channels, and stores them."""
    ring, item, first = smem.ring, merger.item, lax.axis_index("group") * half
    parts = [pl.ds(pl.multiple_of(first + at, WIDEST), WIDEST) for at in range(0, half, WIDEST)]

    def add(tile: Array, state: State) -> State:
        (merged, running, sums), position = state, ring.position(item, tile)
        done = lax.cond(
            merger.is_boundary(position),
            lambda: merger.set_aside(position, merged, running, sums),
            lambda: merged,
        )
        stage = ring.stage(first_step + tile)

        def multiply(totals: list[Ref]) -> None:
            for total, part in zip(totals, parts, strict=True):
                plgpu.wgmma(total, smem.weights(stage), ring.tiles.at[stage, :, part])

        plgpu.barrier_wait(smem.scored.at[stage])
        states = [thread.read_run(smem.softmax, stage, row, 0, n=4) for row in thread.own_rows()]
        # A segment's first tile has a factor of zero, which clears the previous segment's sums.
        decays = by_row([state[2] for state in states], (HEIGHT, WIDEST))
        added = pl.run_state(multiply)([plgpu.ACC.init(part * decays) for part in sums])
        ring.release(stage)
        return done, [Totals(*state[:2]) for state in states], added

    empty = [Totals.empty()] * 2, [Totals.empty()] * 2, [zeros(WIDEST)] * len(parts)
    merged, running, sums = lax.fori_loop(0, ring.count_tiles(item), add, empty)
    merger.finish(merged, running, sums, out, first)


def attend(queries: Array, plan: Plan, cache: Cache, scale: float) -> list[Array]:
    """Launches the kernel, and returns its `outputs`."""
    shape, heads = plan.shape, plan.shape.heads
    half = heads.value_size // MIXERS

    def kernel(block: Array, queries: Ref, plan: Plan, cache: Cache, *refs: Any) -> None:
        *out, stash, smem = refs
        role = lax.axis_index("group")

        def score(item: Item, step: Array) -> Array:
            fetch_queries(item, heads, queries, smem.queries, 0)
            _score(item, step, plan, scale, smem)
            return step + smem.ring.count_tiles(item)

        def mix(item: Item, step: Array) -> Array:
            own = [Query.at(item, row, heads) for row in thread.own_rows()]
            _mix(Merger(item, own, (stash, block, role)), step, half, out, smem)
            return step + smem.ring.count_tiles(item)

        @pl.when(role == COPIER)
        def _() -> None:
            plgpu.set_max_registers(40, action="decrease")
            smem.ring.fill(block, plan, cache, queries)

        @pl.when(role == SCORER)
        def _() -> None:
            plgpu.set_max_registers(88, action="decrease")
            plan.for_each_item(block, score)

        @pl.when(role < MIXERS)
        def _() -> None:
            plgpu.set_max_registers(192, action="increase")
            plan.for_each_item(block, mix)

    smem = Shared(
        ring=Ring.scratch(STAGES, KEY_TILE, heads.size, readers=MIXERS),
        queries=tile_buffer((1, HEIGHT, heads.size), jnp.bfloat16),
        softmax=plgpu.SMEM((STAGES, HEIGHT, 4), jnp.float32),
        scored=plgpu.Barrier(num_barriers=STAGES),
    )
    stash = like((plan.blocks, MIXERS, *stash_shape(half)), jnp.float32)
    return launch(
        "latent_attention",
        kernel,
        *(queries, plan, cache),
        grid=(plan.blocks,),
        groups=MIXERS + 2,
        approx_math=True,
        out=[*outputs(shape), stash],
        scratch=[smem],
    )[:-1]
