"""Digests the code, the devices and the weights, to key the caches that outlive a process."""

import functools
import hashlib
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxlib

import pallas_kernels
from dsv4_jax.checkpoint.engram import EngramTables
from dsv4_jax.checkpoint.expert_store import ExpertStore
from dsv4_jax.checkpoint.hashing import ShardHash, describe, hash_experts, hash_shards, join_hashes
from dsv4_jax.checkpoint.loading.shards import by_device
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params, without_routed_experts

HARMLESS_FLAGS = "--xla_dump", "--xla_force_host_platform_device_count"
MODEL_CONFIG = "model config or draft head"  # a key of `describe_installation`


class HostNumerics(NamedTuple):
    """Holds what one host knows of all that a page's bits depend on, apart from its tokens."""

    common: bytes  # a digest of what every host has: the installation, shapes and Engram's tables
    shards: list[ShardHash]  # of the weights that this host holds


def host_numerics(
    model: Model,
    params: Params,
    kernels: str,
    experts: ExpertStore | None = None,
    tables: EngramTables | None = None,
) -> HostNumerics:
    """Digests the installation, and hashes this process's shards of the weights."""
    others = without_routed_experts(params)
    routed = experts.matrices if experts else params.moe and (params.moe.gate_up, params.moe.down)
    held = by_device(others)
    digest = hashlib.sha256(installation_digest(model, next(iter(held)), kernels))
    digest.update(describe((others, routed)).encode() + (tables.digest() if tables else b""))
    shards = hash_shards(others, held) + hash_shards(routed, _expert_hashes(routed, experts))
    return HostNumerics(digest.digest(), shards)


def numerics_digest(hosts: Sequence[HostNumerics]) -> bytes:
    """Returns the digest that keys the tiers. It does not depend on where any weight is held."""
    common = sorted({digest for digest, _ in hosts})
    # A follower's tuples arrive as lists.
    shards = (ShardHash(name, tuple(at), lanes) for _, held in hosts for name, at, lanes in held)
    return hashlib.sha256(b"".join(common) + join_hashes(shards)).digest()


def _expert_hashes(routed: Any, experts: ExpertStore | None) -> dict[jax.Device, Any]:
    """Returns each device's routed experts with a hash in place of each, offloaded or not."""
    if experts:
        with experts.by_device() as held:
            return {device: (part.hashes(0), part.hashes(1)) for device, part in held.items()}
    return {device: (*map(hash_experts, both),) for device, both in by_device(routed).items()}


def installation_digest(model: Model, device: jax.Device, kernels: str) -> bytes:
    """Digests all that decides a model's results, apart from its weights."""
    return hashlib.sha256(repr(describe_installation(model, device, kernels)).encode()).digest()


def describe_installation(model: Model, device: jax.Device, kernels: str) -> dict[str, str]:
    """Returns all that decides a model's results apart from its weights, under names for users."""
    flags = os.environ.get("XLA_FLAGS", "").split()
    compiler = jax.__version__, jaxlib.__version__, device.client.platform_version
    return {
        "kind of device": _device_kind(device),
        "version of JAX": " ".join(compiler),
        "version of dsv4-jax": source_digest(),
        MODEL_CONFIG: repr(model.config),
        "dtype": jnp.dtype(model.dtype).name,
        "kernels": " ".join([kernels, *(op.__module__ for op in vars(model.ops).values())]),
        "XLA_FLAGS": " ".join(flag for flag in flags if not flag.startswith(HARMLESS_FLAGS)),
        # The mesh changes no bit. But a TPU lays out each tensor shard's pages in its own way.
        "tensor_parallel_size on TPUs": str(model.layout.tensor) * (device.platform == "tpu"),
    }


@functools.cache  # an upgrade on disk does not change the code that this process runs
def source_digest() -> str:
    """Returns a digest of JAX's version and of every module of the library and the kernels."""
    digest = hashlib.sha256(f"{jax.__version__} {jaxlib.__version__}".encode())
    for package in (Path(__file__).parents[1], Path(pallas_kernels.__file__).parent):
        for file in sorted(package.rglob("*.py")):
            digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def _device_kind(device: jax.Device) -> str:
    """Identifies the device, and for a CPU its model and instruction sets.

    JAX calls every processor "cpu", but compiles for each one's own instructions.
    """
    if device.platform != "cpu":
        return device.device_kind
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    lines = re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", text, re.MULTILINE)
    return " ".join([platform.machine(), *(sorted(set(lines)) or [platform.processor()])])
