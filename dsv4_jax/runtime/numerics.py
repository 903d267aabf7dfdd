"""Digests the code, the devices and the weights, to key the caches that outlive a process."""

import functools
import hashlib
import os
import platform
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib

import pallas_kernels
from dsv4_jax.checkpoint.expert_store import ExpertStore
from dsv4_jax.checkpoint.hashing import fingerprint, hash_experts
from dsv4_jax.checkpoint.loading.shards import by_device
from dsv4_jax.model.model import Model
from dsv4_jax.model.params import Params, without_routed_experts

HARMLESS_FLAGS = "--xla_dump", "--xla_force_host_platform_device_count"


def numerics_digest(
    model: Model, params: Params, kernels: str, experts: ExpertStore | None = None
) -> bytes:
    """Digests the installation and this process's shards of the weights, offloaded or not."""
    others = by_device(without_routed_experts(params))
    devices, routed = sorted(others, key=lambda device: device.id), _expert_hashes(params, experts)
    digest = hashlib.sha256(installation_digest(model, devices[0], kernels))
    for device in devices:
        hashes, tree = jax.tree.flatten(routed.get(device))
        digest.update(fingerprint(others[device]) + str(tree).encode())
        digest.update(b"".join(array.tobytes() for array in hashes))
    return digest.digest()


def _expert_hashes(params: Params, experts: ExpertStore | None) -> dict[jax.Device, list[Any]]:
    if experts:
        with experts.by_device() as held:
            return {device: [part.hashes(0), part.hashes(1)] for device, part in held.items()}
    resident = by_device(params.moe and (params.moe.gate_up, params.moe.down))
    return {device: [*map(hash_experts, stacks)] for device, stacks in resident.items()}


def installation_digest(model: Model, device: jax.Device, kernels: str) -> bytes:
    """Digests all that decides a model's results, apart from its weights."""
    flags = os.environ.get("XLA_FLAGS", "").split()
    described = {
        "config": model.config,
        "dtype": jnp.dtype(model.dtype).name,
        "kernels": kernels,
        "ops": [op.__module__ for op in vars(model.ops).values()],
        "device": _device_kind(device),
        "mesh": model.layout,
        "compiler": (jax.__version__, jaxlib.__version__, device.client.platform_version),
        "flags": [flag for flag in flags if not flag.startswith(HARMLESS_FLAGS)],
        "source": source_digest(),
    }
    return hashlib.sha256(repr(described).encode()).digest()


@functools.cache  # an upgrade on disk does not change the code that this process runs
def source_digest() -> str:
    """Returns a digest of JAX's version and of every module of the library and the kernels."""
    digest = hashlib.sha256(f"{jax.__version__} {jaxlib.__version__}".encode())
    for package in (Path(__file__).parents[1], Path(pallas_kernels.__file__).parent):
        for file in sorted(package.rglob("*.py")):
            digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def _device_kind(device: jax.Device) -> list[str]:
    """Identifies the device, and for a CPU its model and instruction sets.

    JAX calls every processor "cpu", but compiles for each one's own instructions.
    """
    if device.platform != "cpu":
        return [device.device_kind]
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    lines = re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", text, re.MULTILINE)
    return [platform.machine(), *(sorted(set(lines)) or [platform.processor()])]
