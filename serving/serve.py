"""`dsv4 serve`."""

import argparse
import asyncio
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

import dsv4_jax
from dsv4_jax.config.settings import Settings
from dsv4_jax.text.chat import Thinking
from dsv4_jax.text.formats import CHAT_FORMATS
from dsv4_jax.text.tokenizer import find_tokenizer
from serving import flags
from serving.options import Options


def _key_in(path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(str(error)) from error


SERVER_FLAGS: dict[str, dict[str, Any]] = {
    "host": {"help": "the address of both ports"},
    "port": {"type": int, "help": "for HTTP; 0 takes a free one"},
    "grpc_port": {"type": int, "metavar": "PORT", "help": "for gRPC; 0 takes a free one"},
    "served_model_name": {"metavar": "NAME", "help": "the name that clients use in place of MODEL"},
    "default_chat_template_kwargs": {
        "type": flags.json_value,
        "metavar": "JSON",
        "help": 'for chats that do not say, as in {"thinking": true, "reasoning_effort": "low"}',
    },
    "ssl_certfile": {"type": Path, "metavar": "FILE", "help": "a PEM certificate, for TLS"},
    "ssl_keyfile": {"type": Path, "metavar": "FILE", "help": "its key"},
    "enable_admin": {"action": "store_true", "help": "allow weight updates and cache resets"},
    "max_num_queued_reqs": {"type": int, "metavar": "N", "help": "the most that wait or run"},
    "max_logprobs": {"type": int, "metavar": "N", "help": "the most a position; -1 is no limit"},
    "step_timeout": {"type": float, "metavar": "S", "help": "a longer step fails the engine"},
    "shutdown_timeout": {"type": float, "metavar": "S", "help": "the longest that draining takes"},
}


def add_serve(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="MODEL", help="the same as --model")
    group, defaults = parser.add_argument_group("server"), Options()
    for name, form in SERVER_FLAGS.items():
        default = getattr(defaults, name)
        meaning = form["help"] + (" (default: %(default)s)" if default else "")
        group.add_argument(flags.flag(name), **form | {"default": default, "help": meaning})
    key = group.add_mutually_exclusive_group()
    key.add_argument("--api-key", metavar="KEY", help="what callers must present")
    key.add_argument(
        "--api-key-file",
        dest="api_key",
        type=_key_in,
        metavar="FILE",
        help="the same, kept off the command line",
    )
    flags.add_settings(parser)
    parser.set_defaults(run=_run, model=None)


def _check_template_variables(settings: Settings, options: Options) -> None:
    """Only the checkpoint knows which there are, and its weights may take an hour to load."""
    from dsv4_jax.engine.startup import open_model

    if (thinking := Thinking.from_options(options.default_chat_template_kwargs)).variables:
        checkpoint = open_model(settings)
        if not (tokenizer := find_tokenizer(settings.tokenizer, checkpoint.folder)):
            raise ValueError("--default-chat-template-kwargs needs a tokenizer.")
        CHAT_FORMATS[checkpoint.config.family].encoder(tokenizer).check(thinking)


def _run(args: argparse.Namespace) -> None:
    if args.name and args.model:
        raise ValueError("Give MODEL or --model, not both.")
    args.model = args.name or args.model or Settings.model
    keywords = flags.settings_from(args)
    settings = Settings(**keywords)
    options = Options(**{each.name: getattr(args, each.name) for each in fields(Options)})

    # These import JAX, which `--help` should not wait for.
    from serving.server import Ports, serve
    from serving.service import Service

    _check_template_variables(settings, options)
    with asyncio.Runner() as loop:
        ports = loop.run(Ports.take(options))
        service = Service(dsv4_jax.LLM(**keywords), options)  # out here, where Ctrl-C is heard
        if not loop.run(serve(ports, service)):
            os._exit(1)  # an orderly exit would wait for a device that may be stuck
