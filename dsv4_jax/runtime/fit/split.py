"""Splits a device's memory between experts, pools and the scratch of a step."""

import math
from dataclasses import replace

from dsv4_jax.cache.pages import pages_for
from dsv4_jax.config.settings import Settings
from dsv4_jax.config.sizes import format_size
from dsv4_jax.model.model import Model
from dsv4_jax.runtime.fit import capacity as sizing
from dsv4_jax.runtime.fit.needs import check_needs, ffn_needs, host_needs, loading_bytes, mesh_needs
from dsv4_jax.runtime.fit.room import Room
from dsv4_jax.runtime.fit.scratch import fetch_bytes, working_bytes
from dsv4_jax.runtime.fit.weights import STAGING_BUFFERS, Weights
from dsv4_jax.scheduler.capacity import Capacity

LINK_BYTES_PER_SECOND = 50e9  # PCIe 5
PREFILL_PARAMETERS_PER_SECOND = 20_000 * 13e9  # V4-Flash's tokens/s, times active parameters
CHUNK_FACTORS = (1, 2, 4)  # multiples of the default max_num_batched_tokens

# With offloading the pools are kept small: memory that they take lowers the expert bank's hit rate.
OFFLOADING_SLOTS = 32
ENTRIES_SHARE = 0.06  # of the device, at most
LONG_REQUESTS = 8  # that run at once, if a lower max_model_len leaves room for them
SNAPSHOT_ALLOWANCE = 1 / 8  # beyond the entries, so that prefixes can still be cached

NO_OFFLOADING = "Only a Hopper GPU can keep experts in host memory."


def split_memory(
    settings: Settings, model: Model, weights: Weights, room: Room, offloads: bool
) -> Capacity:
    """Returns a capacity that fits the devices and the hosts, or raises ValueError."""
    offload_gb = settings.cpu_offload_gb
    offloaded = weights.offloaded_for(offload_gb or 0)
    if offloaded and not offloads:
        raise ValueError(f"cpu_offload_gb={offload_gb:g} is not available here. {NO_OFFLOADING}")
    if room.device is None:  # a CPU gains nothing by offloading, and has no transfer to hide
        return _checked_capacity(room, settings, model, weights, offloaded)
    if offloaded:
        return _with_offloading(room, settings, model, weights)
    try:
        capacity = _on_devices(room.device, settings, model, weights, offloaded=0)
    except ValueError as shortage:
        # In a model of very few layers, the staging buffers would take all that offloading frees.
        if offload_gb == 0 or weights.layers <= STAGING_BUFFERS:
            raise
        if not offloads:
            raise ValueError(f"{shortage} {NO_OFFLOADING}") from None
        return _with_offloading(room, settings, model, weights)
    check_needs("The host", host_needs(settings, model, weights, capacity, on_cpu=False), room.host)
    return capacity


def _with_offloading(room: Room, settings: Settings, model: Model, weights: Weights) -> Capacity:
    """Returns a capacity with offloaded experts, and chooses its step size.

    It takes the smallest step whose compute hides the experts' transfer, or else the largest that
    fits. A larger step needs more scratch, which sends more experts to the host.
    """
    assert room.device is not None
    offload_gb, user_tokens = settings.cpu_offload_gb, settings.max_num_batched_tokens
    usual = sizing.ACCELERATOR.step_tokens_for(model.layout)
    slots, capacity = settings.max_num_seqs or OFFLOADING_SLOTS, None
    for step_tokens in [user_tokens] if user_tokens else [usual * n for n in CHUNK_FACTORS]:
        trial = replace(settings, max_num_seqs=slots, max_num_batched_tokens=step_tokens)
        rows = sizing.choose_buckets(step_tokens, slots, sizing.ACCELERATOR)[-1]
        needed = _fewest_offloaded(room.device, trial, model, weights, slots, rows)
        least = min(needed, weights.experts)
        offloaded = weights.offloaded_for(offload_gb) if offload_gb else least
        if capacity and offloaded < needed:
            break
        try:
            capacity = _checked_capacity(room, trial, model, weights, offloaded)
        except ValueError:
            if not capacity:
                raise
            break
        compute = step_tokens * weights.active_parameters / PREFILL_PARAMETERS_PER_SECOND
        if compute / model.layout.tensor >= weights.on_host(offloaded) / LINK_BYTES_PER_SECOND:
            break
    assert capacity
    return capacity


