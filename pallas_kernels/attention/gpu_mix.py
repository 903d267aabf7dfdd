"""The second kernel for few queries: a block adds up 64 channels of a query's tiles, in order.

That chain bounds it, so the warpgroup that mixes does nothing else. The others take turns at
fetching and weighing a tile: only the running peak passes from one to the next.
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
from pallas_kernels.hopper.collectives import fold, sync_warp
from pallas_kernels.hopper.launch import launch, tile_buffer
from pallas_kernels.hopper.thread import GROUP, Ref, Scalar

CHANNELS, LOGITS = 64, HEADS * KEY_TILE
WEIGHERS = 3
STAGES = 2 * WEIGHERS  # a stage keeps its weigher, which must see every phase of its barrier
WEIGHED = 4 + LOGITS // (2 * GROUP)  # a thread's words: two decays, two sums, and its shares


class Shared(NamedTuple):
    rows: Any  # [stage, row, channel]
    weighed: Any  # [stage, word]
    peaks: Any  # [weigher, head]
    peaked: Any
    filled: Any
    drained: Any


def store_registers(ref: Ref, at: tuple[Scalar, ...], words: list[Array]) -> None:
    """Tiles travel as they lie in a warpgroup's registers, four words to a thread at a time."""
    me = thread.index() & (GROUP - 1)
    for i in range(0, len(words), 4):
        thread.store(ref, *at, i * GROUP + 4 * me, value=thread.join(words[i : i + 4]))


def _read_registers(
    ref: Ref, at: tuple[Scalar, ...], count: int, when: Array | bool = True
) -> list[Array]:
    starts = [i * GROUP + 4 * (thread.index() & (GROUP - 1)) for i in range(0, count, 4)]
    return [word for start in starts for word in thread.read_run(ref, *at, start, n=4, when=when)]


def _peak_before(tile: Array, smem: Shared) -> Array:
    weigher = thread.divide(tile + WEIGHERS - 1, WEIGHERS)[1]
    return softmax.per_head(
        lambda head: jnp.where(tile > 0, thread.read(smem.peaks, weigher, head), NO_LOGIT)
    )


def _weigh(tile: Array, rows: Ref, words: list[Array], smem: Shared) -> None:
    stage = thread.divide(tile, STAGES)[1]
    weigher, before = (thread.divide(tile + WEIGHERS - back, WEIGHERS)[1] for back in (0, 1))
    pl.when(tile >= STAGES)(lambda: plgpu.barrier_wait(smem.drained.at[stage]))
    plgpu.copy_gmem_to_smem(rows, smem.rows.at[stage], smem.filled.at[stage])
    logits = thread.join(words, shape=(HEADS, KEY_TILE), layout=WGMMA)
    largest = logits.max(axis=1)

    pl.when(tile > 0)(lambda: plgpu.barrier_wait(smem.peaked.at[before]))
    old_peak = _peak_before(tile, smem)
    softmax.publish(smem.peaks, weigher, jnp.maximum(old_peak, largest))
    plgpu.barrier_arrive(smem.peaked.at[weigher])

    # The peak is read back, or the compiler would put all this before the next weigher's turn.
    sync_warp()
    decay, mass, shares = softmax.weigh(logits, old_peak, _peak_before(tile + 1, smem))
    words = thread.split(decay, layout=PER_HEAD) + thread.split(mass, layout=PER_HEAD)
    store_registers(smem.weighed, (stage,), words + thread.split(shares, jnp.float32, WGMMA))
    plgpu.barrier_arrive(smem.filled.at[stage])


def _mix(tiles: Array, finish: Callable[[Softmax], Array], smem: Shared) -> Array:
    def add(tile: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        stage, (total, mixed) = thread.divide(tile, STAGES)[1], sums
        plgpu.barrier_wait(smem.filled.at[stage])
        words = _read_registers(smem.weighed, (stage,), WEIGHED)
        decay, mass = (
            thread.join(words[i : i + 2], shape=(HEADS,), layout=PER_HEAD) for i in (0, 2)
        )
        shares = thread.join(words[4:], jnp.bfloat16, (HEADS, KEY_TILE), WGMMA)

        def multiply(sums: Ref) -> None:
            plgpu.wgmma(sums, shares, smem.rows.at[stage])

        mixed = pl.run_state(multiply)(plgpu.ACC.init(softmax.scale_heads(mixed, decay)))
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

        def read_logits(tile: Array) -> list[Array]:
            return _read_registers(logits, (number, tile), LOGITS // GROUP, tile < tiles)

        def weigh(tile: Array, words: list[Array]) -> list[Array]:
            following = read_logits(tile + WEIGHERS)
            _weigh(tile, rows.at[number, tile, :, channels], words, smem)
            return following

        @pl.when(role < WEIGHERS)
        def _() -> None:
            pl.loop(role, tiles, step=WEIGHERS, init_carry=read_logits(role))(weigh)

        @pl.when(role == WEIGHERS)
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
        groups=WEIGHERS + 1,
        approx_math=True,
        out=out,
        scratch=Shared(
            rows=tile_buffer((STAGES, KEY_TILE, CHANNELS), jnp.bfloat16),
            weighed=plgpu.SMEM((STAGES, WEIGHED * GROUP), jnp.float32),
            peaks=plgpu.SMEM((WEIGHERS, HEADS), jnp.float32),
            peaked=plgpu.Barrier(num_barriers=WEIGHERS),
            filled=plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
            drained=plgpu.Barrier(num_barriers=STAGES),
        ),
    )
