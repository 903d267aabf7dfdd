"""Generates random operands for the ops, in their packed formats. Call these under `jax.jit`."""

import itertools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.formats import numbers
from pallas_kernels.formats.rows import PagedRows, RowFormat
from pallas_kernels.formats.weights import FP4_GROUP, FP8_BLOCK, NVFP4_GROUP, Fp8, Plain, Tiled

Shape = tuple[int, ...]


class Synthetic:
    """Draws random operands from a seed. Each call draws fresh values."""

    def __init__(self, seed: Array | int) -> None:
        self._key, self._draws = jax.random.key(seed, impl="rbg"), itertools.count()

    def _next(self) -> Array:
        return jax.random.fold_in(self._key, next(self._draws))

    def normal(self, *shape: int, dtype: DTypeLike = jnp.bfloat16, scale: float = 1.0) -> Array:
        return numbers.narrow(scale * jax.random.normal(self._next(), shape), dtype)

    def floats(self, *shape: int, scale: float = 1.0) -> Array:
        return self.normal(*shape, dtype=jnp.float32, scale=scale)

    def integers(self, low: int, high: int, *shape: int) -> Array:
        return jax.random.randint(self._next(), shape, low, high)

    def distinct(self, rows: int, count: int, among: int) -> Array:
        """Returns ascending indices [rows, count], one from each equal part of `range(among)`."""
        stretch = among // count
        return self.integers(0, stretch, rows, count) + jnp.arange(count) * stretch

    def choices(self, rows: int, count: int, among: int) -> Array:
        """Returns distinct indices [rows, count] below `among`, with every set equally likely."""
        return jnp.argsort(self.floats(rows, among), axis=1)[:, :count]

    def cos_sin(self, rows: int, channels: int = 64) -> Array:
        angles = self.floats(rows, channels // 2, scale=3)
        return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=-1).reshape(rows, channels)

    def bf16_weight(self, *shape: int) -> Plain:
        return Plain(numbers.bf16_bits(self.normal(*shape, scale=shape[-1] ** -0.5)))

    def fp8_weight(self, *shape: int, block: int = FP8_BLOCK, power_scales: bool = True) -> Fp8:
        *stack, rows, columns = shape
        exponents = self.integers(113, 117, *stack, -(-rows // block), -(-columns // block))
        codes = numbers.encode_fp8(self.floats(*shape, scale=64))
        scales = numbers.power_of_two(exponents)
        if not power_scales:
            scales *= jnp.exp(self.floats(*scales.shape, scale=0.3))
        return Fp8(codes, scales, (block, block))

    def tiled_weight(
        self, bits: int, *shape: int, block: int = FP8_BLOCK, power_scales: bool = True
    ) -> Tiled:
        """Returns a weight [layers, matrices, out, in]. Four bits without `power_scales` is NVFP4.

        Matrices are drawn one at a time, so that unpacked values never fill the memory.
        """
        layers, matrices, rows, columns = shape

        def matrix(seed: Array) -> Tiled:
            draw = Synthetic(seed)
            if bits == 16:
                return Tiled.pack_bf16(draw.bf16_weight(rows, columns).values)
            if bits == 8:
                weight = draw.fp8_weight(rows, columns, block=block, power_scales=power_scales)
                return Tiled.pack_fp8(weight.codes, weight.scales, weight.block, power_scales)
            packed = draw.integers(0, 256, rows, columns // 2).astype(jnp.uint8)
            if power_scales:
                exponents = draw.integers(118, 122, rows, columns // FP4_GROUP).astype(jnp.uint8)
                return Tiled.pack_fp4(packed, exponents, block)
            scales = draw.integers(0, 127, rows, columns // NVFP4_GROUP).astype(jnp.uint8)
            return Tiled.pack_nvfp4(packed, scales, 2.0**-14 * jnp.exp(draw.floats(rows) / 3))

        stack = jax.lax.map(matrix, self.integers(0, 2**30, layers * matrices))
        return jax.tree.map(lambda x: x.reshape(layers, matrices, *x.shape[1:]), stack)

    def paged_rows(
        self, row_format: RowFormat, slots: int, pages: int, page_rows: int, layers: int = 1
    ) -> PagedRows:
        """Returns the last layer of a random pool, where each slot has `pages` shuffled pages."""
        shape = layers, slots * pages, page_rows
        # Channels differ in size, so that neighbouring groups get different scales.
        sizes = jnp.repeat(2.0 ** self.integers(-1, 2, *shape, row_format.width // 32), 32, axis=-1)
        pool = row_format.pack(numbers.widen(self.normal(*shape, row_format.width)) * sizes * 0.75)
        table = jnp.argsort(self.floats(slots * pages)).reshape(slots, pages)
        return PagedRows(pool, jnp.int32(layers - 1), table, row_format)
