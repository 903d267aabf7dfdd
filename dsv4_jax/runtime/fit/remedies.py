"""Finds the nearest flags with which a refused model would fit, by trying them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dsv4_jax.config.settings import Settings
from dsv4_jax.config.sizes import GIB
from dsv4_jax.families.tensors.spec import Storages
from dsv4_jax.model.model import Model
from dsv4_jax.parallel.layout import Layout
from dsv4_jax.runtime.fit.capacity import ACCELERATOR
from dsv4_jax.runtime.fit.room import Room
from dsv4_jax.runtime.fit.split import OFFLOADING_SLOTS, split_memory
from dsv4_jax.runtime.fit.weights import Weights
from dsv4_jax.scheduler.capacity import Capacity

UTILIZATIONS = [percent / 100 for percent in range(5, 96, 5)]  # the driver needs the rest
MORE_DEVICES = (2, 4, 8, 16)  # times as many
SHORTEST = 128  # the shortest context or step that is worth suggesting


class Remedy(NamedTuple):
    """Names one setting to change, and what the model then gets."""

    setting: str
    value: Any  # None leaves its flag out
    capacity: Capacity

    def __str__(self) -> str:
        flag = "--" + self.setting.replace("_", "-")
        advice = f"no {flag}" if self.value is None else f"{flag} {self.value}"
        if self.setting.endswith("parallel_size"):
            advice += " on more devices"
        if self.capacity.limited_by_memory:
            return f"{advice} (for contexts of up to {self.capacity.max_model_len:,} tokens)"
        return advice


def find_remedies(
    settings: Settings, model: Model, storages: Storages, room: Room, offloads: bool
) -> Iterator[Remedy]:
    """Yields, for each setting that helps by itself, the nearest value that fits."""
    weights = Weights.of(model, storages)

    def capacity_with(changed: Settings) -> Capacity:
        scale = changed.gpu_memory_utilization / settings.gpu_memory_utilization
        new_room = room._replace(device=room.device and int(room.device * scale))
        if (layout := Layout.of(changed)) == model.layout:
            return split_memory(changed, model, weights, new_room, offloads)
        layout.check(model.config)
        resharded = replace(model, layout=layout)
        return split_memory(changed, resharded, Weights.of(resharded, storages), new_room, offloads)

    for setting, values in _alternatives(settings, model, weights).items():
        for value in values:
            try:
                capacity = capacity_with(replace(settings, **{setting: value}))
            except ValueError:
                continue
            yield Remedy(setting, value, capacity)
            break


def _alternatives(settings: Settings, model: Model, weights: Weights) -> dict[str, Sequence[Any]]:
    """Lists other values of each setting that bears on memory, nearest first."""
    offload_gb, share = settings.cpu_offload_gb, settings.gpu_memory_utilization
    gibs = range(math.ceil(weights.on_host(weights.experts) / GIB) + 1)
    # Automatic offloading fails for want of host memory, so try the largest amounts first.
    offloads = sorted(gibs, key=lambda gib: -gib if offload_gb is None else abs(gib - offload_gb))
    step_tokens = settings.max_num_batched_tokens or ACCELERATOR.step_tokens_for(model.layout)
    return {
        "cpu_offload_gb": [None] if offload_gb == 0 else offloads,
        "gpu_memory_utilization": [higher for higher in UTILIZATIONS if higher > share],
        "max_model_len": _powers_below(settings.max_model_len or model.config.max_positions),
        "max_num_batched_tokens": _powers_below(step_tokens),
        "max_num_seqs": _powers_below(settings.max_num_seqs or OFFLOADING_SLOTS, least=1),
        "kv_cache_memory_bytes": [None] if settings.kv_cache_memory_bytes else [],
        "num_gpu_blocks_override": [None] if settings.num_gpu_blocks_override else [],
        "kv_tiers": [None] if settings.kv_tiers else [],
        "tensor_parallel_size": [settings.tensor_parallel_size * n for n in MORE_DEVICES],
        "ffn_parallel_size": [model.layout.ffn * n for n in MORE_DEVICES if model.layout.ffn],
    }


def _powers_below(value: int, least: int = SHORTEST) -> list[int]:
    powers = (1 << exponent for exponent in reversed(range(value.bit_length())))
    return [power for power in powers if least <= power < value]
