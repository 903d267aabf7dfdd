"""POST /v1/chat/completions."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from typing import Literal

from aiohttp import web

from dsv4_jax import CompletionOutput, RequestOutput, SamplingParams
from dsv4_jax.engine.job import Job
from dsv4_jax.text.chat import Conversation, Thinking
from dsv4_jax.text.chat.conversation import Delta
from dsv4_jax.text.chat.messages import read_conversation, read_response_format
from dsv4_jax.text.chat.replies import as_message
from dsv4_jax.text.formats import ChatPrompt
from serving import limits
from serving.chat import Reply
from serving.errors import check_sound
from serving.rest import answers, bodies, logprobs
from serving.rest.bodies import Json, Objects
from serving.service import Service


class Reasoning(bodies.Fields):
    """As gateways such as OpenRouter spell thinking."""

    enabled: bool | None = None
    effort: str | int | None = None


class Chat(bodies.Body):
    """All that shapes the prompt."""

    messages: Objects
    tools: Objects | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    response_format: Json | None = None
    thinking: bodies.Switch | None = None
    enable_thinking: bool | None = None
    reasoning: Reasoning = Reasoning()
    reasoning_effort: str | int | None = None
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        on = self.reasoning.enabled if self.enable_thinking is None else self.enable_thinking
        effort = self.reasoning_effort or self.reasoning.effort
        asked = Thinking(self.thinking.on if self.thinking else on, effort)
        return read_conversation(
            self.messages,
            self.tools,
            self.tool_choice,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            parallel_calls=self.parallel_tool_calls,
            answer=read_response_format(self.response_format),
            thinking=bodies.thinking(asked, self.chat_template_kwargs),
        )


class Body(Chat, bodies.Choices):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    modalities: list[Literal["text"]] = ["text"]


async def complete(service: Service, request: web.Request) -> web.StreamResponse:
    service.check_room()
    body, prompt, params = await bodies.prepared(service, request, _prepare)
    prompts = [prompt.as_prompt(body.cache_salt)]
    async with service.generating(prompts, params, streams=body.stream) as job:
        writer = Writer(body, prompt, service)
        if body.stream:
            return await answers.stream(request, writer.events(job), named=False)
        return await asyncio.to_thread(writer.whole, *await job.outputs())


def _prepare(service: Service, data: bytes) -> tuple[Body, ChatPrompt, SamplingParams]:
    body = Body.parse(service, data)
    if body.top_logprobs and not body.logprobs:
        raise ValueError("top_logprobs needs logprobs to be true.")
    limits.check_logprobs("top_logprobs", body.top_logprobs, service.options.max_logprobs)
    limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    scored = body.top_logprobs if body.logprobs else None
    params = body.params(service, max_tokens=getattr(body, limit), logprobs=scored)
    prompt, params = service.prepare_chat(body.conversation(), params)
    bodies.check_context(limit, getattr(body, limit), prompt.tokens, params, service)
    return body, prompt, params


class Writer:
    def __init__(self, body: Body, prompt: ChatPrompt, service: Service) -> None:
        self._body = body
        self._speller = logprobs.Speller(service.tokenizer, as_ids=body.return_tokens_as_token_ids)
        self._id, self._model = f"chatcmpl-{uuid.uuid4().hex}", service.name
        self._created = int(time.time())
        self._replies = [Reply(prompt) for _ in range(body.n)]
        self._calls = [0] * body.n  # that each choice has begun

    def whole(self, output: RequestOutput) -> web.Response:
        choices = []
        for choice in output.outputs:
            check_sound(choice)
            reply = self._replies[choice.index]
            message = as_message(reply.push(choice))
            if "reasoning_content" in message:
                message["reasoning"] = message["reasoning_content"]  # vLLM's name
            written = _choice(choice.index, reply.finish_reason, message=message)
            choices.append(written | self._of_tokens(choice))
        ending = {"choices": choices, "usage": self._usage(output)}
        return answers.whole(self._head("chat.completion") | ending | self._of_prompt(output))

    async def events(self, job: Job) -> AsyncIterator[list[Json]]:
        head, options, opening = (
            self._head("chat.completion.chunk"),
            self._body.stream_options,
            True,
        )
        async for _, news in job:
            pieces = [piece for choice in news.outputs for piece in self._pieces(choice)]
            counted = {"usage": self._usage(news)} if options.continuous_usage_stats else {}
            events = [{**head, "choices": [piece], **counted} for piece in pieces]
            if opening:
                events[0] |= self._of_prompt(news)
            opening = False
            yield events
        if options.include_usage:
            yield [head | {"choices": [], "usage": self._usage(news)}]

    def _pieces(self, choice: CompletionOutput) -> list[Json]:
        """Tokens are reported as they come, even while the parser holds their text back."""
        check_sound(choice)
        index, reply = choice.index, self._replies[choice.index]
        deltas: list[Json] = [] if reply.tokens else [{"role": "assistant", "content": ""}]
        deltas += [self._delta(index, it) for it in reply.push(choice) if it.kind != "end_call"]
        pieces = [_choice(index, None, delta=delta) for delta in deltas]
        of_tokens = self._of_tokens(choice)
        if reply.finish_reason or (of_tokens and not pieces):
            pieces.append(_choice(index, reply.finish_reason, delta={"content": ""}))
        if of_tokens:
            pieces[-1] |= of_tokens
        return pieces

    def _delta(self, index: int, delta: Delta) -> Json:
        if delta.kind == "content":
            return {"content": delta.text}
        if delta.kind == "reasoning":
            return {"content": None, "reasoning_content": delta.text, "reasoning": delta.text}
        call: Json = {"function": {"arguments": delta.text}}
        if delta.kind == "call":
            self._calls[index] += 1
            function = {"name": delta.text, "arguments": ""}
            call = {"id": delta.call_id, "type": "function", "function": function}
        return {"tool_calls": [{"index": self._calls[index] - 1, **call}]}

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


def _choice(index: int, finish_reason: str | None, **said: Json) -> Json:
    return {"index": index, **said, "logprobs": None, "finish_reason": finish_reason}
