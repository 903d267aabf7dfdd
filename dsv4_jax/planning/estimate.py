"""Estimates what a model needs of a mesh, from the engine's own shapes and shardings alone."""

import sys
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from dsv4_jax.backends.hopper import HOPPER
from dsv4_jax.backends.tpu import TPU
from dsv4_jax.cache.pages import PAGE_TOKENS, Lifetime, pages_for
from dsv4_jax.cache.pools import unit_bytes
from dsv4_jax.checkpoint.checkpoint import Checkpoint
from dsv4_jax.config.cards import COLLECTIVE_SECONDS, TPUS, Card, Slice
from dsv4_jax.config.settings import Settings
from dsv4_jax.families.registry import PRESETS
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params
from dsv4_jax.parallel.layout import Layout
from dsv4_jax.parallel.sharding import Ffns, mesh_part
from dsv4_jax.planning.floor import cache_bytes, touched_share
from dsv4_jax.planning.tpu_slices import CompiledStep, filling, topology_devices
from dsv4_jax.planning.traffic import Traffic, step_traffic
from dsv4_jax.runtime.compile.abstract import abstract_params, abstract_step
from dsv4_jax.runtime.fit import Room, fit
from dsv4_jax.runtime.fit.needs import ffn_needs, host_needs, mesh_needs
from dsv4_jax.runtime.fit.room import free_disk_bytes
from dsv4_jax.runtime.fit.weights import Weights, device_bytes, table_bytes
from dsv4_jax.runtime.startup import open_model
from dsv4_jax.scheduler.capacity import Capacity
from pallas_kernels.ops import Ops


@dataclass(frozen=True)
class Offloading:
    """Describes the routed experts that each device keeps in host memory."""

    experts: int  # of each layer
    bytes: int
    resident_share: float


@dataclass(frozen=True)
class MeshPlan:
    """Holds a mesh's memory, its traffic and the least time of a decode step.

    Sizes are in bytes per device. A field is None if the model does not fit well enough to work it
    out.
    """

    devices: int
    memory_bytes: dict[str, int]
    decode_collective_bytes: int | None = None  # sent in one step
    prefill_collective_bytes: int | None = None  # sent in the largest step
    decode_link_bytes: int | None = None  # sent across the FFN split
    prefill_link_bytes: int | None = None
    decode_floor_bytes: int | None = None  # the least that a decode step must read
    decode_floor_seconds: float | None = None
    decode_collectives: int | None = None  # in one step, counting transfers across the FFN split
    prefill_collectives: int | None = None
    decode_send_seconds: float | None = None  # for all that the step sends; None on a TPU
    prefill_send_seconds: float | None = None
    decode_step_seconds: float | None = None  # the floor and the sending, one after the other


@dataclass(frozen=True, kw_only=True)
class Plan(MeshPlan):
    """Holds the result of `dsv4 plan`.

    If the FFNs have devices of their own, `ffn` describes those, and the other fields describe the
    attention devices.
    """

    mesh: Layout
    usable_bytes: int
    cache_bytes_per_token: float  # of entries and index keys, before any sharding
    host_bytes: int  # Engram's tables, which each host maps
    usable_host_bytes: int
    host_memory_bytes: dict[str, int] = field(default_factory=dict)  # of the fullest host
    offloading: Offloading | None = None
    problem: str | None = None
    max_model_len: int | None = None
    max_num_batched_tokens: int | None = None
    requests_that_fit: int | None = None  # at once, each with the workload's context
    compiled: tuple[CompiledStep, ...] = ()  # the decode step, and the largest
    ffn: MeshPlan | None = None


