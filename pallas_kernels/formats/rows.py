"""Defines how a cache row is stored. A pool is an array [layers, pages, rows a page, words]."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.formats import numbers
from pallas_kernels.formats.weights import Index


@dataclass(frozen=True)
class Float32Rows:
    """Stores rows as float32, without rounding."""

    width: int
    dtype: ClassVar[DTypeLike] = jnp.float32

    @property
    def words(self) -> int:
        return self.width

    def pack(self, x: Array) -> Array:
        return x

    def unpack(self, rows: Array) -> Array:
        return rows


@dataclass(frozen=True)
class Bf16Rows:
    """Stores rows as bfloat16, two channels to a word."""

    width: int
    dtype: ClassVar[DTypeLike] = jnp.uint32

    @property
    def words(self) -> int:
        return self.width // 2

    def pack(self, x: Array) -> Array:
        return numbers.to_words(numbers.bf16_bits(x))

    def unpack(self, rows: Array) -> Array:
        halves = jnp.stack([rows << 16, rows >> 16 << 16], axis=-1)
        return lax.bitcast_convert_type(lax.collapse(halves, -2), jnp.float32)


@dataclass(frozen=True)
class Fp8Rows:
    """Stores e4m3 codes, then `tail` channels in bfloat16, then an E8M0 byte per `group` codes.

    A row is padded to 16 bytes, for wide loads, unless it is one group and nothing else.
    """

    width: int
    tail: int = 0
    group: int = 64
    dtype: ClassVar[DTypeLike] = jnp.uint32

    @property
    def coded(self) -> int:
        """Returns how many leading channels are stored as e4m3."""
        return self.width - self.tail

    @property
    def groups(self) -> int:
        return -(-self.coded // self.group)

    @property
    def rotary_word(self) -> int:
        """Returns the word at which the bfloat16 channels start."""
        return -(-self.coded // 4)

    @property
    def scale_word(self) -> int:
        """Returns the word at which the scales start."""
        return self.rotary_word + self.tail // 2

    @property
    def words(self) -> int:
        words = self.scale_word + -(-self.groups // 4)
        return -(-words // 4) * 4 if self.tail or self.groups > 1 else words

    def pack(self, x: Array) -> Array:
        codes, exponents = numbers.quantize_fp8(x[..., : self.coded], self.group)
        parts = (codes, numbers.bf16_bits(x[..., self.coded :]), exponents)
        rows = jnp.concatenate([numbers.to_words(part) for part in parts], axis=-1)
        return jnp.pad(rows, [(0, 0)] * (x.ndim - 1) + [(0, self.words - rows.shape[-1])])

    def unpack(self, rows: Array) -> Array:
        codes, tail, scales = jnp.split(rows, [self.rotary_word, self.scale_word], axis=-1)
        codes = numbers.from_words(codes, jnp.uint8)[..., : self.coded]
        scales = numbers.from_words(scales, jnp.uint8)[..., : self.groups]
        head = numbers.dequantize_fp8(codes, scales, self.group)
        return jnp.concatenate([head, numbers.widen(numbers.from_words(tail, jnp.uint16))], axis=-1)


@dataclass(frozen=True)
class _NibbleRows:
    """Stores e2m1 codes, low nibble first, then a scale byte for each `group` codes."""

    width: int
    group: ClassVar[int]
    quantize: ClassVar[Callable[..., tuple[Array, Array]]]
    dequantize: ClassVar[Callable[..., Array]]
    dtype: ClassVar[DTypeLike] = jnp.uint32

    @property
    def groups(self) -> int:
        return -(-self.width // self.group)

    @property
    def scale_word(self) -> int:
        return -(-self.width // 8)

    @property
    def words(self) -> int:
        return self.scale_word + -(-self.groups // 4)

    def pack(self, x: Array) -> Array:
        codes, scales = type(self).quantize(x, self.group)
        parts = (numbers.join_nibbles(codes), scales)
        return jnp.concatenate([numbers.to_words(part) for part in parts], axis=-1)

    def unpack(self, rows: Array) -> Array:
        codes, scales = jnp.split(rows, [self.scale_word], axis=-1)
        codes = numbers.split_nibbles(numbers.from_words(codes, jnp.uint8))[..., : self.width]
        scales = numbers.from_words(scales, jnp.uint8)[..., : self.groups]
        return type(self).dequantize(codes, scales, self.group)


@dataclass(frozen=True)
class Fp4Rows(_NibbleRows):
    """Stores e2m1 codes, with an E8M0 scale for each 32."""

    hadamard: bool = True  # whether the ops that store a row transform it first
    group = 32
    quantize, dequantize = numbers.quantize_fp4, numbers.dequantize_fp4


@dataclass(frozen=True)
class Nvfp4Rows(_NibbleRows):
    """Stores e2m1 codes, with an e4m3 scale for each 16."""

    group = 16
    quantize, dequantize = numbers.quantize_nvfp4, numbers.dequantize_nvfp4


RowFormat = Float32Rows | Bf16Rows | Fp8Rows | Fp4Rows | Nvfp4Rows


class PagedRows(struct.PyTreeNode):
    """Presents one layer of a pool as a list of rows for each slot, through a page table."""

    pool: Array  # [layers, pages, rows a page, words]
    layer: Index
    table: Array  # [slots, pages a sequence] int32
    format: RowFormat = struct.field(pytree_node=False)

    @property
    def page_rows(self) -> int:
        return self.pool.shape[2]

    @property
    def capacity(self) -> int:
        """Returns the most rows that one slot can have."""
        return self.table.shape[1] * self.page_rows

    def read(self, slot: Array, index: Array, valid: Array) -> Array:
        """Returns rows `index` [T, N] of slots `slot` [T] in float32; zeros where not `valid`."""
        index = jnp.where(valid, index, 0)
        page = self.table[slot[:, None], index // self.page_rows]
        rows = self.format.unpack(self.packed(page, index % self.page_rows))
        return jnp.where(valid[..., None], rows, 0)

    def read_head(self, page: Array, head: Array, width: int) -> Array:
        """Returns one head's `width` channels from each of pages [N]: float32 [N, rows, width]."""
        of_head = replace(self.format, width=width)
        get = jax.vmap(self._get_columns, (0, 0, None))
        return of_head.unpack(get(page, head * of_head.words, of_head.words))

    def write(self, slot: Array, index: Array, rows: Array) -> Array:
        """Returns the pool with packed `rows` [T, words] at `index` [T], skipping negative ones."""
        # -1 would wrap to the last page even in drop mode.
        page = jnp.where(index < 0, self.pool.shape[1], self.table[slot, index // self.page_rows])
        return self._set(page, index % self.page_rows, rows)

    def packed(self, page: Array, row: Array) -> Array:
        """Returns the stored words [..., words] of a `row` of a `page` of the pool."""
        return self.pool[self.layer, page, row]

    def with_pages(self, pages: Array, table: Array) -> "PagedRows":
        """Returns a view of this kind over other packed rows [pages, rows a page, words]."""
        return PagedRows(pages[None], 0, table, self.format)

    def _get_columns(self, page: Array, first: Array, words: int) -> Array:
        corner, sizes = (self.layer, page, 0, first), (1, 1, self.page_rows, words)
        return lax.dynamic_slice(self.pool, corner, sizes)[0, 0]

    def _set(self, page: Array, row: Array, rows: Array) -> Array:
        return self.pool.at[self.layer, page, row].set(rows, mode="drop")
