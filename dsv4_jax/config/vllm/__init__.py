"""Reads keywords as a vLLM script or launch line gives them."""

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from dsv4_jax.config.settings import Settings
from dsv4_jax.config.vllm.arguments import ALIASES, ARGUMENTS

# vLLM's values that mean one of ours. Its other loaders read the same safetensors.
_LOADERS = "hf", "fastsafetensors", "instanttensor", "runai_streamer"
_SAME_VALUES: dict[str, dict[Any, Any]] = {
    "dtype": {"bfloat16": "auto", "float": "float32"},
    "load_format": dict.fromkeys(_LOADERS, "auto"),
    "max_model_len": {-1: None, "auto": None},
}
# Keys of speculative_config that change only how many drafts are accepted, or how fast.
_DRAFT_TUNING = (
    "attention_backend",
    "disable_padded_drafter_batch",
    "draft_sample_method",
    "draft_tensor_parallel_size",
    "enforce_eager",
    "moe_backend",
)


def translate(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Returns keywords for `Settings`, dropping those of vLLM that are accepted but have no effect.

    Raises ValueError for an unsupported vLLM argument. An unknown keyword is left in the result.
    """
    known = {setting.name for setting in fields(Settings)}
    translated: dict[str, Any] = {}
    for name, value in keywords.items():
        if name in known:
            if value is not None:  # which in vLLM asks for the default
                translated[name] = _our_value(name, value)
        elif name in ARGUMENTS:
            check_argument(name, value, name)
        elif name not in (*ALIASES, "tokenizer_revision"):
            translated[name] = value
    for alias, target in ALIASES.items():
        if (value := keywords.get(alias)) is not None:
            name, _, key = target.partition(".")
            translated[name] = {**translated.get(name, {}), key: value} if key else value
    if isinstance(config := translated.get("speculative_config"), Mapping):
        translated["speculative_config"] = _our_speculation(config)
    _check_tokenizer_revision(keywords)
    return translated


def check_argument(name: str, value: Any, spelling: str) -> None:
    """Refuses an unsupported vLLM argument, without repeating its value, which may be a secret."""
    rule = ARGUMENTS[name].rule
    if value is not None and not rule.takes(value):
        raise ValueError(f"vLLM's {spelling} is not supported as it is given. {rule.advice}")


def parse_value(text: str) -> Any:
    """Reads JSON, or Python's True and False. Anything else is a string."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text


def _our_value(name: str, value: Any) -> Any:
    if name == "dtype":
        value = str(value).removeprefix("torch.")
    return _SAME_VALUES.get(name, {}).get(value, value) if isinstance(value, str | int) else value


def _our_speculation(config: Mapping[str, Any]) -> dict[str, Any]:
    ours = {key: value for key, value in config.items() if key not in _DRAFT_TUNING}
    return ours | {"method": "mtp"} if ours.get("method") == "deepseek_mtp" else ours


def _check_tokenizer_revision(keywords: Mapping[str, Any]) -> None:
    if (revision := keywords.get("tokenizer_revision")) is None:
        return
    separate = keywords.get("tokenizer") not in (None, keywords.get("model"))
    if separate or revision != keywords.get("revision"):
        raise ValueError(
            "vLLM's tokenizer_revision is not supported as it is given. revision pins the model's "
            "tokenizer too. For another one, download it and name its folder as the tokenizer."
        )
