"""Lists the model families, and sends each question about a model to its own family."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from dsv4_jax.config.fields import ConfigError, Fields
from dsv4_jax.config.layers import ModelConfig, Mtp
from dsv4_jax.config.speculation import Speculation
from dsv4_jax.config.text_files import decode_text
from dsv4_jax.families import (
    deepseek_v2,
    deepseek_v4,
    deepseek_v32,
    deepseek_v41,
    glm,
    llama,
    qwen3,
    qwen3_moe,
)
from dsv4_jax.families.tensors.deepseek_names import table_tensors
from dsv4_jax.families.tensors.dtypes import TensorType
from dsv4_jax.families.tensors.naming import Naming, layer_of
from dsv4_jax.families.tensors.spec import Placement, map_specs, specs_of
from dsv4_jax.model.params import Params
from dsv4_jax.text.formats import FROM_TEMPLATE, ChatFormat
from dsv4_jax.text.tokenizer import Tokenizer
from dsv4_jax.text.tokenizer_files import TEMPLATE_FILE

TEXT = "text_config"  # the key under which a model with vision nests its text model's config
PLACEHOLDERS = "image_token_id", "video_token_id", "audio_token_id"

_MODULES = deepseek_v4, deepseek_v41, deepseek_v32, glm, deepseek_v2, qwen3_moe, qwen3, llama
FAMILIES = {module.FAMILY.model_type: module.FAMILY for module in _MODULES}
PRESETS: dict[str, dict[str, Any]] = {
    name: dict(values) for family in FAMILIES.values() for name, values in family.presets.items()
}


def parse_config(
    values: Mapping[str, Any],
    source: str = "config",
    overrides: Mapping[str, Any] | None = None,
    speculation: Speculation | None = None,
) -> ModelConfig:
    """Parses the content of a `config.json` by its family, with a draft head if one is asked for.

    `overrides` replace keys of `values` or of its `text_config`. One that is never read is refused.
    """
    original, overrides = _flat(values, source), _flat(overrides or {}, "hf_overrides")
    if "n_layers" in original and "model_type" not in original:
        raise ConfigError(
            f"{source} is the config of DeepSeek's inference/ program. Use the config.json that "
            "lies beside the released weights."
        )
    fields = Fields(original | overrides, f"{source} with hf_overrides" if overrides else source)
    family = _family(fields)
    fields.values = {**fields.values, "model_type": family}
    parser = FAMILIES[family]
    placeholders = tuple(fields.integer(key, least=0) for key in PLACEHOLDERS if key in fields)
    config = replace(parser.parse_model(fields), placeholder_ids=placeholders)
    if speculation:
        if not parser.parse_draft:
            raise ConfigError(f"{source}: {family} has no draft head for speculative_config.")
        draft = parser.parse_draft(fields, config, speculation, Fields(original, source))
        config = replace(config, draft=draft)
    if unread := [key for key in overrides if key not in fields.read]:
        raise ConfigError(
            f"hf_overrides sets {unread[0]!r}, which has no effect on {source}. The keys that do "
            f"are {', '.join(sorted(fields.read))}."
        )
    return config


def overridden(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the content of a `config.json` with `overrides` written into it."""
    flat = _flat(overrides, "hf_overrides")
    if TEXT not in values:
        return {**values, **flat}
    outer = {key: flat.get(key, value) for key, value in values.items()}
    return outer | {TEXT: values[TEXT] | {k: v for k, v in flat.items() if k not in values}}


def _flat(values: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Merges `text_config` into the top level, whose values win."""
    outer = {key: value for key, value in values.items() if key != TEXT}
    text = Fields(values, source).section(TEXT).values
    return outer | {key: value for key, value in text.items() if outer.get(key) is None}


def _family(fields: Fields) -> str:
    if "architectures" not in fields:
        return str(fields.choice("model_type", FAMILIES))
    listed = [[family.architecture] for family in FAMILIES.values()]
    family = list(FAMILIES)[listed.index(fields.choice("architectures", listed))]
    fields.only("model_type", family)
    return family


def describe_params(config: ModelConfig, *, offload: bool = False) -> Params:
    """Returns `Params` whose leaves are a `ParamSpec` where tensors fill them, or else NumPy.

    `offload` places the backbone's routed experts in the expert bank. A draft head keeps its own.
    """
    description = FAMILIES[config.family].describe_params(config)
    if not (offload and (moe := description.moe)):
        return description
    in_bank = partial(replace, placement=Placement.EXPERT_BANK)
    gate_up, down = map_specs(in_bank, (moe.gate_up, moe.down))
    return description.replace(moe=moe.replace(gate_up=gate_up, down=down))


def naming_of(config: ModelConfig, stored_layers: int | None = None) -> Naming:
    """Returns the rules for the model's tensor names.

    `stored_layers` is how many layers the files have, which a shortened config no longer says.
    """
    stored_layers = config.draft.layer if isinstance(config.draft, Mtp) else stored_layers
    return FAMILIES[config.family].naming(config, stored_layers or len(config.layers))


def released_tensors(config: ModelConfig) -> dict[str, TensorType]:
    """Returns the types of the model's tensors as `config.release` stores them, in layer order."""
    table = table_tensors(config)
    for spec in specs_of(describe_params(config)):
        table |= spec.released_tensors()
    return dict(sorted(table.items(), key=lambda item: layer_of(item[0])))


def release_format(family: str, config_json: Mapping[str, Any]) -> ChatFormat:
    """Returns the chat format of the release that has this `config.json`."""
    return FAMILIES[family].chat_format(config_json)


def guess_format(tokenizer: Tokenizer) -> ChatFormat:
    """Guesses the chat format from a family's `identifying_token` and any nearby config.json."""
    path = tokenizer.path.with_name("config.json")
    config_json = json.loads(decode_text(path.read_bytes(), path)) if path.exists() else None
    matches = (
        family
        for family in reversed(FAMILIES.values())
        if family.identifying_token and tokenizer.token_id(family.identifying_token) is not None
    )
    if family := next(matches, None) or FAMILIES.get((config_json or {}).get("model_type", "")):
        return family.chat_format(config_json)
    has_template = tokenizer.path.with_name(TEMPLATE_FILE).exists()
    return (
        FROM_TEMPLATE
        if has_template or "chat_template" in tokenizer.settings
        else deepseek_v32.CHAT
    )
