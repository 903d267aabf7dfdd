"""Accumulates O = P V for few queries. A block takes 64 channels of one `Item`, tile by tile.

That serial chain is the bottleneck, so one warpgroup does nothing else. Three softmax warpgroups
(the weighers) take tiles round-robin: each fetches a tile's rows and computes its P, and only the
running maximum passes from one to the next. For a long list P comes from `gpu_weigh`, and a single
warpgroup that only fetches replaces those three.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import gpu_softmax as softmax
from pallas_kernels.attention import gpu_weigh
from pallas_kernels.attention.gpu_gather import Call
from pallas_kernels.attention.gpu_rope import result_rotator
from pallas_kernels.attention.gpu_softmax import HEADS, PER_HEAD, WGMMA, Item, Softmax
from pallas_kernels.attention.gpu_weigh import LOGITS, WEIGHED, Weighed, read_max, read_registers
from pallas_kernels.attention.reference import KEY_TILE
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import sync_warp
from pallas_kernels.hopper.launch import launch, tile_buffer
from pallas_kernels.hopper.thread import Ref

CHANNELS, WEIGHERS = 64, 3
STAGES = 2 * WEIGHERS  # a stage keeps its weigher, which must see every phase of its barrier
FETCHED_STAGES = 8


class Shared(NamedTuple):
    """Holds a block's shared-memory buffers and barriers."""

    rows: Any  # [stage, row, channel]
    weighed: Any  # [stage, ...], in register order
    peaks: Any  # [weigher, head]: running maxima
    peaked: Any  # a weigher has published its running maximum
    filled: Any
    drained: Any


def _max_before(tile: Array, smem: Shared) -> Array:
    """Returns the running maximum over the tiles before `tile`."""
    weigher = thread.divide(tile + WEIGHERS - 1, WEIGHERS)[1]
    return softmax.per_head(partial(read_max, smem.peaks, weigher, tile > 0))


def _weigh(tile: Array, words: list[Array], smem: Shared) -> None:
    """Computes a tile's P into its stage, first handing the running maximum to the next weigher."""
    stage = thread.divide(tile, STAGES)[1]
    weigher, previous = (thread.divide(tile + WEIGHERS - back, WEIGHERS)[1] for back in (0, 1))
    logits = thread.join(words, shape=(HEADS, KEY_TILE), layout=WGMMA)
    tile_max = logits.max(axis=1)

    pl.when(tile > 0)(lambda: plgpu.barrier_wait(smem.peaked.at[previous]))
    old_max = _max_before(tile, smem)
    softmax.publish(smem.peaks, weigher, jnp.maximum(old_max, tile_max))
    plgpu.barrier_arrive(smem.peaked.at[weigher])

    # Reading the maximum back keeps the compiler from moving this work ahead of the hand-over.
    sync_warp()
    words = gpu_weigh.weigh_into_words(logits, old_max, _max_before(tile + 1, smem))
    gpu_weigh.store_registers(smem.weighed, (stage,), words)
    plgpu.barrier_arrive(smem.filled.at[stage])


