"""Computes the RoPE frequencies, cosines and sines."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from dsv4_jax.config.layers import Rotary


def frequencies(rotary: Rotary) -> np.ndarray:
    """Returns each pair's frequency, float32 [channels / 2]. YaRN slows the low frequencies."""
    channels, yarn = rotary.channels, rotary.yarn
    pair = np.arange(channels // 2, dtype=np.float32)
    plain = 1 / np.float32(rotary.theta) ** (2 * pair / channels)
    if yarn is None:
        return plain

    def pair_with_rotations(rotations: float) -> float:
        wavelengths = yarn.original_length / (2 * math.pi * rotations)
        return channels * math.log(wavelengths) / (2 * math.log(rotary.theta))

    low = max(math.floor(pair_with_rotations(yarn.beta_fast)), 0)
    high = min(math.ceil(pair_with_rotations(yarn.beta_slow)), channels - 1)
    unscaled_share = 1 - np.clip((pair - low) / (high - low or 0.001), 0, 1)
    return plain / yarn.factor * (1 - unscaled_share) + plain * unscaled_share


def rope_cos_sin(rotary: Rotary, position: Array) -> Array:
    """Returns float32 [T, channels] for positions [T]: each pair's cosine and sine, adjacent."""
    angles = position[:, None].astype(jnp.float32) * frequencies(rotary)
    cos_sin = jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=-1).reshape(len(position), -1)
    return cos_sin * rotary.yarn.magnitude if rotary.yarn else cos_sin


def reverse(cos_sin: Array) -> Array:
    """Returns the cosines and sines of the opposite rotation."""
    return jnp.where(jnp.arange(cos_sin.shape[-1]) % 2 == 1, -cos_sin, cos_sin)
