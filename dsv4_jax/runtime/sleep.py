"""Takes the weights off their devices while an engine sleeps, and puts them back."""

from typing import Any

import jax
import numpy as np
from jax import Array

from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.config.sizes import format_size
from dsv4_jax.families.registry import describe_params
from dsv4_jax.families.tensors.spec import by_name, specs_of
from dsv4_jax.model.params import Params
from pallas_kernels.expert_bank.reference import ExpertBank

TAGS = WEIGHTS, KV_CACHE = "weights", "kv_cache"  # vLLM's names for what sleeps

Weights = tuple[Params, ExpertBank | None]


class StowedWeights:
    """Holds this process's shards of the weights in host memory, or only their shapes.

    Unless they are to be `kept`, the backbone's tensors are dropped, and come back as zeros. What
    no update need bring is always kept: a draft head, constants, and the bank's map of its experts.
    """

    def __init__(self, config: ModelConfig, weights: Weights, *, kept: bool) -> None:
        """Copies what is to be kept, and then deletes all the arrays of `weights`."""
        arrays, self._tree = jax.tree.flatten(weights)
        self._types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in arrays]
        self._trained = _trained(config, weights)
        wanted = (kept or i not in self._trained for i in range(len(arrays)))
        self._shards = [_to_host(x) if keep else {} for x, keep in zip(arrays, wanted, strict=True)]
        for array in arrays:
            array.delete()

    @property
    def types(self) -> Weights:
        return jax.tree.unflatten(self._tree, self._types)

    def drop_trained(self) -> None:
        """Frees what would not have been copied if the weights were not `kept`."""
        for index in self._trained:
            self._shards[index] = {}

    def restored(self) -> Weights:
        """Returns the weights on their devices. If there is no room, it can be called again."""
        return jax.tree.unflatten(self._tree, map(_to_devices, self._types, self._shards))


def check_host_room(weights: Weights, host_bytes: int) -> None:
    """Raises ValueError unless this process's shards of `weights` fit in so much host memory."""
    arrays = (x for x in jax.tree.leaves(weights) if isinstance(x, Array))  # not those asleep
    shards = (shard for x in arrays for shard in _distinct(x).values())
    needed = sum(shard.data.nbytes for shard in shards if shard.device.platform != "cpu")
    if needed > host_bytes:
        raise ValueError(
            f"Sleeping at level 1 keeps {format_size(needed)} of weights in host memory, but only "
            f"{format_size(host_bytes)} are free. Level 2 drops them instead."
        )


def backbone_tensors(config: ModelConfig) -> set[str]:
    """Returns the released names of the tensors that a sleep at level 2 drops."""
    specs = specs_of(describe_params(config.backbone))
    return {name for spec in specs for name, _ in spec.tensors()}


def _trained(config: ModelConfig, weights: Weights) -> set[int]:
    """Returns the indices of the leaves that hold the backbone's tensors."""
    leaves, tree = jax.tree.flatten(weights)
    params, bank = jax.tree.unflatten(tree, range(len(leaves)))
    named = by_name(describe_params(config.backbone), params.replace(draft=None))
    return set(jax.tree.leaves((named, bank and bank.slots)))


def _distinct(x: Array) -> dict[str, Any]:
    """Returns one of the local shards for each part of `x`, however many devices hold that part."""
    return {str(shard.index): shard for shard in x.addressable_shards}


def _to_host(x: Array) -> dict[jax.Device, np.ndarray]:
    parts = {index: np.asarray(shard.data) for index, shard in _distinct(x).items()}
    return {shard.device: parts[str(shard.index)] for shard in x.addressable_shards}


def _to_devices(like: Any, shards: dict[jax.Device, np.ndarray]) -> Array:
    sharding = like.sharding
    zeros = np.zeros(sharding.shard_shape(like.shape), like.dtype)  # its pages are never written
    arrays = [jax.device_put(shards.get(x, zeros), x) for x in sharding.mesh.local_devices]
    jax.block_until_ready(arrays)
    return jax.make_array_from_single_device_arrays(like.shape, sharding, arrays, dtype=like.dtype)
