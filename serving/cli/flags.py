"""Defines the commands' shared flags, and turns them into `LLM` keywords and `SamplingParams`."""

import argparse
import json
import re
from dataclasses import fields
from fractions import Fraction
from typing import Any

from dsv4_jax import SamplingParams
from dsv4_jax.config.settings import Settings
from dsv4_jax.config.vllm import translate

SAMPLING_FLAGS: dict[str, dict[str, Any]] = {
    "max_tokens": {"type": int, "help": "the longest reply (default: what the context holds)"},
    "min_tokens": {"type": int, "help": "the shortest reply"},
    "temperature": {"type": float, "help": "0, the default, is greedy"},
    "top_p": {"type": float, "help": "keep the likeliest tokens, up to this probability in all"},
    "top_k": {"type": int, "help": "keep this many of the likeliest tokens"},
    "min_p": {"type": float, "help": "keep tokens at least this likely, relative to the best"},
    "presence_penalty": {"type": float, "help": "subtracted from tokens already in the reply"},
    "frequency_penalty": {"type": float, "help": "the same, for each time they appear"},
    "repetition_penalty": {"type": float, "help": "damps tokens in the prompt or the reply"},
    "stop": {"action": "append", "help": "end the reply at this text; may be repeated"},
    "ignore_eos": {"action": "store_true", "help": "go on past the model's own end"},
}

# vLLM's flags that `translate` folds into settings, and their types.
_VLLM_NAMES: dict[str, Any] = {
    "device_memory_utilization": float,
    "spec_method": str,
    "spec_tokens": int,
    "tokenizer_revision": str,
}


def json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from error


def count(text: str) -> int:
    """Reads a number as vLLM does: 32k is 32,000, 32K is 32,768, and auto is -1."""
    if match := re.fullmatch(r"(\d+\.?\d*)([kmgtKMGT])", text.strip()):
        base = 1000 if match[2].islower() else 1024
        return int(Fraction(match[1]) * base ** ("kmgt".index(match[2].lower()) + 1))
    return -1 if text == "auto" else int(text)


# The form of a setting's flag, by its type. Any other is a string.
_FORMS: dict[Any, dict[str, Any]] = {
    int: {"type": int, "metavar": "N"},
    int | None: {"type": count, "metavar": "N"},
    float: {"type": float, "metavar": "SHARE"},
    float | None: {"type": float, "metavar": "GIB"},
    bool: {"action": argparse.BooleanOptionalAction},
    bool | None: {"action": argparse.BooleanOptionalAction},
    list[str] | None: {"action": "append"},
    dict[str, Any] | None: {"type": json_value, "metavar": "JSON"},
}
_SETTINGS = {setting.name: setting for setting in fields(Settings)}


def add_named_settings(parser: Any, *names: str) -> None:
    """Adds the flags of these fields of `Settings` to a parser, or to a group of one."""
    for setting in (_SETTINGS[name] for name in names):
        meaning, choices = setting.metadata["help"], setting.metadata["choices"]
        meaning += "" if setting.default is None else " (default: %(default)s)"
        form = _FORMS.get(setting.type, {"metavar": choices and "{" + ",".join(choices) + "}"})
        parser.add_argument(flag(setting.name), default=setting.default, help=meaning, **form)


def add_settings(parser: argparse.ArgumentParser, *, model: bool = True) -> None:
    """Adds a flag for each keyword of `LLM`. `Settings` checks their values."""
    group = parser.add_argument_group("model and engine")
    parser.set_defaults(model=Settings.model)
    add_named_settings(group, *(name for name in _SETTINGS if model or name != "model"))
    for name, kind in _VLLM_NAMES.items():
        group.add_argument(flag(name), type=kind, help=argparse.SUPPRESS)
    group.description = "Flags of vLLM that change nothing here are taken too, and --config FILE."


def settings_from(args: argparse.Namespace) -> dict[str, Any]:
    """Returns a value for every field of `Settings`."""
    defaults = {name: setting.default for name, setting in _SETTINGS.items()}
    return defaults | translate({name: getattr(args, name) for name in (*defaults, *_VLLM_NAMES)})


def sources_from(args: argparse.Namespace, *names: str) -> list[Any]:
    """Returns a `Source` for each name, or the name itself if it is that of saved results."""
    from dsv4_jax.research.sources.names import as_source, is_saved

    keywords = settings_from(args)
    sources: list[Any] = [name if is_saved(name) else as_source(name, keywords) for name in names]
    if not any(getattr(source, "settings", None) for source in sources):
        for name in keywords.keys() - {"model", "tokenizer"}:
            if keywords[name] != getattr(Settings, name):
                raise ValueError(f"{flag(name)} is for a model that this engine runs, and none is.")
    return sources


def add_sampling(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    for name, form in SAMPLING_FLAGS.items():
        group.add_argument(flag(name), **form)


def sampling_from(args: argparse.Namespace, **defaults: Any) -> SamplingParams:
    """Puts the flags over the model's `defaults`. Only a flag sets a temperature or a length."""
    overridden = Settings(**settings_from(args)).override_generation_config or {}
    if overridden.get("temperature") is None:
        defaults["temperature"] = 0.0
    if overridden.get("max_new_tokens") is None:
        defaults["max_tokens"] = None
    given = {name: value for name in SAMPLING_FLAGS if (value := getattr(args, name)) is not None}
    return SamplingParams(**defaults | given)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
