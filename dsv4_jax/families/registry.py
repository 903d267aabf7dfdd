"""Turns any supported `config.json` into the layer table, through its family's module."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from dsv4_jax.config.fields import ConfigError, Fields
from dsv4_jax.config.layers import DSpark, ModelConfig, Mtp
from dsv4_jax.config.speculation import Speculation
from dsv4_jax.families import deepseek_v4, deepseek_v32, deepseek_v41

TEXT = "text_config"  # where a model with vision keeps the rest
PLACEHOLDERS = "image_token_id", "video_token_id", "audio_token_id"


class Parser(Protocol):
    def model(self, fields: Fields) -> ModelConfig: ...

    def draft(
        self, fields: Fields, config: ModelConfig, asked: Speculation, own: Fields
    ) -> Mtp | DSpark:
        """`own` are the file's fields, without overrides."""


class Family(NamedTuple):
    architecture: str
    parser: Parser


FAMILIES = {
    "deepseek_v4": Family("DeepseekV4ForCausalLM", deepseek_v4),
    "deepseek_v41": Family("DeepseekV41ForCausalLM", deepseek_v41),
    "deepseek_v32": Family("DeepseekV32ForCausalLM", deepseek_v32),
    "glm_moe_dsa": Family("GlmMoeDsaForCausalLM", deepseek_v32),
}


def parse_config(
    values: Mapping[str, Any],
    source: str = "config",
    overrides: Mapping[str, Any] | None = None,
    speculation: Speculation | None = None,
) -> ModelConfig:
    """`overrides` replace keys of `values` or of its text part. An unread one is refused."""
    own, overrides = _flat(values, source), _flat(overrides or {}, "hf_overrides")
    if "n_layers" in own and "model_type" not in own:
        raise ConfigError(
            f"{source} is the config of DeepSeek's inference/ program. Use the config.json that "
            "lies beside the released weights."
        )
    fields = Fields(own | overrides, f"{source} with hf_overrides" if overrides else source)
    family = _family(fields)
    fields.values = {**fields.values, "model_type": family}
    parser = FAMILIES[family].parser
    placeholders = tuple(fields.integer(key, least=0) for key in PLACEHOLDERS if key in fields)
    config = replace(parser.model(fields), placeholder_ids=placeholders)
    if speculation:
        config = replace(
            config, draft=parser.draft(fields, config, speculation, Fields(own, source))
        )
    if unread := [key for key in overrides if key not in fields.read]:
        raise ConfigError(
            f"hf_overrides sets {unread[0]!r}, which has no effect on {source}. The keys that do "
            f"are {', '.join(sorted(fields.read))}."
        )
    return config


def overridden(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The `config.json` that says what `values` do with `overrides`."""
    flat = _flat(overrides, "hf_overrides")
    if TEXT not in values:
        return {**values, **flat}
    outer = {key: flat.get(key, value) for key, value in values.items()}
    return outer | {TEXT: values[TEXT] | {k: v for k, v in flat.items() if k not in values}}


def _flat(values: Mapping[str, Any], source: str) -> dict[str, Any]:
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
