import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.formats.numbers import narrow, rounded, widen
from pallas_kernels.tiling import RowMap, in_fixed_tiles


def rotate(x: Array, cos_sin: Array) -> Array:
    """Rotates neighbouring pairs in the last r channels of float32 x [..., C].

    `cos_sin` [..., r] holds each pair's cosine and sine, side by side.
    """
    unrotated, rotary = jnp.split(x, [x.shape[-1] - cos_sin.shape[-1]], axis=-1)
    u, v, cos, sin = rotary[..., 0::2], rotary[..., 1::2], cos_sin[..., 0::2], cos_sin[..., 1::2]
    rotated = jnp.stack([u * cos - v * sin, u * sin + v * cos], axis=-1)
    return jnp.concatenate([unrotated, rotated.reshape(rotary.shape)], axis=-1)


@jax.jit(static_argnames=("norm_eps", "over"))
def rotate_heads(
    x: Array,  # [T, H, d]
    cos_sin: Array,  # [T, r] float32
    *,
    norm_eps: float | None = None,
    over: RowMap = in_fixed_tiles,
) -> Array:
    """Rotates every head; with `norm_eps`, normalises it first, rounding after each operation."""

    def rows(x: Array, cos_sin: Array) -> Array:
        heads = widen(x)
        if norm_eps is not None:
            mean = rounded(rounded(heads * heads, x.dtype).mean(-1, keepdims=True), x.dtype)
            factor = rounded(lax.rsqrt(rounded(mean + norm_eps, x.dtype)), x.dtype)
            heads = rounded(heads * factor, x.dtype)
        return narrow(rotate(heads, cos_sin[:, None]), x.dtype)

    return over(rows, x, cos_sin)
