"""Defines the axes of the mesh, and checks their sizes against a model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh

from dsv4_jax.config.layers import ModelConfig
from dsv4_jax.config.settings import Settings

# Outermost first, so that the axis with the most traffic stays within a host.
AXES = DATA, CONTEXT, TENSOR = "data", "context", "tensor"
_AXIS_TYPES = (AxisType.Auto,) * len(AXES)

AnyMesh = Mesh | AbstractMesh


@dataclass(frozen=True)
class Layout:
    """Holds the size of each axis of the mesh, and says where the experts go."""

    data: int = 1  # replicas, each with its own requests
    context: int = 1  # shards of each sequence's entries and index keys, and of a step's rows
    tensor: int = 1  # shards of the heads and the vocabulary
    expert_parallel: bool = False
    ffn: int = 0  # devices outside the mesh that run the backbone's FFNs instead (the FFN split)

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(
            settings.data_parallel_size,
            settings.decode_context_parallel_size,
            settings.tensor_parallel_size,
            settings.enable_expert_parallel,
            settings.ffn_parallel_size,
        )

    @property
    def devices(self) -> int:
        return self.size(*AXES)

    @property
    def expert_axes(self) -> tuple[str, ...]:
        """Returns the axes over which the routed experts are distributed, each expert whole."""
        return self.split(*(AXES if self.expert_parallel else [TENSOR]))

    @property
    def pooled_replicas(self) -> int:
        """Returns the number of replicas whose rows go to the same set of experts."""
        return self.data if self.expert_parallel or self.ffn else 1

    @property
    def ffn_side(self) -> "Layout":
        """Returns the layout of the FFN devices: each has its own rows and a share of experts."""
        return Layout(data=self.ffn, expert_parallel=True)

    def size(self, *axes: str) -> int:
        return math.prod(getattr(self, axis) for axis in axes)

    def own_row_count(self, rows: int) -> int:
        """Returns how many of a replica's `rows` each context shard takes through the layers."""
        return -(-rows // self.context)

    def split(self, *axes: str) -> tuple[str, ...]:
        """Returns those of `axes` that have more than one device."""
        return tuple(axis for axis in axes if self.size(axis) > 1)

    def mesh(self, devices: Sequence[jax.Device]) -> Mesh:
        return Mesh(np.array(devices).reshape(*map(self.size, AXES)), AXES, _AXIS_TYPES)

    def abstract_mesh(self) -> AbstractMesh:
        return AbstractMesh(tuple(map(self.size, AXES)), AXES, _AXIS_TYPES)

    def check(self, config: ModelConfig) -> None:
        """Raises ValueError unless the mesh divides the model."""
        tensor, attention = f"tensor_parallel_size={self.tensor}", config.attention
        sizes = {"groups of heads": attention.output_groups, "token ids": config.vocab_size}
        for things, count in sizes.items():
            if count % self.tensor:
                raise ValueError(f"{tensor} does not divide the model's {count} {things}.")
        block, width = config.release.block[0], attention.heads * attention.query_dim // self.tensor
        if self.tensor > 1 and config.release.whole_query_blocks and width % block:
            raise ValueError(
                f"{tensor} leaves a device {width} query channels, which is no multiple of the "
                f"{block} that share a scale."
            )
        cause = "enable_expert_parallel" if self.expert_parallel else tensor
        on_mesh = cause, self.size(*self.expert_axes)
        parts = [(config, ("ffn_parallel_size", self.ffn) if self.ffn else on_mesh)]
        parts += [(config.draft_blocks, on_mesh)] if config.draft else []
        for part, (cause, holders) in parts:
            for ffn in part.mixtures.values():
                if ffn.experts % holders:
                    raise ValueError(
                        f"{cause} deals the experts out to {holders} devices, which does not "
                        f"divide the model's {ffn.experts}."
                    )


ONE_DEVICE = Layout()
