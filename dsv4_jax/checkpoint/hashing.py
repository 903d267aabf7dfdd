"""Hashes weights on the device, in 32-bit integers, which every backend computes alike.

An array's hash is a sum with a term for each element, keyed by the element's place in the whole
array. So the hashes of its shards add up to the same, however it is cut. It tells weights apart;
it is no defence against weights that were made to collide.
"""

import hashlib
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dsv4_jax.checkpoint.loading.host_memory import loading_jit
from pallas_kernels.formats.weights import Grouped

BLOCK_ELEMENTS = 1 << 20  # hashing by blocks bounds the scratch
# One for each 32 bits of a hash. Any odd numbers without a pattern would do.
_LANES = np.array([0x9E3779B1, 0x7FEB352D, 0x846CA68B, 0x27D4EB2F], np.uint32)


class ShardHash(NamedTuple):
    """Holds the hash of one shard of an array."""

    array: str  # its path in the tree
    start: tuple[int, ...]  # the shard's first index in the array
    lanes: bytes


def mix(x: Array) -> Array:
    """Applies MurmurHash3's finaliser, a bijection. `jax.random` takes far longer to compile."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def describe(tree: Any) -> str:
    """Returns all that a tree has apart from its values: its structure, dtypes and shapes."""
    leaves, structure = jax.tree.flatten(tree)
    return f"{structure} {[(x.dtype.name, x.shape) for x in leaves]}"


def hash_shards(tree: Any, shards: Mapping[jax.Device, Any]) -> list[ShardHash]:
    """Hashes each device's `shards`, which lie where the shardings of `tree` put them.

    A leaf that a device does not hold is None. Arrays may be cut along their first two axes.
    """
    wholes, found = dict(jax.tree.leaves_with_path(tree)), list[ShardHash]()
    for device, held in shards.items():
        paths, arrays = zip(*jax.tree.leaves_with_path(held), strict=True)
        starts = [_start(wholes[path], device) for path in paths]
        hashes = np.asarray(hash_arrays(_where_hashed(list(arrays)), np.array(starts, np.uint32)))
        names = map(jax.tree_util.keystr, paths)
        found += map(ShardHash, names, starts, (lanes.tobytes() for lanes in hashes))
    return found


def join_hashes(shards: Iterable[ShardHash]) -> bytes:
    """Digests whole arrays, given the hashes of all their shards. Equal copies count once."""
    sums: dict[str, np.ndarray] = {}
    for array, _, lanes in set(shards):
        sums[array] = sums.get(array, np.zeros_like(_LANES)) + np.frombuffer(lanes, np.uint32)
    return hashlib.sha256(repr([(x, sums[x].tolist()) for x in sorted(sums)]).encode()).digest()


def hash_experts(matrix: Grouped) -> Any:
    """Hashes each expert of `matrix` [a, b, ...] separately, so its location does not matter.

    Returns the same tree, with NumPy arrays [a, b, lanes].
    """
    return jax.device_get(jax.tree.map(_hash_each, _where_hashed(matrix)))


@loading_jit
def hash_arrays(arrays: list[Array], starts: Array) -> Array:
    """Returns the hashes [N, lanes] of N shards, whose first two indices are `starts` [N, 2]."""
    return jnp.stack([_hash(x, *start) for x, start in zip(arrays, starts, strict=True)])


@loading_jit
def _hash_each(x: Array) -> Array:
    experts = x.reshape(x.shape[0] * x.shape[1], 1, -1, x.shape[-1])
    return lax.map(_hash, experts).reshape(*x.shape[:2], -1)


def _where_hashed(tree: Any) -> Any:
    """Takes arrays off virtual devices, without a copy, so that one program serves them all."""
    return jax.device_get(tree) if jax.default_backend() == "cpu" else tree


def _start(whole: Any, device: jax.Device) -> tuple[int, ...]:
    index = whole.sharding.devices_indices_map(whole.shape)[device]
    starts = [*(part.start or 0 for part in index), 0]
    assert not any(starts[2:])
    return starts[0], starts[1]


def _hash(x: Array, first_layer: Array | int = 0, first_item: Array | int = 0) -> Array:
    """Hashes a shard [layers, items, ...] a block at a time, and returns uint32 [lanes]."""
    first_place = first_item * np.uint32(math.prod(x.shape[2:]))
    x = x.reshape(len(x), -1, x.shape[-1] if x.ndim > 1 else 1)
    layers, rows, width = x.shape
    block_rows = min(rows, math.ceil(BLOCK_ELEMENTS / width))
    block_layers = min(layers, math.ceil(BLOCK_ELEMENTS / (block_rows * width)))
    shape, blocks_a_layer = (block_layers, block_rows, width), math.ceil(rows / block_rows)

    def add_block(number: Array, total: Array) -> Array:
        down, across = jnp.divmod(jnp.uint32(number), blocks_a_layer)
        new_layer, new_row = down * block_layers, across * block_rows
        # A last block starts early, so as to be whole, and leaves out what has been counted.
        start = jnp.minimum(new_layer, layers - block_layers), jnp.minimum(new_row, rows - shape[1])
        block = lax.dynamic_slice(x, (*start, np.uint32(0)), shape)
        layer, row, column = (lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in range(3))
        layer, row = layer + start[0], row + start[1]
        place = first_layer + layer, first_place + row * width + column
        return total + _sum_terms(block, *place, (layer >= new_layer) & (row >= new_row))

    blocks = math.ceil(layers / block_layers) * blocks_a_layer
    return lax.fori_loop(0, blocks, add_block, jnp.zeros_like(_LANES))


def _sum_terms(block: Array, layer: Array, place: Array, counted: Array) -> Array:
    """Adds a term for each `counted` element: a bijection of its bits, keyed by where it lies.

    The layer is a key of its own, since places in a whole stack would overflow 32 bits.
    """
    words = lax.bitcast_convert_type(block, f"uint{8 * block.itemsize}").astype(jnp.uint32)
    keys = (mix(place * lane + mix(layer + lane)) for lane in _LANES)
    terms = [jnp.where(counted, mix(words ^ key), 0) for key in keys]
    # One reduction for all lanes reads the block once, and stores no terms.
    zeros = [np.uint32(0)] * len(terms)
    return jnp.stack(lax.reduce(terms, zeros, lambda a, b: jax.tree.map(lax.add, a, b), [0, 1, 2]))
