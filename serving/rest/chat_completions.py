"""POST /v1/chat/completions."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from typing import Literal

import deepseek_recipe as recipe
from aiohttp import web
from pydantic_core import from_json

from dsv4_jax import CompletionOutput, RequestOutput
from dsv4_jax.engine.job import Job
from dsv4_jax.text.chat import Thinking
from serving import limits
from serving.chat import Demands, Turn, chat_reply
from serving.errors import check_sound
from serving.rest import answers, bodies, logprobs
from serving.rest.bodies import Json, Objects
from serving.service import Service


class Switch(bodies.Strict):
    type: Literal["enabled", "disabled"]


class Conversation(bodies.Body):
    """All that shapes the prompt."""

    messages: Objects
    tools: Objects | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    response_format: Json | None = None
    thinking: Switch | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}
    add_generation_prompt: Literal[True] = True

    def turn(self, service: Service) -> Turn:
        options = Thinking.from_options(self.chat_template_kwargs)
        on = self.thinking.type == "enabled" if self.thinking else options.on
        return service.chats.read_messages(
            self.messages,
            Thinking(on, self.reasoning_effort or options.effort, options.variables),
            Demands(one_call=not self.parallel_tool_calls),
            **self.given("tools", "tool_choice", "response_format"),
        )


class Body(Conversation, bodies.Choices):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    store: Literal[False] = False
    modalities: list[Literal["text"]] = ["text"]


async def complete(service: Service, request: web.Request) -> web.StreamResponse:
    service.check_room()
    body = await Body.read(request, service)
    if body.top_logprobs and not body.logprobs:
        raise ValueError("top_logprobs needs logprobs to be true.")
    limits.check_logprobs("top_logprobs", body.top_logprobs, service.options.max_logprobs)
    limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    params = body.params(
        max_tokens=getattr(body, limit), logprobs=body.top_logprobs if body.logprobs else None
    )
    turn = await asyncio.to_thread(body.turn, service)
    bodies.check_context(limit, params.max_tokens, len(turn.tokens), service)
    prompts, params = [turn.prompt(body.cache_salt)], turn.constrain(params)
    async with service.generating(prompts, params, streams=body.stream) as job:
        writer = Writer(body, turn, service)
        if body.stream:
            return await answers.stream(request, writer.events(job), named=False)
        return await asyncio.to_thread(writer.whole, *await job.outputs())


class Writer:
    def __init__(self, body: Body, turn: Turn, service: Service) -> None:
        self._body = body
        self._speller = logprobs.Speller(service.tokenizer, as_ids=body.return_tokens_as_token_ids)
        self._id, self._model = f"chatcmpl-{uuid.uuid4().hex}", service.name
        self._created = int(time.time())
        self._replies = [chat_reply(turn, self._id, self._model) for _ in range(body.n)]

    def whole(self, output: RequestOutput) -> web.Response:
        choices = []
        for choice in output.outputs:
            check_sound(choice)
            response = recipe.ChatCompletionResponse(self._id, self._model, self._created, 0, 0)
            for chunk in self._replies[choice.index].push(output, choice):
                response.accumulate(chunk)
            (parsed,) = from_json(response.to_json())["choices"]
            choices.append(_retold(parsed, choice.index, "message") | self._of_tokens(choice))
        ending = {"choices": choices, "usage": self._usage(output)}
        return answers.whole(self._head("chat.completion") | ending | self._of_prompt(output))

    async def events(self, job: Job) -> AsyncIterator[list[Json]]:
        head, options, opening = (
            self._head("chat.completion.chunk"),
            self._body.stream_options,
            True,
        )
        async for _, news in job:
            pieces = [piece for choice in news.outputs for piece in self._pieces(news, choice)]
            counted = {"usage": self._usage(news)} if options.continuous_usage_stats else {}
            events = [{**head, "choices": [piece], **counted} for piece in pieces]
            if opening:
                events[0] |= self._of_prompt(news)
            opening = False
            yield events
        if options.include_usage:
            yield [head | {"choices": [], "usage": self._usage(news)}]

    def _pieces(self, news: RequestOutput, choice: CompletionOutput) -> list[Json]:
        """Tokens are reported as they come, even while the parser holds their text back."""
        check_sound(choice)
        pieces = [
            _retold(from_json(chunk.to_json())["choices"][0], choice.index, "delta")
            for chunk in self._replies[choice.index].push(news, choice)
        ]
        if of_tokens := self._of_tokens(choice):
            pieces = pieces or [{"index": choice.index, "delta": {}, "finish_reason": None}]
            pieces[-1] |= of_tokens
        return pieces

    def _of_tokens(self, choice: CompletionOutput) -> Json:
        fields: Json = {"stop_reason": choice.stop_reason} if choice.finish_reason else {}
        if choice.logprobs is not None:
            fields["logprobs"] = logprobs.chat_logprobs(
                choice.token_ids, choice.logprobs, self._body.top_logprobs, self._speller
            )
        if self._body.return_token_ids:
            fields["token_ids"] = choice.token_ids
        return fields

    def _of_prompt(self, opening: RequestOutput) -> Json:
        fields: Json = {}
        if opening.prompt_logprobs is not None:
            fields["prompt_logprobs"] = logprobs.prompt_logprobs(opening.prompt_logprobs)
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = opening.prompt_token_ids
        return fields

    def _head(self, kind: str) -> Json:
        return {"id": self._id, "object": kind, "created": self._created, "model": self._model}

    def _usage(self, news: RequestOutput) -> Json:
        generated = sum(reply.tokens for reply in self._replies)
        details = {"reasoning_tokens": sum(reply.reasoning_tokens for reply in self._replies)}
        usage = answers.usage(len(news.prompt_token_ids), news.num_cached_tokens, generated)
        return usage | {"completion_tokens_details": details}


def _retold(parsed: Json, index: int, part: str) -> Json:
    """The recipe knows of one choice, and only DeepSeek's name for reasoning."""
    if "reasoning_content" in parsed[part]:
        parsed[part]["reasoning"] = parsed[part]["reasoning_content"]
    return parsed | {"index": index}
