"""Repacks loaded weights for the TPU kernels. Files keep one memory layout for all devices."""

from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from dsv4_jax.checkpoint.loading import pieces, shards
from dsv4_jax.checkpoint.loading.host_memory import loading_jit
from dsv4_jax.model.params import Params
from pallas_kernels.formats.tpu import Lanewise, arranged
from pallas_kernels.formats.weights import Fp8, Tiled

repack_piece = loading_jit(Lanewise.of)


def repack(params: Params) -> Params:
    """Repacks `params` for a TPU, consuming them. They may be abstract, or repacked already."""

    def is_stored(node: Any) -> bool:
        return isinstance(node, Fp8 | Tiled)

    return jax.tree.map(lambda x: _repack(x) if is_stored(x) else x, params, is_leaf=is_stored)


def _repack(weight: Fp8 | Tiled) -> Lanewise:
    """Repacks one weight by way of the host, so that a device never needs room for both forms."""
    leaves = jax.tree.leaves(weight)
    sharding = leaves[0].sharding
    if isinstance(leaves[0], jax.ShapeDtypeStruct):
        return _repacked_type(weight, sharding)
    if not sharding.addressable_devices:
        return shards.elsewhere(_repacked_type(weight, sharding), sharding)
    placed = {}
    for device, shard in shards.by_device(weight).items():
        stored = jax.tree.map(_take_to_host, shard)
        layers, matrices = stored.shape[:2] if isinstance(stored, Tiled) else (stored.shape[0], 1)
        with jax.default_device(device):
            whole = jax.tree.map(jnp.zeros_like, jax.eval_shape(arranged, stored))
        for start in np.ndindex(layers, matrices):
            index = tuple(slice(i, i + 1) for i in start[: 1 + isinstance(stored, Tiled)])
            with jax.default_device(pieces.host_device()):
                piece = jax.device_get(repack_piece(jax.tree.map(itemgetter(index), stored)))
            whole = pieces.place(jax.device_put(whole, device), piece, start)
        placed[device] = jax.block_until_ready(whole)
    return shards.join(placed, sharding)


def _take_to_host(array: jax.Array) -> np.ndarray:
    copy = np.array(array)
    array.delete()
    return copy


def _repacked_type(weight: Fp8 | Tiled, sharding: NamedSharding) -> Lanewise:
    specs: Any = {"in_specs": sharding.spec, "out_specs": sharding.spec}
    whole = jax.eval_shape(jax.shard_map(Lanewise.of, mesh=sharding.mesh, **specs), weight)
    return shards.abstract_on(sharding, whole)
