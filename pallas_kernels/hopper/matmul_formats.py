"""Fetches and multiplies, for `matmul`, the formats that tensor cores read unconverted."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.formats.weights import TILE_IN, TILE_OUT, Fp8
from pallas_kernels.hopper import thread
from pallas_kernels.hopper.collectives import finish_first, from_lane, proxy_fence
from pallas_kernels.hopper.launch import tile_buffer
from pallas_kernels.hopper.matmul import Tiles, Work, fetch_weights
from pallas_kernels.hopper.matmul_ring import Ring
from pallas_kernels.hopper.thread import WARP, Ref, own_rows

WGMMA = plgpu.Layout.WGMMA
SCALE_TOKENS = 32  # the fewest activation scales that one copy can move


def channels(x: Ref, slot: Array, step: int, width: int = TILE_IN) -> Ref:
    """Returns step `step` of a stage's tokens, as the right operand [width, tokens]."""
    return x.at[slot, :, pl.ds(step * width, width)].transpose((1, 0))


def products(count: int, width: int, issue: Callable[[list[Ref]], None]) -> list[Array]:
    """Runs `issue` on `count` zeroed accumulators [64, width], and returns their values."""

    def scoped(*accumulators: Ref) -> list[Array]:
        issue(list(accumulators))
        return [accumulator[...] for accumulator in accumulators]

    return pl.run_scoped(scoped, *[plgpu.ACC((TILE_OUT, width), jnp.float32)] * count)


def token_scale_buffer(tiles: Tiles, stages: int) -> Any:
    """Describes the shared memory for the scales of FP8 activations."""
    return plgpu.SMEM((stages, tiles.depth, max(tiles.tokens, SCALE_TOKENS)), jnp.float32)


def fetch_token_scales(work: Work, first: Array | int, slot: Array, step: Array, full: Ref) -> None:
    """Copies the activations' scales, which are the last operand, into the last buffer."""
    scales, staged = work.refs[-1], work.buffers[-1]
    source = scales.at[pl.ds(step, work.tiles.depth), pl.ds(first, staged.shape[2])]
    plgpu.copy_gmem_to_smem(source, staged.at[slot], full)


class RowMajor:
    """Stages matrices [layers, rows, in], stored as integers, in the layout that `wgmma` reads."""

    input_dtype: DTypeLike
    overhangs = True  # TMA fills rows past the end with zeros
    matrices, least_height, swaps = 1, 8, False

    def __init__(self, values: Array) -> None:
        (_, self.rows, self.columns), self.stored = values.shape, values.dtype

    def stage_bytes(self, tiles: Tiles) -> int:
        return tiles.rows * tiles.depth * TILE_IN * self.stored.itemsize

    def _views(self, tiles: Tiles, stages: int) -> Any:
        """Describes the ring of weights, viewed both as stored and as `input_dtype`.

        It is padded because `wgmma` reads 64 rows whatever the height, running on into the next
        stages or past the last.
        """
        shape = stages * tiles.rows + TILE_OUT - tiles.height, tiles.depth * TILE_IN
        return plgpu.RefUnion(tile_buffer(shape, self.stored), tile_buffer(shape, self.input_dtype))

    def fetch(self, work: Work, slot: Array, step: Array, full: Ref) -> None:
        """Fetches the first operand into the first buffer, which is a union of views."""
        tiles, ref, (stored, _) = work.tiles, work.refs[0], work.buffers[0]
        count = min(tiles.rows, self.rows)
        starts = work.row, slot * tiles.rows
        rows, target = (pl.ds(pl.multiple_of(row, 8), count) for row in starts)
        columns = pl.ds(pl.multiple_of(step * TILE_IN, TILE_IN), tiles.depth * TILE_IN)
        fetch_weights(tiles, ref.at[work.layer, rows, columns], stored.at[target], full)

    def _slabs(self, work: Work, slot: Array, slab: Array, step: int, count: int = 1) -> Ref:
        first = pl.multiple_of(slot * work.tiles.rows + slab * TILE_OUT, 8)
        _, typed = work.buffers[0]
        return typed.at[pl.ds(first, count * TILE_OUT), pl.ds(step * TILE_IN, TILE_IN)]


class Bf16Weights(RowMajor):
    """Multiplies bfloat16 weights straight from shared memory."""

    input_dtype: DTypeLike = jnp.bfloat16

    def __init__(self, values: Array) -> None:
        super().__init__(values)
        self.operands = [values]

    def copies(self, tiles: Tiles) -> int:
        return 1

    def buffers(self, tiles: Tiles, stages: int) -> Any:
        return [self._views(tiles, stages)]

    def multiply(self, work: Work, x: Ref, ring: Ring) -> list[Array]:
        def issue(totals: list[Ref]) -> None:
            def stage(slot: Array, _step: Array, _carry: None) -> None:
                for step in range(work.tiles.depth):
                    for slab, total in enumerate(totals):
                        weight = self._slabs(work, slot, work.slab + slab, step)
                        plgpu.wgmma(total, weight, channels(x, slot, step))
                plgpu.wgmma_wait(0)

            ring.for_each(stage, None)

        return products(work.tiles.slabs, work.tiles.tokens, issue)


