"""Serves the routes that need --enable-admin, under vLLM's names."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from aiohttp import web
from pydantic import BaseModel

from dsv4_jax.engine.thread import Mode
from serving.errors import ApiError
from serving.rest import answers, bodies
from serving.rest.bodies import Json, Model
from serving.service import Service


class Update(bodies.Body):
    checkpoint: str  # a folder on the server, or a hub id
    weight_version: str | None = None
    mode: Mode = "wait"


class LoadAdapter(bodies.Body):
    lora_name: str
    lora_path: str  # one of PEFT's folders, on the server
    load_inplace: bool = False


class UnloadAdapter(bodies.Body):
    lora_name: str
    lora_int_id: int | None = None  # vLLM takes it too, and goes by the name


class Pause(BaseModel, extra="forbid"):
    """Holds the query of /pause."""

    mode: Mode = "abort"
    wait_for_inflight_requests: bool = False  # vLLM's older way to say "wait"
    clear_cache: bool = False


class Sleep(BaseModel, extra="forbid"):
    """Holds the query of /sleep."""

    level: int = 1
    mode: Mode = "abort"


class WakeUp(BaseModel, extra="forbid"):
    """Holds the query of /wake_up, in which `tags` may come twice."""

    tags: str | None = None


async def answer(
    action: Callable[[Service, web.Request], Awaitable[Json]],
    service: Service,
    request: web.Request,
) -> web.Response:
    """Checks that an admin call is allowed, and answers with what `action` returns."""
    service.check_admin()
    # A browser lets any page send a simple POST, even where it hides the answer.
    if "Origin" in request.headers:
        raise ApiError(HTTPStatus.FORBIDDEN, "Admin calls cannot come from a web page.")
    return answers.small(await action(service, request))


async def pause(service: Service, request: web.Request) -> Json:
    query = await _query(Pause, service, request)
    mode: Mode = "wait" if query.wait_for_inflight_requests else query.mode
    await service.llm.pause_generation(mode, clear_cache=query.clear_cache)
    return {"status": "paused"}


async def resume(service: Service, request: web.Request) -> Json:
    await service.llm.resume_generation()
    return {"status": "resumed"}


async def is_paused(service: Service, request: web.Request) -> Json:
    return {"is_paused": await service.llm.is_paused()}


async def sleep(service: Service, request: web.Request) -> Json:
    query = await _query(Sleep, service, request)
    await service.llm.sleep(query.level, query.mode)
    return {"status": "sleeping", "level": query.level}


async def wake_up(service: Service, request: web.Request) -> Json:
    await _query(WakeUp, service, request)
    await service.llm.wake_up(tags := request.query.getall("tags", None))
    return {"status": "sleeping" if await service.llm.is_sleeping() else "awake", "tags": tags}


async def is_sleeping(service: Service, request: web.Request) -> Json:
    return {"is_sleeping": await service.llm.is_sleeping()}


async def update_weights(service: Service, request: web.Request) -> Json:
    body = await bodies.prepared(service, request, Update.parse)
    await service.update_weights(body.checkpoint, body.weight_version, body.mode)
    return await weight_info(service, request)


async def weight_info(service: Service, request: web.Request) -> Json:
    return {"weight_version": await service.llm.get_weight_version()}


async def load_lora_adapter(service: Service, request: web.Request) -> Json:
    body = await bodies.prepared(service, request, LoadAdapter.parse)
    await service.load_adapter(body.lora_name, body.lora_path, body.load_inplace)
    return {"status": "loaded"}


async def unload_lora_adapter(service: Service, request: web.Request) -> Json:
    body = await bodies.prepared(service, request, UnloadAdapter.parse)
    service.adapters.remove(body.lora_name)
    return {"status": "unloaded"}


async def reset_prefix_cache(service: Service, request: web.Request) -> Json:
    return {"success": await service.llm.reset_prefix_cache()}


async def _query(model: type[Model], service: Service, request: web.Request) -> Model:
    """Reads the query. A body is refused: passing over a `mode` there would abort every request."""
    if (await bodies.prepared(service, request, lambda _, data: data)).strip() not in (b"", b"{}"):
        raise ValueError("This route takes its options in the query, as in /pause?mode=keep.")
    return bodies.validated(model, dict(request.query))


ROUTES: list[tuple[Any, str, Any]] = [
    (web.post, "/pause", pause),
    (web.post, "/resume", resume),
    (web.get, "/is_paused", is_paused),
    (web.post, "/sleep", sleep),
    (web.post, "/wake_up", wake_up),
    (web.get, "/is_sleeping", is_sleeping),
    (web.post, "/update_weights", update_weights),
    (web.get, "/weight_info", weight_info),
    (web.post, "/reset_prefix_cache", reset_prefix_cache),
    (web.post, "/v1/load_lora_adapter", load_lora_adapter),
    (web.post, "/v1/unload_lora_adapter", unload_lora_adapter),
]
