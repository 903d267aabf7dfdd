"""POST /v1/responses. Nothing is stored, so each request brings its whole conversation."""

from aiohttp import web

from dsv4_jax import SamplingParams
from dsv4_jax.sampling.params import WHAT_FITS
from dsv4_jax.text.formats import ChatPrompt
from serving.rest import bodies, single
from serving.rest.responses.events import Writer
from serving.rest.responses.request import Body
from serving.service import Service


async def respond(service: Service, request: web.Request) -> web.StreamResponse:
    service.check_room()
    body, prompt, params = await bodies.prepared(service, request, _prepare)
    prompts = [prompt.as_prompt(body.cache_salt)]
    async with service.generating(prompts, params, streams=body.stream) as job:
        return await single.answer(request, job, Writer(body, prompt, params, service.name))


def _prepare(service: Service, data: bytes) -> tuple[Body, ChatPrompt, SamplingParams]:
    body = Body.parse(service, data)
    if "message.output_text.logprobs" in body.include:
        raise ValueError("include: only Completions and Chat Completions give log-probabilities.")
    params = body.params(
        service,
        max_tokens=body.max_output_tokens,
        stop=body.stop,
        truncate_prompt_tokens=WHAT_FITS if body.truncation == "auto" else None,
    )
    prompt, params = service.prepare_chat(body.conversation(), params)
    bodies.check_context(
        "max_output_tokens", body.max_output_tokens, prompt.tokens, params, service
    )
    return body, prompt, params
