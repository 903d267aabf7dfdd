"""Implements `dsv4 serve`, whose own flags fill the server's `Options`."""

import argparse
import asyncio
import os
import re
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import dsv4_jax
from dsv4_jax.checkpoint.hub import find_tokenizer
from dsv4_jax.config.settings import Settings
from dsv4_jax.config.text_files import decode_text
from dsv4_jax.text.chat import Thinking
from serving import logs
from serving.cli import flags
from serving.options import Options


def _keys_in(path: str) -> list[str]:
    """Reads a key from each line that is not empty."""
    try:
        lines = decode_text(Path(path).read_bytes(), path).splitlines()
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    if not (keys := [line.strip() for line in lines if line.strip()]):
        raise argparse.ArgumentTypeError(f"{path} is empty: it holds no API key.")
    return keys


def _strings(text: str) -> list[str]:
    """Reads a JSON list, as vLLM's flags take, or strings that commas separate."""
    values = flags.json_value(text) if text.startswith("[") else text.split(",")
    if not all(isinstance(each, str) for each in values):
        raise argparse.ArgumentTypeError(f"{text} is not a list of strings")
    return [each.strip() for each in values if each.strip()]


def _lora_module(text: str) -> tuple[str, str]:
    """Reads NAME=PATH, or vLLM's JSON object with those two keys."""
    if text.lstrip().startswith("{"):
        name, path = map(flags.json_value(text).get, ("name", "path"))
    else:
        name, _, path = text.partition("=")
    if not (isinstance(name, str) and isinstance(path, str) and name and path):
        raise argparse.ArgumentTypeError(f"{text} is not NAME=PATH")
    return name, path


# The form of an option's flag, by its type.
_FORMS: dict[Any, dict[str, Any]] = {
    str: {},
    int: {"type": int, "metavar": "N"},
    float: {"type": float, "metavar": "S"},
    bool: {"action": argparse.BooleanOptionalAction},
    Path | None: {"type": Path, "metavar": "FILE"},
    Sequence[str]: {"type": _strings, "metavar": "LIST"},
}
_FLAGGED = [option for option in fields(Options) if option.metadata]


def add_serve(parser: argparse.ArgumentParser) -> None:
    add_options(parser)
    flags.add_settings(parser)
    parser.set_defaults(run=_run, model=None)


def add_options(parser: argparse.ArgumentParser) -> None:
    """Adds MODEL, and a flag for each of the server's options."""
    parser.add_argument("name", nargs="?", metavar="MODEL", help="the same as --model")
    group = parser.add_argument_group("server")
    add = group.add_argument
    for option in _FLAGGED:
        meaning = option.metadata["help"] + (" (default: %(default)s)" if option.default else "")
        add(flags.flag(option.name), default=option.default, help=meaning, **_FORMS[option.type])
    meaning = "the names that clients use in place of MODEL; replies carry the first"
    add("--served-model-name", nargs="+", metavar="NAME", help=meaning)
    meaning = 'for chats that do not say, as in {"thinking": true, "reasoning_effort": "low"}'
    form: dict[str, Any] = {"type": flags.json_value, "metavar": "JSON", "default": {}}
    add("--default-chat-template-kwargs", help=meaning, **form)
    form = {"nargs": "+", "action": "extend", "type": _lora_module, "metavar": "NAME=PATH"}
    add("--lora-modules", help="adapters, which a request names as its model", **form)
    add_key = partial(group.add_mutually_exclusive_group().add_argument, action="extend")
    add_key("--api-key", nargs="+", metavar="KEY", help="callers must present one")
    meaning = "the same, one a line, kept off the command line"
    add_key("--api-key-file", type=_keys_in, metavar="FILE", help=meaning)


def options_from(args: argparse.Namespace) -> Options:
    """Returns the server's `Options`. Call it before `args.model` is given its default."""
    if not (args.name or args.model):
        for name in ("served_model_name", "api_key"):
            if len(values := getattr(args, name) or []) > 1 and _names_a_model(values[-1]):
                raise ValueError(f"{flags.flag(name)} takes several values. Put MODEL before it.")
    names: list[Any] = args.served_model_name or [None]
    keywords = {option.name: getattr(args, option.name) for option in _FLAGGED}
    keywords["default_chat_template_kwargs"] = args.default_chat_template_kwargs
    keywords |= {"served_model_name": names[0], "aliases": tuple(names[1:])}
    keywords["lora_modules"] = dict(modules := args.lora_modules or [])
    if len(keywords["lora_modules"]) < len(modules):
        raise ValueError("--lora-modules gives one name twice.")
    return Options(**keywords, api_key=args.api_key or args.api_key_file)


def _names_a_model(word: str) -> bool:
    from dsv4_jax.families.registry import PRESETS  # imports JAX

    is_hub_id = re.fullmatch(r"[\w.-]+/[\w.-]+", word)
    return bool(word in ("nano", *PRESETS) or is_hub_id or os.path.isdir(word))


def _check_template(settings: Settings, options: Options) -> None:
    """Finds a mistake in the template or its variables now, since weights may load for an hour."""
    from dsv4_jax.families.registry import release_format
    from dsv4_jax.runtime.startup import open_model

    thinking = Thinking.from_options(options.default_chat_template_kwargs).over(Thinking())
    if (template := settings.read_chat_template()) or thinking.variables:
        checkpoint = open_model(settings)
        if not (tokenizer := find_tokenizer(settings.tokenizer, checkpoint.folder)):
            raise ValueError("--chat-template and --default-chat-template-kwargs need a tokenizer.")
        form = release_format(checkpoint.config.family, checkpoint.config_json)
        form.encoder(tokenizer, template).check(thinking)


def _run(args: argparse.Namespace) -> None:
    if args.name and args.model:
        raise ValueError("Give MODEL or --model, not both.")
    options = options_from(args)  # before the model gets its default
    args.model = args.name or args.model or Settings.model
    keywords = flags.settings_from(args)
    settings = Settings(**keywords)
    if options.lora_modules and not settings.enable_lora:
        raise ValueError("--lora-modules needs --enable-lora.")

    # These import JAX, which `--help` should not wait for.
    from serving.server import Ports, serve
    from serving.service import Service

    with logs.writing(), asyncio.Runner() as loop:
        _check_template(settings, options)
        ports = loop.run(Ports.take(options))
        with logs.stage(f"Loading {settings.model}"):  # outside the loop, so that Ctrl-C works
            llm = dsv4_jax.LLM(**keywords)
        is_sound = loop.run(serve(ports, Service(llm, options)))
    if not is_sound:
        os._exit(1)  # an orderly exit would wait for a device that may be stuck
