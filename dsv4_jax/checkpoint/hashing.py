"""Hashes weights on the device, in 32-bit integers, which every backend computes alike."""

import hashlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dsv4_jax.checkpoint.loading.host_memory import loading_jit
from dsv4_jax.model.params import Params
from pallas_kernels.formats.weights import Grouped

# Hashing by blocks bounds the scratch. Positions in a whole stack would also overflow 32 bits.
BLOCK_ELEMENTS = 1 << 20
# One for each 32 bits of a block's hash. Any odd numbers without a pattern would do.
_LANES = np.array([0x9E3779B1, 0x7FEB352D, 0x846CA68B, 0x27D4EB2F], np.uint32)


def mix(x: Array) -> Array:
    """Applies MurmurHash3's finaliser, a bijection. `jax.random` takes far longer to compile."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def fingerprint(params: Params) -> bytes:
    """Returns 32 bytes that depend on the tree, its shapes and dtypes, and every bit of its arrays.

    It tells weights apart; it is no defence against weights that were made to collide.
    """
    leaves, tree = jax.tree.flatten(params)
    digest = hashlib.sha256(f"{tree} {[(x.dtype.name, x.shape) for x in leaves]}".encode())
    if jax.default_backend() == "cpu":  # no copy, and one program then serves every virtual device
        leaves = jax.device_get(leaves)
    for hashes in jax.device_get(hash_arrays(leaves)):
        digest.update(hashes.tobytes())
    return digest.digest()


def hash_experts(matrix: Grouped) -> Any:
    """Hashes each expert of `matrix` [a, b, ...] separately, so its location does not matter.

    Returns the same tree, with NumPy arrays [a, b, blocks, lanes].
    """
    on_cpu = jax.default_backend() == "cpu"
    return jax.device_get(jax.tree.map(_hash_each, jax.device_get(matrix) if on_cpu else matrix))


@loading_jit
def _hash_each(x: Array) -> Array:
    experts = x.reshape(x.shape[0] * x.shape[1], -1, x.shape[-1])
    hashes = lax.map(_hash_rows, experts)
    return hashes.reshape(*x.shape[:2], *hashes.shape[1:])


@loading_jit
def hash_arrays(arrays: list[Array]) -> list[Array]:
    """Returns the hashes [blocks, lanes] of each array."""
    return [_hash_rows(x.reshape(-1, x.shape[-1])) for x in arrays]


def _hash_rows(x: Array) -> Array:
    """Hashes `x` a block of rows at a time. The last block may overlap the one before."""
    rows = min(len(x), math.ceil(BLOCK_ELEMENTS / x.shape[1]))
    starts = jnp.minimum(jnp.arange(0, len(x), rows), len(x) - rows)
    return lax.map(lambda row: _hash_block(lax.dynamic_slice_in_dim(x, row, rows).ravel()), starts)


def _hash_block(x: Array) -> Array:
    """Hashes a block as a sum, so that the order of reduction does not matter.

    Each term is a bijection of its word, keyed by the position.
    """
    words = lax.bitcast_convert_type(x, f"uint{8 * x.itemsize}").astype(jnp.uint32)
    positions = lax.iota(jnp.uint32, x.size)
    terms = [mix(words ^ mix(positions * lane + lane)) for lane in _LANES]
    # One reduction for all lanes reads the block once, and stores no terms.
    zeros = [np.uint32(0)] * len(terms)
    return jnp.stack(lax.reduce(terms, zeros, lambda a, b: jax.tree.map(lax.add, a, b), [0]))
