"""Defines how matrices [out, in] are held on the device.

Every array has leading stack axes (layer, and for `Tiled` a group or expert). Ops take the whole
stack and an index, since a slice handed to a kernel would be copied. `expand(*index)` gives one
matrix in float32, exactly. `input_group` is how many channels share a scale when the matrix's
input is taken through FP8, or None if it is not.
"""

import math
from functools import reduce
from typing import Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from pallas_kernels.formats import numbers

Index = Array | int
Block = tuple[int, int]  # the rows and columns that share a scale

FP8_BLOCK = 128  # rows and columns that share an FP8 scale, unless a weight says otherwise
FP8_SQUARE = FP8_BLOCK, FP8_BLOCK
FP4_GROUP, NVFP4_GROUP = 32, 16  # columns of one row that share a scale


class Plain(struct.PyTreeNode):
    """Holds an unquantised matrix."""

    values: Array  # [..., out, in] float32, or uint16 holding bfloat16

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def input_group(self) -> int | None:
        return None

    def expand(self, *index: Index) -> Array:
        return numbers.widen(self.values[index])


class Fp8(struct.PyTreeNode):
    """Holds an e4m3 matrix with a scale for each block."""

    codes: Array  # [..., out, in] uint8 holding e4m3
    scales: Array  # [..., out / block rows, in / block columns] float32, both rounded up
    block: Block = struct.field(pytree_node=False, default=FP8_SQUARE)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def input_group(self) -> int | None:
        return self.block[1]

    def expand(self, *index: Index) -> Array:
        scales = _spread_blocks(self.scales[index], self.block, _matrix_shape(self.codes))
        return numbers.decode_fp8(self.codes[index]) * scales


