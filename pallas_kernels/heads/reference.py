from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.formats.numbers import narrow, rounded, widen
from pallas_kernels.formats.rows import PagedRows
from pallas_kernels.formats.weights import Index
from pallas_kernels.norm.reference import normalize
from pallas_kernels.tiling import RowMap, in_fixed_tiles


def rotate_halves(x: Array, cos_sin: Array) -> Array:
    """Rotates channel i of float32 x [..., d] with channel i + d / 2.

    `cos_sin` [..., d] holds each pair's cosine and sine, side by side.
    """
    (u, v), cos, sin = jnp.split(x, 2, axis=-1), cos_sin[..., 0::2], cos_sin[..., 1::2]
    return jnp.concatenate([u * cos - v * sin, u * sin + v * cos], axis=-1)


@jax.jit(static_argnames=("eps", "over"))
def prepare_heads(
    qkv: Array,  # [T, KV heads, G + 2, d]: a KV head's G queries, then its key and its value
    gains: Array | None,  # [layers, 2, d] float32: for queries, then keys; None skips the norm
    cos_sin: Array,  # [T, d] float32
    layer: Index,
    *,
    eps: float,
    over: RowMap = in_fixed_tiles,
) -> tuple[Array, Array]:
    """Normalises and rotates each query and key.

    Returns the queries [T, H, d], and the rows to cache [T, KV heads * 2 * d], in which each KV
    head's key is followed by its value.
    """
    unrotated, size = qkv[:, :, :-1], qkv.shape[-1]

    def rows_of_heads(heads: Array, is_key: Array, cos_sin: Array) -> Array:
        x = widen(heads)
        if gains is not None:
            x = rounded(gains[layer, is_key[:, 0]] * normalize(x, eps), qkv.dtype)
        return narrow(rotate_halves(x, cos_sin), qkv.dtype)

    # Each head is a row of its own, so XLA sees one shape however many heads a device has.
    is_key = jnp.zeros_like(unrotated[..., :1], jnp.int32).at[:, :, -1].set(1)
    by_head = unrotated, is_key, jnp.broadcast_to(cos_sin[:, None, None], unrotated.shape)
    rotated = over(rows_of_heads, *(x.reshape(-1, x.shape[-1]) for x in by_head))
    rotated = rotated.reshape(unrotated.shape)
    rows = jnp.concatenate([rotated[:, :, -1], qkv[:, :, -1]], axis=-1)
    return rotated[:, :, :-1].reshape(len(qkv), -1, size), rows.reshape(len(qkv), -1)


def store_heads(
    ops: Any,
    qkv: Array,
    gains: Array | None,
    cos_sin: Array,
    layer: Index,
    rows: PagedRows,
    slot: Array,
    index: Array,
    *,
    eps: float,
) -> tuple[Array, Array]:
    """Runs `ops.prepare_heads`, then `ops.store_rows`. Returns the queries and the pool."""
    queries, new_rows = ops.prepare_heads(qkv, gains, cos_sin, layer, eps=eps)
    return queries, ops.store_rows(new_rows, None, None, rows, slot, index, eps=eps)
