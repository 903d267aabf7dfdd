"""POST /v1/completions."""

import asyncio
import codecs
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from typing import Annotated, Any

from aiohttp import web
from pydantic import Field

from dsv4_jax import CompletionOutput, RequestOutput, SamplingParams, StructuredOutputsParams
from dsv4_jax.engine.job import Job
from serving import limits
from serving.errors import check_sound
from serving.rest import answers, bodies, logprobs
from serving.rest.bodies import Choices, Json, Strings, TokenIds, check_context
from serving.service import Service


class Body(Choices):
    prompt: str | TokenIds | Strings | Annotated[list[TokenIds], Field(fail_fast=True)]
    max_tokens: int = 16
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True

    @property
    def only_echoes(self) -> bool:
        return self.echo and self.max_tokens == 0

    def sampling(self, service: Service) -> SamplingParams:
        respelt: Json = {"logprobs": self.logprobs, "max_tokens": self.max_tokens}
        if self.only_echoes:
            respelt["max_tokens"] = 1  # which is dropped
        if self.echo and self.logprobs is not None and self.prompt_logprobs is None:
            respelt["prompt_logprobs"] = self.logprobs
        if structure := _format_structure(self.response_format or {"type": "text"}):
            if self.structured_outputs:
                raise ValueError("Give response_format or structured_outputs, not both.")
            respelt["structured_outputs"] = structure
        return self.params(service, **respelt)


async def complete(service: Service, request: web.Request) -> web.StreamResponse:
    service.check_room()
    body, prompts, params = await bodies.prepared(service, request, _prepare)
    writer = Writer(body, service)
    async with service.generating(prompts, params, streams=body.stream) as job:
        if body.stream:
            return await answers.stream(request, writer.events(job), named=False)
        return await asyncio.to_thread(writer.whole, await job.outputs())


def _prepare(service: Service, data: bytes) -> tuple[Body, list[Json], SamplingParams]:
    body = Body.parse(service, data)
    params = body.sampling(service)
    given: Any = body.prompt
    batch = given if isinstance(given, list) and given and type(given[0]) is not int else [given]
    limits.check_batch(len(batch))
    prompts = []
    for each in batch:
        prompt = {"prompt_token_ids": each, "cache_salt": body.cache_salt}
        if isinstance(each, str):
            service.check_text(each, params)
            tokens = service.llm.get_tokenizer().encode(each, body.add_special_tokens)
            prompt |= {"prompt": each, "prompt_token_ids": tokens}
        check_context("max_tokens", body.max_tokens, prompt["prompt_token_ids"], params, service)
        prompts.append(prompt)
    return body, prompts, params


def _format_structure(form: Json) -> StructuredOutputsParams | None:
    match form:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return StructuredOutputsParams(json_object=True)
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return StructuredOutputsParams(json=schema)
    raise ValueError("response_format must be text, json_object, or json_schema with a schema.")


class Offsets:
    """Where each token starts in a choice's text, in characters."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._next = 0

    def take(self, spelling: bytes) -> int:
        start = self._next
        self._next += len(self._decoder.decode(spelling))
        return start


class Writer:
    def __init__(self, body: Body, service: Service) -> None:
        self._body, self._tokenizer = body, service.tokenizer
        self._speller = logprobs.Speller(service.tokenizer, as_ids=body.return_tokens_as_token_ids)
        self._head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": service.name,
        }
        self._openings: dict[int, RequestOutput] = {}  # by prompt
        self._begun: set[int] = set()
        self._offsets: dict[int, Offsets] = defaultdict(Offsets)
        self._generated = 0

    def whole(self, outputs: list[RequestOutput]) -> web.Response:
        choices = [choice for each in enumerate(outputs) for choice in self._choices(*each)]
        return answers.whole(self._head | {"choices": choices, "usage": self._usage()})

    async def events(self, job: Job) -> AsyncIterator[list[Json]]:
        options = self._body.stream_options
        async for place, news in job:
            choices = list(self._choices(place, news))
            counted = {"usage": self._usage()} if options.continuous_usage_stats else {}
            yield [{**self._head, "choices": [choice], **counted} for choice in choices]
        if options.include_usage:
            yield [self._head | {"choices": [], "usage": self._usage()}]

    def _usage(self) -> Json:
        prompt = sum(len(each.prompt_token_ids) for each in self._openings.values())
        cached = sum(each.num_cached_tokens for each in self._openings.values())
        return answers.usage(prompt, cached, self._generated)

    def _choices(self, place: int, news: RequestOutput) -> Iterator[Json]:
        opening = self._openings.setdefault(place, news)
        for choice in news.outputs:
            check_sound(choice)
            if self._body.only_echoes:
                ending: Json = {"finish_reason": "length", "stop_reason": None}
                choice = replace(choice, text="", token_ids=[], logprobs=[], **ending)
            index = place * self._body.n + choice.index
            self._generated += len(choice.token_ids)
            yield self._choice(index, choice, None if index in self._begun else opening)
            self._begun.add(index)

    def _choice(self, index: int, choice: CompletionOutput, opening: RequestOutput | None) -> Json:
        """`opening` is given with a choice's first piece."""
        body, echoed = self._body, opening if self._body.echo else None
        written = {
            "index": index,
            "text": self._prompt_text(echoed) + choice.text if echoed else choice.text,
            "logprobs": None if body.logprobs is None else self._logprobs(index, choice, echoed),
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
        }
        if body.return_token_ids:
            written["token_ids"] = choice.token_ids
        if body.return_token_ids and opening:
            written["prompt_token_ids"] = opening.prompt_token_ids
        if body.prompt_logprobs is not None and opening:
            written["prompt_logprobs"] = logprobs.prompt_logprobs(opening.prompt_logprobs or ())
        return written

    def _prompt_text(self, opening: RequestOutput) -> str:
        if opening.prompt is not None or not self._tokenizer:
            return opening.prompt or ""
        return self._tokenizer.decode(opening.prompt_token_ids)

    def _logprobs(self, index: int, choice: CompletionOutput, echoed: RequestOutput | None) -> Json:
        prompt = echoed.prompt_token_ids if echoed else []
        positions = [*(echoed.prompt_logprobs or () if echoed else ()), *(choice.logprobs or ())]
        skips = self._body.skip_special_tokens is not False
        spellings = [self._speller.spelling(token) for token in prompt]
        spellings += [self._speller.spelling(token, skips) for token in choice.token_ids]
        offsets = {"text_offset": list(map(self._offsets[index].take, spellings))}
        tokens = prompt + choice.token_ids
        return logprobs.completion_logprobs(tokens, positions, self._speller) | offsets