class Split(struct.PyTreeNode):
    """Holds a short, wide float32 matrix as three bfloat16 terms, cut into slices of its columns.

    The terms add up exactly, so a kernel can feed tensor cores only as many as its inputs'
    precision calls for. Orbax checkpoints hold this memory layout.
    """

    terms: Array  # [..., slices * 3 * padded rows, in / slices] uint16 holding bfloat16
    rows: int = struct.field(pytree_node=False)
    slices: int = struct.field(pytree_node=False)

    @classmethod
    def pack(cls, matrix: Array) -> Self:
        """Splits a float32 matrix [..., out, in] into its terms."""
        *stack, rows, columns = matrix.shape
        slices = next(n for n in (16, 8, 4, 2, 1) if n == 1 or columns % (n * 256) == 0)
        rest = jnp.pad(matrix, [(0, 0)] * len(stack) + [(0, -rows % 8), (0, 0)])
        terms = []
        for _ in range(3):
            terms.append(numbers.bf16_bits(rest))
            rest -= numbers.widen(terms[-1])
        sliced = jnp.concatenate(terms, axis=-2).reshape(*stack, -1, slices, columns // slices)
        return cls(sliced.swapaxes(-2, -3).reshape(*stack, -1, columns // slices), rows, slices)

    def expand(self, *index: Index) -> Array:
        terms = numbers.widen(self.terms[index])
        high, middle, low = terms.reshape(self.slices, 3, -1, terms.shape[-1]).swapaxes(0, 1)
        return (high + (middle + low))[:, : self.rows].swapaxes(0, 1).reshape(self.rows, -1)


TILE_OUT, TILE_IN = 64, 128
# Kernels widen tiles to the weight times 2 ** -32, which must stay finite and normal in bfloat16.
LARGEST_TILE_SCALE = 2.0**33
# Where each of the four FP4 codes in half a word keeps its bits, lowest first. Three of them
# become bfloat16 with one shift and one mask.
FP4_BIT_POSITIONS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (10, 11, 13, 14))
# For W4A8, code i of a word has its magnitude in nibble i, and its sign where it will end up: at
# the top of a byte, for the last four once the word is shifted by a nibble.
W4A8_SIGN_BITS = (7, 15, 23, 31, 3, 11, 19, 27)
# While it unpacks a tile, a CPU looks a code up twice as fast as it converts it.
FP8_VALUES = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32)


class Tiled(struct.PyTreeNode):
    """Holds a matrix in 64 x 128 tiles, each in the order in which 128 threads feed `wgmma`.

    A thread holds rows (r, r + 8) and, of every eight columns, two neighbours. Its pairs run
    through the 32-column groups, then the two rows, then the group's four pairs. A tile is
    16-byte pieces, [piece, thread], and then its scales. For each row, FP4 has a word of four E8M0
    bytes and NVFP4 two words of e4m3. FP8 has a float32 for each `block`, row after row, and the
    list is repeated to keep the next tile aligned.

    FP8 tensor cores assign columns in fours, so where `is_w4a8` a thread holds four neighbours of
    every sixteen columns instead.
    """

    words: Array  # [..., out / 64, in / 128, words a tile] uint32
    bits: int = struct.field(pytree_node=False)  # 4, 8 or 16
    matrix_shape: tuple[int, int] = struct.field(pytree_node=False)
    row_scales: Array | None = None  # [..., out] float32: NVFP4 alone has this second scale
    input_group: int | None = struct.field(pytree_node=False, default=numbers.ACTIVATION_GROUP)
    # For FP8: the part of a tile that shares a scale, and whether all scales are powers of two.
    block: Block = struct.field(pytree_node=False, default=(TILE_OUT, TILE_IN))
    power_scales: bool = struct.field(pytree_node=False, default=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.words.shape[:-3], *self.matrix_shape)

    @property
    def is_w4a8(self) -> bool:
        """Says whether this is FP4 whose inputs have one scale for a whole tile's columns."""
        return self.bits == 4 and self.input_group == TILE_IN

    @classmethod
    def pack_fp4(
        cls, packed: Array, exponents: Array, input_group: int | None = numbers.ACTIVATION_GROUP
    ) -> Self:
        """Packs uint8 [..., out, in / 2], low nibble first, and E8M0 bytes [..., out, in / 32]."""
        codes = numbers.split_nibbles(packed)
        by_thread = _w4a8_words(codes) if input_group == TILE_IN else _fp4_words(codes)
        words = _fp4_tiles(by_thread, exponents, FP4_GROUP)
        return cls(words, 4, _matrix_shape(codes), input_group=input_group)

    @classmethod
    def pack_nvfp4(cls, packed: Array, scales: Array, row_scales: Array) -> Self:
        """Packs codes as for `pack_fp4`, e4m3 bytes [..., out, in / 16] and float32 [..., out]."""
        codes = numbers.split_nibbles(packed)
        words = _fp4_tiles(_fp4_words(codes), scales, NVFP4_GROUP)
        return cls(words, 4, _matrix_shape(codes), row_scales, input_group=None)

    @classmethod
    def pack_fp8(
        cls, codes: Array, scales: Array, block: Block = FP8_SQUARE, power_scales: bool = True
    ) -> Self:
        """Packs the codes and scales of an `Fp8`."""
        words, (rows, columns) = _to_pieces(numbers.to_words(_to_threads(codes))), codes.shape[-2:]
        down, across = part = math.gcd(block[0], TILE_OUT), math.gcd(block[1], TILE_IN)
        parts = -(-rows // down), -(-columns // across)
        scales = _spread_blocks(scales, (block[0] // down, block[1] // across), parts)
        scales = lax.collapse(_to_tiles(scales, TILE_IN // across, TILE_OUT // down), -2)
        scales = jnp.tile(lax.bitcast_convert_type(scales, jnp.uint32), -(-32 // scales.shape[-1]))
        words = jnp.concatenate([words, scales], axis=-1)
        return cls(words, 8, (rows, columns), None, block[1], part, power_scales)

    @classmethod
    def pack_bf16(cls, values: Array) -> Self:
        """Packs uint16 [..., out, in] that holds bfloat16 bits."""
        words = _to_pieces(numbers.to_words(_to_threads(values)))
        return cls(words, 16, _matrix_shape(values), input_group=None)

    def reordered_for_w4a8(self) -> Self:
        """Reorders a weight that `is_w4a8`, but whose words are in the other FP4 order."""
        codes, scales = self.replace(input_group=None).unpack()
        return self.replace(words=_fp4_tiles(_w4a8_words(codes), scales, FP4_GROUP))

    def unpack(self, *index: Index) -> tuple[Array, Array]:
        """Returns codes [..., out, in], one an element, and each row's scales, in whole tiles."""
        tiles = self.words[index]
        payload = TILE_OUT * TILE_IN * self.bits // 32
        words, scales = tiles[..., :payload], tiles[..., payload:]
        codes = _w4a8_codes(words) if self.is_w4a8 else _codes(words, self.bits)
        if self.bits == 8:
            down, across = TILE_OUT // self.block[0], TILE_IN // self.block[1]
            scales = scales[..., : down * across].reshape(*scales.shape[:-1], down, across)
            scales = lax.bitcast_convert_type(jnp.repeat(scales, self.block[0], -2), jnp.float32)
        else:
            across = 4 * scales.shape[-1] // TILE_OUT
            scales = numbers.from_words(scales, jnp.uint8)
            scales = scales.reshape(*scales.shape[:-1], TILE_OUT, across)
        return _from_tiles(codes), _from_tiles(scales)

    def expand(self, *index: Index) -> Array:
        codes, scales = self.unpack(*index)
        if self.bits == 16:
            matrix = numbers.widen(codes)
        elif self.bits == 8:
            matrix = jnp.asarray(FP8_VALUES)[codes] * jnp.repeat(scales, self.block[1], -1)
        elif self.row_scales is None:
            matrix = numbers.dequantize_fp4(codes, scales, FP4_GROUP)
        else:
            matrix = numbers.dequantize_nvfp4(codes, scales, NVFP4_GROUP)
        matrix = matrix[..., : self.matrix_shape[0], : self.matrix_shape[1]]
        return matrix if self.row_scales is None else matrix * self.row_scales[index][..., None]


Dense = Plain | Fp8
Grouped = Plain | Tiled


def _matrix_shape(x: Array) -> tuple[int, int]:
    return x.shape[-2], x.shape[-1]


def _spread_blocks(scales: Array, block: Block, shape: tuple[int, int]) -> Array:
    """Repeats each scale over the elements of its block, in a matrix of this shape."""
    scales = jnp.repeat(scales, block[0], axis=-2)[..., : shape[0], :]
    return numbers.spread(scales, block[1], shape[1])


def _fp4_tiles(words: Array, scales: Array, group: int) -> Array:
    """Joins each thread's words of codes to the scale bytes [..., out, in / group]."""
    scales = numbers.to_words(lax.collapse(_to_tiles(scales, TILE_IN // group), -2))
    return jnp.concatenate([_to_pieces(words), scales], axis=-1)


def _w4a8_words(codes: Array) -> Array:
    """Packs codes [..., out, in] as [..., out / 64, in / 128, 128 threads, 8 words]."""
    eights = _to_threads(codes, neighbours=4).astype(jnp.uint32)
    eights = eights.reshape(*eights.shape[:-1], -1, 8)
    signs = enumerate(W4A8_SIGN_BITS)
    placed = ((eights[..., i] & 7) << 4 * i | (eights[..., i] >> 3) << sign for i, sign in signs)
    return reduce(jnp.bitwise_or, placed)


def _fp4_words(codes: Array) -> Array:
    """Packs codes as [..., 128 threads, 8 words], for kernels that widen them to bfloat16."""
    pairs = _to_threads(codes).astype(jnp.uint32)
    pairs = pairs.reshape(*pairs.shape[:-1], -1, 4, 2)
    words = jnp.zeros(pairs.shape[:-2], jnp.uint32)
    for pair, target_bits in enumerate(FP4_BIT_POSITIONS):
        both = pairs[..., pair, 0] | pairs[..., pair, 1] << 16
        for bit, target_bit in enumerate(target_bits):
            words |= ((both >> bit) & 0x10001) << target_bit
    return words


def _to_tiles(x: Array, width: int, height: int = TILE_OUT) -> Array:
    """Cuts [..., out, in] into zero-padded [..., out / height, in / width, height, width]."""
    *stack, rows, columns = x.shape
    x = jnp.pad(x, [(0, 0)] * len(stack) + [(0, -rows % height), (0, -columns % width)])
    return x.reshape(*stack, -1, height, x.shape[-1] // width, width).swapaxes(-2, -3)


def _from_tiles(tiles: Array) -> Array:
    *stack, down, across, height, width = tiles.shape
    return tiles.swapaxes(-2, -3).reshape(*stack, down * height, across * width)


def _to_threads(x: Array, neighbours: int = 2) -> Array:
    """Reorders [..., out, in] as [..., out / 64, in / 128, 128 threads, 64 values]."""
    tiles = _to_tiles(x, TILE_IN)
    # (w)arp, (h)alf, (r)ow; (g)roup, (p)air, (c)olumn, (n)eighbour
    axes = tiles.reshape(-1, 4, 2, 8, 4, 8 // neighbours, 4, neighbours)
    threads = jnp.einsum("twhrgpcn->twrcghpn", axes)
    return threads.reshape(*tiles.shape[:-2], 128, 64)


def _to_pieces(words: Array) -> Array:
    """Interleaves [..., thread, word] as [..., words a tile], so that threads' loads coalesce."""
    stack = words.shape[:-2]
    return words.reshape(*stack, 128, -1, 4).swapaxes(-2, -3).reshape(*stack, -1)


def _w4a8_codes(words: Array) -> Array:
    """Unpacks tiles [..., words a tile] in the order of `_w4a8_words` to codes [..., 64, 128]."""
    threads = words.reshape(-1, 2, 128, 4).swapaxes(1, 2)
    groups = jnp.einsum("twrcgh->twhrgc", threads.reshape(-1, 4, 8, 4, 4, 2)).reshape(-1, 1, 4, 1)
    # Shifts by a table, unlike a stack of shifted words, are fused with what decodes the codes.
    nibble, sign = np.array([range(0, 32, 4), W4A8_SIGN_BITS], np.uint32).reshape(2, 2, 1, 4)
    codes = (groups >> nibble) & 7 | ((groups >> sign) & 1) << 3
    return codes.astype(jnp.uint8).reshape(*words.shape[:-1], TILE_OUT, TILE_IN)


def _codes(words: Array, bits: int) -> Array:
    """Unpacks tiles [..., words a tile] to codes [..., 64, 128].

    Whole words are reordered first, so that a CPU decodes them in vectors.
    """
    threads = words.reshape(-1, bits // 2, 128, 4).swapaxes(1, 2)
    # The axes of `_to_threads`, where (q) counts the words that hold a group's four pairs.
    quads = jnp.einsum("twrcghq->twhrgqc", threads.reshape(-1, 4, 8, 4, 4, 2, bits // 4))
    quads, shape = quads.reshape(-1, 4), (*words.shape[:-1], TILE_OUT, TILE_IN)
    if bits == 16:
        return numbers.from_words(quads, jnp.uint16).reshape(shape)
    pairs = jnp.stack([quads, quads >> (8 if bits == 8 else 16)], axis=-1).reshape(-1, 1, 8)
    if bits == 8:
        codes = pairs >> np.array([[0], [16]], np.uint32)
    else:
        source_bits = np.array(FP4_BIT_POSITIONS, np.uint32)
        codes = reduce(jnp.add, (((pairs >> source_bits[:, [bit]]) & 1) << bit for bit in range(4)))
    return codes.astype(jnp.uint8).reshape(shape)
