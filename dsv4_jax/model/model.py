"""Defines `Model`, which holds all that is static, and the `Backend` that it runs on."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from dsv4_jax.cache.pools import PoolSpec, describe_pools
from dsv4_jax.config.layers import GroupedQuery, Latent, ModelConfig, Run
from dsv4_jax.config.lora import AdapterRoom
from dsv4_jax.model.params import Params
from dsv4_jax.model.replay import NOTHING_RETURNED, Returned
from dsv4_jax.model.rounding import EXACT, Rounding
from dsv4_jax.parallel.layout import ONE_DEVICE, Layout
from pallas_kernels.dense_attention.reference import Heads
from pallas_kernels.ops import Ops


class Scratch(NamedTuple):
    """Lists the bytes that each part of a step needs for a time, beside weights and pools."""

    index_scores: int
    queries: int
    streams: int  # of one copy of the residual streams
    experts: int
    engram: int
    sampler: int
    rules: int  # the part of `sampler` that stays between steps


@dataclass(frozen=True)
class Backend:
    """Adapts a model to one kind of device. This base runs the reference ops, on any device.

    The others are in `dsv4_jax.backends`.
    """

    branches: ClassVar[bool] = False  # a step may skip work by a `cond`, which would stall a GPU

    def ops(self, config: ModelConfig, layout: Layout = ONE_DEVICE) -> Ops:
        """Returns the kernels that take this model's sizes, and the reference for other ops."""
        return Ops()

    def model(self, config: ModelConfig, layout: Layout = ONE_DEVICE) -> "Model":
        """Returns the model on this backend's ops, with bfloat16 activations."""
        return Model(config, jnp.bfloat16, self.ops(config, layout), layout, self)

    def has_kernel(self, ops: Ops, op: str, weight: Any) -> bool:
        """Says whether a kernel runs `op`, and not XLA. Only matrix products look at `weight`."""
        return False

    def check(self, model: "Model", device: jax.Device) -> None:
        """Raises RuntimeError if the kernels cannot be trusted on this device."""

    def unrolling(self, run: Run, rows: int) -> int:
        """Returns how many copies of a run's pattern make up one round of its loop."""
        return 1

    def takes_late_rows(self, layout: Layout) -> bool:
        """Says whether a step can be launched before its decodes' Engram rows are known."""
        return False

    def repack(self, params: Params) -> Params:
        """Returns loaded weights in the kernels' memory layout. It may consume `params`."""
        return params

    def pool_spec(self, spec: PoolSpec) -> PoolSpec:
        """Returns a pool's description in the memory layout that the kernels read."""
        return spec

    def peak_scratch(self, model: "Model", parts: Scratch) -> int:
        """Estimates a step's peak scratch bytes, assuming that no two parts share memory."""
        # The reference linear expands its matrix to float32, and the head is the largest.
        config, expands = model.config, model.ops.linear is Ops.linear
        head = 4 * config.vocab_size * config.hidden_size if expands else 0
        by_row = parts.queries + 3 * parts.streams + parts.experts
        return parts.index_scores + by_row + parts.sampler + head


REFERENCE = Backend()


@dataclass(frozen=True)
class Model:
    """Holds all that is static about a model. It is hashable, so it can key compiled programs."""

    config: ModelConfig
    dtype: DTypeLike  # of activations: bfloat16 rounds as the publisher does; float32 never rounds
    ops: Ops
    layout: Layout = ONE_DEVICE
    backend: Backend = REFERENCE
    rounding: Rounding = EXACT  # what the functional model simulates in float32
    returned: Returned = NOTHING_RETURNED
    adapter_room: AdapterRoom | None = None  # if steps take LoRA adapters

    @property
    def heads(self) -> Heads:
        """Describes one device's heads, in a model whose layers attend densely."""
        spec, shards = self.config.attention, self.layout.tensor
        if isinstance(spec, GroupedQuery):
            return Heads(spec.heads // shards, spec.kv_heads // shards, spec.head_dim)
        assert isinstance(spec, Latent)
        return Heads(spec.heads // shards, 1, spec.head_dim, spec.rank)

    @property
    def pools(self) -> dict[str, PoolSpec]:
        """Describes one device's share of each pool's rows, as the backend holds them."""
        specs = describe_pools(self.config, self.dtype, self.layout.tensor)
        return {name: self.backend.pool_spec(spec) for name, spec in specs.items()}

    @property
    def whole_pools(self) -> dict[str, PoolSpec]:
        """Describes the pools with their rows whole, as one device would hold them."""
        return replace(self, layout=ONE_DEVICE).pools
