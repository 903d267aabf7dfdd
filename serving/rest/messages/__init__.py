"""POST /v1/messages and /v1/messages/count_tokens, as Anthropic has them."""

from aiohttp import web

from dsv4_jax import SamplingParams
from dsv4_jax.text.formats import ChatPrompt
from serving.rest import answers, bodies, single
from serving.rest.messages.events import Writer
from serving.rest.messages.request import Body, Chat
from serving.service import Service


async def respond(service: Service, request: web.Request) -> web.StreamResponse:
    service.check_room()
    body, prompt, params = await bodies.prepared(service, request, _prepare)
    prompts = [prompt.as_prompt(body.cache_salt)]
    async with service.generating(prompts, params, streams=body.stream) as job:
        return await single.answer(request, job, Writer(prompt, service.name))


async def count_tokens(service: Service, request: web.Request) -> web.Response:
    return answers.whole({"input_tokens": await bodies.prepared(service, request, _count)})


def _prepare(service: Service, data: bytes) -> tuple[Body, ChatPrompt, SamplingParams]:
    body = Body.parse(service, data)
    params = body.params(service, max_tokens=body.max_tokens, stop=body.stop_sequences)
    return body, *service.prepare_chat(body.conversation(), params)


def _count(service: Service, data: bytes) -> int:
    return len(service.chat_tokens(Chat.parse(service, data).conversation()))
