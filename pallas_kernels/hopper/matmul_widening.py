"""Multiplies, for `matmul`, the formats that each thread widens to bfloat16 in registers."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.formats.weights import TILE_IN, TILE_OUT, Fp8, Tiled
from pallas_kernels.hopper import codes, mma, thread
from pallas_kernels.hopper.collectives import proxy_fence
from pallas_kernels.hopper.launch import tile_buffer
from pallas_kernels.hopper.matmul import Tiles, Work, fetch_weights
from pallas_kernels.hopper.matmul_formats import WGMMA, RowMajor, channels, products
from pallas_kernels.hopper.matmul_ring import Ring
from pallas_kernels.hopper.thread import GROUP, Ref, own_rows

HEADROOM = 32  # weights are multiplied as 2 ** -32 of their value, so that scales stay finite
FINE_BLOCK = 32
BY_WARP = 16  # up to this many tokens, `mma` is faster than `wgmma`, and gives the same bits

Words = list[Array]
TilePlace = tuple[Array, Array, int]  # a stage's slot, a slab of its rows, a step of its columns


def _bf16_pair(scale: Array) -> Array:
    """Returns a word that holds `scale` twice in bfloat16."""
    return thread.split(codes.to_bf16(thread.join([scale, scale])), jnp.uint32)[0]


def _from_fp8(words: Words, scales: Words, power_scales: bool = True) -> Words:
    """Widens FP8 words to bfloat16 pairs. Each float32 scale covers an equal run of the words."""
    pairs, run, lift = [], len(words) // len(scales), 2.0 ** (codes.FP8_SHORTFALL - HEADROOM)
    for i, bits in enumerate(scales):
        scale = lax.bitcast_convert_type(bits, jnp.float32) * lift
        terms = [scale] if power_scales else [scale, scale - codes.round_bf16(scale)]
        factors = [_bf16_pair(term) for term in terms]
        for word in words[i * run : (i + 1) * run]:
            pairs += codes.widen_fp8(word, *factors)
    return pairs


def _from_fp4(words: Words, scales: Words, side: int) -> Words:
    rows = [codes.power_scale_pairs(row, side, codes.FP4_SHORTFALL - HEADROOM) for row in scales]
    factors = [row[group] for group in range(2) for row in rows]
    return [pair for both in zip(words, factors, strict=True) for pair in codes.widen_fp4(*both)]


def _from_nvfp4(words: Words, scales: Words) -> Words:
    """Widens NVFP4 codes times their e4m3 scales, exactly. The row's scale is left for the sum."""
    pairs, rows = [], [codes.fp8_scale_pairs(row, codes.FP4_SHORTFALL - HEADROOM) for row in scales]
    for word, (group, factors) in zip(words, itertools.product(range(2), rows), strict=True):
        pairs += codes.widen_fp4(word, *factors[2 * group : 2 * group + 2])
    return pairs


