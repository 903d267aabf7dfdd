"""Multiplies by bfloat16 weights as they are stored, where the reference would widen them all."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.formats.numbers import narrow
from pallas_kernels.formats.weights import Dense, Index, Plain
from pallas_kernels.linear import reference
from pallas_kernels.tiling import in_fixed_tiles

ROWS = 16  # of a tile. Up to here, a product takes little longer than reading its matrix
# XLA copies a matrix before it multiplies by it. A block of this size stays in the cache meanwhile.
BLOCK_BYTES = 4 << 20


@jax.jit(static_argnames="dtype")
def linear(x: Array, weight: Dense, layer: Index, *, dtype: DTypeLike | None = None) -> Array:
    """Projects x [T, in] to [T, out]. Weights in other formats go to the reference."""
    if not (isinstance(weight, Plain) and weight.values.dtype == jnp.uint16):
        return reference.linear(x, weight, layer, dtype=dtype)
    dtype, (_, outputs, inputs) = dtype or x.dtype, weight.shape
    fewest = -(-2 * outputs * inputs // BLOCK_BYTES)
    blocks = next((n for n in range(fewest, 2 * fewest) if outputs % n == 0), 1)

    def block_product(x: Array, block: Array | int) -> Array:
        size = 1, outputs // blocks, inputs
        bits = lax.dynamic_slice(weight.values, (layer, block * size[1], 0), size)[0]
        matrix = lax.bitcast_convert_type(bits, jnp.bfloat16)
        # XLA repacks the right operand for each product, so that had better be the small one. The
        # barrier keeps it from swapping the two to save the transpose.
        y = lax.dot_general(matrix, x, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)
        return lax.optimization_barrier(y)

    def product(x: Array) -> Array:
        if blocks == 1:
            return narrow(block_product(x, 0).T, dtype)
        y = lax.map(partial(block_product, x), jnp.arange(blocks))
        return narrow(y.reshape(outputs, -1).T, dtype)

    def tile(x: Array, is_real: Array) -> Array:
        # There are always at least two tiles, and a decode step seldom fills more than one.
        return lax.cond(is_real[0], product, lambda _: jnp.zeros((ROWS, outputs), dtype), x)

    return in_fixed_tiles(tile, x, jnp.ones(len(x), bool), rows=ROWS)
