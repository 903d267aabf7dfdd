"""Compiles the step for a TPU slice without the hardware. This needs libtpu, but no network."""

import importlib.util
import math
import os
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.experimental import topologies

from dsv4_jax.config.cards import Slice
from dsv4_jax.config.checks import error_context
from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.config.settings import Settings
from dsv4_jax.parallel.layout import Layout

HOST_CHIPS = 4
# What libtpu would otherwise ask the cloud's metadata server. It compiles for any kind regardless.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # no chip is taken, so a server may be running
}


@dataclass(frozen=True)
class CompiledStep:
    """Holds the compiler's account of one device's memory for a step, in bytes."""

    rows: int
    arguments: int  # weights and state
    in_place: int  # the part of the arguments that the results overwrite
    scratch: int  # includes the results that are not written in place
    code: int

    @classmethod
    def of(cls, traced: jax.stages.Traced, rows: int) -> "CompiledStep":
        used = traced.lower().compile().memory_analysis()
        assert used
        arguments, in_place = used.argument_size_in_bytes, used.alias_size_in_bytes
        scratch = used.temp_size_in_bytes + used.output_size_in_bytes - in_place
        return cls(rows, arguments, in_place, scratch, used.generated_code_size_in_bytes)

    @property
    def total(self) -> int:
        return self.arguments + self.scratch + self.code


def topology_devices(tpus: Slice) -> list[jax.Device]:
    """Returns stand-ins for the slice's devices, which can be compiled for but run nothing."""
    if not importlib.util.find_spec("libtpu"):
        raise ValueError("--compile needs libtpu: on Python 3.12, install dsv4-jax[tpu].")
    os.environ.update(_OFFLINE)
    with error_context(f"libtpu does not know the slice {tpus}", RuntimeError):
        return topologies.get_topology_desc(str(tpus).replace("v7x", "tpu7x"), "tpu").devices


def filling(settings: Settings, config: ModelConfig, tpus: Slice) -> Settings:
    """Returns settings that use every device of the slice.

    Unless they already name a mesh, it gets tensor parallelism within a host, data parallelism over
    the rest, and expert parallelism.
    """
    if settings.ffn_parallel_size:
        raise ValueError("A plan with ffn_parallel_size can be made for GPUs, but not for a slice.")
    if (mesh_devices := Layout.of(settings).devices) == tpus.devices:
        return settings
    if mesh_devices > 1:
        raise ValueError(f"The mesh has {mesh_devices} devices, but {tpus} has {tpus.devices}.")
    tensor = math.gcd(HOST_CHIPS, tpus.devices, config.attention.output_groups, config.vocab_size)
    sizes: Any = {"tensor_parallel_size": tensor, "data_parallel_size": tpus.devices // tensor}
    settings = replace(settings, enable_expert_parallel=True, **sizes)
    Layout.of(settings).check(config)
    return settings
