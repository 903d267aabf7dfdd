"""Serves HTTP on a port: the routes, the API key check, CORS and error responses."""

import socket
from functools import partial
from http import HTTPStatus
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from dsv4_jax.config.checks import error_context
from serving.calls import ID_HEADER, current
from serving.errors import ApiError, explain
from serving.options import Options, address
from serving.rest import (
    admin,
    chat_completions,
    completions,
    cors,
    messages,
    responses,
    status,
    tokens,
)
from serving.rest.answers import error_body, small
from serving.rest.single import answer
from serving.service import Service

ROUTES: list[tuple[Any, str, Any]] = [
    (web.post, "/v1/completions", completions.complete),
    (web.post, "/v1/chat/completions", chat_completions.complete),
    (web.post, "/v1/responses", partial(answer, responses.prepare)),
    (web.post, "/v1/messages", partial(answer, messages.prepare)),
    (web.post, "/v1/messages/count_tokens", messages.count_tokens),
    (web.post, "/tokenize", tokens.tokenize),
    (web.post, "/detokenize", tokens.detokenize),
    (web.get, "/tokenizer_info", tokens.tokenizer_info),
    (web.get, "/v1/models", status.models),
    (web.get, "/v1/models/{name:.+}", status.model),
    (web.get, "/version", status.version),
    (web.get, "/health", status.health),
    (web.get, "/ping", status.health),
    (web.get, "/metrics", status.metrics),
    *((route, path, partial(admin.answer, action)) for route, path, action in admin.ROUTES),
]
WITHOUT_KEY = "/health", "/ping", "/metrics"
BACKLOG = 2048


class HttpPort:
    """Binds the HTTP port when it is made, and answers on it once it is opened."""

    def __init__(self, options: Options) -> None:
        self._tls = options.tls_context()
        self._refusal = f"--host and --port: {address(options.host, options.port)} cannot be had"
        with error_context(self._refusal, OSError):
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
            _make_app(service), handler_cancellation=True, access_log=None, shutdown_timeout=grace
        )
        await self._runner.setup()
        site = web.SockSite(self._runner, self._socket, ssl_context=self._tls, backlog=BACKLOG)
        with error_context(self._refusal, OSError):
            await site.start()

    async def close(self) -> None:
        await self._runner.cleanup()


def _make_app(service: Service) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        offered_id = request.headers.get(ID_HEADER)
        with service.calls.open(request.method, request.path, offered_id) as call:
            try:
                if cors.is_preflight(service.options, request):
                    response: web.StreamResponse = cors.preflight(service.options, request)
                else:
                    if request.path not in WITHOUT_KEY:
                        service.calls.identify(call, request.headers)
                    response = await handler(request)
            except ConnectionError:  # the client has gone
                return web.Response()
            except Exception as error:
                response = _refuse(_explain(request, error))
            call.status = str(response.status)
            response.headers[ID_HEADER] = call.id
            return response

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        if call := current.get(None):  # a stream's headers leave while its call is open
            response.headers[ID_HEADER] = call.id
        response.headers.update(cors.headers(service.options, request))

    app = web.Application(middlewares=[guard])
    app.on_response_prepare.append(add_headers)
    app.add_routes(route(path, partial(handler, service)) for route, path, handler in ROUTES)
    return app


def _explain(request: web.Request, error: Exception) -> ApiError:
    if isinstance(error, web.HTTPException):
        return ApiError(HTTPStatus(error.status), f"{request.method} {request.path}: {error.text}")
    if isinstance(error, web.RequestPayloadError | HttpProcessingError):
        return ApiError(HTTPStatus.BAD_REQUEST, f"The body cannot be read: {error}")
    return explain(error)


def _refuse(refusal: ApiError) -> web.Response:
    current.get().cause = refusal.message
    response = small(error_body(refusal), refusal.status)
    if refusal.status is HTTPStatus.TOO_MANY_REQUESTS:
        response.headers["Retry-After"] = "1"
    elif refusal.status is HTTPStatus.UNAUTHORIZED:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