def plan(
    settings: Settings,
    target: Card | Slice,
    batch: int,
    context: int,
    *,
    host_memory: int = sys.maxsize,
    compiles: bool = False,
    steps: Collection[str] = ("decode", "prefill"),
) -> Plan:
    """Plans for `batch` requests that decode at once, each with `context` tokens.

    For a slice of TPUs, `compiles` adds the compiler's memory use for that step and the largest.
    Traffic is counted only for `steps`, since tracing one takes seconds.
    """
    checkpoint, on_tpus = open_for_planning(settings), isinstance(target, Slice)
    if isinstance(target, Slice):
        settings = filling(settings, checkpoint.config, target)
    layout, card = Layout.of(settings), TPUS[target.kind] if isinstance(target, Slice) else target
    dtype = jnp.float32 if settings.dtype == "float32" else jnp.bfloat16
    # The reference ops exchange the same arrays as the kernels, and trace with any version of JAX.
    model = served = Model(checkpoint.config, dtype, Ops(), layout)
    if (settings.dtype, settings.kernels) == ("auto", "auto"):
        served = (TPU if on_tpus else HOPPER).model(model.config, layout)
    model, served = (replace(x, adapter_room=settings.adapter_room) for x in (model, served))

    storages = checkpoint.expected_storages(model.dtype)
    all_params, weights = abstract_params(served, storages=storages), Weights.of(served, storages)
    params, ffns = mesh_part(all_params, layout), Ffns(all_params.moe, all_params.mlp)
    usable = int(card.memory * settings.gpu_memory_utilization)
    base_plan = Plan(
        devices=layout.devices,
        mesh=layout,
        usable_bytes=usable,
        memory_bytes={"weights": weights.mesh},
        cache_bytes_per_token=unit_bytes(served.whole_pools, Lifetime.ENTRIES) / PAGE_TOKENS,
        host_bytes=table_bytes(model.config),
        usable_host_bytes=host_memory,
        ffn=MeshPlan(layout.ffn, {"weights": weights.ffn}) if layout.ffn else None,
    )
    room = Room(usable, host_memory, free_disk_bytes(checkpoint))
    try:
        capacity = fit(settings, checkpoint, served, room, storages, offloads=not on_tpus)
    except ValueError as error:
        return replace(base_plan, problem=str(error))

    fitting, requests = _requests_that_fit(capacity, context), -(-batch // layout.data)
    rows, largest = requests * (1 + capacity.drafts), capacity.buckets[-1]
    buckets = next((size for size in capacity.buckets if size >= rows), largest), largest
    resident = replace(capacity, offloaded=0)  # devices exchange the same rows either way
    sizes = {"decode": (buckets[0], context, requests), "prefill": (largest, context, 1)}
    traffic = {step: step_traffic(model, resident, *sizes[step]) for step in steps}

    def step_fields(side: int, floor: int) -> dict[str, Any]:
        """Returns what a step sends and reads, on the attention side (0) or the FFN side (1)."""
        fields = {"decode_floor_bytes": floor, "decode_floor_seconds": floor / card.bandwidth}
        for step, sides in traffic.items():
            fields |= _traffic_fields(step, sides[side], card, is_split=bool(layout.ffn))
        if (sending := fields.get("decode_send_seconds")) is not None:
            fields["decode_step_seconds"] = floor / card.bandwidth + sending
        return fields

    result = replace(
        base_plan,
        memory_bytes=mesh_needs(settings, served, weights, capacity),
        host_memory_bytes=host_needs(settings, served, weights, capacity, on_cpu=False),
        offloading=_offloading(weights, capacity.offloaded),
        problem=_problem(capacity, fitting, batch, context),
        max_model_len=capacity.max_model_len,
        max_num_batched_tokens=capacity.step_tokens,
        requests_that_fit=fitting,
        **step_fields(0, _floor_bytes(model, params, requests, context)),
    )
    if layout.ffn:
        memory = ffn_needs(settings, served, weights, capacity)
        ffn_step = step_fields(1, _weight_floor_bytes(model, ffns, requests))
        return replace(result, ffn=MeshPlan(layout.ffn, memory, **ffn_step))
    if not (compiles and isinstance(target, Slice)):
        return result
    mesh = layout.mesh(topology_devices(target))
    trace = partial(abstract_step, served, capacity, mesh=mesh, storages=storages)
    try:
        compiled = tuple(CompiledStep.of(trace(n), n) for n in sorted(set(buckets)))
    except jax.errors.JaxRuntimeError as error:
        return replace(result, problem=f"The compiler refuses a step: {str(error).splitlines()[0]}")
    return replace(result, compiled=compiled)


def open_for_planning(settings: Settings) -> Checkpoint:
    """Reads the model's config. A preset needs no `load_format`, since no weight is read."""
    is_preset = settings.model in PRESETS
    return open_model(replace(settings, load_format="dummy") if is_preset else settings)


def _traffic_fields(step: str, traffic: Traffic, card: Card, *, is_split: bool) -> dict[str, Any]:
    """Returns the fields of a `MeshPlan` that describe one step's traffic."""
    sent, collectives = traffic.within + traffic.across, traffic.collectives + traffic.transfers
    return {
        f"{step}_collective_bytes": traffic.within,
        f"{step}_link_bytes": traffic.across if is_split else None,
        f"{step}_collectives": collectives,
        f"{step}_send_seconds": card.link and sent / card.link + collectives * COLLECTIVE_SECONDS,
    }


def _requests_that_fit(capacity: Capacity, context: int) -> int:
    """Counts the requests of `context` tokens that fit at once, spread evenly over the shards."""
    if context > capacity.max_model_len:
        return 0
    return capacity.replicas * min(capacity.slots, capacity.entry_pages // pages_for(context))


def _offloading(weights: Weights, offloaded: int) -> Offloading | None:
    if not offloaded:
        return None
    return Offloading(offloaded, weights.on_host(offloaded), 1 - offloaded / weights.experts)


def _floor_bytes(model: Model, params: Params, requests: int, context: int) -> int:
    """Returns the least that a device reads in a decode step, of weights and of KV cache.

    It assumes even routing, and picks that are spread evenly over the context shards.
    """
    weights = _weight_floor_bytes(model, params, requests)
    config, layout = model.config, model.layout
    cache = requests * cache_bytes(config, context, model.dtype, layout.context, layout.tensor)
    unread = params.draft, None if config.tied_embeddings else params.embedding
    return round(weights - device_bytes(unread) + cache)


def _weight_floor_bytes(model: Model, params: Params | Ffns, requests: int) -> int:
    """Returns a device's weight bytes, less unchosen experts and the hash-routing tables."""
    moe, rows = params.moe, 1 + model.config.drafts
    if not moe:
        return device_bytes(params)
    touched = touched_share(model.config, requests * rows * model.layout.pooled_replicas)
    unread = device_bytes((moe.gate_up, moe.down)) * (1 - touched)
    return round(device_bytes(params) - device_bytes(moe.routing.tables) - unread)


def _problem(capacity: Capacity, fitting: int, batch: int, context: int) -> str | None:
    """Says why the workload does not fit, or returns None if it does."""
    if context > capacity.max_model_len:
        return f"A context of {context:,} tokens exceeds max_model_len, {capacity.max_model_len:,}."
    if batch > fitting:
        slots = capacity.slots * capacity.replicas
        limit = f"max_num_seqs={capacity.slots}" if fitting == slots else "The pool of entries"
        return f"{limit} leaves room for {fitting:,} such requests at once, not {batch:,}."
    return None
