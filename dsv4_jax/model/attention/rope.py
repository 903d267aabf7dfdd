"""Computes the RoPE frequencies, cosines and sines."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from dsv4_jax.config.rotary import LinearScaling, Llama3Scaling, Rotary, Yarn


def frequencies(rotary: Rotary) -> np.ndarray:
    """Returns each pair's frequency, float32 [channels / 2]."""
    pair = np.arange(rotary.channels // 2, dtype=np.float32)
    plain = 1 / np.float32(rotary.theta) ** (2 * pair / rotary.channels)
    match scaling := rotary.scaling:
        case None:
            return plain
        case LinearScaling():
            return plain / scaling.factor
        case Llama3Scaling():
            rotations = scaling.original_length * plain / (2 * math.pi)
            unscaled_share = _ramp(rotations, scaling.slow, scaling.fast)
        case Yarn():
            unscaled_share = 1 - _ramp(pair, *_blended_pairs(rotary, scaling))
    return plain / scaling.factor * (1 - unscaled_share) + plain * unscaled_share


def _ramp(x: np.ndarray, low: float, high: float) -> np.ndarray:
    """Rises from 0 at `low` to 1 at `high`."""
    return np.clip((x - low) / (high - low or 0.001), 0, 1)


def _blended_pairs(rotary: Rotary, yarn: Yarn) -> tuple[int, int]:
    """Returns the last pair that YaRN leaves alone, and the first that it slows fully."""
    channels = rotary.channels

    def pair_with_rotations(rotations: float) -> float:
        wavelengths = yarn.original_length / (2 * math.pi * rotations)
        return channels * math.log(wavelengths) / (2 * math.log(rotary.theta))

    low = max(math.floor(pair_with_rotations(yarn.beta_fast)), 0)
    return low, min(math.ceil(pair_with_rotations(yarn.beta_slow)), channels - 1)


def rope_cos_sin(rotary: Rotary, position: Array) -> Array:
    """Returns float32 [T, channels] for positions [T]: each pair's cosine and sine, adjacent."""
    angles = position[:, None].astype(jnp.float32) * frequencies(rotary)
    cos_sin = jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=-1).reshape(len(position), -1)
    return cos_sin * rotary.scaling.magnitude if isinstance(rotary.scaling, Yarn) else cos_sin


def reverse(cos_sin: Array) -> Array:
    """Returns the cosines and sines of the opposite rotation."""
    return jnp.where(jnp.arange(cos_sin.shape[-1]) % 2 == 1, -cos_sin, cos_sin)
