"""How `matmul` fetches and multiplies each weight format."""

import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.formats.weights import FP8_BLOCK, TILE_IN, TILE_OUT, Tiled
from pallas_kernels.hopper import codes, thread
from pallas_kernels.hopper.collectives import proxy_fence, sync_group
from pallas_kernels.hopper.launch import tile_buffer
from pallas_kernels.hopper.matmul import ForEachStage, Tiles, Work
from pallas_kernels.hopper.thread import GROUP, Ref, own_rows

WGMMA = plgpu.Layout.WGMMA
SCALE_TOKENS = 32  # the fewest activation scales that one copy can move


def _own_slab(tiles: Tiles, slab: int) -> Array:
    return lax.axis_index("group") * tiles.slabs + slab


def _channels(x: Ref, slot: Array, step: int, width: int = TILE_IN) -> Ref:
    """Step `step` of a stage's tokens, as the right operand [width, tokens]."""
    return x.at[slot, :, pl.ds(step * width, width)].transpose((1, 0))


def _products(count: int, tiles: Tiles, issue: Callable[[list[Ref]], None]) -> list[Array]:
    """What `issue` adds to `count` fresh accumulators."""

    def scoped(*accumulators: Ref) -> list[Array]:
        issue(list(accumulators))
        return [accumulator[...] for accumulator in accumulators]

    return pl.run_scoped(scoped, *[plgpu.ACC((TILE_OUT, tiles.tokens), jnp.float32)] * count)


class _RowMajor:
    """Matrices [layers, rows, in] held as integers, which `wgmma` reads from shared memory."""

    input_dtype: DTypeLike

    def __init__(self, values: Array, matrices: int) -> None:
        self.matrices, self.columns = matrices, values.shape[2]
        self.stride = self.rows = values.shape[1] // matrices
        self.stack_rows, self.stored = values.shape[1], values.dtype

    def stage_bytes(self, tiles: Tiles) -> int:
        return tiles.rows * tiles.depth * TILE_IN * self.stored.itemsize

    def _views(self, tiles: Tiles, stages: int) -> Any:
        shape = stages, tiles.rows, tiles.depth * TILE_IN
        return plgpu.RefUnion(tile_buffer(shape, self.stored), tile_buffer(shape, self.input_dtype))

    def _fetch_rows(
        self, tiles: Tiles, ref: Ref, views: Any, work: Work, slot: Array, step: Array, full: Ref
    ) -> None:
        count = min(tiles.rows, self.stack_rows)
        rows = pl.ds(pl.multiple_of(work.matrix * self.stride + work.row, 8), count)
        columns = pl.ds(pl.multiple_of(step * TILE_IN, TILE_IN), tiles.depth * TILE_IN)
        stored, _ = views
        plgpu.copy_gmem_to_smem(ref.at[work.layer, rows, columns], stored.at[slot, :count], full)

    def _slab(self, tiles: Tiles, views: Any, slot: Array, slab: int, step: int) -> Ref:
        rows = pl.ds(pl.multiple_of(_own_slab(tiles, slab) * TILE_OUT, TILE_OUT), TILE_OUT)
        _, typed = views
        return typed.at[slot, rows, pl.ds(step * TILE_IN, TILE_IN)]


class Bf16Weights(_RowMajor):
    """With `rows`, only that many rows of each matrix are wanted."""

    input_dtype: DTypeLike = jnp.bfloat16

    def __init__(self, values: Array, matrices: int = 1, rows: int | None = None) -> None:
        super().__init__(values, matrices)
        self.operands, self.rows = values, rows or self.rows

    def copies(self, tiles: Tiles) -> int:
        return 1

    def buffers(self, tiles: Tiles, stages: int) -> Any:
        return self._views(tiles, stages)

    def fetch(
        self, tiles: Tiles, refs: Any, buffers: Any, work: Work, slot: Array, step: Array, full: Ref
    ) -> None:
        self._fetch_rows(tiles, refs, buffers, work, slot, step, full)

    def multiply(
        self, tiles: Tiles, refs: Any, buffers: Any, work: Work, x: Ref, for_each: ForEachStage
    ) -> list[Array]:
        def issue(totals: list[Ref]) -> None:
            def stage(slot: Array, _step: Array, _carry: None) -> None:
                for step in range(tiles.depth):
                    for slab, total in enumerate(totals):
                        weight = self._slab(tiles, buffers, slot, slab, step)
                        plgpu.wgmma(total, weight, _channels(x, slot, step))
                plgpu.wgmma_wait(0)

            for_each(stage, None)

        return _products(tiles.slabs, tiles, issue)


