"""Parses a source's name: a target, then options, as in `nano,dtype=float32` or `grpc://host`."""

import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import grpc

import dsv4_jax
from dsv4_jax.checkpoint.hub import find_tokenizer
from dsv4_jax.client import Client
from dsv4_jax.config.checks import check_number, error_context
from dsv4_jax.config.settings import Settings
from dsv4_jax.config.text_files import decode_text
from dsv4_jax.config.vllm import parse_value, translate
from dsv4_jax.research.records.files import SUFFIX_FORMS
from dsv4_jax.research.sources.endpoint import Endpoint
from dsv4_jax.research.sources.hugging_face import Transformers, model_folder
from dsv4_jax.research.sources.source import Source, is_llm
from dsv4_jax.research.sources.whole_sequence import Functional
from dsv4_jax.text.tokenizer import Tokenizer

_OPTION = re.compile(r",\s*([a-z][\w-]*)=")
_SECRET = re.compile(r",\s*api[_-]key=[^,]*|(?<=://)[^/@\s]*@")
KEY_OPTIONS = "api_key", "api_key_file"


def is_saved(source: Any) -> bool:
    """Says whether `source` names a file, such as a saved run, and not a model or a server."""
    if not isinstance(source, str | os.PathLike) or "://" in (name := os.fspath(source)):
        return False
    suffixed = name.removesuffix(".gz").endswith((*SUFFIX_FORMS,)) and not _OPTION.search(name)
    return suffixed or os.path.isfile(os.path.expanduser(name))


def as_source(source: Any, defaults: Mapping[str, Any] | None = None) -> Source:
    """Returns a `Source` for a name, or for an object that can score.

    `defaults` are keywords for an `LLM`, which the name's own options replace.
    """
    if isinstance(source, Source):
        return source
    if is_saved(source):
        raise ValueError(f"{source} is a file, and a model or a server is needed here.")
    if not isinstance(source, str | os.PathLike):
        return _of_object(source)
    name = _SECRET.sub("", os.fspath(source))  # the name is printed and saved
    with error_context(name):
        return _of_name(name, *_parse(os.fspath(source)), defaults or {})


def reserve_devices(sources: Iterable[Source]) -> None:
    """Starts JAX for the largest of the sources' meshes, since it makes CPU devices only once."""
    local = [source.settings for source in sources if source.settings]
    if local and all(settings.nnodes == 1 for settings in local):
        from dsv4_jax.parallel.layout import Layout
        from dsv4_jax.runtime.jax_setup import start_meshes

        start_meshes(max(local, key=lambda x: Layout.of(x).devices + x.ffn_parallel_size))


def _parse(name: str) -> tuple[str, dict[str, Any]]:
    """Splits a name into its target and options. A value is JSON if it can be, or else text."""
    target, *rest = _OPTION.split(name)
    texts = zip((key.replace("-", "_") for key in rest[::2]), rest[1::2], strict=True)
    verbatim = "model", *KEY_OPTIONS
    return target, {key: text if key in verbatim else parse_value(text) for key, text in texts}


def _of_name(
    name: str, target: str, options: dict[str, Any], defaults: Mapping[str, Any]
) -> Source:
    kind, _, rest = target.partition(":")
    if kind in ("http", "https"):
        _check_options(options, "model", "timeout", *KEY_OPTIONS)
        server: Any = Endpoint(target, **_with_key(options))
    elif kind in ("grpc", "grpcs"):
        _check_options(options, "timeout", *KEY_OPTIONS)
        credentials = grpc.ssl_channel_credentials() if kind == "grpcs" else None
        server = Client(rest.strip("/"), credentials=credentials, **_with_key(options))
    elif kind == "transformers":
        _check_options(options, "dtype", "device")
        Transformers.check_installed()
        tokenizer: Any = partial(_transformers_tokenizer, rest)
        return Source(name, lambda _: Transformers(rest, **options), tokenizer)
    elif kind == "functional":
        _check_options(options, "rounding")
        tokenizer = _local(name, Settings(model=rest)).tokenizer
        return Source(name, lambda _: Functional.load(rest, **options), tokenizer)
    elif "://" in target:
        raise ValueError(f"A server is reached by http, https, grpc or grpcs, not {kind}.")
    else:
        _check_options(options, *(each.name for each in fields(Settings) if each.name != "model"))
        settings = Settings(**translate({**defaults, **options, "model": target}))
        return _local(_describe(settings), settings)
    return Source(name, lambda _: server, server=server)


def _local(name: str, settings: Settings) -> Source:
    from dsv4_jax.families.registry import release_format
    from dsv4_jax.runtime.startup import open_model

    checkpoint = open_model(settings)  # a bad name is refused before the other side has run
    chat_format = release_format(checkpoint.config.family, checkpoint.config_json)

    def load(traces: bool) -> Any:
        return dsv4_jax.LLM(**vars(replace(settings, enable_traces=traces)))

    tokenizer = partial(find_tokenizer, settings.tokenizer, checkpoint.folder)
    encoder = partial(chat_format.encoder, template=settings.read_chat_template())
    return Source(name, load, tokenizer, settings=settings, chat_encoder=encoder)


def _transformers_tokenizer(model: str) -> Tokenizer | None:
    try:
        return find_tokenizer(model_folder(model), None)
    except ValueError:  # transformers also runs models with tokenizers of other kinds
        return None


def _of_object(scorer: Any) -> Source:
    if not callable(getattr(scorer, "score", None)):
        raise ValueError(f"A source is a name, or has a `score` method; {scorer!r} is neither.")
    source = Source(getattr(scorer, "name", type(scorer).__name__), lambda _: scorer)
    if is_llm(scorer):
        source.name, source.chat_encoder = _describe(scorer.settings), scorer.chat_encoder_for
        source.tokenizer = lambda: scorer.engine.tokenizer
    elif isinstance(scorer, Transformers):
        source.tokenizer = partial(_transformers_tokenizer, scorer.location)
    elif isinstance(scorer, Client | Endpoint):
        source.server = scorer
    return source


def _describe(settings: Settings) -> str:
    """Returns a source's name for `settings`: the model, and the options that are not defaults."""
    changed = (
        f"{field.name}={value if isinstance(value, str) else json.dumps(value, default=str)}"
        for field in fields(Settings)
        if (value := getattr(settings, field.name)) != field.default
        and field.name not in ("model", "enable_traces")
    )
    return _SECRET.sub("", ",".join([settings.model, *changed]))


def _check_options(options: Mapping[str, Any], *known: str) -> None:
    if unknown := [key for key in options if key not in known]:
        raise ValueError(f"There is no option {unknown[0]}. The options are {', '.join(known)}.")


def _with_key(options: dict[str, Any]) -> dict[str, Any]:
    """Checks a server's `timeout`, and replaces `api_key_file` with the key that it holds."""
    if "timeout" in options:
        check_number("timeout", options["timeout"], 0, math.inf, "()")
    if file := options.pop("api_key_file", None):
        with error_context("api_key_file cannot be read", OSError):
            options["api_key"] = decode_text(Path(file).expanduser().read_bytes(), file).strip()
    return options
