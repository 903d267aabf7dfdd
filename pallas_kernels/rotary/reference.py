from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.formats.numbers import narrow, rounded, widen
from pallas_kernels.tiling import RowMap, in_fixed_tiles


def rotate(x: Array, turn: Array) -> Array:
    """Turns neighbouring pairs in the last r channels of float32 x [..., C].

    `turn` [..., r] holds each pair's cosine and sine, side by side.
    """
    kept, tail = jnp.split(x, [x.shape[-1] - turn.shape[-1]], axis=-1)
    u, v, cos, sin = tail[..., 0::2], tail[..., 1::2], turn[..., 0::2], turn[..., 1::2]
    turned = jnp.stack([u * cos - v * sin, u * sin + v * cos], axis=-1)
    return jnp.concatenate([kept, turned.reshape(tail.shape)], axis=-1)


@partial(jax.jit, static_argnames=("norm_eps", "over"))
def rotate_heads(
    x: Array,  # [T, H, d]
    turn: Array,  # [T, r] float32
    *,
    norm_eps: float | None = None,
    over: RowMap = in_fixed_tiles,
) -> Array:
    """Rotates every head; with `norm_eps`, normalises it first, rounding after each operation."""

    def rows(x: Array, turn: Array) -> Array:
        heads = widen(x)
        if norm_eps is not None:
            mean = rounded(rounded(heads * heads, x.dtype).mean(-1, keepdims=True), x.dtype)
            factor = rounded(lax.rsqrt(rounded(mean + norm_eps, x.dtype)), x.dtype)
            heads = rounded(heads * factor, x.dtype)
        return narrow(rotate(heads, turn[:, None]), x.dtype)

    return over(rows, x, turn)
