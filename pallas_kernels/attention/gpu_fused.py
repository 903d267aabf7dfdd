"""Computes attention for many queries, in one warp-specialised kernel.

Blocks are persistent, and serve one query and 64 heads at a time. Four warpgroups form a pipeline
over two stages of 64 KV rows, which are both keys and values:
- the gatherer follows the page tables, and widens packed rows into the layout that `wgmma` reads;
- the scorer computes S = Q K^T and the online softmax, and writes P to shared memory;
- two mixers each accumulate O += P V for half of the output channels, and store that half.

Shared memory is the bottleneck: the gatherer's stores and both products compete for its bandwidth,
and it has no room for a third stage. It is no faster to give either product priority over the
other, to store O straight from registers, or to prefetch the next query to L2. The scorer also
rotates the query, which the mixers do no faster.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import gpu_softmax as softmax
from pallas_kernels.attention.gpu_gather import Call, Listed, gather
from pallas_kernels.attention.gpu_rope import query_rotator, result_rotator
from pallas_kernels.attention.gpu_softmax import HALVES, HEADS, WGMMA, Item, Softmax, Tiles
from pallas_kernels.attention.reference import KEY_TILE
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import proxy_fence, sync_group
from pallas_kernels.hopper.launch import launch, tile_buffer
from pallas_kernels.hopper.thread import GROUP, MULTIPROCESSORS, Ref
from pallas_kernels.rotary_attention.reference import Rope

SLOTS, MIXERS = 2, HALVES
WIDEST = 128  # channels of one `wgmma`, which must fit the registers that a block starts with
SCORER, GATHERER = MIXERS, MIXERS + 1


class Shared(NamedTuple):
    """Holds a block's shared-memory buffers and barriers."""

    query: Tiles
    rows: Any  # [stage, mixer, row, channel]
    shares: Any  # P [stage, head, row]. Until S is computed, it holds any key-only channels
    decays: Any  # [stage, head]: the factors that rescale O
    inverse_totals: Any  # [stage, head]: 1 / the softmax's denominator
    query_ready: Any
    filled: Any  # from the gatherer to the scorer
    scored: Any  # from the scorer to the mixers
    drained: Any  # from the mixers to the gatherer

    @property
    def keys(self) -> Tiles:
        return Tiles(self.rows, None if self.query.key_only is None else self.shares)


class WorkItem(NamedTuple):
    """Describes one iteration of a block's persistent loop: an `Item` and its KV tiles."""

    item: Item
    step: Array  # how many tiles this block has already processed
    counts: list[Array]  # rows of each list
    tiles: list[Array]  # of each list


def _stage(step: Array) -> Array:
    return step & (SLOTS - 1)


def _prefetch_indices(lists: list[Listed], token: Array) -> None:
    """Prefetches a query's row indices into L2, so that no tile waits for them to leave HBM."""
    offset = (thread.index() & (GROUP - 1)) * 16
    for indices in (listed.indices for listed in lists if listed.indices.ndim == 2):
        tokens, longest = indices.shape
        thread.prefetch(indices, token, offset, when=(token < tokens) & (offset < longest))


def _gather(work: WorkItem, lists: list[Listed], slot: Array, smem: Shared) -> None:
    """Runs the gatherer for one item: fills a stage with each tile of each list."""

    def acquire(first: Array, tile: Array) -> Array:
        stage = _stage(first + tile)
        pl.when(first + tile >= SLOTS)(lambda: plgpu.barrier_wait(smem.drained.at[stage]))
        return stage

    def release(stage: Array) -> None:
        plgpu.barrier_arrive(smem.filled.at[stage])

    token, step = work.item.token, work.step
    for listed, count, tiles in zip(lists, work.counts, work.tiles, strict=True):
        gather(listed, token, slot, count, (0, tiles), smem.keys, partial(acquire, step), release)
        step += tiles


def _score(
    work: WorkItem,
    scale: float,
    finish: Callable[[Softmax], Array],
    replace_query: Callable[[], None],  # called after the query's last product
    smem: Shared,
) -> None:
    """Runs the scorer for one item: publishes each tile's P and rescale factors."""
    tiles = sum(work.tiles)

    def score(tile: Array, running: Softmax) -> Softmax:
        stage, rows_left, before = _stage(work.step + tile), jnp.int32(0), jnp.int32(0)
        for count, list_tiles in zip(work.counts, work.tiles, strict=True):
            rows_left = jnp.where(tile >= before, count - (tile - before) * KEY_TILE, rows_left)
            before += list_tiles

        plgpu.barrier_wait(smem.filled.at[stage])
        proxy_fence()  # here, since the gatherer's fence would wait for its next loads
        # An opaque zero keeps the compiler from holding the query's 32 descriptors in registers.
        (zero,) = thread.ptx("shr.u32 $0, $1, 31;", tile, returns=[jnp.int32])
        dots = softmax.dot_rows(smem.query.parts(zero), smem.keys.parts(stage))
        pl.when(tile == tiles - 1)(replace_query)
        logits = softmax.to_logits(dots, rows_left, scale)
        running, rescale, probs = running.add(logits)
        if smem.keys.key_only is not None:
            sync_group()  # every warp's product has read the channels that P overwrites
        smem.shares[stage] = probs
        softmax.publish(smem.decays, stage, rescale)
        last = pl.when(tile == tiles - 1)
        last(lambda: softmax.publish(smem.inverse_totals, stage, finish(running)))
        plgpu.barrier_arrive(smem.scored.at[stage])
        return running

    lax.fori_loop(0, tiles, score, Softmax.empty())


