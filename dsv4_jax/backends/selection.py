"""Chooses each op's implementation for a model and a device."""

from collections.abc import Container, Iterator
from dataclasses import fields, replace

import jax
import jax.numpy as jnp
from absl import logging

from dsv4_jax.config.layers import Mlp, ModelConfig
from dsv4_jax.model.layers import Model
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
    """`dtype` is "auto" or "float32"; `kernels` is "auto" or "xla"."""
    if dtype == "float32" or kernels == "xla":
        reason = f"dtype={dtype} and kernels={kernels} ask for it"
    elif not (is_hopper(device) or has_tpu_kernels(device)):
        reason = f"the kernels need a Hopper GPU or a TPU v6e or v7x, not {device.device_kind}"
    elif jax.__version_info__ < OLDEST_JAX_FOR_KERNELS:
        reason = f"the kernels need JAX 0.11.2 or later, and this is {jax.__version__}"
    elif has_tpu_kernels(device):
        from dsv4_jax.backends.tpu_check import tpu_model

        return tpu_model(config, layout)
    else:
        return Model(config, jnp.bfloat16, hopper_ops(config), layout)
    logging.info("Every op runs its XLA reference: %s.", reason)
    return Model(config, jnp.float32 if dtype == "float32" else jnp.bfloat16, Ops(), layout)


def hopper_ops(config: ModelConfig) -> Ops:
    """The Mosaic GPU kernels, but for any op with a size that its kernel does not take."""
    from pallas_kernels.hopper_ops import HOPPER_OPS

    refused: dict[str, str] = {}
    for ops, what, size, accepted in _kernel_limits(config):
        if size not in accepted:
            refused |= dict.fromkeys(ops.split(), f"its kernel does not take {what} of {size}")
    for op, reason in refused.items():
        logging.warning("%s runs its XLA reference: %s.", op, reason)
    served = [field.name for field in fields(Ops) if field.name not in refused]
    logging.info("On Mosaic GPU kernels: %s.", ", ".join(served))
    return replace(Ops(), **{op: getattr(HOPPER_OPS, op) for op in served})


def _kernel_limits(config: ModelConfig) -> Iterator[tuple[str, str, int, Container[int]]]:
    """The ops that a size concerns, its name and value, and the values that their kernels take.

    The products are not here: each looks at its own weight.
    """
    eights, one_block = range(8, 1 << 30, 8), range(128, 8192 + 1, 128)
    head_ops = "attention attention_part compress merge_attention rotate_heads store_rows"
    stream_ops = "pass_streams read_streams recall sum_streams weigh_streams write_streams"
    yield "cutoff", "a vocabulary", config.vocab_size, eights
    yield f"{stream_ops} rms_norm", "a hidden size", config.hidden_size, one_block
    yield "norm_for_linears", "a query rank", config.query_rank, one_block
    if config.latent:
        yield head_ops, "a latent rank", config.latent.rank, (512,)
    else:
        yield head_ops, "a head size", config.head_dim, (128, 256, 512)
    for layer in {*config.layers, *(config.draft.blocks if config.draft else ())}:
        yield f"{head_ops} pack_queries", "a rotary size", layer.rotary.channels, (64,)
        if layer.residual:
            yield stream_ops, "a stream count", layer.residual.streams, (4,)
        if isinstance(ffn := layer.ffn, Mlp):
            yield "swiglu", "a dense width", ffn.width, eights
            continue
        yield "swiglu", "a shared expert width", ffn.shared_width, eights
        yield "experts experts_part route", "an expert count", ffn.experts, range(1024 + 1)
        yield "route", "a chosen count", ffn.chosen, range(32 + 1)
        yield "route", "a group count", ffn.groups[0], range(32 + 1)
    for compression in config.compressions:
        if selection := compression.selection:
            key_ops = "compress index_scores layer_norm pack_queries store_rows"
            yield key_ops, "an index head size", selection.head_dim, (128,)
            yield "index_scores", "an index head count", selection.heads, range(8, 64 + 1, 8)
            yield "top_k", "a k", selection.top_k, range(4, 4096 + 1, 4)
            if blocks := selection.candidates:
                yield "top_k", "a k", blocks.blocks, range(4, 4096 + 1, 4)
                yield "block_scores index_scores", "a block size", blocks.size, (8,)
