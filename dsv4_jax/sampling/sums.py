"""Sums over the vocabulary in integers, so that a result does not depend on the batch.

XLA chooses the order of a sum from the batch's shape. Integers add up to the same in any order.
"""

import jax.numpy as jnp
from jax import Array

from pallas_kernels.cutoff.reference import sum_each

LIMBS = 3


def total(mass: Array) -> Array:
    """Sums float32 [R, V] in [0, 1] to [R]. A term keeps 45 binary places at V = 129,280."""
    base = 2.0 ** min(16, 32 - mass.shape[1].bit_length())
    limbs = []
    for _ in range(LIMBS):  # every operation here is exact
        whole = jnp.floor(mass * base)
        mass = mass * base - whole
        limbs.append(whole.astype(jnp.uint32))
    result = jnp.zeros(len(mass), jnp.float32)
    for limb in reversed(sum_each(limbs)):
        result = (result + limb.astype(jnp.float32)) * (1 / base)
    return result
