"""Fits a model to its machines, from the config alone and before any shard is fetched."""

from absl import logging

from dsv4_jax.checkpoint.checkpoint import Checkpoint
from dsv4_jax.config.settings import Settings
from dsv4_jax.families.tensors.spec import Storages
from dsv4_jax.model.model import Model
from dsv4_jax.runtime.fit.needs import check_disk
from dsv4_jax.runtime.fit.notices import offloading_notice, slow_device_warning
from dsv4_jax.runtime.fit.remedies import find_remedies
from dsv4_jax.runtime.fit.room import Room, can_offload, measure_room
from dsv4_jax.runtime.fit.split import split_memory
from dsv4_jax.runtime.fit.weights import Weights
from dsv4_jax.scheduler.capacity import Capacity

__all__ = ["Room", "can_offload", "fit", "measure_room", "offloading_notice", "slow_device_warning"]


def fit(
    settings: Settings,
    checkpoint: Checkpoint,
    model: Model,
    room: Room,
    storages: Storages,
    *,
    offloads: bool,
) -> Capacity:
    """Chooses how many experts to offload, the size of a step, and the pools.

    `offloads` is `can_offload` of the device. If the model does not fit, a ValueError gives the
    sizes, and the nearest flags that would.
    """
    try:
        capacity = split_memory(settings, model, Weights.of(model, storages), room, offloads)
    except ValueError as shortage:
        remedies = ", or ".join(map(str, find_remedies(settings, model, storages, room, offloads)))
        advice = f" It would fit with {remedies}." if remedies else ""
        raise ValueError(f"{shortage}{advice}") from None
    check_disk(checkpoint, model, room.disk)
    if capacity.limited_by_memory:
        length = capacity.max_model_len
        logging.info("max_model_len is lowered to the %d that the pool holds.", length)
    return capacity
