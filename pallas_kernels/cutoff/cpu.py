"""Skips the search when no row asks for one. On a CPU, a branch costs nothing."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.cutoff import reference


@jax.jit
def cutoff(keys: Array, weights: Array | None, goal: Array) -> Array:
    """Returns the reference's key [R] for `keys` [R, V], any `weights` [R, V] and `goal` [R]."""
    return lax.cond(
        (goal < reference.NO_GOAL).any(),
        lambda: reference.cutoff(keys, weights, goal),
        lambda: jnp.full(len(keys), jnp.iinfo(jnp.uint32).max, jnp.uint32),
    )