def _fewest_offloaded(
    usable: int, settings: Settings, model: Model, weights: Weights, slots: int, rows: int
) -> int:
    """Counts the experts of each layer that must be offloaded to make room for modest pools.

    If even offloading them all is not enough, it returns one more than a device holds.
    """
    if model.layout.ffn:
        most_rounds = pages_for(slots * (settings.max_model_len or model.config.max_positions))
        working = working_bytes(settings, model, rows, slots)
        working += fetch_bytes(model, rows, most_rounds)
        other_bytes = max(working, loading_bytes(weights.ffn))
    else:
        pools = _modest_pool_bytes(usable, settings, model, slots, rows)
        running = (pools + working_bytes(settings, model, rows, slots) + 1) / sizing.USABLE_SHARE
        other_bytes = max(math.ceil(running), loading_bytes(weights.mesh))
    counts = range(weights.experts + 1)
    return next((n for n in counts if weights.on_holder(n) + other_bytes <= usable), len(counts))


def _modest_pool_bytes(usable: int, settings: Settings, model: Model, slots: int, rows: int) -> int:
    """Sizes the pools for at most one request of the model's full length, unless the user has."""
    if settings.kv_cache_memory_bytes or settings.num_gpu_blocks_override:
        return sum(sizing.pool_bytes(model, sizing.plan_capacity(settings, model, usable)).values())

    def entry_bytes(tokens: int) -> int:
        return sizing.entry_bytes(model, rows, -(-pages_for(tokens) // model.layout.context))

    full, max_model_len = model.config.max_positions, settings.max_model_len
    useful = min(entry_bytes(full), min(slots, LONG_REQUESTS) * entry_bytes(max_model_len or full))
    entries = max(min(useful, ENTRIES_SHARE * usable), entry_bytes(max_model_len or 1))
    allowance = SNAPSHOT_ALLOWANCE * settings.caches_prefixes
    return sizing.slot_bytes(model, slots, rows) + math.ceil(entries * (1 + allowance))


def _checked_capacity(
    room: Room, settings: Settings, model: Model, weights: Weights, offloaded: int
) -> Capacity:
    """Gives the pools what is left with that many experts offloaded, and checks the result."""
    if room.device is None:
        capacity = sizing.plan_capacity(settings, model, None, offloaded)
    else:
        capacity = _on_devices(room.device, settings, model, weights, offloaded)
    needs = host_needs(settings, model, weights, capacity, on_cpu=room.device is None)
    check_needs("The host", needs, room.host)
    return capacity


def _on_devices(
    usable: int, settings: Settings, model: Model, weights: Weights, offloaded: int
) -> Capacity:
    """Returns the capacity that accelerators of `usable` bytes allow, or raises ValueError."""
    held, on_host = weights.on_mesh(offloaded), weights.on_host(offloaded)
    aside = f" with {format_size(on_host)} of experts offloaded" if offloaded else ""
    taken = f"The weights take {format_size(held)} of each device{aside}"
    if held > usable:
        excess = f"{format_size(held - usable)} more than the {format_size(usable)} that are usable"
        raise ValueError(f"{taken}, which is {excess}.")
    if model.layout.ffn:  # first, or the scratch that both sides have would get the blame
        check_needs("Each FFN device", {"weights": weights.on_holder(offloaded)}, usable)
    try:
        capacity = sizing.plan_capacity(settings, model, usable - held, offloaded)
    except ValueError as error:
        raise ValueError(f"{taken}, and {format_size(usable)} are usable. {error}") from None
    check_needs("Each device", mesh_needs(settings, model, weights, capacity), usable)
    if model.layout.ffn:
        check_needs("Each FFN device", ffn_needs(settings, model, weights, capacity), usable)
    return capacity