def _mix(tiles: Array, smem: Shared) -> tuple[Array, Array]:
    """Returns the softmax's denominator [64] and the unnormalised output [64, 64]."""

    def add(_: Array, carried: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        stage, total, acc = carried  # a division for the stage would lengthen the chain
        plgpu.barrier_wait(smem.filled.at[stage])
        words = read_registers(smem.weighed, (stage,), WEIGHED)
        rescale, sum_p = (
            thread.join(words[i : i + 2], shape=(HEADS,), layout=PER_HEAD) for i in (0, 2)
        )
        probs = thread.join(words[4:], jnp.bfloat16, (HEADS, KEY_TILE), WGMMA)

        def multiply(sums: Ref) -> None:
            plgpu.wgmma(sums, probs, smem.rows.at[stage])

        acc = pl.run_state(multiply)(plgpu.ACC.init(softmax.scale_heads(acc, rescale)))
        plgpu.barrier_arrive(smem.drained.at[stage])
        next_stage = jnp.where(stage == smem.rows.shape[0] - 1, 0, stage + 1)
        return next_stage, total * rescale + sum_p, acc

    zeros = plgpu.layout_cast(jnp.zeros((HEADS, CHANNELS), jnp.float32), WGMMA)
    return lax.fori_loop(0, tiles, add, (jnp.int32(0), Softmax.empty().total, zeros))[1:]


def mix(rows: Array, scored: Array | Weighed, counts: list[Array], call: Call) -> list[Array]:
    """Launches the kernel on widened `rows` [items, tiles, 64, values] and their logits or P."""
    (_, heads, width), most_tiles = call.out[0].shape, rows.shape[1]
    precomputed = isinstance(scored, Weighed)
    producers, stages = (1, FETCHED_STAGES) if precomputed else (WEIGHERS, STAGES)

    def kernel(number: Array, part: Array, *refs: Any) -> None:
        rows, scored, counts, sinks, rope, out = refs[: -len(Shared._fields)]
        smem, role = Shared(*refs[-len(Shared._fields) :]), lax.axis_index("group")
        item = Item.at(number, heads)
        channels = pl.ds(pl.multiple_of(part * CHANNELS, CHANNELS), CHANNELS)
        tiles = gpu_weigh.count_all_tiles(counts, item)

        def fetch(tile: Array) -> None:
            stage = thread.divide(tile, stages)[1]
            pl.when(tile >= stages)(lambda: plgpu.barrier_wait(smem.drained.at[stage]))
            filled = smem.filled.at[stage]
            plgpu.copy_gmem_to_smem(rows.at[number, tile, :, channels], smem.rows.at[stage], filled)
            if precomputed:
                words = scored.words.at[number, tile]
                plgpu.copy_gmem_to_smem(words, smem.weighed.at[stage], filled)

        def read_logits(tile: Array) -> list[Array]:
            return read_registers(scored, (number, tile), LOGITS, tile < tiles)

        def weigh(tile: Array, words: list[Array]) -> list[Array]:
            next_logits = read_logits(tile + WEIGHERS)
            fetch(tile)
            _weigh(tile, words, smem)
            return next_logits

        def final_max() -> Array:
            if not precomputed:
                return _max_before(tiles, smem)
            last = number * most_tiles + tiles - 1
            return softmax.per_head(partial(read_max, scored.peaks, last, tiles > 0))

        @pl.when(role < producers)
        def _() -> None:
            if precomputed:
                pl.loop(0, tiles)(fetch)
            else:
                pl.loop(role, tiles, step=WEIGHERS, init_carry=read_logits(role))(weigh)

        @pl.when(role == producers)
        def _() -> None:
            finish = softmax.finisher(item, sinks)
            rotate = result_rotator(rope, item.token, part == width // CHANNELS - 1)
            total, acc = _mix(tiles, smem)
            factors = finish(Softmax(final_max(), total))
            result = rotate(softmax.scale_heads(acc, factors).astype(out.dtype))
            lane_heads = [item.first_head + row for row in thread.own_rows()]
            for i, pair in enumerate(thread.split(result, jnp.uint32, WGMMA)):
                column = part * CHANNELS + i // 2 * 8 + 2 * (thread.index() & 3)
                thread.store(out, item.token, lane_heads[i % 2], column, value=pair)

    return launch(
        "attention_mix",
        kernel,
        *(rows, scored, counts, call.sinks, call.rope),
        grid=(len(rows), width // CHANNELS),
        groups=producers + 1,
        approx_math=True,
        out=call.out,
        scratch=Shared(
            rows=tile_buffer((stages, KEY_TILE, CHANNELS), jnp.bfloat16),
            weighed=plgpu.SMEM((stages, *gpu_weigh.register_shape(WEIGHED)), jnp.float32),
            peaks=plgpu.SMEM((WEIGHERS, HEADS), jnp.float32),
            peaked=plgpu.Barrier(num_barriers=WEIGHERS),
            filled=plgpu.Barrier(num_arrivals=2, num_barriers=stages),
            drained=plgpu.Barrier(num_barriers=stages),
        ),
    )
