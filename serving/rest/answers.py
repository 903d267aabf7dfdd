"""Sends whole responses, streams of server-sent events, and errors in each protocol's shape."""

import asyncio
import base64
import io
import time
import uuid
from collections.abc import AsyncIterable, Iterable
from http import HTTPStatus
from typing import Any

import numpy as np
from aiohttp import web

from dsv4_jax import CompletionOutput, RequestOutput
from serving import calls
from serving.errors import ApiError, explain
from serving.rest.bodies import Json
from serving.rest.encoding import Pieces, encode

WRITE_BYTES = 1 << 16  # that are gathered for one write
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


def small(value: Any, status: int = HTTPStatus.OK) -> web.Response:
    """Returns a JSON response for a value that is small enough to join in memory."""
    body = b"".join(encode(value))
    return web.Response(body=body, status=status, content_type="application/json")


async def whole(request: web.Request, pieces: Pieces) -> web.StreamResponse:
    """Sends JSON of any size, without ever joining all of it."""
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    response.content_length = sum(map(len, pieces))
    await response.prepare(request)
    await _write(response, pieces)
    await response.write_eof()
    return response


def error_body(refusal: ApiError) -> Json:
    """Returns an error in a shape that both OpenAI's and Anthropic's clients can read."""
    kind = ERROR_TYPES.get(refusal.status, "invalid_request_error")
    error = {"message": refusal.message, "type": kind, "param": refusal.field, "code": refusal.code}
    return {"type": "error", "error": error}


def events(values: Iterable[Json], *, named: bool) -> Pieces:
    """Writes server-sent events, which may be `named` by their type."""
    pieces = []
    for value in values:
        pieces.append(b"event: %b\ndata: " % value["type"].encode() if named else b"data: ")
        pieces += encode(value)
        pieces.append(b"\n\n")
    return pieces


async def stream(
    request: web.Request, batches: AsyncIterable[Pieces], *, named: bool
) -> web.StreamResponse:
    """Streams batches of events. Unnamed ones end with [DONE]. An error is sent as a last event."""
    response = web.StreamResponse(headers=STREAM_HEADERS)
    await response.prepare(request)
    ending = b"" if named else b"data: [DONE]\n\n"
    try:
        async for pieces in batches:
            await _write(response, pieces)
    except ConnectionError:
        raise
    except Exception as error:
        body = error_body(explain(error))
        calls.current.get().cause = body["error"]["message"]
        ending = b"".join(events([body], named=named)) + ending
    await response.write_eof(ending)
    return response


async def _write(response: web.StreamResponse, pieces: Pieces) -> None:
    gathered, size = [], 0
    for piece in pieces:
        gathered.append(piece)
        if (size := size + len(piece)) >= WRITE_BYTES:
            await response.write(b"".join(gathered))
            await asyncio.sleep(0)  # a write waits only for a client that is slower than we are
            gathered, size = [], 0
    if gathered:
        await response.write(b"".join(gathered))


def head(prefix: str, kind: str, model: str) -> Json:
    """Returns the fields that open a completion of either kind, and each of its chunks."""
    unique = f"{prefix}-{uuid.uuid4().hex}"
    return {"id": unique, "object": kind, "created": int(time.time()), "model": model}


def handoff(output: RequestOutput) -> Json:
    """Returns the field that tells a router the outcome of a handoff, once there is one."""
    return {"kv_transfer_params": params} if (params := output.kv_transfer_params) else {}


def provenance(choice: CompletionOutput) -> Json:
    """Returns the fields that say how a choice was computed, once it has finished."""
    if not choice.finish_reason:
        return {}
    fields: Json = {"weight_versions": [vars(span) for span in choice.weight_versions]}
    if choice.routed_experts is not None:
        fields["routed_experts"] = _npy(choice.routed_experts)
    if choice.picks:
        fields["picks"] = {str(layer): _npy(picks) for layer, picks in choice.picks.items()}
    return fields


def _npy(array: np.ndarray) -> str:
    """Writes an array as vLLM does: the bytes of a .npy file, in base64."""
    np.save(file := io.BytesIO(), array)
    return base64.b64encode(file.getbuffer()).decode()


def usage(prompt: int, cached: int, completion: int) -> Json:
    """Returns the token counts under both OpenAI's names and DeepSeek's."""
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "prompt_cache_hit_tokens": cached,
        "prompt_cache_miss_tokens": prompt - cached,
    }
