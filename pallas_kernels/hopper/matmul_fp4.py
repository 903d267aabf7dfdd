"""Multiplies FP4 weights by FP8 activations on the FP8 tensor cores (W4A8), for `matmul`.

Each thread turns its codes into e5m2 in registers, with their scale folded in. That is exact, since
an FP4 value has one bit of mantissa, and e5m2 has the range for 27 scales in a row. As in an FP8
linear, the tensor cores sum each 128 channels, and the token's scale is then applied in float32.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.formats.weights import FP4_GROUP, TILE_IN, TILE_OUT, Tiled
from pallas_kernels.hopper import codes, thread
from pallas_kernels.hopper import matmul_formats as formats
from pallas_kernels.hopper.collectives import finish_first, fold, proxy_fence
from pallas_kernels.hopper.launch import swizzled
from pallas_kernels.hopper.matmul import MOST_TOKENS, Tiles, Work
from pallas_kernels.hopper.matmul_ring import Ring
from pallas_kernels.hopper.matmul_widening import TiledWeights
from pallas_kernels.hopper.thread import GROUP, Ref, own_rows

GROUPS = TILE_IN // FP4_GROUP  # of a tile's row, each with a scale and a `wgmma` of its own
# A scale is folded in as an offset from a base. Offsets of 0 to 26 multiply a code by 2 ** -13 to
# 2 ** 13, which keeps every e5m2 value normal.
MOST_OFFSET, UNIT_OFFSET = 26, 13
USUAL_BASE = 127 - 22  # as an E8M0 byte: it reaches the scales from 2 ** -22 to 2 ** 4
UNIT = 2.0 ** (USUAL_BASE - 127 + UNIT_OFFSET)  # of the sums
LEAST_BASE = 5  # so scales below 2 ** -122 count as zero
# The e5m2 bytes of the eight magnitudes at offset 0: 0, 0.5, 1 and 1.5; then 2, 3, 4 and 6.
LOW_MAGNITUDES, HIGH_MAGNITUDES = 0x0A080400, 0x12100E0C
EACH_BYTE = 0x01010101


class Stored(NamedTuple):
    """Holds a thread's part of one tile: eight codes of each group, in each of its two rows."""

    words: list[Array]  # by group, then by row
    exponents: list[Array]  # by row: an E8M0 byte for each group


class Fragment(NamedTuple):
    """Holds the same as `Stored`, with each exponent as an offset from its row's base."""

    words: list[Array]
    offsets: list[Array]  # by row: a byte for each group
    bases: list[Array]  # by row


class Reader(NamedTuple):
    """Loads this thread's operands from the stages."""

    work: Work
    code_words: int  # of a tile. Its scales follow

    def tile(self, slot: Array, step: int, slab: int = 0) -> Stored:
        tile = self.work.buffers[0], slot, self.work.slab + slab, step
        first = 4 * (thread.index() & (GROUP - 1))
        pieces = (thread.read_run(*tile, first + piece, n=4) for piece in (0, 4 * GROUP))
        words = [word for piece in pieces for word in piece]
        return Stored(words, [thread.read(*tile, self.code_words + row) for row in own_rows()])

    def scales(self, slot: Array, step: int, tokens: int) -> Array:
        """Returns the scales of a step's first `tokens`, laid out as their sums are."""
        staged = self.work.buffers[-1], slot, step
        firsts = (eight + 2 * (thread.index() & 3) for eight in range(0, tokens, 8))
        pairs = [thread.read_run(*staged, token, n=2) for token in firsts]
        return _as_sums([scale for pair in pairs for scale in pair * 2])


