"""Defines the settings of a server, apart from those of its `LLM`."""

# ruff: noqa: RUF009  (the calls among the defaults all return `dataclasses.field`)

import hashlib
import hmac
import math
import re
import ssl
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any

from dsv4_jax.config.checks import check_integer, check_number, error_context
from dsv4_jax.text.chat import Thinking
from serving.errors import ApiError

LAST_PORT = 65535


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _flag(default: Any, meaning: str) -> Any:
    """Declares an option that has a flag of the same name."""
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True, kw_only=True)
class Options:
    """Holds and validates the server's settings, which the flags of `dsv4 serve` fill."""

    host: str = _flag("127.0.0.1", "the address of both ports")
    port: int = _flag(8000, "for HTTP; 0 takes a free one")
    grpc_port: int = _flag(50051, "for gRPC; 0 takes a free one")
    served_model_name: str | None = None
    aliases: Sequence[str] = ()  # further names that a request may use
    lora_modules: Mapping[str, str] = field(default_factory=dict)  # adapters' folders, by name
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    api_key: str | Sequence[str] | None = field(default=None, repr=False)
    share_prefix_cache: bool = _flag(False, "let callers with different keys share cached pages")
    ssl_certfile: Path | None = _flag(None, "a PEM certificate, for TLS")
    ssl_keyfile: Path | None = _flag(None, "its key")
    enable_admin: bool = _flag(False, "allow updates, new adapters, pauses, sleep and cache resets")

    # CORS. With no origins, a browser lets no other site's page call.
    allowed_origins: Sequence[str] = _flag((), 'the origins of pages that may call, as in ["*"]')
    allowed_methods: Sequence[str] = _flag(("*",), "the methods that they may use")
    allowed_headers: Sequence[str] = _flag(("*",), "the headers that they may send")
    allow_credentials: bool = _flag(False, "let them send cookies")

    max_num_queued_reqs: int = _flag(4096, "the most that wait or run")
    max_logprobs: int = _flag(20, "the most a position; -1 is no limit")
    step_timeout: float = _flag(300, "a longer step fails the engine")
    shutdown_timeout: float = _flag(30, "the longest that draining takes")

    disable_log_stats: bool = _flag(False, "log no throughput, queue or cache use")
    disable_uvicorn_access_log: bool = _flag(False, "log no line for each call")
    disable_access_log_for_endpoints: Sequence[str] = _flag(
        (), "nor for these, as in /health,/metrics"
    )
    enable_log_requests: bool = _flag(False, "log each request's id and sampling parameters")

    def __post_init__(self) -> None:
        check_number("--port", self.port, 0, LAST_PORT)
        check_number("--grpc-port", self.grpc_port, 0, LAST_PORT)
        check_integer("--max-num-queued-reqs", self.max_num_queued_reqs, least=1)
        check_integer("--max-logprobs", self.max_logprobs, least=-1)
        check_number("--step-timeout", self.step_timeout, 0, math.inf, "(]")
        check_number("--shutdown-timeout", self.shutdown_timeout, 0, math.inf)
        if self.port == self.grpc_port != 0:
            raise ValueError(f"--port and --grpc-port are both {self.port}.")
        usable = [key.isascii() and key.split() == [key] for key in self.api_keys]
        if self.api_key is not None and not (usable and all(usable)):
            raise ValueError("The API key must be ASCII without spaces, and not empty.")
        for origin in self.allowed_origins:
            if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^\s/*]+", origin):
                raise ValueError(
                    "--allowed-origins takes * or origins such as https://example.com:8443, with "
                    f"no path; got {origin!r}."
                )
        if bool(self.ssl_certfile) != bool(self.ssl_keyfile):
            raise ValueError("TLS needs both --ssl-certfile and --ssl-keyfile.")
        if not isinstance(self.default_chat_template_kwargs, Mapping):
            raise ValueError("--default-chat-template-kwargs must be a JSON object.")
        Thinking.from_options(self.default_chat_template_kwargs)

    @property
    def api_keys(self) -> Sequence[str]:
        return [self.api_key] if isinstance(self.api_key, str) else self.api_key or ()

    def check_key(self, headers: Mapping[str, Any]) -> str | None:
        """Returns the tenant, which is a digest of the caller's key, or None if none is needed.

        The key may come as OpenAI's clients send it, or as Anthropic's do.
        """
        if self.api_key is None:
            return None
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""
        for key in filter(str.isascii, offered):
            if any(hmac.compare_digest(key, known) for known in self.api_keys):
                return hashlib.sha256(key.encode()).hexdigest()
        raise ApiError(HTTPStatus.UNAUTHORIZED, "The API key is missing or wrong.")

    def cache_salt(self, tenant: str | None, requested: str | None) -> str | None:
        """Returns the salt of a request, such that no tenant can reach another's cached pages."""
        if tenant is None or self.share_prefix_cache:
            return requested
        return f"{tenant}:{requested or ''}"

    def tls_context(self) -> ssl.SSLContext | None:
        if not self.ssl_certfile:
            return None
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        files = f"{self.ssl_certfile} and {self.ssl_keyfile}"
        fault = f"{files} are not a certificate and its unencrypted key, in PEM"
        with error_context(fault, OSError):
            context.load_cert_chain(self.ssl_certfile, self.ssl_keyfile, password="")
        return context
