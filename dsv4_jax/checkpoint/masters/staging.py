"""Stages master weights as an update. They go from device to device, and never to the host."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Sharding
from jax.typing import DTypeLike

from dsv4_jax.checkpoint.errors import CheckpointError
from dsv4_jax.checkpoint.expert_store import ExpertStore
from dsv4_jax.checkpoint.loading import pieces, shards
from dsv4_jax.checkpoint.masters.params import Masters, check_values, pack
from dsv4_jax.checkpoint.matching import check_same_model, check_same_storages
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.families.registry import describe_params
from dsv4_jax.families.tensors.spec import by_name
from dsv4_jax.model.params import Params, without_routed_experts
from pallas_kernels.expert_bank.reference import Matrices

_ORIGIN = "The update"


def stage_masters(
    masters: Masters,
    config: ModelConfig,
    loaded: Params,  # with the abstract arrays of any offloaded experts
    dtype: DTypeLike,
    experts: ExpertStore | None,
) -> Callable[[Params], Params]:
    """Packs the weights where they lie, and copies them beside the `loaded` ones.

    Returns the function that swaps them in. A draft head stays as it is.
    """
    check_same_model(_ORIGIN, masters.formats.config, config.backbone)
    description, loaded = describe_params(config.backbone), loaded.replace(draft=None)
    stored = masters.formats.storages
    held = {x: pieces.held_as(spec, stored[x], dtype) for x, spec in by_name(description).items()}
    check_same_storages(_ORIGIN, held, by_name(description, loaded))
    try:
        check_values(masters)
        packed, routed = _pack(masters, dtype), None
        if experts and packed.moe:  # they wait where they were packed, since the bank has no room
            routed, packed = (packed.moe.gate_up, packed.moe.down), without_routed_experts(packed)
            description = without_routed_experts(description)
            loaded = without_routed_experts(loaded)
        targets = jax.tree.map(lambda _, param: _sharding(param), description, loaded)
        staged = jax.device_put(packed, targets)
        jax.block_until_ready((staged, routed))
    except RuntimeError as error:  # the arrays have been donated, or there is no room
        raise CheckpointError(f"{_ORIGIN} cannot be staged: {error}") from error
    return partial(_swap, staged, routed, experts)


@jax.jit(static_argnames="dtype")
def _pack(masters: Masters, dtype: DTypeLike) -> Params:
    """Returns no buffer of the trainer's own, which it may go on to donate."""
    return jax.tree.map(jnp.copy, pack(masters, dtype))


def _swap(
    staged: Params, routed: Matrices | None, experts: ExpertStore | None, old: Params
) -> Params:
    if experts and routed:
        with experts.filling() as sink:
            for matrix, stack in enumerate(routed):
                sharding = _sharding(experts.matrices[matrix])
                for layer in range(stack.shape[0]):
                    one = jax.tree.map(itemgetter(slice(layer, layer + 1)), stack)
                    for device, own in shards.by_device(jax.device_put(one, sharding)).items():
                        sink(matrix, device, layer, 0, own)
    return staged.replace(draft=old.draft)


def _sharding(param: Any) -> Sharding:
    return jax.tree.leaves(param)[0].sharding
