"""Chooses the backend for a device."""

import jax
import jax.numpy as jnp
from absl import logging

from dsv4_jax.backends.cpu import CPU
from dsv4_jax.backends.hopper import HOPPER
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.model.model import Model
from dsv4_jax.parallel.layout import ONE_DEVICE, Layout
from pallas_kernels.ops import Ops

OLDEST_JAX_FOR_KERNELS = (0, 11, 2)


def is_hopper(device: jax.Device) -> bool:
    return device.platform == "gpu" and getattr(device, "compute_capability", None) == "9.0"


def has_tpu_kernels(device: jax.Device) -> bool:
    return device.device_kind in ("TPU v6 lite", "TPU7x")


def build_model(
    config: ModelConfig, dtype: str, kernels: str, device: jax.Device, layout: Layout = ONE_DEVICE
) -> Model:
    """Returns the model on the device's kernels, or else on the reference ops, and logs why.

    `dtype` is "auto" or "float32"; `kernels` is "auto" or "xla".
    """
    if dtype == "float32" or kernels == "xla":
        reason = f"dtype={dtype} and kernels={kernels} ask for it"
    elif device.platform == "cpu" and all(layer.attends_densely for layer in config.layers):
        return CPU.model(config, layout)
    elif not (is_hopper(device) or has_tpu_kernels(device)):
        reason = f"the kernels need a Hopper GPU or a TPU v6e or v7x, not {device.device_kind}"
    elif jax.__version_info__ < OLDEST_JAX_FOR_KERNELS:
        reason = f"the kernels need JAX 0.11.2 or later, and this is {jax.__version__}"
    elif has_tpu_kernels(device):
        from dsv4_jax.backends.tpu import TPU

        return TPU.model(config, layout)
    else:
        return HOPPER.model(config, layout)
    logging.info("Every op runs its XLA reference: %s.", reason)
    return Model(config, jnp.float32 if dtype == "float32" else jnp.bfloat16, Ops(), layout)
