"""Binds the HTTP port, and runs the application on it."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web

from serving.options import Options, address
from serving.rest.app import make_app
from serving.service import Service

BACKLOG = 2048


class HttpPort:
    """Binds the HTTP port when it is made, and answers on it once it is opened."""

    def __init__(self, options: Options) -> None:
        self._tls = options.tls_context()
        self._wanted = address(options.host, options.port)
        with self._explaining_bind_errors():
            found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
            family, *_, socket_address = min(found)  # IPv4, if the name has both
            self._socket = socket.socket(family)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind(socket_address)
        scheme, port = "https" if self._tls else "http", self._socket.getsockname()[1]
        self.url = f"{scheme}://{address(options.host, port)}"

    async def open(self, service: Service, grace: float) -> None:
        # A handler is cancelled when its client leaves, and that aborts its request.
        self._runner = web.AppRunner(
            make_app(service), handler_cancellation=True, access_log=None, shutdown_timeout=grace
        )
        await self._runner.setup()
        site = web.SockSite(self._runner, self._socket, ssl_context=self._tls, backlog=BACKLOG)
        with self._explaining_bind_errors():
            await site.start()

    async def close(self) -> None:
        await self._runner.cleanup()

    @contextmanager
    def _explaining_bind_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ValueError(f"--host and --port: {self._wanted} cannot be had: {error}") from error
