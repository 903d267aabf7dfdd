import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.formats import numbers
from pallas_kernels.formats.weights import Dense, Index
from pallas_kernels.tiling import RowMap, in_fixed_tiles


def as_input(x: Array, group: int | None) -> Array:
    """Returns x in float32. Given a weight's `input_group`, it rounds bfloat16 through FP8."""
    values = numbers.widen(x)
    return numbers.through_fp8(values, group) if group and x.dtype == jnp.bfloat16 else values


def project(x: Array, matrix: Array, group: int | None = None) -> Array:
    """Multiplies x [..., in] by float32 `matrix` [out, in]. `group` is passed to `as_input`."""
    return jnp.einsum("...i,oi->...o", as_input(x, group), matrix, precision=lax.Precision.HIGHEST)


@jax.jit(static_argnames=("dtype", "over"))
def linear(
    x: Array,  # [T, in]
    weight: Dense,  # [layers, out, in]
    layer: Index,
    *,
    dtype: DTypeLike | None = None,
    over: RowMap = in_fixed_tiles,
) -> Array:
    """Projects x to [T, out] in `dtype`, by default x's. An FP8 weight has its input quantised."""
    matrix, dtype = weight.expand(layer), dtype or x.dtype
    return over(lambda x: numbers.narrow(project(x, matrix, weight.input_group), dtype), x)
