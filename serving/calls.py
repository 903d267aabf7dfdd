"""Tracks each open call on either port, and bounds the memory that all their bodies take."""

import re
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, TypeVar

from serving import limits, logs
from serving.adapters import NamedAdapter
from serving.errors import ApiError
from serving.options import Options

T = TypeVar("T")

ID_HEADER = "x-request-id"
PLAIN_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)  # safe in a header and in the log


@dataclass
class Call:
    """Holds the identity, body size and outcome of one HTTP or gRPC call."""

    id: str
    tenant: str | None = None  # a digest of its API key
    caller: str | None = None  # whose share of the slots it uses; None if it has its own
    adapter: NamedAdapter | None = None  # the one that it has named as its model
    is_admin: bool = False  # whether it has passed `Service.check_admin`
    body_bytes: int = 0
    held_bytes: int = 0  # as `Calls` has counted it

    status: str = "cancelled"  # until it has been answered
    cause: str = ""  # of a refusal
    tokens: Counter[str] = field(default_factory=Counter)  # by kind, for the log


current: ContextVar[Call] = ContextVar("call")


def within(call: Call, function: Callable[..., T], *args: Any) -> T:
    """Calls `function` with `call` as the current one, which another thread would not know."""
    token = current.set(call)
    try:
        return function(*args)
    finally:
        current.reset(token)


class Calls:
    """Keeps account of the calls that are open. Only the event loop may use it."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._held = Counter[str | None]()  # by tenant
        self.finished = 0  # the number of ended calls that had a body

    @property
    def held_bytes(self) -> int:
        return self._held.total()

    @contextmanager
    def open(self, method: str, path: str, offered_id: str | None) -> Iterator[Call]:
        """Makes a call the current one, and logs a line when it ends."""
        plain = PLAIN_ID.fullmatch(offered_id or "")
        call = Call(plain[0] if plain else uuid.uuid4().hex)
        start, token = time.monotonic(), current.set(call)
        try:
            yield call
        finally:
            current.reset(token)
            self._held[call.tenant] -= call.held_bytes
            self.finished += bool(call.held_bytes)
            quiet = path in self._options.disable_access_log_for_endpoints
            if not (quiet or self._options.disable_uvicorn_access_log):
                _log(call, method, path, time.monotonic() - start)

    def identify(self, call: Call, headers: Mapping[str, Any]) -> None:
        """Checks the API key, and sets the call's tenant and caller.

        A server's only key tells nobody apart, so each call with it counts as a separate caller.
        """
        call.tenant = self._options.check_key(headers)
        call.caller = call.tenant if len(set(self._options.api_keys)) > 1 else None

    def receive(self, count: int) -> None:
        """Counts `count` more bytes of the current call's body until it ends, or refuses them.

        Large bodies leave room for small ones, and one caller leaves room for the others. A small
        admin call always has room, since the bodies may be those of requests that wait for it.
        """
        call = current.get()
        call.body_bytes += count
        more = max(call.body_bytes, limits.LEAST_HELD_BYTES) - call.held_bytes
        is_large = call.body_bytes > limits.SMALL_BODY_BYTES
        room = limits.HELD_BYTES // 2 if is_large else limits.HELD_BYTES
        is_past_share = call.caller and self._held[call.tenant] + more > room // 2
        is_full = is_past_share or self.held_bytes + more > room
        if is_full and (is_large or not call.is_admin):
            message = "The bodies of the open requests fill the server's memory. Try again later."
            raise ApiError(HTTPStatus.TOO_MANY_REQUESTS, message)
        self._held[call.tenant] += more
        call.held_bytes += more


def _log(call: Call, method: str, path: str, seconds: float) -> None:
    words = [method, logs.quoted(path), call.status, f"{seconds:.3f}s", f"id={call.id}"]
    words += [f"key={call.tenant[:8]}"] if call.tenant else []
    words += [f"{kind}_tokens={count}" for kind, count in call.tokens.items()]
    words += [f"cause={logs.quoted(call.cause)}"] if call.cause else []
    logs.log.info("%s", " ".join(words))
