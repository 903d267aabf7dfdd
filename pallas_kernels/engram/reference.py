import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.formats.numbers import narrow, widen
from pallas_kernels.formats.weights import Index
from pallas_kernels.norm.reference import normalize
from pallas_kernels.tiling import RowMap, in_fixed_tiles


def gate(match: Array) -> Array:
    """Returns the sigmoid of the signed square root of `match`."""
    return jax.nn.sigmoid(jnp.sign(match) * jnp.sqrt(jnp.maximum(jnp.abs(match), 1e-6)))


@jax.jit(static_argnames=("eps", "over"))
def add_engram(
    streams: Array,  # [T, n, D]
    keys_value: Array,  # [T, (n + 1) * D]: a key for each stream, then one value
    gains: Array,  # [layers, 2n, D] float32: of the streams, then of the keys
    layer: Index,
    *,
    eps: float,
    over: RowMap = in_fixed_tiles,
) -> Array:
    """Adds the value to each stream, gated by how well the stream matches its key."""
    _, n, width = streams.shape
    gain = gains[layer, :n] * gains[layer, n:]

    def rows(streams: Array, keys_value: Array) -> Array:
        old = widen(streams)
        keys, value = jnp.split(widen(keys_value).reshape(-1, n + 1, width), [n], axis=1)
        match = (normalize(old, eps) * normalize(keys, eps) * gain).sum(-1, keepdims=True)
        return narrow(old + gate(match * width**-0.5) * value, streams.dtype)

    return over(rows, streams, keys_value)
