"""Writes the start-up messages that tell a user where the model runs."""

import jax

from dsv4_jax.backends.selection import OLDEST_JAX_FOR_KERNELS, has_tpu_kernels, is_hopper
from dsv4_jax.config.settings import Settings
from dsv4_jax.config.sizes import GIB, format_size
from dsv4_jax.families.tensors.spec import Storages
from dsv4_jax.model.model import Model
from dsv4_jax.runtime.fit.capacity import pool_bytes
from dsv4_jax.runtime.fit.weights import Weights
from dsv4_jax.scheduler.capacity import Capacity
from pallas_kernels.ops import Ops

RELEASED_BYTES = GIB  # of weights; a smaller model is a toy, which runs well enough on a CPU


def offloading_notice(model: Model, storages: Storages, capacity: Capacity) -> str | None:
    """Says in one line how each device's memory was split, if any expert is offloaded."""
    if not capacity.offloaded:
        return None
    weights = Weights.of(model, storages)
    resident = weights.experts - capacity.offloaded
    return (
        f"Routed experts: {format_size(weights.on_host(capacity.offloaded))} in host memory and "
        f"{format_size(weights.layers * resident * weights.expert)} on the device "
        f"({resident / weights.experts:.0%} resident). "
        f"Pools: {format_size(sum(pool_bytes(model, capacity).values()))}, for {capacity.slots} "
        f"requests and contexts of up to {capacity.max_model_len:,} tokens. "
        f"Prefill: chunks of {capacity.step_tokens:,} tokens."
    )


def slow_device_warning(
    settings: Settings, model: Model, storages: Storages, device: jax.Device
) -> str | None:
    """Returns a warning if a full-size model would run on a CPU, or fall back to reference ops."""
    asked_for_reference = settings.dtype == "float32" or settings.kernels == "xla"
    if device.platform != "cpu" and (asked_for_reference or model.ops != Ops()):
        return None
    if (size := Weights.of(model, storages).whole) <= RELEASED_BYTES:
        return None
    subject = f"{settings.model} ({format_size(size)} of weights)"
    extra = f"dsv4-jax[{'tpu' if device.platform == 'tpu' else 'cuda'}]"
    if device.platform == "cpu":
        count = model.layout.devices + model.layout.ffn
        where = "the CPU" if count == 1 else f"{count} virtual CPU devices"
        return (
            f"{subject} will run on {where}, very slowly, because JAX sees no accelerator. For a "
            f"GPU, install {extra}, and check the driver, JAX_PLATFORMS and CUDA_VISIBLE_DEVICES."
        )
    slowly = f"{subject} will run on the reference ops, many times slower than on the kernels"
    if is_hopper(device) or has_tpu_kernels(device):
        oldest = ".".join(map(str, OLDEST_JAX_FOR_KERNELS))
        return f"{slowly}, which need JAX {oldest}. This is {jax.__version__}: install {extra}."
    return (
        f"{slowly}, which need a Hopper GPU (H100 or H200) or a TPU v6e or v7x. This is "
        f'{device.device_kind}. Pass kernels="xla" to accept that.'
    )
