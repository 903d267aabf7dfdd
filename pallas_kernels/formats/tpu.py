"""Defines how weights and pools lie in a TPU's memory: as 32-bit words, in lines of 128.

XLA pads an array's last two axes to its tiles, or reorders the axes to pad less. A kernel takes
only the plain order, so XLA would then copy the array for it. These shapes need neither.
"""

import math
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from pallas_kernels.formats import numbers
from pallas_kernels.formats.rows import PagedRows
from pallas_kernels.formats.weights import FP4_GROUP, NVFP4_GROUP, Fp8, Index, Tiled

LANES, SUBLANES = 128, 8
ROW_ALIGNMENT = 32  # words
WHOLE_LINES = LANES // ROW_ALIGNMENT  # this many rows fill whole lines, whatever their width


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def padded(x: Array, *multiples: int, fill: int = 0) -> Array:
    """Pads the leading axes of x up to these multiples."""
    padding = [(0, -size % multiple) for size, multiple in zip(x.shape, multiples, strict=False)]
    return jnp.pad(x, padding + [(0, 0)] * (x.ndim - len(padding)), constant_values=fill)


class Lanewise(struct.PyTreeNode):
    """Holds an `Fp8` or `Tiled` transposed: each output has a lane, and its inputs run down it.

    Inputs and outputs are padded to 128. Scales are E8M0 bytes for FP4, float32 for FP8, and for
    NVFP4 e4m3 bytes and then one float32. A dense weight has one matrix on each device.
    """

    words: Array  # [layers, matrices, in * bits / 32, out] uint32
    scales: Array | None  # [layers, matrices, a multiple of 8, out] uint32
    bits: int = struct.field(pytree_node=False)
    group: int = struct.field(pytree_node=False)  # inputs that share a scale
    matrix_shape: tuple[int, int] = struct.field(pytree_node=False)
    input_group: int | None = struct.field(pytree_node=False)
    dense: bool = struct.field(pytree_node=False)

    @classmethod
    def of(cls, weight: Fp8 | Tiled) -> Self:
        """Converts a weight to this memory layout. It only moves bits, and rounds nothing."""
        rows, columns = weight.shape[-2:]
        if isinstance(weight, Fp8):
            bits, group = 8, math.gcd(weight.block[1], LANES)
            scales = jnp.repeat(weight.scales, weight.block[0], -2)[:, None, :rows]
            scales = numbers.spread(scales, weight.block[1] // group, -(-columns // group))
            codes = padded(weight.codes[:, None], 1, 1, 1, LANES)
        else:
            (codes, scales), bits, group = weight.unpack(), weight.bits, weight.block[1]
        if bits == 4:
            codes, scales, group = numbers.join_nibbles(codes), numbers.to_words(scales), FP4_GROUP
        else:
            scales = padded(scales.view(jnp.uint32), 1, 1, 1, LANES // group)
        if isinstance(weight, Tiled) and weight.row_scales is not None:
            row_scales = weight.row_scales.view(jnp.uint32)[..., None]
            scales, group = jnp.concatenate([scales[:, :, :rows], row_scales], axis=-1), NVFP4_GROUP

        def transposed(words: Array) -> Array:
            return padded(words.swapaxes(-1, -2), 1, 1, SUBLANES, LANES)

        leaves = transposed(numbers.to_words(codes)), transposed(scales) if bits < 16 else None
        dense = isinstance(weight, Fp8)
        return cls(*leaves, bits, group, (rows, columns), weight.input_group, dense)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.words.shape[: 2 - self.dense], *self.matrix_shape

    @property
    def depth(self) -> int:
        """Returns the number of inputs, including their padding."""
        return self.words.shape[2] * 32 // self.bits

    def expand(self, *index: Index) -> Array:
        index = (*index, 0) if self.dense else index
        words, groups = self.words[index].swapaxes(-1, -2), self.depth // self.group
        codes = numbers.from_words(words, jnp.uint8 if self.bits < 16 else jnp.uint16)
        if self.scales is None:
            matrix = numbers.widen(codes)
        elif self.bits == 8:
            scales = self.scales[index].swapaxes(-1, -2).view(jnp.float32)
            matrix = numbers.decode_fp8(codes) * numbers.spread(scales, self.group, self.depth)
        else:
            scales = self.scales[index].swapaxes(-1, -2)
            coded = numbers.split_nibbles(codes), numbers.from_words(scales, jnp.uint8), self.group
            if self.group == FP4_GROUP:
                matrix = numbers.dequantize_fp4(*coded)
            else:
                row_scales = scales[..., groups // 4, None].view(jnp.float32)
                matrix = numbers.dequantize_nvfp4(*coded) * row_scales
        return matrix[..., : self.matrix_shape[0], : self.matrix_shape[1]]


@dataclass(frozen=True)
class Lines:
    """Describes a page whose rows lie end to end in lines, each aligned to a quarter of a line."""

    rows: int  # a power of two
    words: int  # of a row

    @property
    def stride(self) -> int:
        """Returns the number of words from the start of one row to the start of the next."""
        return round_up(self.words, ROW_ALIGNMENT)

    @property
    def count(self) -> int:
        """Returns the number of lines in a page."""
        return -(-self.rows * self.stride // LANES)

    @property
    def span(self) -> int:
        """Returns the most lines that a row touches."""
        offsets = (row * self.stride % LANES for row in range(self.rows))
        return -(-(max(offsets) + self.stride) // LANES)

    @property
    def offsets(self) -> list[int]:
        """Returns every distinct word offset that `locate` can give."""
        return np.unique(self.locate(np.arange(self.rows), np)[1]).tolist()

    def locate(self, row: Any, xp: ModuleType = jnp) -> tuple[Any, Any]:
        """Returns the first of `span` lines that hold a row, and the row's word offset in them."""
        start = row * self.stride
        line = xp.minimum(start >> 7, self.count - self.span)
        return line, start - line * LANES


class LinedRows(PagedRows):
    """Implements `PagedRows` over a TPU pool [layers, pages, lines, 128]."""

    lines: Lines = struct.field(pytree_node=False)

    @classmethod
    def of(cls, rows: PagedRows) -> Self:
        lines = Lines(rows.page_rows, rows.format.words)
        words = padded(lax.collapse(padded(rows.pool, 1, 1, 1, ROW_ALIGNMENT), 2), 1, 1, LANES)
        pool = words.reshape(*words.shape[:2], lines.count, LANES)
        return cls(pool, rows.layer, rows.table, rows.format, lines)

    @property
    def page_rows(self) -> int:
        return self.lines.rows

    def with_pages(self, pages: Array, table: Array) -> PagedRows:
        return self.of(super().with_pages(pages, table))

    def packed(self, page: Array, row: Array) -> Array:
        index, offset = self._lines_of(page, row)
        words, offsets = lax.collapse(self.pool[index], -2), self.lines.offsets
        rows = [words[..., start : start + self.lines.words] for start in offsets]
        return jnp.select([offset == start for start in offsets], rows)

    def _get_columns(self, page: Array, first: Array, words: int) -> Array:
        rows, stride = self.lines.rows, self.lines.stride
        whole = self.pool[self.layer, page].ravel()[: rows * stride].reshape(rows, stride)
        return lax.dynamic_slice_in_dim(whole, first, words, axis=1)

    def _set(self, page: Array, row: Array, rows: Array) -> Array:
        """Writes rows by adding the difference from the old words, as neighbours share a line."""
        (index, offset), change = self._lines_of(page, row), rows - self.packed(page, row)
        spare, offsets = self.lines.span * LANES - self.lines.words, self.lines.offsets
        moved = [jnp.pad(change, [(0, 0), (start, spare - start)]) for start in offsets]
        words = jnp.select([offset == start for start in offsets], moved)
        return self.pool.at[index].add(words.reshape(len(rows), -1, LANES), mode="drop")

    def _lines_of(self, page: Array, row: Array) -> tuple[tuple[Index, ...], Array]:
        line, offset = self.lines.locate(row[..., None])
        return (self.layer, page[..., None], line + jnp.arange(self.lines.span)), offset


def arranged(operands: Any) -> Any:
    """Converts a tree of an op's operands to the formats that its TPU kernel takes."""
    forms: dict[type, Any] = {Fp8: Lanewise.of, Tiled: Lanewise.of, PagedRows: LinedRows.of}
    return jax.tree.map(
        lambda x: forms[type(x)](x) if type(x) in forms else x,
        operands,
        is_leaf=lambda x: type(x) in forms,
    )
