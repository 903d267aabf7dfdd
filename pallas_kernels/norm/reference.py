from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.formats.activations import Operand
from pallas_kernels.formats.numbers import narrow, widen
from pallas_kernels.formats.weights import Index
from pallas_kernels.tiling import RowMap, in_fixed_tiles


def normalize(x: Array, eps: float) -> Array:
    """Divides float32 [..., C] by its root mean square."""
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


@jax.jit(static_argnames=("eps", "over"))
def rms_norm(
    x: Array,  # [T, C]
    gains: Array,  # [layers, C] float32
    layer: Index,
    *,
    eps: float,
    over: RowMap = in_fixed_tiles,
) -> Array:
    return over(lambda x: narrow(gains[layer] * normalize(widen(x), eps), x.dtype), x)


def add(x: Array, y: Array) -> Array:
    """Adds in float32, and rounds to the dtype of x."""
    return narrow(widen(x) + widen(y), x.dtype)


def add_and_norm(
    ops: Any, x: Array, y: Array, gains: Array, layer: Index, *, eps: float
) -> tuple[Array, Array]:
    """Returns the sum of x and y [T, C], and `ops.rms_norm` of that sum."""
    total = add(x, y)
    return total, ops.rms_norm(total, gains, layer, eps=eps)


def norm_for_linears(
    x: Array,  # [T, C or more]
    gains: Array,  # [layers, C] float32
    layer: Index,
    *,
    eps: float,
    group: int | None = None,  # the `input_group` of the linears that read the result
    over: RowMap = in_fixed_tiles,
) -> Operand:
    """Applies `rms_norm` to the first C columns. A kernel may also return their FP8 form."""
    return rms_norm(x[:, : gains.shape[1]], gains, layer, eps=eps, over=over)


@jax.jit(static_argnames=("eps", "over"))
def layer_norm(
    x: Array,  # [T, C]
    gains: Array,  # [layers, C] float32
    biases: Array,  # [layers, C] float32
    layer: Index,
    *,
    eps: float,
    over: RowMap = in_fixed_tiles,
) -> Array:
    def rows(x: Array) -> Array:
        centred = widen(x) - widen(x).mean(-1, keepdims=True)
        return narrow(gains[layer] * normalize(centred, eps) + biases[layer], x.dtype)

    return over(rows, x)