class Fp8Weights(_RowMajor):
    """FP8 tensor cores sum each 128 channels; both scales are then applied in float32."""

    input_dtype: DTypeLike = jnp.float8_e4m3fn

    def __init__(self, values: Array, scales: Array, token_scales: Array) -> None:
        """`scales` is [layers, rows / 128, in / 128] and `token_scales` [in / 128, tokens]."""
        super().__init__(values, 1)
        self.operands = values, scales, token_scales

    def copies(self, tiles: Tiles) -> int:
        return 2

    def stage_bytes(self, tiles: Tiles) -> int:
        return super().stage_bytes(tiles) + 4 * tiles.depth * max(tiles.tokens, SCALE_TOKENS)

    def buffers(self, tiles: Tiles, stages: int) -> Any:
        return (
            self._views(tiles, stages),
            plgpu.SMEM((stages, tiles.depth, max(tiles.tokens, SCALE_TOKENS)), jnp.float32),
            plgpu.SMEM(
                (tiles.consumers, -(-self.columns // TILE_IN // GROUP) * GROUP), jnp.float32
            ),
        )

    def fetch(
        self, tiles: Tiles, refs: Any, buffers: Any, work: Work, slot: Array, step: Array, full: Ref
    ) -> None:
        (values, _, token_scales), (views, staged, _) = refs, buffers
        self._fetch_rows(tiles, values, views, work, slot, step, full)
        wanted = token_scales.at[pl.ds(step, tiles.depth), pl.ds(work.token, staged.shape[2])]
        plgpu.copy_gmem_to_smem(wanted, staged.at[slot], full)

    def multiply(
        self, tiles: Tiles, refs: Any, buffers: Any, work: Work, x: Ref, for_each: ForEachStage
    ) -> list[Array]:
        (_, scales, _), (views, token_scales, row_scales) = refs, buffers
        group, lane = thread.divide(thread.index(), GROUP)
        # A warpgroup's slabs lie in one 128-row block, so they share their scales.
        block = thread.divide(work.row + _own_slab(tiles, 0) * TILE_OUT, FP8_BLOCK)[0]
        for start in range(0, scales.shape[2], GROUP):
            at = start + lane
            scale = thread.read(scales, work.layer, block, at, when=at < scales.shape[2])
            thread.store(row_scales, group, at, value=scale)
        sync_group()

        def scaled(partial: Array, slot: Array, first: Array, step: int) -> Array:
            row_scale, spread = thread.read(row_scales, group, first + step), []
            for token in range(0, tiles.tokens, 8):
                pair = thread.read_run(token_scales, slot, step, token + 2 * (lane & 3), n=2)
                spread += [scale * row_scale for scale in pair] * 2
            return partial * thread.join(spread, shape=partial.shape, layout=WGMMA)

        def stage(slot: Array, first: Array, totals: list[Array]) -> list[Array]:
            def add(slab: int, total: Array) -> Array:
                def issue(partials: list[Ref]) -> None:
                    for step, partial in enumerate(partials):
                        weight = self._slab(tiles, views, slot, slab, step)
                        plgpu.wgmma(partial, weight, _channels(x, slot, step))

                for step, partial in enumerate(_products(tiles.depth, tiles, issue)):
                    total += scaled(partial, slot, first, step)
                return total

            totals = [add(slab, total) for slab, total in enumerate(totals)]
            proxy_fence()  # or the next copy can overtake the loads of the scales
            return totals

        zeros = plgpu.layout_cast(jnp.zeros((TILE_OUT, tiles.tokens), jnp.float32), WGMMA)
        return for_each(stage, [zeros] * tiles.slabs)


class TiledWeights:
    """Each thread widens its own part of a tile to bfloat16 in registers."""

    input_dtype: DTypeLike = jnp.bfloat16
    HEADROOM = 32  # weights are multiplied as 2 ** -32 of their value, so that scales stay finite

    def __init__(self, weight: Tiled) -> None:
        self.operands, self.bits = weight.words, weight.bits
        _, self.matrices, self.rows, self.columns = weight.shape
        self.tile_words = weight.words.shape[-1]

    def copies(self, tiles: Tiles) -> int:
        return tiles.rows // TILE_OUT

    def stage_bytes(self, tiles: Tiles) -> int:
        return self.copies(tiles) * tiles.depth * self.tile_words * 4

    def buffers(self, tiles: Tiles, stages: int) -> Any:
        return plgpu.SMEM((stages, self.copies(tiles), tiles.depth, self.tile_words), jnp.uint32)

    def fetch(
        self, tiles: Tiles, refs: Any, buffers: Any, work: Work, slot: Array, step: Array, full: Ref
    ) -> None:
        first = thread.divide(work.row, TILE_OUT)[0]
        for slab in range(self.copies(tiles)):
            plgpu.copy_gmem_to_smem(
                refs.at[work.layer, work.matrix, first + slab, pl.ds(step, tiles.depth)],
                buffers.at[slot, slab],
                full,
                oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
            )

    def _widen(self, buffers: Ref, tile: tuple[Array | int, ...], side: int) -> Array:
        """One half of a tile's columns as the left operand [64, 64]."""
        lane = thread.divide(thread.index(), GROUP)[1]
        half = TILE_OUT * TILE_IN * self.bits // 64  # in words
        pairs = words = [
            word
            for piece in range(side * half, (side + 1) * half, 4 * GROUP)
            for word in thread.read_run(buffers, *tile, piece + 4 * lane, n=4)
        ]
        if self.bits == 4:
            scales = [thread.read(buffers, *tile, 2 * half + row) for row in own_rows()]
            bias, pairs = codes.FP4_SHORTFALL - self.HEADROOM, []
            for i, word in enumerate(words):
                exponent = codes.byte_of(scales[i % 2], 2 * side + i // 2) + bias
                pairs += codes.widen_fp4(word, codes.bf16_power_pair(exponent))
        elif self.bits == 8:
            scale = lax.bitcast_convert_type(thread.read(buffers, *tile, 2 * half), jnp.float32)
            scale *= 2.0 ** (codes.FP8_SHORTFALL - self.HEADROOM)
            (both,) = thread.split(codes.to_bf16(thread.join([scale, scale])), jnp.uint32)
            pairs = [pair for word in words for pair in codes.widen_fp8(word, both)]
        # Stored by (group, row, pair); `wgmma` wants (group, pair, row).
        ordered = [pairs[8 * g + 4 * r + p] for g in range(2) for p in range(4) for r in range(2)]
        return thread.join(ordered, jnp.bfloat16, (TILE_OUT, TILE_IN // 2), WGMMA)

    def multiply(
        self, tiles: Tiles, refs: Any, buffers: Any, work: Work, x: Ref, for_each: ForEachStage
    ) -> list[Array]:
        def issue(totals: list[Ref]) -> None:
            def stage(slot: Array, _step: Array, _carry: None) -> None:
                for step, side in itertools.product(range(tiles.depth), range(2)):
                    tokens = _channels(x, slot, 2 * step + side, TILE_IN // 2)
                    for slab, total in enumerate(totals):
                        tile = slot, _own_slab(tiles, slab), step
                        plgpu.wgmma(total, self._widen(buffers, tile, side), tokens)
                        plgpu.wgmma_wait(1)  # frees the registers of the operand before
                plgpu.wgmma_wait(0)

            for_each(stage, None)

        totals = _products(tiles.slabs, tiles, issue)
        return totals if self.bits == 16 else [total * 2.0**self.HEADROOM for total in totals]
