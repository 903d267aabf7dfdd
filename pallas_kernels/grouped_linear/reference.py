import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.formats.numbers import narrow, rounded
from pallas_kernels.formats.weights import Grouped, Index
from pallas_kernels.linear.reference import as_input
from pallas_kernels.tiling import RowMap, in_fixed_tiles


@jax.jit(static_argnames=("quantize", "over"))
def grouped_linear(
    x: Array,  # [T, G * in]
    weight: Grouped,  # [layers, G, out, in]
    layer: Index,
    *,
    quantize: bool = False,
    over: RowMap = in_fixed_tiles,
) -> Array:
    """Multiplies each group of x's columns by its matrix, and returns [T, G * out].

    The weight is widened to the dtype of x. With `quantize`, x is rounded as for `linear`.
    """
    matrices = rounded(weight.expand(layer), x.dtype)
    group = weight.input_group if quantize else None

    def rows(x: Array) -> Array:
        by_group = as_input(x.reshape(len(x), len(matrices), -1), group)
        out = jnp.einsum("tgi,goi->tgo", by_group, matrices, precision=lax.Precision.HIGHEST)
        return narrow(out.reshape(len(x), -1), x.dtype)

    return over(rows, x)
