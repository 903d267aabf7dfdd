"""How `matmul` fetches and multiplies the formats that tensor cores read as they are."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.formats.weights import TILE_IN, TILE_OUT, Fp8
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import proxy_fence, sync_group
from pallas_kernels.hopper.launch import tile_buffer
from pallas_kernels.hopper.matmul import ForEachStage, Tiles, Work
from pallas_kernels.hopper.thread import GROUP, Ref

WGMMA = plgpu.Layout.WGMMA
SCALE_TOKENS = 32  # the fewest activation scales that one copy can move


def own_slab(tiles: Tiles, slab: int) -> Array:
    return lax.axis_index("group") * tiles.slabs + slab


def channels(x: Ref, slot: Array, step: int, width: int = TILE_IN) -> Ref:
    """Step `step` of a stage's tokens, as the right operand [width, tokens]."""
    return x.at[slot, :, pl.ds(step * width, width)].transpose((1, 0))


def products(count: int, tiles: Tiles, issue: Callable[[list[Ref]], None]) -> list[Array]:
    """What `issue` adds to `count` fresh accumulators."""

    def scoped(*accumulators: Ref) -> list[Array]:
        issue(list(accumulators))
        return [accumulator[...] for accumulator in accumulators]

    return pl.run_scoped(scoped, *[plgpu.ACC((TILE_OUT, tiles.tokens), jnp.float32)] * count)


class RowMajor:
    """Matrices [layers, rows, in] held as integers, which are staged as `wgmma` would read them."""

    input_dtype: DTypeLike
    overhangs = True  # a copy fills in zeros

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
        rows = pl.ds(pl.multiple_of(own_slab(tiles, slab) * TILE_OUT, TILE_OUT), TILE_OUT)
        _, typed = views
        return typed.at[slot, rows, pl.ds(step * TILE_IN, TILE_IN)]


class Bf16Weights(RowMajor):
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
                        plgpu.wgmma(total, weight, channels(x, slot, step))
                plgpu.wgmma_wait(0)

            for_each(stage, None)

        return products(tiles.slabs, tiles, issue)


class Fp8Weights(RowMajor):
    """FP8 tensor cores sum each 128 channels; both scales are then applied in float32."""

    input_dtype: DTypeLike = jnp.float8_e4m3fn

    def __init__(self, weight: Fp8, token_scales: Array) -> None:
        """`token_scales` is [in / 128, tokens]."""
        super().__init__(weight.codes, 1)
        self.operands, self.block_rows = (
            (weight.codes, weight.scales, token_scales),
            weight.block[0],
        )

    def _own_blocks(self, tiles: Tiles) -> int:
        """How many rows of scales a warpgroup's slabs have."""
        return -(-tiles.slabs * TILE_OUT // self.block_rows)

    def copies(self, tiles: Tiles) -> int:
        return 2

    def stage_bytes(self, tiles: Tiles) -> int:
        return super().stage_bytes(tiles) + 4 * tiles.depth * max(tiles.tokens, SCALE_TOKENS)

    def buffers(self, tiles: Tiles, stages: int) -> Any:
        scale_rows = tiles.consumers * self._own_blocks(tiles)
        return (
            self._views(tiles, stages),
            plgpu.SMEM((stages, tiles.depth, max(tiles.tokens, SCALE_TOKENS)), jnp.float32),
            plgpu.SMEM((scale_rows, -(-self.columns // TILE_IN // GROUP) * GROUP), jnp.float32),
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
        blocks = self._own_blocks(tiles)
        places = [group * blocks + i for i in range(blocks)] if blocks > 1 else [group]
        for i, place in enumerate(places):
            block = thread.divide(work.row + own_slab(tiles, i) * TILE_OUT, self.block_rows)[0]
            if -(-self.rows // tiles.rows) * tiles.rows > scales.shape[1] * self.block_rows:
                block = jnp.minimum(block, scales.shape[1] - 1)
            for start in range(0, scales.shape[2], GROUP):
                at = start + lane
                scale = thread.read(scales, work.layer, block, at, when=at < scales.shape[2])
                thread.store(row_scales, place, at, value=scale)
        sync_group()

        def scaled(partial: Array, slot: Array, first: Array, step: int, slab: int) -> Array:
            row_scale, spread = thread.read(row_scales, places[slab % blocks], first + step), []
            for token in range(0, tiles.tokens, 8):
                pair = thread.read_run(token_scales, slot, step, token + 2 * (lane & 3), n=2)
                spread += [scale * row_scale for scale in pair] * 2
            return partial * thread.join(spread, shape=partial.shape, layout=WGMMA)

        def stage(slot: Array, first: Array, totals: list[Array]) -> list[Array]:
            def add(slab: int, total: Array) -> Array:
                def issue(partials: list[Ref]) -> None:
                    for step, partial in enumerate(partials):
                        weight = self._slab(tiles, views, slot, slab, step)
                        plgpu.wgmma(partial, weight, channels(x, slot, step))

                for step, partial in enumerate(products(tiles.depth, tiles, issue)):
                    total += scaled(partial, slot, first, step, slab)
                return total

            totals = [add(slab, total) for slab, total in enumerate(totals)]
            proxy_fence()  # or the next copy can overtake the loads of the scales
            return totals

        zeros = plgpu.layout_cast(jnp.zeros((TILE_OUT, tiles.tokens), jnp.float32), WGMMA)
        return for_each(stage, [zeros] * tiles.slabs)