def _mix(work: WorkItem, rope: Rope | None, out: Ref, smem: Shared) -> None:
    """Runs a mixer for one item: accumulates its half of O, then normalises and stores it."""
    tiles, mixer, half = sum(work.tiles), lax.axis_index("group"), smem.rows.shape[-1]
    parts = [pl.ds(start, min(half, WIDEST)) for start in range(0, half, WIDEST)]
    rotate = result_rotator(rope, work.item.token, when=mixer == MIXERS - 1)

    def scaled(acc: list[Array], factors: Ref, stage: Array) -> list[Array]:
        per_head = softmax.per_head(lambda head: thread.read(factors, stage, head))
        return [softmax.scale_heads(part, per_head) for part in acc]

    def add(tile: Array, acc: list[Array]) -> list[Array]:
        stage = _stage(work.step + tile)

        def multiply(sums: list[Ref]) -> None:
            for total, part in zip(sums, parts, strict=True):
                plgpu.wgmma(total, smem.shares.at[stage], smem.rows.at[stage, mixer, :, part])

        plgpu.barrier_wait(smem.scored.at[stage])
        proxy_fence()  # here, since the mixers have more time to spare than the scorer
        acc = pl.run_state(multiply)([plgpu.ACC.init(x) for x in scaled(acc, smem.decays, stage)])
        pl.when(tile < tiles - 1)(lambda: plgpu.barrier_arrive(smem.drained.at[stage]))
        return acc

    zeros = plgpu.layout_cast(jnp.zeros((HEADS, min(half, WIDEST)), jnp.float32), WGMMA)
    acc, stage = lax.fori_loop(0, tiles, add, [zeros] * len(parts)), _stage(work.step + tiles - 1)
    # The result is staged over the last tile's rows, once every warp has read them.
    sync_group()
    for part, result in zip(parts, scaled(acc, smem.inverse_totals, stage), strict=True):
        result = result.astype(out.dtype)
        smem.rows[stage, mixer, :, part] = rotate(result) if part is parts[-1] else result
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(smem.rows.at[stage, mixer], work.item.channels(out, mixer * half, half))
    thread.evict_first()
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    plgpu.barrier_arrive(smem.drained.at[stage])


def attend(call: Call) -> list[Array]:
    """Launches the kernel, and returns the arrays that `call.out` describes."""
    queries, slot, lists, sinks, rope, scale, out = call
    tokens, heads, width = queries.shape
    items, values = tokens * heads // HEADS, out[0].shape[2]
    grid, query = min(items, MULTIPROCESSORS), Tiles.scratch(1, width, values)

    def kernel(block: Array, *refs: Any) -> None:
        queries, slots, lists, sinks, rope, out = refs[: -len(Shared._fields)]
        smem, role = Shared(*refs[-len(Shared._fields) :]), lax.axis_index("group")

        def for_each_item(registers: int, body: Callable[[WorkItem], None]) -> None:
            more = registers > 65536 // (4 * GROUP)  # than an equal share
            plgpu.set_max_registers(registers, action="increase" if more else "decrease")

            def run(done: Array, step: Array) -> Array:
                item = Item.at(block + done * grid, heads)
                counts = [thread.read(listed.count, item.token) for listed in lists]
                tiles = [softmax.count_tiles(count) for count in counts]
                tiles[0] = jnp.maximum(tiles[0], 1)  # the result is stored through a stage
                body(WorkItem(item, step, counts, tiles))
                return step + sum(tiles)

            lax.fori_loop(0, thread.divide_up(items - block, grid), run, 0)

        def gather_rows(work: WorkItem) -> None:
            _prefetch_indices(lists, Item.at(work.item.number + grid, heads).token)
            _gather(work, lists, thread.read(slots, work.item.token), smem)

        def fetch_query(number: Array) -> None:
            @pl.when(number < items)
            def _() -> None:
                sync_group()
                for source, target in smem.query.copies(Item.at(number, heads), queries):
                    plgpu.copy_gmem_to_smem(source, target, smem.query_ready)
                    thread.evict_first()  # keeps L2 for the KV rows, which are reused

        def score(work: WorkItem) -> None:
            finish = softmax.finisher(work.item, sinks)
            rotate_query = query_rotator(rope, work.item.token, smem.query)
            plgpu.barrier_wait(smem.query_ready)
            rotate_query()
            _score(work, scale, finish, partial(fetch_query, work.item.number + grid), smem)

        @pl.when(role == GATHERER)
        def _() -> None:
            for_each_item(120, gather_rows)

        @pl.when(role == SCORER)
        def _() -> None:
            fetch_query(block)
            for_each_item(72, score)

        @pl.when(role < MIXERS)
        def _() -> None:
            for_each_item(160, lambda work: _mix(work, rope, out, smem))
            plgpu.wait_smem_to_gmem(0)

    return launch(
        "attention",
        kernel,
        *(queries, slot, lists, sinks, rope),
        grid=(grid,),
        groups=MIXERS + 2,
        approx_math=True,
        out=out,
        scratch=Shared(
            query=query,
            rows=Tiles.scratch(SLOTS, width, values).halves,
            shares=tile_buffer((SLOTS, HEADS, KEY_TILE), jnp.bfloat16),
            decays=plgpu.SMEM((SLOTS, HEADS), jnp.float32),
            inverse_totals=plgpu.SMEM((SLOTS, HEADS), jnp.float32),
            query_ready=plgpu.Barrier(num_arrivals=query.part_count),
            filled=plgpu.Barrier(num_barriers=SLOTS),
            scored=plgpu.Barrier(num_barriers=SLOTS),
            drained=plgpu.Barrier(num_arrivals=MIXERS, num_barriers=SLOTS),
        ),
    )
