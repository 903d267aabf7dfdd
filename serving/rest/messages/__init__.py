"""Serves POST /v1/messages and /v1/messages/count_tokens, as Anthropic has them."""

from aiohttp import web

from serving.rest import answers, bodies, single
from serving.rest.messages.events import Writer
from serving.rest.messages.request import Body, Chat
from serving.service import Batch, Service


async def respond(service: Service, request: web.Request) -> web.StreamResponse:
    service.check_room()
    return await single.answer(service, request, *await bodies.prepared(service, request, _prepare))


async def count_tokens(service: Service, request: web.Request) -> web.Response:
    return answers.small({"input_tokens": await bodies.prepared(service, request, _count)})


def _prepare(service: Service, data: bytes) -> tuple[Batch, Writer, bool]:
    body = Body.parse(service, data)
    params = body.params(service, max_tokens=body.max_tokens, stop=body.stop_sequences)
    prompt, batch = service.chat_batch(body.conversation(), params, body.cache_salt)
    return batch, Writer(prompt, service.name), body.stream


def _count(service: Service, data: bytes) -> int:
    return len(service.chat_tokens(Chat.parse(service, data).conversation()))
