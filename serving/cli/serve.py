"""Implements `dsv4 serve`."""

import argparse
import asyncio
import os

import dsv4_jax
from dsv4_jax.checkpoint.hub import find_tokenizer
from dsv4_jax.config.settings import Settings
from dsv4_jax.text.chat import Thinking
from serving import logs
from serving.cli import flags
from serving.cli.server_flags import add_options, options_from
from serving.options import Options


def add_serve(parser: argparse.ArgumentParser) -> None:
    add_options(parser)
    flags.add_settings(parser)
    parser.set_defaults(run=_run, model=None)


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