class Fp8Weights(RowMajor):
    """Multiplies on the FP8 tensor cores, applying both scales in float32 every 128 channels."""

    input_dtype: DTypeLike = jnp.float8_e4m3fn
    swaps = True

    def __init__(self, weight: Fp8, token_scales: Array) -> None:
        """Takes the weight and the activations' scales, [in / 128, tokens]."""
        super().__init__(weight.codes)
        self.operands = weight.codes, weight.scales, token_scales
        self.block_rows = weight.block[0]

    def copies(self, tiles: Tiles) -> int:
        return 2

    def stage_bytes(self, tiles: Tiles) -> int:
        return super().stage_bytes(tiles) + 4 * tiles.depth * max(tiles.tokens, SCALE_TOKENS)

    def buffers(self, tiles: Tiles, stages: int) -> Any:
        return self._views(tiles, stages), token_scale_buffer(tiles, stages)

    def fetch(self, work: Work, slot: Array, step: Array, full: Ref) -> None:
        super().fetch(work, slot, step, full)
        fetch_token_scales(work, work.token, slot, step, full)

    def _row_scales(self, work: Work) -> Callable[[Array], list[Array]]:
        """Returns a function from a step to the scales of this warpgroup's blocks of weights.

        The scales are preloaded: each lane holds those of every 32nd step.
        """
        _, scales, _ = work.refs
        (_, blocks, steps), lane, preloaded = scales.shape, thread.index() & (WARP - 1), []
        for row in range(0, work.tiles.slabs * TILE_OUT, self.block_rows):
            block = thread.divide(work.row + work.slab * TILE_OUT + row, self.block_rows)[0]
            block_row = scales, work.layer, jnp.minimum(block, blocks - 1)
            lane_steps = [jnp.minimum(start + lane, steps - 1) for start in range(0, steps, WARP)]
            preloaded.append([thread.read(*block_row, i) for i in lane_steps])

        def select(lane_scales: list[Array], step: Array) -> Array:
            scale = lane_scales[0]
            for i, later in enumerate(lane_scales[1:], 1):
                scale = jnp.where(step >= i * WARP, later, scale)
            return from_lane(scale, step)

        return lambda step: [select(lane_scales, step) for lane_scales in preloaded]

    def multiply(self, work: Work, x: Ref, ring: Ring) -> list[Array]:
        product = self._by_row if work.tiles.tokens < TILE_OUT else self._by_token
        return product(work, x, ring)

    def _by_row(self, work: Work, x: Ref, ring: Ring) -> list[Array]:
        """Multiplies with weights as the 64-row operand, for fewer than 64 tokens."""
        tiles, (_, token_scales), row_scales = work.tiles, work.buffers, self._row_scales(work)
        lane_tokens = [token + 2 * (thread.index() & 3) for token in range(0, tiles.tokens, 8)]

        def stage(slot: Array, first: Array, totals: list[Array]) -> list[Array]:
            def add(slab: int, total: Array) -> Array:
                def issue(partials: list[Ref]) -> None:
                    for step, partial in enumerate(partials):
                        weight = self._slabs(work, slot, work.slab + slab, step)
                        plgpu.wgmma(partial, weight, channels(x, slot, step))

                for step, partial in enumerate(products(tiles.depth, tiles.tokens, issue)):
                    scale, spread = row_scales(first + step)[slab * TILE_OUT // self.block_rows], []
                    for token in lane_tokens:
                        pair = thread.read_run(token_scales, slot, step, token, n=2)
                        spread += [token_scale * scale for token_scale in pair] * 2
                    total += partial * thread.join(spread, shape=partial.shape, layout=WGMMA)
                return total

            totals = [add(slab, total) for slab, total in enumerate(totals)]
            proxy_fence()  # keeps the next copy from overtaking the scales' loads
            return totals

        return ring.for_each(stage, [zeros(tiles.tokens)] * tiles.slabs)

    def _by_token(self, work: Work, x: Ref, ring: Ring) -> list[Array]:
        """Computes the sums of `_by_row` with tokens as the 64-row operand.

        A thread then holds two tokens instead of dozens, and loads only their scales. That matters
        because with many tokens the kernel is bound by shared memory.
        """
        tiles, (_, token_scales), row_scales = work.tiles, work.buffers, self._row_scales(work)
        starts, width = range(0, tiles.tokens, TILE_OUT), tiles.slabs * TILE_OUT

        def add(total: Array, slot: Array, first: Array, step: int, start: int) -> Array:
            def scaled(partial: Ref) -> Array:
                tokens = x.at[slot, pl.ds(start, TILE_OUT), pl.ds(step * TILE_IN, TILE_IN)]
                weight = self._slabs(work, slot, work.slab, step, tiles.slabs)
                plgpu.wgmma(partial, tokens, weight.transpose((1, 0)))
                pair = [thread.read(token_scales, slot, step, start + row) for row in own_rows()]
                scales, spread = row_scales(first + step), []
                for scale in scales:
                    upper, lower = (token_scale * scale for token_scale in pair)
                    spread += [upper, upper, lower, lower] * (width // 8 // len(scales))
                if (step, start) == (tiles.depth - 1, starts[-1]):
                    proxy_fence()  # as in `_by_row`, but overlapped with the `wgmma`
                return total + partial[...] * thread.join(spread, shape=total.shape, layout=WGMMA)

            # If this addition overlapped the next `wgmma`, both results would need registers.
            return finish_first(pl.run_scoped(scaled, plgpu.ACC((TILE_OUT, width), jnp.float32)))

        def stage(slot: Array, first: Array, totals: list[Array]) -> list[Array]:
            for step in range(tiles.depth):
                slabs = zip(totals, starts, strict=True)
                totals = [add(total, slot, first, step, start) for total, start in slabs]
            return totals

        return ring.for_each(stage, [zeros(width)] * len(starts))


def zeros(width: int) -> Array:
    """Returns a zeroed accumulator [64, width], laid out as the result of a `wgmma`."""
    return plgpu.layout_cast(jnp.zeros((TILE_OUT, width), jnp.float32), WGMMA)
