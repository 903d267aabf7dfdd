"""Runs a model on the Pallas TPU kernels, which need memory layouts of their own."""

from typing import Any

import jax

from dsv4_jax.backends.limits import supported_ops
from dsv4_jax.backends.tpu_check import check_kernels
from dsv4_jax.cache.pools import PoolSpec
from dsv4_jax.checkpoint.loading import repacking
from dsv4_jax.checkpoint.loading.pieces import host_device
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.model.model import Backend, Model, Scratch
from dsv4_jax.model.params import Params
from dsv4_jax.parallel.layout import ONE_DEVICE, Layout
from pallas_kernels.ops import Ops

CODE_BYTES = 256 << 20  # device memory for the code of all the programs


class Tpu(Backend):
    """Uses kernels for matrix products, attention and the indexer, and leaves the rest to XLA."""

    def ops(self, config: ModelConfig, layout: Layout = ONE_DEVICE) -> Ops:
        return supported_ops("tpu", config, layout)

    def has_kernel(self, ops: Ops, op: str, weight: Any) -> bool:
        return op in ops.kernels

    def check(self, model: Model, device: jax.Device) -> None:
        check_kernels(model, device, host_device())

    def repack(self, params: Params) -> Params:
        return repacking.repack(params)

    def pool_spec(self, spec: PoolSpec) -> PoolSpec:
        return spec.in_lines()

    def peak_scratch(self, model: Model, parts: Scratch) -> int:
        """Estimates a step's peak scratch, given that the compiler reuses memory between parts."""
        largest = max(parts.index_scores + parts.queries, parts.experts, parts.sampler)
        return largest + 3 * parts.streams + parts.rules + CODE_BYTES


TPU = Tpu()
