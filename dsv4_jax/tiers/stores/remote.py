"""Stores values on a Valkey or Redis server, whose own `maxmemory` settings limit the size."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

USES_TLS = {"valkey": False, "valkeys": True, "redis": False, "rediss": True}
DEFAULT_PORT = 6379
PREFIX = "dsv4:"
# The server holds a whole reply in memory, and evicts values to make room for it.
KEYS_PER_READ = 16


class RemoteStore:
    """Connects on first use, and again after a failure. Threads never share a connection."""

    def __init__(self, url: str, timeout: float) -> None:
        parts = _split(url)
        port, database = parts.port or DEFAULT_PORT, int(parts.path.strip("/") or 0)
        try:
            import valkey
        except ImportError:
            raise ValueError("the client is missing; run pip install 'dsv4-jax[valkey]'") from None
        address = parts.netloc.rpartition("@")[2]
        self.name = f"{parts.scheme}://{address}" + (f"/{database}" if database else "")
        self._client = valkey.Valkey(  # it does not retry unless asked to
            host=parts.hostname or "",
            port=port,
            db=database,
            username=unquote(parts.username or "") or None,
            password=unquote(parts.password or "") or None,
            ssl=USES_TLS[parts.scheme],
            ssl_check_hostname=True,  # by default any trusted certificate would pass
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
        )

    def contains(self, keys: Sequence[str]) -> list[bool]:
        # EXISTS would not count as a use, and TOUCH of many keys replies only with a total.
        return [bool(count) for count in self._run(("TOUCH", PREFIX + key) for key in keys)]

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        values = []
        for start in range(0, len(keys), KEYS_PER_READ):
            names = [PREFIX + key for key in keys[start : start + KEYS_PER_READ]]
            values += self._run([("MGET", *names)])[0]
        return values

    def put(self, values: Mapping[str, bytes]) -> None:
        self._run(("SET", PREFIX + key, value) for key, value in values.items())

    def _run(self, commands: Iterable[tuple[str | bytes, ...]]) -> list[Any]:
        """Sends the commands in one round trip, and returns their replies."""
        import valkey

        pipeline = self._client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        try:
            # Left to raise, the client would quote the command, and so the value, in its message.
            replies = pipeline.execute(raise_on_error=False)
        except valkey.TimeoutError as error:
            raise TimeoutError(f"{self.name}: {error}") from error
        except valkey.ValkeyError as error:
            raise OSError(f"{self.name}: {error}") from error
        for reply in replies:
            if isinstance(reply, valkey.ValkeyError):
                raise OSError(f"{self.name}: {reply}") from reply
        return replies


def _split(url: str) -> SplitResult:
    """Parses a server's URL, and raises ValueError if it is bad.

    This is stricter than the client, which ignores a bad database and lets options undo the
    timeouts.
    """
    try:
        parts = urlsplit(url)
        has_address = parts.hostname and parts.port != 0
    except ValueError:  # its message may quote a piece of the password
        has_address = False
    if not has_address:
        raise ValueError("the host or port is not valid (percent-encode a password's punctuation)")
    if parts.query or parts.fragment or not re.fullmatch(r"/?[0-9]*", parts.path):
        raise ValueError("only a database number may follow the address")
    return parts
