"""Multiplies by bfloat16 weights as they are stored, where the reference would widen them all."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.formats.numbers import narrow
from pallas_kernels.formats.weights import Dense, Index, Plain
from pallas_kernels.linear import reference
from pallas_kernels.tiling import in_fixed_tiles

ROWS = 16  # of a tile. Up to here, a product takes little longer than reading its matrix


@jax.jit(static_argnames="dtype")
def linear(x: Array, weight: Dense, layer: Index, *, dtype: DTypeLike | None = None) -> Array:
    """Projects x [T, in] to [T, out]. Weights in other formats go to the reference."""
    if not (isinstance(weight, Plain) and weight.values.dtype == jnp.uint16):
        return reference.linear(x, weight, layer, dtype=dtype)
    dtype = dtype or x.dtype

    def product(x: Array) -> Array:
        matrix = lax.bitcast_convert_type(weight.values[layer], jnp.bfloat16)
        # XLA repacks the right operand for each product, so that had better be the small one. The
        # barrier keeps it from swapping the two to save the transpose.
        y = lax.dot_general(matrix, x, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)
        return narrow(lax.optimization_barrier(y).T, dtype)

    def tile(x: Array, is_real: Array) -> Array:
        # There are always at least two tiles, and a decode step seldom fills more than one.
        return lax.cond(is_real[0], product, lambda _: jnp.zeros((ROWS, weight.shape[1]), dtype), x)

    return in_fixed_tiles(tile, x, jnp.ones(len(x), bool), rows=ROWS)
