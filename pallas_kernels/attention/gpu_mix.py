"""The second kernel for few queries: a block adds up 64 channels of a query's tiles, in order.

That chain bounds it, so the warpgroup that mixes does nothing else. One loads the tiles, and the
others take turns at weighing them: only the running peak passes from one tile to the next.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import gpu_softmax as softmax
from pallas_kernels.attention.gpu_softmax import HEADS, PER_HEAD, WGMMA, Item, Sinks, Softmax
from pallas_kernels.attention.reference import KEY_TILE, NO_LOGIT
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import fold, proxy_fence, sync_group
from pallas_kernels.hopper.launch import launch, tile_buffer
from pallas_kernels.hopper.thread import GROUP, Ref, Scalar

CHANNELS, LOGITS = 64, HEADS * KEY_TILE
WEIGHERS = 3
STAGES = 3 * WEIGHERS  # a stage keeps its weigher, which must see every phase of its barriers
MIXER, LOADER, FIRST_WEIGHER = range(3)


class Shared(NamedTuple):
    rows: Any  # [stage, row, channel]
    registers: Any  # [stage, word]: logits, and then what the weigher makes of them
    peaks: Any  # [stage, head]
    loaded: Any
    peaked: Any
    weighed: Any
    drained: Any


def store_registers(ref: Ref, at: tuple[Scalar, ...], words: list[Array]) -> None:
    """Tiles travel as they lie in a warpgroup's registers, four words to a thread at a time."""
    me = thread.index() & (GROUP - 1)
    for i in range(0, len(words), 4):
        thread.store(ref, *at, i * GROUP + 4 * me, value=thread.join(words[i : i + 4]))


def _read_registers(ref: Ref, stage: Array, count: int) -> list[Array]:
    me = thread.index() & (GROUP - 1)
    runs = (thread.read_run(ref, stage, i * GROUP + 4 * me, n=4) for i in range(0, count, 4))
    return [word for run in runs for word in run]


def _stage(tile: Array) -> Array:
    return thread.divide(tile, STAGES)[1]


def _peak_before(tile: Array, smem: Shared) -> Array:
    def read(head: Array) -> Array:
        peak = thread.read(smem.peaks, _stage(tile + STAGES - 1), head)
        return jnp.where(tile > 0, peak, NO_LOGIT)

    return softmax.per_head(read)


def _load(tile: Array, rows: Ref, logits: Ref, smem: Shared) -> None:
    stage, whole = _stage(tile), plgpu.OOBFillMode.PROMISE_IN_BOUNDS

    @pl.when(tile >= STAGES)
    def _() -> None:
        plgpu.barrier_wait(smem.drained.at[stage])
        sync_group()

    plgpu.copy_gmem_to_smem(logits, smem.registers.at[stage], smem.loaded.at[stage], oob_mode=whole)
    plgpu.copy_gmem_to_smem(rows, smem.rows.at[stage], smem.loaded.at[stage])


