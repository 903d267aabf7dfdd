"""Draws the sampler's noise as a pure function of (seed, choice, position, token id)."""

import hashlib

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.random import threefry2x32_p


def noise_key(seed: int, choice: int) -> np.ndarray:
    """Returns a choice's key, uint32 [2]. Every bit of the seed counts, however wide it is."""
    return np.frombuffer(hashlib.blake2b(b"%d,%d" % (seed, choice), digest_size=8).digest(), "<u4")


def exponential_noise(
    key: Array,  # [R, 2] uint32
    position: Array,  # [R] int32: of the token to be drawn
    vocab_size: int,
) -> Array:
    """Returns positive, exponentially distributed noise, as float32 [R, V]."""
    counters = position[:, None].astype(jnp.uint32), jnp.arange(vocab_size, dtype=jnp.uint32)
    bits, _ = threefry2x32_p.bind(*jnp.broadcast_arrays(key[:, :1], key[:, 1:], *counters))
    # An unlikely token wins on a tiny draw, so tiny draws get float32's fine steps near 0.
    uniform = (bits.astype(jnp.float32) + 0.5) * 2.0**-32
    return -jnp.log1p(-uniform)