class _Widened(ABC):
    """Holds the main loop of the widened formats, which supply `_load` and `_widen`."""

    @abstractmethod
    def _load(self, buffers: Any, tile: TilePlace, side: int) -> tuple[Words, Words]:
        """Loads this thread's codes and scales for one half of a tile's columns."""

    @abstractmethod
    def _widen(self, words: Words, scales: Words, side: int) -> Words:
        """Widens the result of `_load` to 16 pairs of bfloat16, by column and then by row."""

    def _sums(self, work: Work, x: Ref, ring: Ring) -> list[Array]:
        """Returns this warpgroup's slabs of the product, without undoing `HEADROOM`."""
        if (tokens := work.tiles.tokens) > BY_WARP:
            return self._sums_by_group(work, x, ring)
        totals = work.on_filled(functools.partial(self._sums_by_warp, work, x, ring))
        return [thread.join(regs, shape=(TILE_OUT, tokens), layout=WGMMA) for regs in totals]

    def _sums_by_warp(self, work: Work, x: Ref, ring: Ring, tokens: int) -> list[Words]:
        """Multiplies the first `tokens` by `mma`. Returns this thread's registers of each slab."""
        tiles = work.tiles

        def add(total: Words, tile: TilePlace, side: int, inputs: list[Words]) -> Words:
            pairs = self._widen(*self._load(work.buffers, tile, side), side)
            return mma.add_products(total, pairs, inputs)

        def stage(slot: Array, _step: Array, totals: list[Words]) -> list[Words]:
            for step, side in itertools.product(range(tiles.depth), range(2)):
                inputs = mma.load_tokens(x, slot, tokens, (2 * step + side) * TILE_IN // 2)
                totals = [
                    add(total, (slot, work.slab + slab, step), side, inputs)
                    for slab, total in enumerate(totals)
                ]
            proxy_fence()  # keeps the next copy from overtaking these loads
            return totals

        return ring.for_each(stage, [[jnp.float32(0)] * (tiles.tokens // 2)] * tiles.slabs)

    def _sums_by_group(self, work: Work, x: Ref, ring: Ring) -> list[Array]:
        """Multiplies by `wgmma`, widening each half tile while the one before is multiplied."""
        tiles = work.tiles
        halves = list(itertools.product(range(tiles.depth), range(2), range(tiles.slabs)))
        # Alone on its multiprocessor, a block must prefetch to hide its loads' latency.
        lookahead = tiles.blocks == 1

        def issue(totals: list[Ref]) -> None:
            def stage(slot: Array, _step: Array, _carry: None) -> None:
                @functools.cache
                def load(step: int, side: int, slab: int) -> tuple[Words, Words]:
                    return self._load(work.buffers, (slot, work.slab + slab, step), side)

                for i, (step, side, slab) in enumerate(halves):
                    loaded, *_ = (load(*half) for half in halves[i : i + 1 + lookahead])
                    pairs = self._widen(*loaded, side)
                    weight = thread.join(pairs, jnp.bfloat16, (TILE_OUT, TILE_IN // 2), WGMMA)
                    tokens = channels(x, slot, 2 * step + side, TILE_IN // 2)
                    plgpu.wgmma(totals[slab], weight, tokens)
                    plgpu.wgmma_wait(1)  # frees the registers of the previous operand
                plgpu.wgmma_wait(0)

            ring.for_each(stage, None)

        return products(tiles.slabs, tiles.tokens, issue)


class TiledWeights(_Widened):
    """Multiplies a `Tiled` weight, in FP4, NVFP4, FP8 or bfloat16, by bfloat16 tokens."""

    input_dtype: DTypeLike = jnp.bfloat16
    overhangs, least_height, swaps = False, TILE_OUT, False

    def __init__(self, weight: Tiled) -> None:
        self.operands, self.weight = (weight.words, weight.row_scales), weight
        _, self.matrices, self.rows, self.columns = weight.shape
        self.tile_words = weight.words.shape[-1]
        self.code_words = TILE_OUT * TILE_IN * weight.bits // 32

    @staticmethod
    def takes(weight: Any) -> bool:
        """Says whether the kernel supports this weight's type, shape and scale blocks."""
        if not isinstance(weight, Tiled):
            return False
        (rows, columns), (down, across) = weight.matrix_shape, weight.block
        group, half = weight.input_group, TILE_IN // 2
        whole = rows % TILE_OUT == 0 and columns % max(group or 0, half) == 0 and columns > half
        # A warp's 16 rows must share their scales, and so must each 32 columns.
        return whole and group in (None, 32, 64, 128) and down >= 16 and across >= 32

    def copies(self, tiles: Tiles) -> int:
        return tiles.rows // TILE_OUT

    def stage_bytes(self, tiles: Tiles) -> int:
        return tiles.rows // TILE_OUT * tiles.depth * self.tile_words * 4

    def buffers(self, tiles: Tiles, stages: int) -> Any:
        shape = stages, tiles.rows // TILE_OUT, tiles.depth, self.tile_words
        return [plgpu.SMEM(shape, jnp.uint32)]

    def fetch(self, work: Work, slot: Array, step: Array, full: Ref) -> None:
        tiles, words, first = work.tiles, work.refs[0], thread.divide(work.row, TILE_OUT)[0]
        in_bounds = plgpu.OOBFillMode.PROMISE_IN_BOUNDS
        for slab in range(tiles.rows // TILE_OUT):
            source = words.at[work.layer, work.matrix, first + slab, pl.ds(step, tiles.depth)]
            fetch_weights(tiles, source, work.buffers[0].at[slot, slab], full, oob_mode=in_bounds)

    def _load(self, buffers: Any, tile: TilePlace, side: int) -> tuple[Words, Words]:
        (staged,), half = buffers, self.code_words // 2
        lane = thread.divide(thread.index(), GROUP)[1]
        pieces = range(side * half, (side + 1) * half, 4 * GROUP)
        words = [w for at in pieces for w in thread.read_run(staged, *tile, at + 4 * lane, n=4)]
        offsets = self._scale_offsets(side)
        return words, [thread.read(staged, *tile, self.code_words + offset) for offset in offsets]

    def _scale_offsets(self, side: int) -> Sequence[Array | int]:
        """Returns which of a tile's scale words this thread needs.

        FP4 has a word for each of the thread's rows, and FP8 one for each block that it touches.
        """
        if self.weight.bits == 4:
            is_nvfp4 = self.weight.row_scales is not None
            return [2 * row + side for row in own_rows()] if is_nvfp4 else own_rows()
        if self.weight.bits == 16:
            return []
        down, across = self.weight.block
        row = thread.divide(own_rows()[0], down)[0] if down < TILE_OUT else 0
        columns = range(side * TILE_IN // 2, (side + 1) * TILE_IN // 2, across)
        return [row * (TILE_IN // across) + column // across for column in columns]

    def _widen(self, words: Words, scales: Words, side: int) -> Words:
        pairs = words
        if self.weight.bits == 8:
            pairs = _from_fp8(words, scales, self.weight.power_scales)
        elif self.weight.row_scales is not None:
            pairs = _from_nvfp4(words, scales)
        elif self.weight.bits == 4:
            pairs = _from_fp4(words, scales, side)
        # Stored by (group, row, pair); `wgmma` wants (group, pair, row).
        return [pairs[8 * g + 4 * r + p] for g in range(2) for p in range(4) for r in range(2)]

    def multiply(self, work: Work, x: Ref, ring: Ring) -> list[Array]:
        tiles, (_, row_scales) = work.tiles, work.refs

        def rescale(slab: int) -> Array | float:
            if row_scales is None:
                return 2.0**HEADROOM
            rows = [work.row + (work.slab + slab) * TILE_OUT + row for row in own_rows()]
            upper, lower = (thread.read(row_scales, work.layer, work.matrix, row) for row in rows)
            spread = [upper, upper, lower, lower] * (tiles.tokens // 8)
            return thread.join(spread, shape=(TILE_OUT, tiles.tokens), layout=WGMMA) * 2.0**HEADROOM

        factors = [rescale(slab) for slab in range(tiles.slabs)]  # early, to hide the loads
        totals = self._sums(work, x, ring)
        if self.weight.bits == 16:
            return totals
        return [total * factor for total, factor in zip(totals, factors, strict=True)]


class FineFp8Weights(RowMajor, _Widened):
    """Multiplies row-major FP8 with a power-of-two scale for each 32 x 32 block.

    Such a weight widens exactly. Of a step's 128 columns, each thread takes the 32 of one block, in
    whole 16-byte loads. `wgmma` gives threads columns in pairs, so the inputs' columns must be
    permuted to match, by `permuted_column`.
    """

    input_dtype: DTypeLike = jnp.bfloat16
    least_height = TILE_OUT
    STAGED_SCALES = 16  # per row of blocks: the deepest stage's need, and the smallest copy

    def __init__(self, weight: Fp8) -> None:
        super().__init__(weight.codes)
        _, down, across = weight.scales.shape
        least = 4 * TILE_OUT // FINE_BLOCK, self.STAGED_SCALES  # no copy may exceed its source
        padding = (0, 0), (0, max(0, least[0] - down)), (0, max(0, least[1] - across))
        self.operands = weight.codes, jnp.pad(weight.scales, padding)

    @staticmethod
    def permuted_column(column: Array) -> Array:
        """Returns where the inputs hold the pair of channels that starts at this even column."""
        return (column & -TILE_IN) + ((column & 30) << 2) + ((column >> 4) & 6)

    def copies(self, tiles: Tiles) -> int:
        return 2

    def stage_bytes(self, tiles: Tiles) -> int:
        return super().stage_bytes(tiles) + 4 * self.STAGED_SCALES * tiles.rows // FINE_BLOCK

    def buffers(self, tiles: Tiles, stages: int) -> Any:
        swizzled = tile_buffer((stages * tiles.rows, tiles.depth * TILE_IN), self.stored)
        words = plgpu.SMEM((stages, tiles.rows // 8, tiles.depth, 8, TILE_IN // 4), jnp.uint32)
        scales = plgpu.SMEM((stages, tiles.rows // FINE_BLOCK, self.STAGED_SCALES), jnp.float32)
        return plgpu.RefUnion(swizzled, words), scales

    def fetch(self, work: Work, slot: Array, step: Array, full: Ref) -> None:
        (_, scales), (_, staged) = work.refs, work.buffers
        super().fetch(work, slot, step, full)
        rows = pl.ds(thread.divide(work.row, FINE_BLOCK)[0], staged.shape[1])
        columns = pl.ds(pl.multiple_of(step * (TILE_IN // FINE_BLOCK), 4), self.STAGED_SCALES)
        plgpu.copy_gmem_to_smem(scales.at[work.layer, rows, columns], staged.at[slot], full)

    def _load(self, buffers: Any, tile: TilePlace, side: int) -> tuple[Words, Words]:
        ((_, staged), scales), (slot, slab, step), tid = buffers, tile, thread.index()
        warp, row, block = (tid >> 5) & 3, (tid >> 2) & 7, tid & 3
        piece = (2 * block + side) ^ row  # as the copy swizzled it
        upper, lower = (
            thread.read_run(staged, slot, 8 * slab + 2 * warp + half, step, row, 4 * piece, n=4)
            for half in range(2)
        )
        return upper + lower, [thread.read(scales, slot, 2 * slab + (warp >> 1), 4 * step + block)]

    def _widen(self, words: Words, scales: Words, side: int) -> Words:
        pairs = _from_fp8(words, scales)
        return [pairs[8 * row + column] for column in range(8) for row in range(2)]

    def multiply(self, work: Work, x: Ref, ring: Ring) -> list[Array]:
        return [total * 2.0**HEADROOM for total in self._sums(work, x, ring)]
