"""Serves POST /v1/responses. Nothing is stored, so each request brings its whole conversation."""

from aiohttp import web

from dsv4_jax.sampling.params import WHAT_FITS
from serving.rest import bodies, single
from serving.rest.responses.events import Writer
from serving.rest.responses.request import Body
from serving.service import Batch, Service


async def respond(service: Service, request: web.Request) -> web.StreamResponse:
    service.check_room()
    return await single.answer(service, request, *await bodies.prepared(service, request, _prepare))


def _prepare(service: Service, data: bytes) -> tuple[Batch, Writer, bool]:
    body = Body.parse(service, data)
    if "message.output_text.logprobs" in body.include:
        raise ValueError("include: only Completions and Chat Completions give log-probabilities.")
    params = body.params(
        service,
        max_tokens=body.max_output_tokens,
        stop=body.stop,
        truncate_prompt_tokens=WHAT_FITS if body.truncation == "auto" else None,
    )
    prompt, batch = service.chat_batch(body.conversation(), params, body.cache_salt)
    bodies.check_context("max_output_tokens", body.max_output_tokens, batch, service)
    return batch, Writer(body, prompt, params, service.name), body.stream
