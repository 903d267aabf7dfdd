"""Flags that commands share, and their translation into `LLM` keywords and `SamplingParams`."""

import argparse
import json
from dataclasses import fields
from typing import Any

from dsv4_jax import SamplingParams
from dsv4_jax.config.settings import Settings

SAMPLING_FLAGS: dict[str, dict[str, Any]] = {
    "max_tokens": {"type": int, "help": "the longest reply (default: what the context holds)"},
    "min_tokens": {"type": int, "help": "the shortest reply"},
    "temperature": {"type": float, "default": 0.0, "help": "0, the default, is greedy"},
    "top_p": {"type": float, "help": "keep the likeliest tokens, up to this probability in all"},
    "top_k": {"type": int, "help": "keep this many of the likeliest tokens"},
    "min_p": {"type": float, "help": "keep tokens at least this likely, relative to the best"},
    "presence_penalty": {"type": float, "help": "subtracted from tokens already in the reply"},
    "frequency_penalty": {"type": float, "help": "the same, for each time they appear"},
    "repetition_penalty": {"type": float, "help": "damps tokens in the prompt or the reply"},
    "stop": {"action": "append", "help": "end the reply at this text; may be repeated"},
    "ignore_eos": {"action": "store_true", "help": "go on past the model's own end"},
}


def json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from error


def add_settings(parser: argparse.ArgumentParser, *, model: bool = True) -> None:
    """A flag for each keyword of `LLM`."""
    forms: dict[Any, dict[str, Any]] = {
        int: {"type": int, "metavar": "N"},
        int | None: {"type": int, "metavar": "N"},
        float: {"type": float, "metavar": "SHARE"},
        float | None: {"type": float, "metavar": "GIB"},
        bool: {"action": argparse.BooleanOptionalAction},
        bool | None: {"action": argparse.BooleanOptionalAction},
        list[str] | None: {"action": "append"},
        dict[str, Any] | None: {"type": json_value, "metavar": "JSON"},
    }
    group = parser.add_argument_group("model and engine")
    for setting in fields(Settings):
        if setting.name == "model" and not model:
            parser.set_defaults(model=setting.default)
            continue
        meaning = setting.metadata["help"]
        if setting.default is not None:
            meaning += " (default: %(default)s)"
        form = forms.get(setting.type, {"choices": setting.metadata.get("choices")})
        group.add_argument(flag(setting.name), default=setting.default, help=meaning, **form)


def settings_from(args: argparse.Namespace) -> dict[str, Any]:
    return {setting.name: getattr(args, setting.name) for setting in fields(Settings)}


def sources_from(args: argparse.Namespace, *names: str) -> list[Any]:
    """A `Source` for each name, or the name itself if it is a file's."""
    from dsv4_jax.research.sources import as_source, is_saved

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


def sampling_from(args: argparse.Namespace) -> SamplingParams:
    given = {name: value for name in SAMPLING_FLAGS if (value := getattr(args, name)) is not None}
    return SamplingParams(**given | {"max_tokens": args.max_tokens})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
