"""Adds up what a model needs of each device, host and disk, and refuses too much."""

from dataclasses import replace

import jax.numpy as jnp

from dsv4_jax.checkpoint.checkpoint import Checkpoint
from dsv4_jax.config.settings import Settings
from dsv4_jax.config.sizes import GIB, format_size, parse_size
from dsv4_jax.model.model import REFERENCE, Model
from dsv4_jax.runtime.fit.capacity import pool_bytes
from dsv4_jax.runtime.fit.scratch import fetch_bytes, working_bytes
from dsv4_jax.runtime.fit.weights import Weights, table_bytes
from dsv4_jax.scheduler.capacity import Capacity

Needs = dict[str, int]  # bytes, by what takes them

LOADING_BYTES = 2_500_000_000  # a device's scratch while it loads, before there are pools
PROCESS_BYTES = 10 * GIB  # of the host, for Python, JAX and the compilers of a released model
PROCESS_SHARE = 1 / 3  # of the weights in host memory, if that is less: small models need little


def loading_bytes(weights: int) -> int:
    """Estimates the scratch with which a device loads that many bytes of weights."""
    return min(LOADING_BYTES, weights)


def mesh_needs(settings: Settings, model: Model, weights: Weights, capacity: Capacity) -> Needs:
    """Lists what each device of the mesh holds."""
    held, pools = weights.on_mesh(capacity.offloaded), pool_bytes(model, capacity)
    scratch = max(_working(settings, model, capacity), loading_bytes(held) - sum(pools.values()))
    return {"weights": held, **pools, "scratch": scratch}


def ffn_needs(settings: Settings, model: Model, weights: Weights, capacity: Capacity) -> Needs:
    """Lists what each FFN device holds. It runs the same program as the mesh does."""
    held = weights.on_holder(capacity.offloaded)
    scratch = max(_working(settings, model, capacity), loading_bytes(held))
    return {"weights": held, "scratch": scratch}


def _working(settings: Settings, model: Model, capacity: Capacity) -> int:
    rows = capacity.buckets[-1]
    working = working_bytes(settings, model, rows, capacity.slots)
    return working + fetch_bytes(model, rows, capacity.rounds)


def host_needs(
    settings: Settings, model: Model, weights: Weights, capacity: Capacity, on_cpu: bool
) -> Needs:
    """Lists what the fullest host holds. On a CPU, that includes all that its devices do."""
    layout, offloaded = model.layout, capacity.offloaded
    per_host = (layout.devices + layout.ffn) // settings.nnodes
    in_mesh, for_ffns = min(per_host, layout.devices), min(per_host, layout.ffn)
    needs = {"offloaded experts": (for_ffns or in_mesh) * weights.on_host(offloaded)}
    if on_cpu:
        mesh_weights = in_mesh * weights.on_mesh(offloaded)
        needs["weights"] = mesh_weights + for_ffns * weights.on_holder(offloaded)
    if settings.load_format != "dummy":  # dummy weights have short tables
        needs["Engram's tables"] = table_bytes(model.config)
    process = min(PROCESS_BYTES, int(PROCESS_SHARE * sum(needs.values())))
    if on_cpu:
        needs["pools"] = in_mesh * sum(pool_bytes(model, capacity).values())
    tiers = (spec.partition(":") for spec in settings.kv_tiers or ())
    needs["kv_tiers"] = sum(parse_size(size) for kind, _, size in tiers if kind == "host")
    return needs | {"the process": process}


def check_needs(holder: str, needs: Needs, usable: int) -> None:
    """Raises ValueError if `needs` come to more than `holder` has."""
    if (needed := sum(needs.values())) > usable:
        parts = ", ".join(f"{format_size(size)} for {name}" for name, size in needs.items() if size)
        raise ValueError(
            f"{holder} needs {format_size(needed)} of memory ({parts}), which is "
            f"{format_size(needed - usable)} more than the {format_size(usable)} that are usable."
        )


def check_disk(checkpoint: Checkpoint, model: Model, free: int) -> None:
    """Raises ValueError unless the rest of the download fits in `free` bytes of disk."""
    if (needed := _download_bytes(checkpoint, model)) > free:
        raise ValueError(
            f"{format_size(needed)} of {checkpoint.repo} are still to be fetched, and the disk "
            f"that holds {checkpoint.folder} has {format_size(free)} free. Free "
            f"{format_size(needed - free)} more, or set HF_HOME to a folder on a larger disk."
        )


def _download_bytes(checkpoint: Checkpoint, model: Model) -> int:
    """Estimates the size of the files that the checkpoint needs, less those that are cached."""
    if not (missing := checkpoint.files_to_fetch()):
        return 0
    if checkpoint.manifest:
        return sum(checkpoint.manifest.files[name].bytes for name in missing)
    assert checkpoint.folder
    packed = replace(model, dtype=jnp.bfloat16, backend=REFERENCE)  # as large as in the files
    weights = Weights.of(packed, checkpoint.expected_storages(packed.dtype)).whole
    cached = sum(file.stat().st_size for file in checkpoint.folder.glob("*.safetensors"))
    return max(0, weights + table_bytes(model.config) - cached)
