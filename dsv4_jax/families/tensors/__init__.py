"""Describes each parameter once, as a `ParamSpec`.

Loading, sharding, converting, dummy weights and the table of released tensors all read this
description. There is a module for each way of naming tensors.
"""

from dataclasses import replace

from dsv4_jax.config.layers import ModelConfig, Mtp
from dsv4_jax.families.tensors import deepseek_names, transformers_names
from dsv4_jax.families.tensors.deepseek_names import table_tensors
from dsv4_jax.families.tensors.dtypes import TensorType
from dsv4_jax.families.tensors.naming import Naming, layer_of
from dsv4_jax.families.tensors.spec import (
    Form,
    ParamSpec,
    Placement,
    Shape,
    Storage,
    by_name,
    scales_name,
    specs_of,
)
from dsv4_jax.model.params import Params

__all__ = [
    "Form",
    "Naming",
    "ParamSpec",
    "Placement",
    "Shape",
    "Storage",
    "by_name",
    "describe_params",
    "layer_of",
    "naming_of",
    "released_tensors",
    "scales_name",
    "specs_of",
    "table_tensors",
]


def describe_params(config: ModelConfig, *, offload: bool = False) -> Params:
    """Returns `Params` with a `ParamSpec` for each one that tensors fill, and NumPy for the rest.

    `offload` places the backbone's routed experts in the expert bank. A draft head keeps its own.
    """
    description = (
        transformers_names.describe(config) if config.latent else deepseek_names.describe(config)
    )
    if not (offload and (moe := description.moe)):
        return description
    gate_up, down = (
        replace(spec, placement=Placement.EXPERT_BANK) for spec in specs_of((moe.gate_up, moe.down))
    )
    return description.replace(moe=moe.replace(gate_up=gate_up, down=down))


def naming_of(config: ModelConfig, stored_layers: int | None = None) -> Naming:
    """`stored_layers` is how many the files have, which a cut model's config no longer says."""
    if not config.latent:
        return deepseek_names.NAMING
    stored_layers = config.draft.layer if isinstance(config.draft, Mtp) else stored_layers
    return transformers_names.naming(stored_layers or len(config.layers))


def released_tensors(config: ModelConfig) -> dict[str, TensorType]:
    """The model's tensors as `config.release` stores them, a layer at a time."""
    table = table_tensors(config)
    for spec in specs_of(describe_params(config)):
        table |= spec.released_tensors()
    return dict(sorted(table.items(), key=lambda item: layer_of(item[0])))
