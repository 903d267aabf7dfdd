"""Defines what a model family must supply."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dsv4_jax.config.fields import Fields
from dsv4_jax.config.layers import DSpark, ModelConfig, Mtp
from dsv4_jax.config.speculation import Speculation
from dsv4_jax.families.tensors.naming import Naming
from dsv4_jax.model.params import Params
from dsv4_jax.text.formats import ChatFormat


@dataclass(frozen=True)
class Family:
    """Holds all that sets one family's releases apart: config, tensor names and chat format."""

    # As `config.json` spells them.
    model_type: str
    architecture: str

    parse_model: Callable[[Fields], ModelConfig]
    # Takes the fields, the backbone, the user's request, and the fields without `hf_overrides`.
    # It is None in a family that has no draft head.
    parse_draft: Callable[[Fields, ModelConfig, Speculation, Fields], Mtp | DSpark] | None

    describe_params: Callable[[ModelConfig], Params]  # with a `ParamSpec` for each leaf
    naming: Callable[[ModelConfig, int], Naming]  # also takes the number of layers in the files

    chat_format: Callable[[Mapping[str, Any] | None], ChatFormat]  # takes `config.json`, if any
    presets: Mapping[str, Mapping[str, Any]]  # each release's `config.json`, for dummy weights
    identifying_token: str | None = None  # a token that no family earlier in the registry has
