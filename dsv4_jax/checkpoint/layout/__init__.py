"""Describes each parameter once: the released tensors that fill it, and their usual size.

Loading, dummy weights and the table of released tensors all read this description. There is a
module for each way of naming tensors.
"""

from dsv4_jax.checkpoint.files import TensorType
from dsv4_jax.checkpoint.layout import latent, windowed
from dsv4_jax.checkpoint.layout.naming import Naming, layer_of
from dsv4_jax.checkpoint.layout.stack import Form, Shape, Stack, Storage, scales_name, stacks_of
from dsv4_jax.checkpoint.layout.windowed import table_tensors
from dsv4_jax.config.layers import ModelConfig, Mtp
from dsv4_jax.model.params import Params

__all__ = [
    "Form",
    "Naming",
    "Shape",
    "Stack",
    "Storage",
    "describe_params",
    "layer_of",
    "naming_of",
    "released_tensors",
    "scales_name",
    "stacks_of",
    "table_tensors",
]


def describe_params(config: ModelConfig) -> Params:
    """`Params` with a `Stack` for each parameter that tensors fill, and NumPy for the rest."""
    return latent.describe(config) if config.latent else windowed.describe(config)


def naming_of(config: ModelConfig, stored_layers: int | None = None) -> Naming:
    """`stored_layers` is how many the files have, which a cut model's config no longer says."""
    if not config.latent:
        return windowed.NAMING
    stored_layers = config.draft.layer if isinstance(config.draft, Mtp) else stored_layers
    return latent.naming(stored_layers or len(config.layers))


def released_tensors(config: ModelConfig) -> dict[str, TensorType]:
    """The model's tensors as `config.release` stores them, a layer at a time."""
    table = table_tensors(config)
    for stack in stacks_of(describe_params(config)):
        table |= stack.released_tensors()
    return dict(sorted(table.items(), key=lambda item: layer_of(item[0])))
