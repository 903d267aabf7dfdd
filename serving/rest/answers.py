"""Whole answers, streams of server-sent events, and errors in each protocol's shape."""

from collections.abc import AsyncIterable, Sequence
from http import HTTPStatus
from typing import Any

import pydantic_core
from aiohttp import web

from serving.errors import Refusal, explain
from serving.rest.bodies import Json

STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # for nginx
}
ERROR_TYPES = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.INTERNAL_SERVER_ERROR: "api_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "api_error",
}


def whole(value: Any, status: int = HTTPStatus.OK) -> web.Response:
    body = pydantic_core.to_json(value)
    return web.Response(body=body, status=status, content_type="application/json")


def error_body(refusal: Refusal) -> Json:
    """One shape that the clients of OpenAI and of Anthropic can both read."""
    kind = ERROR_TYPES.get(refusal.status, "invalid_request_error")
    error = {"message": refusal.message, "type": kind, "param": refusal.field, "code": refusal.code}
    return {"type": "error", "error": error}


async def stream(
    request: web.Request, batches: AsyncIterable[Sequence[Json]], *, named: bool
) -> web.StreamResponse:
    """Events are `named` by their type, or else end with [DONE]. An error is the last of them."""

    def encode(event: Json) -> bytes:
        name = b"event: %b\n" % event["type"].encode() if named else b""
        return b"%bdata: %b\n\n" % (name, pydantic_core.to_json(event))

    response = web.StreamResponse(headers=STREAM_HEADERS)
    await response.prepare(request)
    ending = b"" if named else b"data: [DONE]\n\n"
    try:
        async for events in batches:
            if events:
                await response.write(b"".join(map(encode, events)))
    except ConnectionError:
        raise
    except Exception as error:
        ending = encode(error_body(explain(error))) + ending
    await response.write_eof(ending)
    return response


def usage(prompt: int, cached: int, completion: int) -> Json:
    """Under OpenAI's names, and DeepSeek's."""
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "prompt_cache_hit_tokens": cached,
        "prompt_cache_miss_tokens": prompt - cached,
    }