def _weigh(tile: Array, smem: Shared) -> None:
    stage = _stage(tile)
    plgpu.barrier_wait(smem.loaded.at[stage])
    words = _read_registers(smem.registers, stage, LOGITS // GROUP)
    logits = thread.join(words, shape=(HEADS, KEY_TILE), layout=WGMMA)
    largest = logits.max(axis=1)

    pl.when(tile > 0)(lambda: plgpu.barrier_wait(smem.peaked.at[_stage(tile - 1)]))
    old_peak = _peak_before(tile, smem)
    peak = jnp.maximum(old_peak, largest)
    softmax.publish(smem.peaks, stage, peak)
    plgpu.barrier_arrive(smem.peaked.at[stage])

    decay, mass, shares = softmax.weigh(logits, old_peak, peak)
    words = thread.split(decay, layout=PER_HEAD) + thread.split(mass, layout=PER_HEAD)
    store_registers(smem.registers, (stage,), words + thread.split(shares, jnp.float32, WGMMA))
    proxy_fence()
    plgpu.barrier_arrive(smem.weighed.at[stage])


def _mix(tiles: Array, finish: Callable[[Softmax], Array], smem: Shared) -> Array:
    def add(tile: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        stage, (total, mixed) = _stage(tile), sums
        plgpu.barrier_wait(smem.weighed.at[stage])
        words = _read_registers(smem.registers, stage, 4 + LOGITS // (2 * GROUP))
        decay, mass = (
            thread.join(words[i : i + 2], shape=(HEADS,), layout=PER_HEAD) for i in (0, 2)
        )
        shares = thread.join(words[4:], jnp.bfloat16, (HEADS, KEY_TILE), WGMMA)

        def multiply(sums: Ref) -> None:
            plgpu.wgmma(sums, shares, smem.rows.at[stage])

        mixed = pl.run_state(multiply)(plgpu.ACC.init(softmax.scale_heads(mixed, decay)))

        @pl.when(tile + STAGES < tiles)
        def _() -> None:
            proxy_fence()
            plgpu.barrier_arrive(smem.drained.at[stage])

        return total * decay + mass, mixed

    zeros = plgpu.layout_cast(jnp.zeros((HEADS, CHANNELS), jnp.float32), WGMMA)
    total, mixed = lax.fori_loop(0, tiles, add, (Softmax.empty().total, zeros))
    return softmax.scale_heads(mixed, finish(Softmax(_peak_before(tiles, smem), total)))


def mix(
    rows: Array, logits: Array, counts: list[Array], sinks: Sinks, out: list[jax.ShapeDtypeStruct]
) -> list[Array]:
    """From widened `rows` [items, tiles, 64, values] and their `logits` [items, tiles, 64 * 64]."""
    _, heads, width = out[0].shape

    def kernel(number: Array, part: Array, *refs: Any) -> None:
        rows, logits, counts, sinks, out, *logs = refs[: -len(Shared._fields)]
        smem, role = Shared(*refs[-len(Shared._fields) :]), lax.axis_index("group")
        item = Item.at(number, heads)
        channels = pl.ds(pl.multiple_of(part * CHANNELS, CHANNELS), CHANNELS)
        tiles = fold([softmax.count_tiles(thread.read(count, item.token)) for count in counts])

        @pl.when(role == LOADER)
        def _() -> None:
            @pl.loop(0, tiles)
            def _(tile: Array) -> None:
                _load(tile, rows.at[number, tile, :, channels], logits.at[number, tile], smem)

        @pl.when(role >= FIRST_WEIGHER)
        def _() -> None:
            pl.loop(role - FIRST_WEIGHER, tiles, step=WEIGHERS)(lambda tile: _weigh(tile, smem))

        @pl.when(role == MIXER)
        def _() -> None:
            result = _mix(tiles, softmax.finisher(item, sinks, logs), smem).astype(out.dtype)
            own_heads = [item.first_head + row for row in thread.own_rows()]
            for i, pair in enumerate(thread.split(result, jnp.uint32, WGMMA)):
                column = part * CHANNELS + i // 2 * 8 + 2 * (thread.index() & 3)
                thread.store(out, item.token, own_heads[i % 2], column, value=pair)

    return launch(
        "attention_mix",
        kernel,
        *(rows, logits, counts, sinks),
        grid=(len(rows), width // CHANNELS),
        groups=FIRST_WEIGHER + WEIGHERS,
        approx_math=True,
        out=out,
        scratch=Shared(
            rows=tile_buffer((STAGES, KEY_TILE, CHANNELS), jnp.bfloat16),
            registers=plgpu.SMEM((STAGES, LOGITS), jnp.float32),
            peaks=plgpu.SMEM((STAGES, HEADS), jnp.float32),
            loaded=plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
            peaked=plgpu.Barrier(num_barriers=STAGES),
            weighed=plgpu.Barrier(num_barriers=STAGES),
            drained=plgpu.Barrier(num_barriers=STAGES),
        ),
    )
