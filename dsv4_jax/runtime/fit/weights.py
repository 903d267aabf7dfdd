"""Counts the bytes of a model's weights, wherever its experts are held."""

import math
from dataclasses import dataclass
from typing import Any, Self

import jax

from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.config.sizes import GIB
from dsv4_jax.families.registry import describe_params
from dsv4_jax.families.tensors.deepseek_names import table_tensors
from dsv4_jax.families.tensors.spec import Form, Storages, specs_of
from dsv4_jax.model.model import Model
from dsv4_jax.parallel.sharding import mesh_part
from dsv4_jax.runtime.adapters import adapters_beside
from dsv4_jax.runtime.compile.abstract import abstract_params
from pallas_kernels.expert_bank.reference import STAGING_BUFFERS


@dataclass(frozen=True)
class Weights:
    """Holds the sizes that decide a fit.

    As in `Capacity`, `offloaded` counts the experts of each layer that a device keeps on its host.
    """

    whole: int  # bytes, before any sharding
    mesh: int  # on each device of the mesh, with no expert offloaded
    ffn: int  # on each FFN device with no expert offloaded, or 0 if there are none
    expert: int  # bytes of one routed expert
    experts: int  # how many of each layer's routed experts a device holds
    layers: int  # how many backbone layers have routed experts
    active_parameters: float  # how many parameters each token is multiplied by

    @classmethod
    def of(cls, model: Model, storages: Storages | None = None) -> Self:
        """Measures a model's weights as `storages` holds them, or by default as released."""
        config, layout = model.config, model.layout
        params = abstract_params(model, storages=storages)
        holders = layout.ffn or layout.size(*layout.expert_axes)
        held = [ffn.experts // holders for ffn in config.mixtures.values()]
        routed = device_bytes((params.moe.gate_up, params.moe.down)) if params.moe else 0
        adapters = adapters_beside(model, params)
        slots = {name: device_bytes(x) for name, x in adapters.factors.items()} if adapters else {}
        ffn_slots = slots.get("moe", 0) + slots.get("mlp", 0) if layout.ffn else 0
        return cls(
            whole=sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(params)),
            mesh=device_bytes(mesh_part(params, layout)) + sum(slots.values()) - ffn_slots,
            ffn=device_bytes((params.moe, params.mlp)) + ffn_slots if layout.ffn else 0,
            expert=routed // max(1, sum(held)),
            experts=max(held, default=0),
            layers=len(held),
            active_parameters=_active_parameters(config),
        )

    def on_mesh(self, offloaded: int) -> int:
        """Returns the bytes on each device of the mesh."""
        return self.mesh if self.ffn else self.on_holder(offloaded)

    def on_holder(self, offloaded: int) -> int:
        """Returns the bytes on each device that holds the routed experts."""
        staging = STAGING_BUFFERS * offloaded * self.expert
        return (self.ffn or self.mesh) - self.on_host(offloaded) + staging

    def on_host(self, offloaded: int) -> int:
        """Returns the bytes that each device with routed experts keeps in host memory."""
        return self.layers * offloaded * self.expert

    def offloaded_for(self, gib: float) -> int:
        """Rounds `cpu_offload_gb` up to whole experts of each layer."""
        bytes_per_expert = self.on_host(1)
        return math.ceil(min(self.experts, gib * GIB / bytes_per_expert)) if bytes_per_expert else 0


def device_bytes(arrays: Any) -> int:
    """Returns what each device holds of some sharded arrays, which may be abstract."""
    leaves = jax.tree.leaves(arrays)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def table_bytes(config: ModelConfig) -> int:
    """Returns the size of Engram's tables, as they were released."""
    return sum(tensor.nbytes for tensor in table_tensors(config).values())


def _active_parameters(config: ModelConfig) -> float:
    used = (ffn.experts_per_token / ffn.experts for ffn in config.mixtures.values())
    shares = {Form.EXPERTS: max(used, default=0), Form.EXPERT_IDS: 0}
    shares[Form.EMBEDDING] = config.tied_embeddings  # it is then the output head too
    specs = specs_of(describe_params(config.backbone))
    return sum(math.prod(spec.shape) * shares.get(spec.form, 1) for spec in specs)