class Fp4Weights(TiledWeights):
    """Multiplies a weight that `is_w4a8`."""

    input_dtype: DTypeLike = jnp.float8_e4m3fn

    def __init__(self, weight: Tiled, token_scales: Array, *, one_tile: bool = False) -> None:
        """Takes the weight and the activations' scales, [in / 128, tokens].

        With `one_tile`, all tiles have the same tokens.
        """
        super().__init__(weight)
        self.operands, self.one_tile = (weight.words, token_scales), one_tile

    def copies(self, tiles: Tiles) -> int:
        return super().copies(tiles) + 1

    def stage_bytes(self, tiles: Tiles) -> int:
        scale_bytes = 4 * tiles.depth * max(tiles.tokens, formats.SCALE_TOKENS)
        return super().stage_bytes(tiles) + scale_bytes

    def buffers(self, tiles: Tiles, stages: int) -> Any:
        return *super().buffers(tiles, stages), formats.token_scale_buffer(tiles, stages)

    def fetch(self, work: Work, slot: Array, step: Array, full: Ref) -> None:
        super().fetch(work, slot, step, full)
        formats.fetch_token_scales(work, 0 if self.one_tile else work.token, slot, step, full)

    def multiply(self, work: Work, x: Ref, ring: Ring) -> list[Array]:
        if work.tiles.tokens >= MOST_TOKENS and work.tiles.slabs == 1:
            return [work.on_filled(functools.partial(self._many_tokens, work, x, ring))]
        return self._few_tokens(work, x, ring)

    def _few_tokens(self, work: Work, x: Ref, ring: Ring) -> list[Array]:
        """Reads each tile as it needs it, and leaves other warpgroups to hide the latency."""
        tiles, tokens, read = work.tiles, work.tiles.tokens, Reader(work, self.code_words)

        def stage(slot: Array, _step: Array, totals: list[Array]) -> list[Array]:
            totals = list(totals)
            for step, slab in itertools.product(range(tiles.depth), range(tiles.slabs)):
                stored = read.tile(slot, step, slab)
                # The scales are loaded early only where there are registers to spare.
                scales = read.scales(slot, step, tokens) if tokens <= 32 else None
                sums = _product(*_to_fragment(stored), x, slot, step, tokens)
                scales = read.scales(slot, step, tokens) if scales is None else scales
                total = totals[slab] + sums * scales
                # If this addition overlapped the next `wgmma`, both results would need registers.
                totals[slab] = finish_first(total) if tokens > 16 else total
            proxy_fence()  # keeps the next copy from overtaking the scales' loads
            return totals

        totals = ring.for_each(stage, [formats.zeros(tokens)] * tiles.slabs)
        return [total * UNIT for total in totals]

    def _many_tokens(self, work: Work, x: Ref, ring: Ring, tokens: int) -> Array:
        """Gives the bits of `_few_tokens` for the first `tokens`, reading each tile a step early.

        All loads start just before a product. During one, they would take a quarter more time.
        """
        depth, read = work.tiles.depth, Reader(work, self.code_words)

        def stage(slot: Array, await_next: Callable[[], Array], carry: Any) -> tuple[Array, Stored]:
            total, stored = carry
            for step in range(depth):
                fragment = _to_fragment(stored)
                following = (slot, step + 1) if step + 1 < depth else (await_next(), 0)
                stored = read.tile(*following)
                scales = read.scales(slot, step, tokens)
                total = finish_first(total + _product(*fragment, x, slot, step, tokens) * scales)
            proxy_fence()  # as in `_few_tokens`
            return total, stored

        def begin(slot: Array) -> tuple[Array, Stored]:
            return formats.zeros(tokens), read.tile(slot, 0)

        total, _ = ring.looking_ahead(stage, begin)
        unused = [jnp.float32(0)] * ((work.tiles.tokens - tokens) // 2)
        total = finish_first(total * UNIT)  # or the branches of `on_filled` would spill
        return _as_sums(thread.split(total, layout=formats.WGMMA) + unused)


def _to_fragment(stored: Stored) -> tuple[Fragment, Array]:
    """Turns exponents into offsets. Also says whether any is out of reach of `USUAL_BASE`."""
    offsets = [word - jnp.uint32(USUAL_BASE * EACH_BYTE) for word in stored.exponents]
    # An offset that is too large reaches 32 once it is raised, and a negative one has wrapped.
    raised = [word + jnp.uint32((31 - MOST_OFFSET) * EACH_BYTE) for word in offsets]
    out_of_reach = fold(offsets + raised, jnp.bitwise_or) & jnp.uint32(0xE0 * EACH_BYTE) != 0
    usual = Fragment(stored.words, offsets, [jnp.int32(USUAL_BASE)] * 2)
    return lax.cond(out_of_reach, lambda: _rebased(*stored), lambda: usual), out_of_reach


def _product(
    fragment: Fragment, is_rebased: Array, x: Ref, slot: Array, step: int, tokens: int
) -> Array:
    """Multiplies one tile by a step of a stage's first `tokens`, scaled as for `USUAL_BASE`."""
    sums = _on_tensor_cores(fragment, x, slot, step, tokens)

    def in_usual_units() -> Array:
        upper, lower = (codes.power_of_two(127 + base - USUAL_BASE) for base in fragment.bases)
        return sums * _as_sums([upper, upper, lower, lower] * (tokens // 8))

    return lax.cond(is_rebased, in_usual_units, lambda: sums)


def _rebased(words: list[Array], exponents: list[Array]) -> Fragment:
    """Re-expresses each row's scale exponents as offsets from a base exponent of that row's own.

    This is for scales that `USUAL_BASE` cannot reach. The base lies `MOST_OFFSET` below the row's
    largest exponent, so a group whose scale is over 2 ** 26 times smaller becomes zero. The tensor
    cores keep only 14 bits of a sum anyway.
    """
    masked, offsets, bases = list(words), [], []
    for row, word in enumerate(exponents):
        scales = [codes.byte_of(word, group) for group in range(GROUPS)]
        bases.append(base := jnp.maximum(fold(scales, jnp.maximum) - MOST_OFFSET, LEAST_BASE))
        shifted = [jnp.maximum(scale - base, 0) << 8 * group for group, scale in enumerate(scales)]
        offsets.append(jnp.uint32(fold(shifted)))
        for group, scale in enumerate(scales):
            masked[2 * group + row] *= jnp.uint32(scale >= base)
    return Fragment(masked, offsets, bases)


def _on_tensor_cores(fragment: Fragment, x: Ref, slot: Array, step: int, tokens: int) -> Array:
    """Converts each group while the one before is multiplied. Returns float32 [64, tokens].

    This is PTX because Pallas's `wgmma` clears the sums first and needs all four groups up front,
    which is a tenth slower in prefill. Making the warpgroups ping-pong on a barrier is no faster.
    """
    (_, rows, columns), operands = x.shape, (*fragment.words, *fragment.offsets)
    sums = ", ".join(f"${i}" for i in range(tokens // 2))
    *words, upper, lower, address = (f"${tokens // 2 + i}" for i in range(len(operands) + 1))
    # The high half of a matrix descriptor: the step from eight tokens to the next, and the swizzle.
    layout = (8 * columns >> 4) | 1 << 30
    code = """{ .reg .b32 a<16>, offset, low, high, picks, start;  .reg .b64 tokens;
        .reg .pred overwrite, add_to;  setp.ne.b32 overwrite, 0, 0;  setp.eq.b32 add_to, 0, 0;"""
    for group in range(GROUPS):
        weights = [f"a{4 * group + i}" for i in range(4)]
        for row, offsets in enumerate((upper, lower)):
            code += _conversion(words[2 * group + row], offsets, group, *weights[row::2])
        code += f"""
            add.u32 start, {address}, {group * FP4_GROUP >> 4};
            mov.b64 tokens, {{start, {layout}}};
            wgmma.fence.sync.aligned;
            wgmma.mma_async.sync.aligned.m64n{tokens}k32.f32.e5m2.e4m3 {{{sums}}},
                {{{", ".join(weights)}}}, tokens, {"add_to" if group else "overwrite"}, 1, 1;"""
    code += "wgmma.commit_group.sync.aligned;  wgmma.wait_group.sync.aligned 0; }"
    start = thread.shared_address(x, swizzled(x.dtype)) + slot * (rows * columns) + step * 1024
    encoded = (start & 0x3FFFF) >> 4
    return _as_sums(thread.ptx(code, *operands, encoded, returns=[jnp.float32] * (tokens // 2)))


def _conversion(word: str, offsets: str, group: int, first: str, second: str) -> str:
    """Returns PTX that looks eight codes up in a table of their scaled magnitudes, and signs them.

    0xF8 is the truth table of `a | b & c`.
    """
    return f"""
        prmt.b32 offset, {offsets}, 0, {0x4440 + group};
        mad.lo.u32 low, offset, 0x04040400, {LOW_MAGNITUDES};
        mad.lo.u32 high, offset, 0x04040404, {HIGH_MAGNITUDES};
        and.b32 picks, {word}, 0x77777777;  prmt.b32 {first}, low, high, picks;
        shr.u32 picks, picks, 16;           prmt.b32 {second}, low, high, picks;
        lop3.b32 {first}, {first}, {word}, 0x80808080, 0xF8;
        mul.lo.u32 picks, {word}, 16;
        lop3.b32 {second}, {second}, picks, 0x80808080, 0xF8;"""


def _as_sums(values: list[Array]) -> Array:
    """Joins a float32 for each of this thread's sums into an array [64, tokens]."""
    return thread.join(values, shape=(TILE_OUT, 2 * len(values)), layout=formats.WGMMA)
