"""Sparse attention over packed pages. A block serves one query and 64 heads at a time.

Four warpgroups form a pipeline over two slots of 64 rows:
- the gatherer follows the page tables, and widens rows into the layout that `wgmma` reads;
- the scorer multiplies them by the query and keeps the running softmax;
- two mixers each add up half of the output channels.

The gatherer bounds it: its loads and conversions take longer than the two products.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.gpu_gather import Listed, gather
from pallas_kernels.attention.reference import KEY_TILE, NO_LOGIT, RowList
from pallas_kernels.formats.weights import Index
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import proxy_fence, sync_group
from pallas_kernels.hopper.launch import (
    MULTIPROCESSORS,
    launch,
    like,
    scalar,
    tile_buffer,
)
from pallas_kernels.hopper.paging import Pages
from pallas_kernels.hopper.thread import GROUP, Ref

HEADS, SLOTS, MIXERS = 64, 2, 2
WIDEST = 128  # channels of one `wgmma`, which must fit the registers that a block starts with
SCORER, GATHERER = MIXERS, MIXERS + 1
WGMMA = plgpu.Layout.WGMMA
PER_HEAD = WGMMA.reduce(1)
LOG2_E = math.log2(math.e)


class Shared(NamedTuple):
    query: Any  # [mixer, head, channel]
    rows: Any  # [slot, mixer, row, channel]
    shares: Any  # [slot, head, row]
    decays: Any  # [slot, head]: by which the sums so far shrink
    inverse_totals: Any  # [slot, head]
    query_ready: Any
    filled: Any
    scored: Any
    drained: Any


class Item(NamedTuple):
    number: Array
    token: Array
    first_head: Array
    counts: list[Array]
    tiles: list[Array]  # of each list


def _slot(step: Array) -> Array:
    return step & (SLOTS - 1)


def _publish(ref: Ref, row: Array, per_head: Array, first: Array | int = 0) -> None:
    for head, value in zip(thread.own_rows(), thread.split(per_head, layout=PER_HEAD), strict=True):
        thread.store(ref, row, first + head, value=value, when=thread.index() & 3 == 0)


def _per_head(read: Callable[[Array], Array]) -> Array:
    return thread.join([read(head) for head in thread.own_rows()], shape=(HEADS,), layout=PER_HEAD)


def _gather(item: Item, lists: list[Listed], request: Array, smem: Shared, step: Array) -> None:
    def acquire(first: Array, tile: Array) -> Array:
        slot = _slot(first + tile)
        pl.when(first + tile >= SLOTS)(lambda: plgpu.barrier_wait(smem.drained.at[slot]))
        return slot

    def release(slot: Array) -> None:
        plgpu.barrier_arrive(smem.filled.at[slot])

    for listed, count, tiles in zip(lists, item.counts, item.tiles, strict=True):
        gather(
            listed, item.token, request, count, tiles, smem.rows, partial(acquire, step), release
        )
        step += tiles


def _score(
    item: Item,
    denominator: Callable[[Array, Array], Array],  # from each head's last peak and total
    smem: Shared,
    step: Array,
    fetch_next_query: Callable[[], None],
) -> None:
    tiles, scale = sum(item.tiles), (MIXERS * smem.rows.shape[-1]) ** -0.5 * LOG2_E
    plgpu.barrier_wait(smem.query_ready)

    def score(tile: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (peak, total), slot = state, _slot(step + tile)
        left = before = jnp.int32(0)
        for count, own_tiles in zip(item.counts, item.tiles, strict=True):
            left = jnp.where(tile >= before, count - (tile - before) * KEY_TILE, left)
            before += own_tiles

        def multiply(logits: Ref) -> Array:
            # Were this known to be zero, the query's 32 descriptors would be kept in registers.
            (zero,) = thread.ptx("shr.u32 $0, $1, 31;", tile, returns=[jnp.int32])
            for mixer in range(MIXERS):
                keys = smem.rows.at[slot, mixer].transpose((1, 0))
                plgpu.wgmma(logits, smem.query.at[zero + mixer], keys)
            return logits[...]

        plgpu.barrier_wait(smem.filled.at[slot])
        proxy_fence()  # here, since the gatherer's fence would wait for its next loads
        logits = pl.run_scoped(multiply, plgpu.ACC((HEADS, KEY_TILE), jnp.float32))
        pl.when(tile == tiles - 1)(fetch_next_query)
        row = plgpu.broadcasted_iota(jnp.int32, logits.shape, 1, layout=WGMMA)
        logits = jnp.where(row < left, logits * scale, -jnp.inf)
        new_peak = jnp.maximum(peak, logits.max(axis=1))
        decay = jnp.exp2(peak - new_peak)
        shares = jnp.exp2(logits - lax.broadcast_in_dim(new_peak, logits.shape, [0]))
        total = total * decay + shares.sum(axis=1)
        smem.shares[slot] = shares.astype(jnp.bfloat16)
        _publish(smem.decays, slot, decay)

        @pl.when(tile == tiles - 1)
        def _() -> None:
            _publish(smem.inverse_totals, slot, 1 / denominator(new_peak, total))

        proxy_fence()
        plgpu.barrier_arrive(smem.scored.at[slot])
        return new_peak, total

    zeros = _per_head(lambda _: jnp.float32(0))
    lax.fori_loop(0, tiles, score, (zeros + NO_LOGIT, zeros))


def _mix(item: Item, out: Ref, smem: Shared, step: Array) -> None:
    tiles, mixer, half = sum(item.tiles), lax.axis_index("group"), smem.rows.shape[-1]

    parts = [pl.ds(start, min(half, WIDEST)) for start in range(0, half, WIDEST)]

    def scaled(mixed: list[Array], factors: Ref, slot: Array) -> list[Array]:
        factor = _per_head(lambda head: thread.read(factors, slot, head))
        return [part * lax.broadcast_in_dim(factor, part.shape, [0]) for part in mixed]

    def add(tile: Array, mixed: list[Array]) -> list[Array]:
        slot = _slot(step + tile)

        def multiply(sums: list[Ref]) -> None:
            for total, part in zip(sums, parts, strict=True):
                plgpu.wgmma(total, smem.shares.at[slot], smem.rows.at[slot, mixer, :, part])

        plgpu.barrier_wait(smem.scored.at[slot])
        mixed = pl.run_state(multiply)(
            [plgpu.ACC.init(x) for x in scaled(mixed, smem.decays, slot)]
        )
        pl.when(tile < tiles - 1)(lambda: plgpu.barrier_arrive(smem.drained.at[slot]))
        return mixed

    zeros = plgpu.layout_cast(jnp.zeros((HEADS, min(half, WIDEST)), jnp.float32), WGMMA)
    mixed, slot = lax.fori_loop(0, tiles, add, [zeros] * len(parts)), _slot(step + tiles - 1)
    # The last rows make way for the result, once every warp has read them.
    sync_group()
    for part, result in zip(parts, scaled(mixed, smem.inverse_totals, slot), strict=True):
        smem.rows[slot, mixer, :, part] = result.astype(out.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(smem.rows.at[slot, mixer], _part(out, item, mixer, half))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    plgpu.barrier_arrive(smem.drained.at[slot])


def _part(ref: Ref, item: Item, mixer: Array | int, half: int) -> Ref:
    heads = pl.ds(pl.multiple_of(item.first_head, HEADS), HEADS)
    return ref.at[item.token, heads, pl.ds(mixer * half, half)]


def _add_sinks(item: Item, sinks: Ref, layer: Ref) -> Callable[[Array, Array], Array]:
    def sink(head: Array) -> Array:
        head += item.first_head
        return thread.read(sinks, thread.read(layer, 0), head, when=head < sinks.shape[1])

    logits = _per_head(sink)
    return lambda peak, total: total + jnp.exp2(logits * LOG2_E - peak)


def _store_logs(item: Item, logs: Ref, peak: Array, total: Array) -> Array:
    _publish(logs, item.token, peak / LOG2_E + jnp.log(total), item.first_head)
    return jnp.maximum(total, 1)


@jax.jit
def attention(
    queries: Array, slot: Array, lists: Sequence[RowList], sinks: Array, layer: Index
) -> Array:
    return _attend(queries, slot, lists, (sinks, scalar(layer)))[0]


@jax.jit
def attention_part(queries: Array, slot: Array, lists: Sequence[RowList]) -> tuple[Array, Array]:
    part, logs = _attend(queries, slot, lists, None)
    return part, logs


def _attend(
    queries: Array, slot: Array, lists: Sequence[RowList], sinks: tuple[Array, Array] | None
) -> list[Array]:
    """`sinks` is their stack and the layer. Without them, the denominators' logs come back too."""
    tokens, heads, width = queries.shape
    queries = jnp.pad(queries, ((0, 0), (0, -heads % HEADS), (0, 0)))
    head_tiles, half = queries.shape[1] // HEADS, width // MIXERS
    items = tokens * head_tiles
    grid = min(items, MULTIPROCESSORS)

    def kernel(block: Array, *refs: Any) -> None:
        queries, slots, lists, sinks, out, *logs = refs[: -len(Shared._fields)]
        smem, role = Shared(*refs[-len(Shared._fields) :]), lax.axis_index("group")

        def locate(number: Array) -> Item:
            token, head_tile = thread.divide(number, head_tiles)
            return Item(number, token, head_tile * HEADS, [], [])

        def for_each_item(registers: int, body: Callable[[Item, Array], None]) -> None:
            more = registers > 65536 // (4 * GROUP)  # than an equal share
            plgpu.set_max_registers(registers, action="increase" if more else "decrease")

            def run(turn: Array, step: Array) -> Array:
                item = locate(block + turn * grid)
                counts = [thread.read(listed.count, item.token) for listed in lists]
                tiles = [thread.divide(count + KEY_TILE - 1, KEY_TILE)[0] for count in counts]
                tiles[0] = jnp.maximum(tiles[0], 1)  # the result leaves through a slot
                body(item._replace(counts=counts, tiles=tiles), step)
                return step + sum(tiles)

            lax.fori_loop(0, thread.divide(items - block + grid - 1, grid)[0], run, 0)

        def gather_rows(item: Item, step: Array) -> None:
            _gather(item, lists, thread.read(slots, item.token), smem, step)

        def fetch_query(number: Array) -> None:
            @pl.when(number < items)
            def _() -> None:
                sync_group()
                for mixer in range(MIXERS):
                    part = _part(queries, locate(number), mixer, half)
                    plgpu.copy_gmem_to_smem(part, smem.query.at[mixer], smem.query_ready)

        def score(item: Item, step: Array) -> None:
            @pl.when(item.number + grid < items)
            def _() -> None:
                for mixer in range(MIXERS):
                    plgpu.async_prefetch(_part(queries, locate(item.number + grid), mixer, half))

            denominator = _add_sinks(item, *sinks) if sinks else partial(_store_logs, item, *logs)
            _score(item, denominator, smem, step, lambda: fetch_query(item.number + grid))

        @pl.when(role == GATHERER)
        def _() -> None:
            for_each_item(120, gather_rows)

        @pl.when(role == SCORER)
        def _() -> None:
            fetch_query(block)
            for_each_item(72, score)

        @pl.when(role < MIXERS)
        def _() -> None:
            for_each_item(160, lambda item, step: _mix(item, out, smem, step))
            plgpu.wait_smem_to_gmem(0)

    listed = [
        Listed(each.rows.pool, Pages.of(each.rows), each.indices, each.count) for each in lists
    ]
    logs = [] if sinks else [like(queries.shape[:2], jnp.float32)]
    results = launch(
        "attention",
        kernel,
        *(queries, slot, listed, sinks),
        grid=(grid,),
        groups=MIXERS + 2,
        approx_math=True,
        out=[like(queries.shape, queries.dtype), *logs],
        scratch=Shared(
            query=tile_buffer((MIXERS, HEADS, half), jnp.bfloat16),
            rows=tile_buffer((SLOTS, MIXERS, KEY_TILE, half), jnp.bfloat16),
            shares=tile_buffer((SLOTS, HEADS, KEY_TILE), jnp.bfloat16),
            decays=plgpu.SMEM((SLOTS, HEADS), jnp.float32),
            inverse_totals=plgpu.SMEM((SLOTS, HEADS), jnp.float32),
            query_ready=plgpu.Barrier(num_arrivals=MIXERS),
            filled=plgpu.Barrier(num_barriers=SLOTS),
            scored=plgpu.Barrier(num_barriers=SLOTS),
            drained=plgpu.Barrier(num_arrivals=MIXERS, num_barriers=SLOTS),
        ),
    )
    return [result[:, :heads] for result in results]
