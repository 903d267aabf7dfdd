"""Keeps opaque bytes by key: in host memory, in a directory, or on a Valkey or Redis server."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from dsv4_jax.config.sizes import parse_size
from dsv4_jax.tiers.stores.directory import DirectoryStore
from dsv4_jax.tiers.stores.host import HostStore
from dsv4_jax.tiers.stores.remote import USES_TLS, RemoteStore

DEFAULT_DIRECTORY_LIMIT = 64 * 2**30

_FORMS = (
    "host:SIZE, dir:PATH, dir:PATH:SIZE or valkey://[[USER]:PASSWORD@]HOST[:PORT][/DB] "
    "(also valkeys://, redis:// and rediss://), with a SIZE such as 500MB or 1.5GiB"
)
# Wider than a size, so that "dir:/var/kv:100G" is refused and does not become a folder's name.
_MEANT_AS_SIZE = re.compile(r" *-?[\d.]+ *([kmgtp]i?)?b? *", re.IGNORECASE)


class Store(Protocol):
    """Caches bytes under lower-case hex digests, and evicts the least recently used.

    One thread may read while another writes. A failure to reach the store or to write to it is an
    OSError, and a timeout is a TimeoutError. A `put` that fails may have kept some of its values.
    """

    name: str  # for logs and metric labels, so never with a password

    def contains(self, keys: Sequence[str]) -> list[bool]:
        """Returns whether each key is present, and marks them as used, the last most recently."""

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        """Returns each key's value, or None if it is absent. This need not count as a use."""

    def put(self, values: Mapping[str, bytes]) -> None:
        """Writes the values, replacing any old ones. The last is the most recently used."""


def open_store(spec: str, timeout: float) -> Store:
    """Opens the store of `spec`, without connecting yet. `timeout` is a socket's, in seconds."""
    kind, _, rest = spec.partition(":")
    try:
        if kind == "host":
            return HostStore(parse_size(rest))
        if kind == "dir":
            return _open_directory(rest)
        if kind in USES_TLS:
            return RemoteStore(spec, timeout)
        raise ValueError("its kind is unknown")
    except ValueError as error:
        shown = spec if kind == "dir" else _hide_password(spec)
        raise ValueError(f"Cannot open the store {shown!r}: {error}. Use {_FORMS}.") from None


def _open_directory(text: str) -> DirectoryStore:
    path, colon, size = text.rpartition(":")
    if colon and _MEANT_AS_SIZE.fullmatch(size):
        limit = parse_size(size)
    else:
        path, limit = text, DEFAULT_DIRECTORY_LIMIT
    if not path:
        raise ValueError("the path is empty")
    try:
        return DirectoryStore(Path(os.path.expanduser(path)).absolute(), limit)
    except FileExistsError:
        raise ValueError("the path is not a directory") from None
    except OSError as error:
        raise ValueError(f"the directory cannot be created ({error.strerror})") from None


def _hide_password(spec: str) -> str:
    """Hides all that precedes an "@" or follows a "?", since the spec may be malformed."""
    scheme, rest = spec.split("//", 1) if re.match(r"\w+://", spec) else ("", spec)
    address, question, _ = rest.partition("?")
    if "@" in rest:
        address = "***@" + address[rest.rindex("@") + 1 :]
    return (scheme and f"{scheme}//") + address + (question and "?***")
